"""Each sentence about a cause is measured, and each `try:` line has passed."""

import re
from collections import OrderedDict

import pytest
import torch
from torch import nn

from pytest_qnn import Agreement, InputError, Metric, OutputMismatch, Pipeline, QnnError, Sqnr
from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.accuracy.simulation import Simulation
from pytest_qnn.pipeline.origin import Origin
from tests.helpers import on_sm8750_emulator, pasted

pytestmark = on_sm8750_emulator


def linears(names="abcdef", size=16):
    return nn.Sequential(OrderedDict((name, nn.Linear(size, size)) for name in names))


def with_one_large_channel():
    model = linears()
    model.c.bias.data[0], model.d.weight.data[:, 0] = 150, 0  # the next layer ignores it
    return model, torch.randn(32, 16)


def with_one_large_weight():
    """It meets a channel that is always 0."""
    model = linears()
    model.b.weight.data[0], model.b.bias.data[0], model.c.weight.data[:, 0] = 0, 0, 40
    return model, torch.randn(32, 16)


def failure_of(verify, *args, **options):
    with pytest.raises(QnnError) as caught:
        verify(*args, **options)
    print(caught.value)
    return caught.value


def test_the_activations_are_blamed_and_two_layers_cure_it(export_and_verify):
    model, x = with_one_large_channel()
    error = failure_of(export_and_verify, model, x)
    assert "cause: rounding the activations\n" in error.message
    assert re.search(r"the layers that cost most.*\n +(\w)", error.message)[1] == error.culprit.module == "c"
    assert pasted(error) == {"layer_precision": {"c": "16a8w", "d": "16a8w"}}
    size = len(export_and_verify(model, x, **pasted(error)).program.pte)
    assert f"It changes 2 of 6 layers, and its file has {size / 1000:.1f} kB" in error.message
    assert "passed on the emulator for SM8750, with every op checked" in error.message


def test_the_weights_are_blamed_only_if_they_are_at_fault(export_and_verify):
    model, x = with_one_large_weight()
    error = failure_of(export_and_verify, model, x, precision="16a8w")
    assert "cause: rounding the weights\n" in error.message
    assert (error.culprit.module, "8-bit weights" in error.culprit.reason) == ("c", True)
    assert pasted(error).keys() == {"layer_precision"} and "c" in pasted(error)["layer_precision"]
    export_and_verify(model, x, precision="16a8w", **pasted(error))


def test_a_narrow_calibration_is_blamed_and_may_be_a_generator(export_and_verify):
    calibration = (torch.randn(32, 16) / 20 for _ in range(3))
    error = failure_of(export_and_verify, linears("ab"), torch.randn(32, 16), calibration=calibration)
    assert "cause: clipping to the calibration's range\n" in error.message and "is clipped" in error.culprit.reason
    assert pasted(error) == {"precision": "fp16"}


@pytest.mark.parametrize("check", [None, Sqnr(40), Metric(lambda got, want: sqnr_db(got[0][0], want[0][0]), 40)])
def test_a_clear_miss_compiles_nothing(export_and_verify, monkeypatch, check):
    monkeypatch.setattr("pytest_qnn.execution.session.Session.start_lowering", lambda *_: pytest.fail("it compiled"))
    x = torch.randn(32, 16)
    error = failure_of(export_and_verify, linears("ab"), x, calibration=[x / 50], check=check, no_diagnosis=True)
    assert (error.blame, error.result) == ("quantization", None)
    assert "stopped before compiling" in error.message and "the target reaches" not in error.message


def test_a_near_miss_is_left_to_the_target(export_and_verify):
    model, x = linears("ab"), torch.randn(32, 16)
    reached = export_and_verify(model, x).accuracy.sqnr_db
    assert failure_of(export_and_verify, model, x, check=Sqnr(reached + 3), no_diagnosis=True).result


def test_a_line_that_did_not_reach_the_target_is_called_untried(export_and_verify, monkeypatch):
    def out_of_time(*_):
        raise TimeoutError

    monkeypatch.setattr("pytest_qnn.advice.trials.Trials.verify_with", out_of_time)
    model, x = with_one_large_channel()
    message = failure_of(export_and_verify, model, x, calibration=[x]).message
    assert "untried: layer_precision={'c': '16a8w', 'd': '16a8w'}" in message and "try:" not in message


def test_if_nothing_passes_the_nearest_is_named(export_and_verify):
    message = failure_of(export_and_verify, linears("ab"), torch.randn(32, 16), check=Sqnr(120)).message
    assert "The nearest is precision='16a16w', at" in message and "try:" not in message


def test_a_search_that_is_left_out_says_why(export_and_verify):
    message = failure_of(export_and_verify, *with_one_large_channel(), quantizer=lambda ours: ours).message
    assert "No other setting was tried, since the test has a quantizer of its own." in message


