"""What each argument of export_and_verify does."""

import pytest
import torch
from torch import nn

import pytest_qnn
from pytest_qnn import (
    Close,
    Cosine,
    InputError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QuantizeError,
    Sqnr,
    Steps,
    UnsupportedPrecision,
)
from tests.helpers import conv_relu, image, needs_qnn, on_sm8750_emulator

pytestmark = [needs_qnn, on_sm8750_emulator]


def test_result(export_and_verify):
    model, inputs = conv_relu(), image()
    result = export_and_verify(model, inputs)
    assert (result.soc, result.precision, result.target) == ("SM8750", "8a8w", "emulator")
    assert (result.partitions, result.cpu_ops, result.profile) == (1, (), None)
    assert result.ops == ("aten.conv2d.default", "aten.relu.default")
    assert 25 < result.accuracy.sqnr_db < 60
    assert result.accuracy.max_error == pytest.approx((result.outputs[0] - model(*inputs)).abs().max().item())


def test_per_channel_weights_keep_a_small_channel(export_and_verify):
    model, inputs = nn.Linear(16, 2, bias=False), (torch.randn(32, 16),)
    model.weight.data[1] /= 1000
    errors = [
        (export_and_verify(model, inputs, precision="16a8w", per_channel=each).outputs[0] - model(*inputs))[:, 1]
        .abs()
        .max()
        for each in (True, False)
    ]
    assert errors[0] < errors[1] / 5


def test_every_calibration_batch_counts(export_and_verify):
    x = torch.linspace(-4, 4, 64)
    assert export_and_verify(torch.neg, (x,), calibration=iter([x / 10, x])).accuracy.sqnr_db > 40
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(torch.neg, (x,), calibration=[x / 10])
    assert caught.value.blame == "quantization"


def test_custom_quantizer(export_and_verify):
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype

    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(QuantDtype.use_16a8w)
    result = export_and_verify(conv_relu(), image(), quantizer=quantizer, precision="16a8w")
    assert result.program.achieved_precision == "16a8w"
    with pytest.raises(QuantizeError, match="not quantized to 8a8w: its activations have 16 bits"):
        export_and_verify(conv_relu(), image(), quantizer=quantizer)
    with pytest.raises(QuantizeError, match="not quantized to 16a16w: its weights have 8 bits"):
        export_and_verify(conv_relu(), image(), quantizer=quantizer, precision="16a16w")


def test_a_quantizer_that_does_nothing_is_caught(export_and_verify):
    with pytest.raises(QuantizeError, match=r"aten\.relu\.default stayed in float"):
        export_and_verify(
            torch.relu, image(), quantizer=lambda ours: ours.add_discard_ops([torch.ops.aten.relu.default])
        )


def test_fp16a8w_needs_a_weight(export_and_verify):
    with pytest.raises(QuantizeError, match="no convolution or linear weight"):
        export_and_verify(torch.relu, image(), precision="fp16a8w")


def test_block_size_must_divide_the_channels(export_and_verify):
    with pytest.raises(InputError, match="24 input channels"):
        export_and_verify(nn.Linear(24, 8), (torch.randn(2, 24),), precision="16a4w_block")


def test_not_delegated_lists_each_op_with_the_compilers_reason(export_and_verify):
    def module(x, y):
        return x.flip(0), torch.erf(y).relu()

    inputs = (torch.randn(2, 2, 2, 2, 2, 2), torch.randn(4))
    with pytest.raises(NotDelegated) as caught:
        export_and_verify(module, inputs, precision="fp16")
    assert "incorrect Rank 6" in caught.value.ops["aten.flip.default"]
    assert "No node visitor" in caught.value.ops["aten.erf.default"]
    result = export_and_verify(module, inputs, precision="fp16", allow_cpu={"aten.flip", torch.ops.aten.erf.default})
    assert result.cpu_ops == ("aten.erf.default", "aten.flip.default")


def test_a_graph_with_nothing_to_delegate_does_not_pass(export_and_verify):
    with pytest.raises(NotDelegated, match="nothing was left to run on HTP"):
        export_and_verify(torch.clone, image(), precision="fp16")


def test_options_reach_the_compiler(export_and_verify):
    result = export_and_verify(conv_relu(), image(), compiler_options={"online_prepare": True})
    assert result.program.pte != export_and_verify(conv_relu(), image()).program.pte
    with pytest.raises(LoweringError, match="online_prepare"):
        export_and_verify(torch.relu, image(), compiler_options={"online_prepare": True, "use_multi_contexts": True})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param({"compiler_options": {"use_dlcb": True}}, "Did you mean use_dlbc", id="compiler"),
        pytest.param({"lowering_options": {"skip_node_ops": 1}}, "Did you mean skip_node_op_set", id="lowering"),
        pytest.param({"precision": "8a8"}, "Did you mean 8a8w", id="precision"),
        pytest.param({"check": 0.1}, "check must be", id="check"),
        pytest.param({"check": Close(rtol=1, atol=0.1)}, "zeros would pass", id="loose_close"),
        pytest.param({"check": Steps(255)}, "zeros would pass", id="loose_steps"),
        pytest.param({"check": Steps(2), "precision": "fp16"}, "needs a quantized output", id="steps_of_float"),
        pytest.param({"dynamic_shapes": {"y": None}}, "no argument y", id="dynamic_shapes"),
        pytest.param({"kwargs": torch.ones(4)}, "several inputs in one tuple", id="tuple_forgotten"),
        pytest.param({"more_inputs": torch.ones(4)}, r"pass \[inputs\]", id="more_inputs"),
        pytest.param({"calibration": [{"y": torch.ones(4)}]}, "give positional inputs as a tuple", id="batch_keys"),
        pytest.param({"timeuot": 3}, "Did you mean timeout", id="setting"),
    ],
)
def test_bad_arguments(export_and_verify, arguments, message):
    with pytest.raises(InputError, match=message):
        export_and_verify(lambda x: x.relu(), image(), **arguments)


@pytest.mark.parametrize(
    ("tight", "figure"),
    [(Sqnr(70), " dB"), (Cosine(0.9999999), "cosine similarity"), (Close(atol=1e-6), "largest error")],
)
def test_a_check_that_fails_says_what_was_reached(export_and_verify, tight, figure):
    with pytest.raises(OutputMismatch, match=f"\nmeasured: .*{figure}") as caught:
        export_and_verify(conv_relu(), image(), check=tight, no_diagnosis=True)
    assert caught.value.blame == "quantization"


def test_without_pytest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = pytest_qnn.export_and_verify(torch.relu, image(), soc="v73", precision="16a8w")
    assert (result.soc, result.soc.htp, result.target) == ("SM8550", 73, "emulator")
    with pytest.raises(UnsupportedPrecision, match="no fp16"):
        pytest_qnn.export_and_verify(torch.relu, image(), soc="SM8350", precision="fp16")
    with pytest.raises(TypeError, match="soc"):
        pytest_qnn.export_and_verify(torch.relu, image())
    assert not list(tmp_path.iterdir())
