"""A few of the zoo's architectures. `python -m benchmarks.zoo` tests them all."""

import functools

import pytest
import torch

from tests.helpers import on_sm8750_emulator

pytestmark = [on_sm8750_emulator, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]  # transformers warns freely


@pytest.mark.parametrize(
    ("name", "precision"), [("BERT", "16a8w"), ("Llama", "16a8w"), ("Swin", "fp16"), ("MobileNetV3", "16a8w")]
)
def test_it_passes_as_it_comes(export_and_verify, name, precision):
    from benchmarks.architectures import make

    module, inputs, calibration = make(name)
    result = export_and_verify(module, inputs, calibration=calibration[:64], precision=precision, workarounds=True)
    assert (result.partitions, result.cpu_ops) == (1, ())
    assert result.layers and all(layer.checked for layer in result.layers)


def test_each_output_varies_and_is_no_more_chaotic_than_a_trained_model(request):
    from benchmarks.architectures import ZOO, build, statistics, weights

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, threads slow such small ops
    found = {name: statistics.health(build(name), weights.batch(each.call, 16)) for name, each in ZOO.items()}
    # The floors are DINOv2-small's and distilgpt2's figures. Most of YOLOv8's output is the fixed grid of its boxes.
    assert [name for name, each in found.items() if not each.steadiness_db > 24.8] == []
    assert [name for name, each in found.items() if not each.varying > 0.03] == ["YOLOv8"]
    assert found["YOLOv8"].varying > 0.005


def test_the_page_has_the_precisions_at_which_all_were_tested():
    from benchmarks import zoo

    passing = {"db": 40.0, "workarounds": [], "new_inputs": "passes"}
    found = {(name, "16a8w"): passing for name in zoo.ZOO} | {("BERT", "fp16"): passing}
    found["BERT", "16a8w"] = {"error": "OutputMismatch", "try": "precision='fp16'", "pasted": passing}
    page = zoo.table(found)
    assert "Of 80 common architectures, 79 at 16a8w pass" in page and "79 of the 79 files pass" in page
    assert "| BERT | text encoder | **fails:** OutputMismatch; passes with `precision='fp16'` |  |\n" in page
    assert page.count(" † |") == 15