def test_a_check_that_float_misses_is_not_blamed_on_a_precision_unseen(export_and_verify):
    error = failure_of(export_and_verify, linears("ab"), torch.randn(8, 16), check=Metric(lambda *_: 0.9, 0.95))
    assert error.result and "the float module itself does not meet the check" in error.message


def test_the_staged_calls_get_advice_too(qnn_pipeline):
    def stages(**options):
        quantized = qnn_pipeline.quantize(qnn_pipeline.prepare(model, x, **options), iter([x]))
        return qnn_pipeline.verify(qnn_pipeline.lower(quantized, x), model, x)

    model, x = with_one_large_channel()
    assert stages(**pasted(failure_of(stages))).layers


def test_a_line_has_the_work_arounds_that_it_needs(export_and_verify):
    model, x = with_one_large_channel()
    model.append(nn.Sequential(nn.Unflatten(1, (1, 4, 4)), nn.Upsample(size=(7, 7))))
    line = pasted(failure_of(export_and_verify, model, x, check=Sqnr(30)))
    assert line.keys() == {"layer_precision", "workarounds"}
    export_and_verify(model, x, check=Sqnr(30), **line)


def test_a_fault_upstream_of_the_culprit_gets_a_tried_line(export_and_verify):
    def select(tokens, scores):
        return tokens.gather(1, scores.topk(4).indices[..., None].repeat(1, 1, 8))

    inputs = torch.randn(1, 32, 8), torch.randperm(32)[None] / 32
    assert pasted(failure_of(export_and_verify, select, inputs, precision="fp16")) == {"workarounds": True}


@pytest.mark.parametrize(("base", "layers"), [("8a8w", "0"), ("16a8w", "1"), ("8a8w", "12"), ("16a8w", "3")])
def test_a_float_layer_in_a_quantized_model(export_and_verify, base, layers):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, 8))
    result = export_and_verify(model, torch.randn(4, 16), precision=base, layer_precision=dict.fromkeys(layers, "fp16"))
    assert "fp16" in result.program.achieved_precision and result.partitions == 1 and not result.cpu_ops
    assert all(layer.checked for layer in result.layers)


def test_a_float_layer_needs_a_soc_with_fp16(toolchain):
    with pytest.raises(InputError, match=r"layer_precision for a: SM8350 \(HTP v68\) has no fp16"):
        Pipeline("SM8350").export_and_verify(linears("ab"), torch.randn(4, 16), layer_precision={"a": "fp16"})


@pytest.mark.parametrize(
    ("shared", "said"), [(None, "the same inputs"), (4, "the same inputs"), (1, "1 are the same ones")]
)
def test_a_task_score_says_if_its_inputs_calibrated(export_and_verify, shared, said):
    first, *rest = calls = torch.randn(4, 8, 16)
    options = {"more_inputs": rest, "precision": "16a8w", "check": Agreement(0.9), "outputs_only": True}
    model, others = linears("a"), list(torch.randn(8, 8, 16) * 2)
    calibration = shared and [*others, *calls[:shared].clone()]
    assert f"{said} that calibrated" in export_and_verify(model, first, calibration=calibration, **options).notes[-1]
    assert "calibrated" not in export_and_verify(model, first, calibration=others, **options).notes[-1]


def test_the_advice_for_a_second_size_runs_as_printed(qnn_pipeline):
    model, small, large = nn.Conv2d(3, 8, 3), torch.rand(1, 3, 8, 8), torch.rand(1, 3, 8, 16)
    message = failure_of(qnn_pipeline.export_and_verify, model, small, more_inputs=[large]).message
    names = {"qnn_pipeline": qnn_pipeline, "model": model, "small_inputs": small, "large_inputs": large}
    names["calibration"] = {"small": torch.rand(4, 1, 3, 8, 8).unbind(), "large": torch.rand(4, 1, 3, 8, 16).unbind()}
    exec("\n".join(line[2:] for line in message.splitlines() if line.startswith("  ")), names)
    assert names["program"].partitions == 2


def test_the_simulation_agrees_with_the_quantizer(qnn_pipeline):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 8)).eval()
    x = torch.randn(4, 3, 8, 8)
    coarse, fine = (
        qnn_pipeline.quantize(qnn_pipeline.prepare(model, x, precision=name), [x]) for name in ("8a8w", "16a8w")
    )
    simulation = Simulation(Origin.of_graph(coarse).quantized)

    def likeness(bits, other):
        return sqnr_db(simulation.run([(x,)], bits)[0][0], other.detach())

    assert likeness({}, coarse(x)[0]) > 55
    assert likeness({each: 16 for each in simulation.tensors if not each.is_weight}, fine(x)[0]) > 50
    assert likeness(dict.fromkeys(simulation.tensors), model(x)) > 100


def test_a_mismatch_that_ran_keeps_its_result(export_and_verify):
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(torch.tanh, torch.randn(64), check=Sqnr(90), no_diagnosis=True)
    assert caught.value.result.target == "emulator"  # a single op is always run
