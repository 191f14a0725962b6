"""Convolutions."""

import torch.nn.functional as F
from torch import nn

from pytest_qnn import (
    LoweringError,
    OutputMismatch,
)
from pytest_qnn.cases import cases, fault, given, randn, refusal, weights
from tests.htp.shared import IMAGE, NO_SUCH_TYPES, VOLUME, needs_per_channel, needs_v73

CONV1D = given(randn(1, 4, 11), in_channels=4, out_channels=6, kernel_size=3)
CONV2D = given(IMAGE, in_channels=4, out_channels=6, kernel_size=3)
CONV3D = given(VOLUME, in_channels=2, out_channels=4, kernel_size=3)


class FaintChannel(nn.Conv2d):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.weight.data[2] *= 1e-3
        self.bias.data[2] = 1.0


class Narrowed(nn.Conv2d):
    def forward(self, x):
        return super().forward(x).narrow(-1, 1, 4)


class WeightNorm(nn.Conv2d):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        nn.utils.parametrizations.weight_norm(self)


def but(case, *inputs, **changes):
    return given(*(inputs or case.args), **case.kwargs | changes)


@cases(
    main=CONV1D,
    dilation=but(CONV1D, dilation=2, padding=2),
    padding_same_even=but(CONV1D, padding="same", kernel_size=2),
    groups=but(CONV1D, groups=2),
    stride=but(CONV1D, stride=2, padding=1),
    **weights(CONV1D),
)
@fault("per_channel", "conv-fp16a8w")
@fault("padding_same_even", "conv-same-padding-even-kernel", precision="fp16")
@fault("padding_same_even", "conv1d-padding-word")
@needs_v73("per_channel", "16a2w")
@needs_per_channel
def test_conv1d(case):
    case.verify(nn.Conv1d)


@cases(
    main=CONV2D,
    batch=but(CONV2D, randn(3, 4, 7, 9)),
    depthwise=but(CONV2D, out_channels=4, groups=4, padding=1),
    depth_multiplier=but(CONV2D, out_channels=8, groups=4),
    dilation=but(CONV2D, dilation=(2, 3), padding=2),
    faint_channel=but(CONV2D).of(FaintChannel).at("16a8w"),
    groups=but(CONV2D, groups=2),
    no_bias=but(CONV2D, bias=False),
    padding_same=but(CONV2D, padding="same"),
    padding_same_even=but(CONV2D, padding="same", kernel_size=4),
    pointwise=but(CONV2D, kernel_size=1),
    reflect_padding=but(CONV2D, padding=1, padding_mode="reflect"),
    stride=but(CONV2D, kernel_size=(2, 3), stride=(2, 3), padding=(0, 1)),
    wide_dilation=but(CONV2D, randn(1, 2048, 2, 2), in_channels=2048, dilation=24, padding=24).at("fp16"),
    without_bias=but(CONV2D, kernel_size=1, bias=False).at("fp16a8w"),
    replicate_padding=but(CONV2D, padding=1, padding_mode="replicate"),
    weight_as_input=given(IMAGE, randn(6, 4, 3, 3)).of(F.conv2d).at("fp16"),
    narrowed=but(CONV2D).of(Narrowed),
    weight_norm=but(CONV2D).of(WeightNorm),
    **weights(CONV2D),
)
@fault("narrowed", "narrow-negative-dim")
@fault("weight_norm", "weight-computed", precision="fp16")
@fault("replicate_padding", "pad-replicate")
@fault("weight_as_input", "weight-as-input")
@fault("per_channel", "conv-fp16a8w")
@fault("faint_channel", "bias-beyond-int32")
@fault("padding_same_even", "conv-same-padding-even-kernel")
@fault("wide_dilation", "conv-wide-dilation")
@needs_v73("per_channel", "16a2w")
@needs_per_channel
def test_conv2d(case):
    case.verify(nn.Conv2d)


@cases(
    main=CONV3D,
    stride=but(CONV3D, stride=(1, 2, 2), padding=1),
    padding_valid=but(CONV3D, padding="valid"),
    **weights(CONV3D),
)
@fault("padding_valid", "conv1d-padding-word")
@fault("padding_valid", "conv3d-padding-word")
@fault("per_channel", "conv-fp16a8w")
@fault("per_channel per_tensor", "conv3d-few-bits", precision=("8a4w", "16a4w"), match="could not build")
@fault("per_channel", "conv3d-few-bits", precision="16a2w", match="could not build")
@needs_per_channel
def test_conv3d(case):
    case.verify(nn.Conv3d)


@cases(
    main=CONV1D,
    stride=but(CONV1D, stride=2, padding=1, output_padding=1),
    added_edge=but(
        CONV1D,
        randn(1, 2, 4),
        in_channels=2,
        out_channels=4,
        kernel_size=4,
        stride=3,
        padding=1,
        output_padding=2,
        groups=2,
        dilation=4,
    ),
    **weights(CONV1D),
)
@fault("added_edge", "conv-transpose-added-edge", raises=OutputMismatch)
@refusal(
    "per_channel", "does not support per-tensor", raises=LoweringError, precision="16a2w"
)  # it is never per channel
@refusal("per_channel", NO_SUCH_TYPES, precision="fp16a8w")
@needs_per_channel
def test_conv_transpose1d(case):
    case.verify(nn.ConvTranspose1d)


@cases(
    main=CONV2D,
    dilation=but(CONV2D, dilation=2),
    groups=but(CONV2D, groups=2),
    stride=but(CONV2D, stride=2, padding=1, output_padding=1),
    depthwise=but(CONV2D, out_channels=4, groups=4, stride=2, padding=1, output_padding=1),
    **weights(CONV2D),
)
@fault("depthwise", "conv-transpose-depthwise")
@fault("depthwise", "conv-transpose-output-padding")
@fault("per_channel", "conv-fp16a8w")
@fault("groups", "conv-transpose-groups", precision="16a8w")
@needs_per_channel
def test_conv_transpose2d(case):
    case.verify(nn.ConvTranspose2d)


@cases(
    main=CONV3D,
    stride=but(CONV3D, stride=2, padding=1),
    output_padding=but(CONV3D, kernel_size=2, stride=2, output_padding=1),
    **weights(CONV3D),
)
@fault("output_padding", "conv-transpose-added-edge", raises=OutputMismatch)
@fault("per_channel", "conv-fp16a8w")
@fault("per_channel per_tensor", "conv-transpose3d-few-bits", precision=("8a4w", "16a4w"), match="could not build")
@fault("per_channel", "conv-transpose3d-few-bits", precision="16a2w", match="could not build")
@needs_per_channel
def test_conv_transpose3d(case):
    case.verify(nn.ConvTranspose3d)
