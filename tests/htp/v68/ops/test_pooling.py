"""Pooling."""

import torch.nn.functional as F
from torch import nn

from pytest_qnn.cases import cases, fault, given, randn, refusal, uniform
from tests.htp.shared import IMAGE, QUANTIZED, VOLUME

SEQUENCE = randn(1, 4, 12)


@cases(main=given(SEQUENCE, 4), layer=given(SEQUENCE, output_size=1).of(nn.AdaptiveAvgPool1d))
@fault("layer", "adaptive-avg-pool1d-layer")
def test_adaptive_avg_pool1d(case):
    case.verify(F.adaptive_avg_pool1d)


@cases(
    main=given(IMAGE, (2, 4)),
    overlapping_windows=given(IMAGE, 3),
    to_one=given(randn(1, 16, 7, 7), 1),
    # At fp16 it reads wild memory, and ends differently from run to run.
    after_pad=given(uniform(0, 2, 1, 8, 8, 8))
    .of(lambda x: F.adaptive_avg_pool2d(F.pad(x, (1, 1, 1, 1)), 1))
    .at(*QUANTIZED),
)
@fault("after_pad", "pad-before-global-pool")
@refusal("overlapping_windows", "Height or Width is not suitable")
def test_adaptive_avg_pool2d(case):
    case.verify(F.adaptive_avg_pool2d)


@cases(main=given(VOLUME, (2, 3, 3)))
def test_adaptive_avg_pool3d(case):
    case.verify(F.adaptive_avg_pool3d)


@cases(main=given(IMAGE, (2, 4)), overlapping_windows=given(IMAGE, 3))
@fault("overlapping_windows", "adaptive-max-pool-uneven")
def test_adaptive_max_pool2d(case):
    case.verify(F.adaptive_max_pool2d)


@cases(
    main=given(SEQUENCE, 2),
    padding=given(SEQUENCE, 3, 2, 1),
    ceil_mode=given(randn(1, 2, 9), 7, 3, ceil_mode=True).at("fp16"),
    padding_without_stride=given(SEQUENCE, 3, 1, 1),
)
@fault("padding_without_stride", "avg-pool-padding-one-row")
@fault("ceil_mode", "avg-pool-ceil-mode")
def test_avg_pool1d(case):
    case.verify(F.avg_pool1d)


@cases(
    main=given(IMAGE, 2),
    ceil_mode=given(randn(1, 2, 8, 8), 3, 2, 1, ceil_mode=True),
    divisor=given(IMAGE, 2, divisor_override=3),
    padding=given(IMAGE, 3, 2, 1),
    padding_not_counted=given(IMAGE, 3, 1, 1, count_include_pad=False),
    padding_without_overlap=given(IMAGE, 3, 3, 1),
)
@fault("padding_without_overlap", "avg-pool-padding-without-overlap")
@fault("ceil_mode", "avg-pool-ceil-mode")
@refusal("divisor", "Not support divisor_override")
def test_avg_pool2d(case):
    case.verify(F.avg_pool2d)


@cases(
    main=given(VOLUME, 2, 2),
    default_stride=given(VOLUME, 2),
    padding=given(VOLUME, 3, 2, 1),
    divisor=given(VOLUME, 2, 2, divisor_override=3),
)
@fault("divisor", "avg-pool3d-divisor")
@fault("default_stride", "pool-without-stride", match="IndexError")
@fault("padding", "avg-pool3d-padding")
def test_avg_pool3d(case):
    case.verify(F.avg_pool3d)


@cases(
    main=given(IMAGE, 2, 2),
    ceil_mode=given(IMAGE, 3, 2, ceil_mode=True),
    default_stride=given(IMAGE, 2),
    dilation=given(IMAGE, 2, 1, dilation=2),
    padding_of_negatives=given(uniform(-3, -1, 1, 4, 8, 8), 3, 2, 1),
    rectangular=given(randn(2, 3, 7, 9), (2, 3), (1, 2)),
    even_kernel=given(IMAGE, 2, 2, 1),
    no_batch=given(randn(4, 8, 8), 3, 2, 1),
    one_dim=given(SEQUENCE, 2, 2).of(F.max_pool1d),
)
@fault("even_kernel", "max-pool-padding-even-kernel")
@fault("no_batch", "padding-without-a-batch")
@fault("one_dim", "one-dim-stays-float")
@fault("default_stride", "pool-without-stride", match="IndexError")
@refusal("dilation", "Not support dilation")
def test_max_pool2d(case):
    case.verify(F.max_pool2d)


@cases(main=given(VOLUME, 2), padding=given(VOLUME, 3, 2, 1))
@fault("main padding", "max-pool3d-fp16")
def test_max_pool3d(case):
    case.verify(F.max_pool3d)
