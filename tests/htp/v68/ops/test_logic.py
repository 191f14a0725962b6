"""Comparisons, and ops on booleans and bits."""

import torch
import torch.nn.functional as F

from pytest_qnn.cases import Draw, among, bools, cases, fault, given, integers, randn, refusal, tensor, uniform
from tests.htp.shared import NO_SUCH_TYPES, X

# Both operands take every one of a few values, so that ties exist and survive quantization.
LEVELS = among([-2.0, -1.0, 0.0, 1.0, 3.0], 4, 10)
INTS = integers(-3, 3, 4, 10)
MASK = bools(4, 10)


@cases(
    main=given(among([True, False, False, False], 8, 3), 1),
    keepdim=given(among([True, False, False, False], 3, 8), 0, keepdim=True),
    negative_dim=given(among([True, False, False, False], 8, 3), -1),
    whole=given(among([True, False, False, False], 8, 3)),
    floats=given(tensor([[1.0, 0.0], [0.5, 0.0], [1.0, -1.0], [0.0, 0.0]]), 1).at("8a8w", "16a8w", "fp16"),
    int32=given(Draw(lambda: torch.tensor([[2, 0], [1, -1], [0, 0]]).int(), False), 1).at("fp16"),
)
@fault("floats int32", "any-of-numbers")
@fault("whole", "any-to-a-scalar")
def test_any(case):
    case.verify(torch.any)


@cases(main=given(MASK, MASK), broadcast=given(MASK, bools(10)), int32=given(INTS, INTS))
@refusal("int32", NO_SUCH_TYPES)
def test_bitwise_and(case):
    case.verify(torch.bitwise_and)


@cases(main=MASK)
@fault("main", "integer-negation")
def test_bitwise_not(case):
    case.verify(torch.bitwise_not)


@cases(main=given(MASK, MASK), int32=given(INTS, INTS))
@refusal("int32", NO_SUCH_TYPES)
def test_bitwise_or(case):
    case.verify(torch.bitwise_or)


@cases(main=given(MASK, MASK), int32=given(INTS, INTS))
@refusal("int32", NO_SUCH_TYPES)
def test_bitwise_xor(case):
    case.verify(torch.bitwise_xor)


@cases(main=given(LEVELS, LEVELS), int32=given(INTS, INTS), scalar=given(LEVELS, 0.0))
def test_eq(case):
    case.verify(torch.eq)


@cases(
    main=given(LEVELS, LEVELS),
    broadcast=given(LEVELS, among([-1.5, 0.5], 10)),
    int32=given(INTS, INTS),
    scalar=given(LEVELS, 0.5),
)
def test_ge(case):
    case.verify(torch.ge)


@cases(main=given(LEVELS, LEVELS), int32=given(INTS, 0), scalar=given(LEVELS, -0.5))
def test_gt(case):
    case.verify(torch.gt)


@cases(
    main=given(among([1.0, torch.inf, -2.0, -torch.inf], 4, 8)).at("fp16"),
    rank4=given(among([1.0, torch.inf, -2.0, -torch.inf], 1, 4, 8, 8)).at("fp16"),
    finite=given(randn(4, 8)).at("8a8w", "16a8w"),
)
@fault("main rank4 finite", "isinf", match="could not build")
def test_isinf(case):
    case.verify(torch.isinf)


@cases(main=given(among([1.0, torch.nan, -2.0], 4, 8)).at("fp16"))
def test_isnan(case):
    case.verify(torch.isnan)


@cases(main=given(LEVELS, LEVELS), int32=given(INTS, INTS), scalar=given(LEVELS, 0.5))
def test_le(case):
    case.verify(torch.le)


@cases(main=given(MASK, MASK), broadcast=given(bools(4, 1), bools(10)))
def test_logical_and(case):
    case.verify(torch.logical_and)


@cases(main=MASK, of_comparison=given(LEVELS).of(lambda x: torch.logical_not(x > 0.5)))
def test_logical_not(case):
    case.verify(torch.logical_not)


@cases(main=given(LEVELS, LEVELS), int32=given(INTS, INTS), scalar=given(LEVELS, 0.5))
def test_lt(case):
    case.verify(torch.lt)


@cases(
    main=given(randn(4, 10), MASK, -0.5),
    broadcast=given(X, bools(5), 0.0),
    value_outside_range=given(uniform(0, 1, 4, 10), MASK, -7.0),
)
def test_masked_fill(case):
    case.verify(torch.masked_fill)


@cases(main=given(LEVELS, LEVELS), int32=given(INTS, INTS), scalar=given(LEVELS, 0.0))
def test_ne(case):
    case.verify(torch.ne)


@cases(
    main=given(MASK, randn(4, 10), randn(4, 10)),
    broadcast=given(bools(5), X, randn(4, 1)),
    different_ranges=given(MASK, uniform(0, 1, 4, 10), randn(4, 10, scale=8)),
    int32=given(MASK, INTS, INTS),
    scalar=given(MASK, randn(4, 10), 0.25),
    rank5=given(bools(1, 4, 1, 1, 1), randn(2, 4, 4, 4, 4), 0.0),
    after_pool=given(bools(8, 8), randn(1, 4, 8, 8)).of(
        lambda mask, x: torch.where(mask, F.avg_pool2d(x, 3, 1, 1), 0.0)
    ),
)
@fault("after_pool", "mask-beside-convolution")
@fault("rank5", "where-rank-5")
def test_where(case):
    case.verify(torch.where)
