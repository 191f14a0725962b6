"""What the precision loses is named, at the op where it starts, even if the outputs clear their floor."""

import pytest
import torch
from torch import nn

from pytest_qnn import OutputMismatch, Sqnr
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


def blamed(export_and_verify, text, *case, **options):
    with pytest.raises(OutputMismatch, match=text) as caught:
        export_and_verify(*case, **options)
    assert caught.value.blame == "quantization"
    return caught.value


def test_a_dropped_write(export_and_verify):
    def scale_one_column(x):
        y = x * 2
        y[:, 3].mul_(0.5)
        return y

    x = torch.randn(8, 64)
    assert blamed(export_and_verify, "drops this assignment", scale_one_column, x).culprit.op == "aten.mul_.Tensor"
    assert "drops this assignment" in export_and_verify(scale_one_column, x, check=Sqnr(15)).notes[0]


@pytest.mark.parametrize("bias", [0.3, -0.3])
def test_a_bias_beyond_int32_fails_unless_its_channel_is_silent_anyway(export_and_verify, bias):
    model, x = nn.Sequential(nn.Linear(16, 512), nn.ReLU()), torch.rand(4, 16)
    model[0].weight.data[7] *= 1e-3
    model[0].bias.data[7] = bias
    if bias < 0:
        assert export_and_verify(model, x, precision="16a8w").notes == ()
    else:
        error = blamed(export_and_verify, "the bias of channel 7 overflows int32", model, x, precision="16a8w")
        assert "try: per_channel=False" in error.message


def test_an_input_that_no_longer_matters(export_and_verify):
    loud, faint = torch.rand(8, 16) + 20, torch.rand(8, 16) * 2
    text = r"no longer depends on inputs\[1\]"
    blamed(export_and_verify, text, torch.add, (loud, faint), calibration=[(loud + 2, faint * 0)])


def normalized(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-12)


@pytest.mark.parametrize(("size", "text"), [(900, "fp16 overflow"), (1e-4, "fp16 underflow")])
def test_one_row_beyond_fp16(export_and_verify, size, text):
    x = torch.randn(4, 64)
    x[1] *= size
    assert blamed(export_and_verify, text, normalized, x, precision="fp16").culprit.op == "aten.square.default"


def attention(scores, keep, masked=-1e9):
    return (scores + (1 - keep) * masked).softmax(-1)


def test_a_mask_that_takes_the_whole_range_and_does_no_harm_at_fp16(export_and_verify):
    inputs = torch.randn(1, 8, 8), (torch.arange(8) < 5).float()
    error = blamed(export_and_verify, "a mask of .* whole range", attention, inputs, precision="16a8w")
    assert error.culprit.op == "aten.mul.Tensor"
    assert export_and_verify(attention, (*inputs, -50), precision="16a8w").notes == ()
    assert (
        export_and_verify(lambda s, keep: s.masked_fill(keep == 0, -1e9).softmax(-1), inputs, precision="fp16").notes
        == ()
    )


def test_a_lost_channel_that_costs_less_than_rounding_is_a_note(export_and_verify):
    model = nn.Sequential(nn.Linear(16, 8), nn.Linear(8, 4))
    model[0].weight.data[7] *= 1e-4
    model[0].bias.data[7] = 0.5
    model[1].weight.data[:, 7] *= 1e-3
    assert "the bias of channel 7" in export_and_verify(model, torch.rand(4, 16), precision="16a8w").notes[0]
