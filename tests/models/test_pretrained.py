"""Each model at fp16 and at a fitting quantized precision, calibrated on other inputs than the one verified."""

import pytest
import torch
import torch.nn.functional as F

from pytest_qnn import OutputMismatch, QuantizeError
from tests.models import zoo


def calibration(inputs):
    return torch.utils.data.DataLoader([inputs(number) for number in range(1, 9)], batch_size=None)


def verify(export_and_verify, load, **options):
    model, inputs = load()
    result = export_and_verify(model, inputs(0), **options or {"calibration": calibration(inputs)})
    assert (result.partitions, result.cpu_ops) == (1, ())
    assert all(layer.checked for layer in result.layers)
    print(result.accuracy, min((layer.sqnr_db or 200, layer.op, layer.module) for layer in result.layers))


def at(*precisions):
    return pytest.mark.parametrize("qnn_precision", precisions, indirect=True)


@at("16a8w")
def test_distilbert(export_and_verify, qnn_precision):
    model, inputs = zoo.distilbert()
    verify(export_and_verify, lambda: (model, inputs), more_inputs=map(inputs, range(1, 20)))


@at("fp16", "16a8w")
@pytest.mark.qnn_xfail(
    raises=QuantizeError,
    precision="16a8w",
    match="known fault: largest-bias-changes-sign",
    reason="a bias of 5.372 in encoder.layer.0.norm2 is stored as -5.372",
)
@pytest.mark.qnn_xfail(
    raises=OutputMismatch,
    precision="fp16",
    target="emulator",
    match="known fault: attention-large-scores",
    reason="three attentions stay under the 50 dB of a correct op; the first reaches 49.9 dB",
)
def test_dinov2(export_and_verify, qnn_precision):
    verify(export_and_verify, zoo.dinov2)


@at("fp16", "16a8w")
def test_gpt2_block(export_and_verify, qnn_precision):
    verify(export_and_verify, zoo.gpt2_block)


@at("fp16", "16a8w")
@pytest.mark.qnn_xfail(
    raises=OutputMismatch,
    precision="fp16",
    htp=">=v73",
    target="emulator",
    match="known fault: tanh-after-linear",
    reason="the pooler's tanh, fused into its linear, reaches 30 dB where a correct op reaches 37",
)
def test_minilm(export_and_verify, qnn_precision):
    verify(export_and_verify, zoo.minilm)


@at("fp16", "8a8w")
def test_resnet50(export_and_verify, qnn_precision):
    verify(export_and_verify, zoo.resnet50)


@at("8a8w")
def test_resnet50_with_a_wrong_resize_fails(export_and_verify, qnn_precision):
    model, inputs = zoo.resnet50()
    model.resnet.encoder.stages[1].register_forward_hook(lambda _, args, out: F.interpolate(out, size=(30, 30)))
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(model, inputs(0), calibration=calibration(inputs))
    print(caught.value)
    assert caught.value.culprit.op == "aten.upsample_nearest2d.vec"


@at("fp16", "16a8w")
@pytest.mark.qnn_xfail(
    raises=OutputMismatch,
    precision="fp16",
    target="emulator",
    match="culprit: aten.gelu.default in layers.0",
    reason="gelu-tail: the first block's GELU reaches 48 dB, where a correct op reaches 50",
)
def test_whisper_encoder(export_and_verify, qnn_precision):
    verify(export_and_verify, zoo.whisper_encoder)
