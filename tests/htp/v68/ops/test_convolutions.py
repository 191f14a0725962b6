"""Convolutions."""

import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import (
    ExecutionError,
    InputError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QuantizeError,
    Sqnr,
    Steps,
)
from tests.htp.cases import (
    IMAGE,
    VOLUME,
    X,
    among,
    bools,
    cases,
    distinct,
    fault,
    given,
    indices,
    integers,
    randn,
    ranks,
    refusal,
    tensor,
    uniform,
    weights,
)

CONV1D = given(randn(1, 4, 11), in_channels=4, out_channels=6, kernel_size=3)
CONV2D = given(IMAGE, in_channels=4, out_channels=6, kernel_size=3)
CONV3D = given(VOLUME, in_channels=2, out_channels=4, kernel_size=3)


def but(case, *inputs, **changes):
    return given(*(inputs or case.args), **case.kwargs | changes)


@cases(
    main=CONV1D,
    dilation=but(CONV1D, dilation=2, padding=2),
    groups=but(CONV1D, groups=2),
    stride=but(CONV1D, stride=2, padding=1),
    **weights(CONV1D),
)
def test_conv1d(case):
    case.verify(nn.Conv1d)


@cases(
    main=CONV2D,
    batch=but(CONV2D, randn(3, 4, 7, 9)),
    depthwise=but(CONV2D, out_channels=4, groups=4, padding=1),
    depth_multiplier=but(CONV2D, out_channels=8, groups=4),
    dilation=but(CONV2D, dilation=(2, 3), padding=2),
    groups=but(CONV2D, groups=2),
    no_bias=but(CONV2D, bias=False),
    padding_same=but(CONV2D, padding="same"),
    pointwise=but(CONV2D, kernel_size=1),
    reflect_padding=but(CONV2D, padding=1, padding_mode="reflect"),
    stride=but(CONV2D, kernel_size=(2, 3), stride=(2, 3), padding=(0, 1)),
    wide_dilation=but(CONV2D, randn(1, 2048, 2, 2), in_channels=2048, dilation=24, padding=24).at("fp16"),
    **weights(CONV2D),
)
def test_conv2d(case):
    case.verify(nn.Conv2d)


@cases(main=CONV3D, stride=but(CONV3D, stride=(1, 2, 2), padding=1), **weights(CONV3D))
def test_conv3d(case):
    case.verify(nn.Conv3d)


@cases(main=CONV1D, stride=but(CONV1D, stride=2, padding=1, output_padding=1), **weights(CONV1D))
def test_conv_transpose1d(case):
    case.verify(nn.ConvTranspose1d)


@cases(
    main=CONV2D,
    dilation=but(CONV2D, dilation=2),
    groups=but(CONV2D, groups=2),
    stride=but(CONV2D, stride=2, padding=1, output_padding=1),
    **weights(CONV2D),
)
def test_conv_transpose2d(case):
    case.verify(nn.ConvTranspose2d)


@cases(main=CONV3D, stride=but(CONV3D, stride=2, padding=1), **weights(CONV3D))
def test_conv_transpose3d(case):
    case.verify(nn.ConvTranspose3d)
