"""Elementwise functions of one operand."""

import torch

from pytest_qnn import (
    Sqnr,
)
from pytest_qnn.cases import (
    among,
    cases,
    fault,
    given,
    integers,
    randn,
    ranks,
    refusal,
    tensor,
    uniform,
)
from tests.htp.shared import NO_SUCH_TYPES, X

POSITIVE = uniform(0.25, 4, 2, 3, 4, 5)
UNIT = uniform(-0.9, 0.9, 2, 3, 4, 5)
EDGES = given(tensor([-1.0, -0.5, 0.0, 0.5, 1.0])).at("16a8w")
# Away from whole numbers and halves, where rounding an input would change the answer.
FRACTIONS = among([-3.7, -2.3, -0.7, -0.3, 0.3, 0.7, 1.3, 2.7], 4, 8)


@cases(main=X, int32=integers(-99, 99, 4, 7), **ranks())
def test_abs(case):
    case.verify(torch.abs)


@cases(main=UNIT, edges=EDGES)
@fault("edges", "asin-at-the-edge")
@refusal("main", NO_SUCH_TYPES, precision="fp16")
def test_acos(case):
    case.verify(torch.acos)


@cases(main=uniform(1.25, 4, 2, 3, 4, 5))
@fault("main", "log-of-small-values")
def test_acosh(case):
    case.verify(torch.acosh)


@cases(main=UNIT, edges=EDGES)
@fault("edges", "asin-at-the-edge")
@refusal("main", NO_SUCH_TYPES, precision="fp16")
def test_asin(case):
    case.verify(torch.asin)


@cases(
    main=uniform(-2, 2, 2, 3, 4, 5),
    negative=given(uniform(-10, -1, 4, 16)).at("fp16"),
    many_negative=given(tensor(torch.linspace(-10, -1, 2000).tolist())).at("8a8w"),
)
@fault("negative many_negative", "asinh-negative")
@fault("main", "log-of-small-values")
def test_asinh(case):
    case.verify(torch.asinh)


@cases(main=X, wide=randn(4, 16, scale=5))
def test_atan(case):
    case.verify(torch.atan)


@cases(main=UNIT)
def test_atanh(case):
    case.verify(torch.atanh)


@cases(main=FRACTIONS)
def test_ceil(case):
    case.verify(torch.ceil)


@cases(
    main=given(X, -0.5, 1.0),
    bounds_outside_range=given(UNIT, -5.0, 5.0),
    int32=given(integers(-9, 9, 4, 7), -2, 3),
    max_only=given(X, max=0.25),
    min_only=given(X, min=-0.25),
)
def test_clamp(case):
    case.verify(torch.clamp)


@cases(main=given(X, 0.5))
def test_clamp_max(case):
    case.verify(torch.clamp_max)


@cases(main=given(X, -0.5))
def test_clamp_min(case):
    case.verify(torch.clamp_min)


@cases(
    main=X,
    large_angles=given(uniform(0, 500, 4, 16)).at("fp16"),
    several_periods=given(uniform(-10, 10, 4, 16))
    .checked("8a8w", Sqnr(30, reason="33 dB: HTP rounds one input the other way, and an input step is 10 output steps"))
    .checked("fp16", Sqnr(48, reason="51 dB with errors up to 0.01: near 10, fp16 itself has steps of 0.008")),
)
@fault("large_angles", "cos-large-angle")
def test_cos(case):
    case.verify(torch.cos)


@cases(main=uniform(-2, 2, 2, 3, 4, 5))
def test_cosh(case):
    case.verify(torch.cosh)


@cases(main=UNIT, negative=uniform(-8, 0, 4, 16), **ranks(randn, 5))
def test_exp(case):
    case.verify(torch.exp)


@cases(main=UNIT, special=given(UNIT).of(torch.special.expm1))
def test_expm1(case):
    case.verify(torch.expm1)


@cases(main=FRACTIONS)
def test_floor(case):
    case.verify(torch.floor)


@cases(main=POSITIVE, below_one=uniform(0.05, 0.95, 4, 16), large=uniform(10, 200, 4, 16))
@fault("main below_one", "log-of-small-values")
def test_log(case):
    case.verify(torch.log)


@cases(main=POSITIVE)
@fault("main", "log-of-small-values")
def test_log10(case):
    case.verify(torch.log10)


@cases(main=POSITIVE)
@fault("main", "log-of-small-values")
def test_log1p(case):
    case.verify(torch.log1p)


@cases(main=POSITIVE)
@fault("main", "log-of-small-values")
def test_log2(case):
    case.verify(torch.log2)


@cases(main=X, int32=integers(-99, 99, 4, 7), **ranks(randn, 1))
@fault("int32", "integer-negation")
def test_neg(case):
    case.verify(torch.neg)


@cases(main=POSITIVE, negative=uniform(-4, -0.5, 4, 16))
def test_reciprocal(case):
    case.verify(torch.reciprocal)


@cases(main=FRACTIONS, halves=given(tensor([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5])).at("fp16"))
def test_round(case):
    case.verify(torch.round)


@cases(main=POSITIVE, large=uniform(50, 900, 4, 16))
def test_rsqrt(case):
    case.verify(torch.rsqrt)


@cases(main=among([-2.0, -0.5, 0.0, 0.5, 3.0], 4, 8))
def test_sign(case):
    case.verify(torch.sign)


@cases(main=X, several_periods=uniform(-10, 10, 4, 16), many_values=given(uniform(-10, 10, 40, 40)).at("8a8w"))
@fault("many_values", "input-rounded-the-other-way")
def test_sin(case):
    case.verify(torch.sin)


@cases(main=uniform(-2, 2, 2, 3, 4, 5))
def test_sinh(case):
    case.verify(torch.sinh)


@cases(main=POSITIVE, large=uniform(50, 900, 4, 16))
def test_sqrt(case):
    case.verify(torch.sqrt)


@cases(main=X)
def test_square(case):
    case.verify(torch.square)


@cases(
    main=UNIT,
    second_period=given(uniform(2.2, 4, 4, 16)).checked(
        "fp16", Sqnr(46, reason="49 dB: fp16 has steps of 0.002 here, and the slope is up to 3")
    ),
    near_a_pole=given(tensor([-7.8984375, -4.59375, 0.5, 4.59375, 7.8984375])).at("fp16"),
    at_a_pole=given(tensor([-7.8984375, -4.59375, 0.5, 4.59375, 7.8984375, 7.8544])).at("16a8w"),
)
@fault("near_a_pole at_a_pole", "tan-near-a-pole")
def test_tan(case):
    case.verify(torch.tan)


@cases(main=FRACTIONS)
def test_trunc(case):
    case.verify(torch.trunc)
