"""Padding, resizing, and cutting into patches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import (
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QuantizeError,
    Sqnr,
)
from pytest_qnn.cases import cases, fault, given, randn, refusal, uniform
from tests.htp.shared import IMAGE, QUANTIZED, VOLUME, aten

GRID = uniform(-1, 1, 1, 5, 6, 2)
WINDOW = torch.hann_window(16)


def real_stft(x):
    return aten.stft.default(x, 16, window=WINDOW, return_complex=False)


@cases(main=given(randn(1, 8, 9), (6, 6), 2, stride=2))
def test_fold(case):
    case.verify(F.fold)


@cases(
    main=given(IMAGE, GRID, align_corners=False),
    align_corners=given(IMAGE, GRID, align_corners=True),
    border=given(IMAGE, uniform(-1.3, 1.3, 1, 5, 6, 2), padding_mode="border", align_corners=False),
    sampler_2d=given(IMAGE, GRID, 0, 0, False).of(torch.grid_sampler_2d),
)
@fault("sampler_2d", "grid-sampler-2d")
def test_grid_sample(case):
    case.verify(F.grid_sample)


@cases(
    main=given(VOLUME, uniform(-1, 1, 1, 3, 4, 5, 3), align_corners=False).checked(
        "8a8w",
        Sqnr(29, reason="32 dB, where the fake-quantized module has 33: 3 of 120 samples differ, by up to 9 steps"),
    )
)
@refusal("main", "incorrect Rank 5", precision="fp16")
def test_grid_sample_3d(case):
    case.verify(F.grid_sample)


@cases(
    main=given(IMAGE, scale_factor=2, mode="bicubic"),
    align_corners=given(IMAGE, (11, 13), mode="bicubic", align_corners=True),
    fractional_scale=given(IMAGE, scale_factor=1.7, mode="bicubic").at("8a8w", "fp16"),
)
@fault("fractional_scale", "bilinear-fractional-scale")
@fault("main", "bicubic-16-bits")
def test_interpolate_bicubic(case):
    case.verify(F.interpolate)


@cases(
    main=given(IMAGE, scale_factor=2, mode="bilinear"),
    align_corners=given(IMAGE, (11, 13), mode="bilinear", align_corners=True),
    downscale=given(IMAGE, (5, 3), mode="bilinear"),
    fractional_scale=given(IMAGE, scale_factor=1.7, mode="bilinear"),
    plain_overload=given(IMAGE, [16, 16], False).of(aten.upsample_bilinear2d.default),
    one_dim=given(randn(2, 3, 6), scale_factor=2, mode="linear"),
)
@fault("one_dim", "interpolate-linear", raises=QuantizeError, precision=QUANTIZED)
@fault("one_dim", "interpolate-linear", raises=OutputMismatch, precision="fp16")
@fault("fractional_scale", "bilinear-fractional-scale")
@fault("plain_overload", "upsample-bilinear-plain-overload", precision=QUANTIZED)
@fault("plain_overload", "upsample-bilinear-plain-overload", raises=NotDelegated, precision="fp16")
def test_interpolate_bilinear(case):
    case.verify(F.interpolate)


@cases(
    main=given(IMAGE, scale_factor=2),
    downscale=given(IMAGE, (4, 2)),
    fractional_scale=given(randn(1, 2, 5, 5), (7, 7)),
    plain_overload=given(IMAGE, [16, 16]).of(aten.upsample_nearest2d.default),
)
@fault("downscale fractional_scale", "nearest-uneven")
@fault("plain_overload", "upsample-nearest-plain-overload")
def test_interpolate_nearest(case):
    case.verify(F.interpolate)


@cases(
    main=given(IMAGE, (1, 2, 0, 1)),
    channels=given(IMAGE, (0, 0, 0, 0, 2, 1), value=-0.5),
    negative=given(IMAGE, (-1, 1)),
    value_outside_range=given(uniform(0, 1, 1, 2, 4, 4), (1, 1, 1, 1), value=4.5),
    at_the_ends=given(randn(2, 4, 3), (0, 2, 0, 1), value=1.0),
    without_a_value=given(IMAGE, [2, 2]).of(aten.constant_pad_nd.default),
    with_a_value=given(IMAGE, [2, 2], 0.5).of(aten.constant_pad_nd.default).at(*QUANTIZED),
    zeros_right_and_below=given(IMAGE, (0, 1, 0, 1)).at(*QUANTIZED),
)
@fault("zeros_right_and_below", "pad-right-and-below")
@fault("at_the_ends", "pad-right-and-below")
@fault("without_a_value with_a_value", "pad-without-a-value", raises=QuantizeError, precision=QUANTIZED)
@fault("without_a_value", "pad-without-a-value", raises=LoweringError, precision="fp16")
@fault("negative", "pad-negative", precision=QUANTIZED)
@fault("negative", "pad-negative", raises=LoweringError, precision="fp16")
@fault("value_outside_range", "pad-value-outside-range")
def test_pad_constant(case):
    case.verify(F.pad)


@cases(main=given(IMAGE, (1, 2, 2, 1), mode="reflect"))
def test_pad_reflect(case):
    case.verify(F.pad)


@cases(main=given(randn(1, 4, 9), padding=(2, 3)))
def test_reflection_pad1d(case):
    case.verify(nn.ReflectionPad1d)


@cases(main=given(IMAGE, padding=2), width_only=given(IMAGE, padding=(3, 1, 0, 0)))
def test_reflection_pad2d(case):
    case.verify(nn.ReflectionPad2d)


@cases(main=given(VOLUME, padding=1))
def test_reflection_pad3d(case):
    case.verify(nn.ReflectionPad3d)


@cases(
    main=given(randn(1, 64), n_fft=16, hop_length=8, center=False),
    centered=given(randn(1, 64), n_fft=16, hop_length=4),
    computed_window=given(randn(1, 64), n_fft=16, computed=True).at("fp16"),
    real_output=given(randn(1, 64)).of(real_stft).at("fp16"),
)
@fault("real_output", "stft-real-output")
@pytest.mark.filterwarnings("ignore:stft with return_complex=False")
@fault("computed_window", "stft-computed-window")
@refusal("main centered", "stayed in float", raises=QuantizeError, precision=QUANTIZED)
def test_stft(case):
    window = torch.hann_window(16)

    def stft(x, computed=False, **how):
        chosen = torch.hann_window(16) if computed else window
        return torch.view_as_real(torch.stft(x, window=chosen, return_complex=True, **how))

    case.verify(stft)


@cases(main=given(IMAGE, 2, stride=2))
def test_unfold(case):
    case.verify(F.unfold)
