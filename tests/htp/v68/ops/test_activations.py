"""Activations."""

import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn.cases import among, bools, cases, fault, given, randn, ranks, refusal, uniform
from tests.htp.shared import IMAGE, QUANTIZED, X

WIDE = randn(2, 3, 4, 5, scale=3)


class Pooler(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(384, 384), nn.Tanh())


@cases(main=WIDE, alpha=given(WIDE, alpha=0.3))
def test_elu(case):
    case.verify(F.elu)


@cases(
    main=WIDE,
    tanh=given(WIDE, approximate="tanh"),
    tail=given(randn(16, 64, scale=0.7, shift=-4)).at("16a8w", "fp16"),
    **ranks(randn, 5),
)
@fault("tail", "gelu-tail")
@refusal("rank5", "incorrect Rank 5", precision=QUANTIZED)
def test_gelu(case):
    case.verify(F.gelu)


@cases(main=randn(2, 3, 8), dim1=given(IMAGE, dim=1))
def test_glu(case):
    case.verify(F.glu)


@cases(main=WIDE, **ranks(randn, 1))
def test_hardsigmoid(case):
    case.verify(F.hardsigmoid)


@cases(main=WIDE, **ranks(randn, 5))
@refusal("rank5", "incorrect Rank 5")
def test_hardswish(case):
    case.verify(F.hardswish)


@cases(main=WIDE, asymmetric=given(WIDE, -0.25, 2.0))
def test_hardtanh(case):
    case.verify(F.hardtanh)


@cases(main=given(WIDE, 0.2), default_slope=WIDE, rank2=given(randn(5, 7), 0.2))
def test_leaky_relu(case):
    case.verify(F.leaky_relu)


@cases(main=given(X, -1), dim1=given(X, 1))
def test_log_softmax(case):
    case.verify(torch.log_softmax)


@cases(main=given(IMAGE, num_parameters=4), shared_slope=IMAGE, rank2=given(randn(5, 7), num_parameters=7))
@fault("main", "prelu-per-channel")
def test_prelu(case):
    case.verify(nn.PReLU)


@cases(main=X, always_zero=given(uniform(-3, -0.1, 4, 8)), **ranks(randn, 1, 2, 3, 5))
@fault("always_zero", "relu-always-zero")
def test_relu(case):
    case.verify(torch.relu)


@cases(main=randn(2, 3, 4, 5, scale=5))
@fault("main", "relu6-function")
def test_relu6(case):
    case.verify(F.relu6)


@cases(main=WIDE, saturated=randn(4, 16, scale=10), tail=given(uniform(-10, -6, 4, 16)).at("fp16"), **ranks(randn, 5))
@fault("tail", "sigmoid-tail")
def test_sigmoid(case):
    case.verify(torch.sigmoid)


@cases(main=WIDE, tail=given(uniform(-10, -6, 4, 16)).at("16a8w"), **ranks(randn, 1))
@fault("tail", "sigmoid-tail")
def test_silu(case):
    case.verify(F.silu)


@cases(
    main=given(X, -1),
    dim0=given(X, 0),
    dim1=given(X, 1),
    long_rows=given(randn(4, 1000, scale=0.3), -1),
    rank1=given(randn(9), 0),
    rank5=given(randn(2, 1, 3, 5, 3), -2),
    rank0=given(randn(), 0).at("fp16"),
    small_scores=given(randn(4, 17, 17, scale=0.01), -1).at("16a8w"),
    masked=given(randn(4, 16), bools(4, 16)).of(lambda x, m: x.masked_fill(m, -3.4e38).softmax(-1)),
)
@fault("small_scores", "softmax-small-scores")
@fault("masked", "mask-fill")
@fault("rank0", "dim-of-a-scalar")
@fault("long_rows", "softmax-long-rows")
@refusal("dim0 rank5", "Softmax only supports channel axis")
def test_softmax(case):
    case.verify(torch.softmax)


@cases(
    main=X,
    after_linear=given(randn(1, 384, scale=0.1)).of(Pooler),
    small=randn(4, 16, scale=0.1),
    plus_one=given(randn(1, 16, 3072)).of(lambda x: torch.tanh(x * 0.8) + 1).at("8a8w", "16a8w"),
    **ranks(randn, 5),
    tiny=given(randn(4, 64, scale=4e-5)).at("16a8w"),
)
@fault("tiny", "tanh-of-small-values")
@fault("plus_one", "tanh-rescaled")
@fault("after_linear", "tanh-after-linear")
@refusal("rank5", "incorrect Rank 5")
def test_tanh(case):
    case.verify(torch.tanh)


@cases(
    main=given(among([-2.0, -0.5, 0.2, 0.9, 1.5], 4, 8), 0.5, -1.0),
    value_outside_range=given(among([0.1, 0.3, 0.7, 1.0], 4, 8), 0.5, 6.0),
)
def test_threshold(case):
    case.verify(F.threshold)
