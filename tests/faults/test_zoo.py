"""A few of the zoo's architectures. `python -m benchmarks.zoo` tests them all."""

import pytest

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
