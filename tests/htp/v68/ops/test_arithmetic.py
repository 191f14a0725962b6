"""Elementwise arithmetic on two operands."""

import pytest
import torch

from pytest_qnn import NotDelegated, OutputMismatch
from pytest_qnn.cases import among, bools, cases, constant, fault, given, indices, integers, randn, tensor, uniform
from tests.htp.shared import QUANTIZED, X

DIVISOR = uniform(0.5, 2, 2, 3, 4, 5)
# No quotient is near a whole number, where rounding an operand would change the answer.
DIVIDENDS, DIVISORS = among([-7.0, -4.6, -1.0, 0.9, 3.1, 5.0, 6.9], 4, 7), among([-2.0, 2.0], 4, 7)
WHOLE = (integers(-20, 20, 4, 7), among([-3, 2, 5], 4, 7))


@cases(
    main=given(X, X),
    alpha=given(X, X, alpha=-2.5),
    broadcast=given(randn(2, 1, 4, 1), randn(3, 1, 5)),
    different_ranges=given(randn(4, 8, scale=30), randn(4, 8, scale=0.5)),
    int32=given(integers(-99, 99, 4, 7), integers(-99, 99, 4, 7)),
    int64=given(indices(99, 4, 7), indices(99, 7)),
    rank5=given(randn(2, 1, 3, 5, 3), randn(3)),
    scalar=given(X, 1.5),
    zero_dim=given(X, tensor(0.75)),
)
def test_add(case):
    case.verify(torch.add)


@cases(
    main=given(X, X, X, value=0.5),
    addcdiv=given(X, X, DIVISOR).of(torch.addcdiv),
    addmv=given(randn(16), randn(16, 8), randn(8)).of(torch.addmv),
    addr=given(randn(4, 8), randn(4), randn(8), beta=2).of(torch.addr),
    lerp=given(X, X, uniform(0, 1, 5)).of(torch.lerp),
)
@fault("main addcdiv addmv addr lerp", "compound-arithmetic", precision=QUANTIZED)
@fault("addmv lerp", "compound-arithmetic", precision="fp16", raises=NotDelegated)
def test_addcmul(case):
    case.verify(torch.addcmul)


@cases(
    main=given(among([-2.0, -0.7, 0.4, 1.5], 4, 8), among([-1.8, -0.6, 0.5, 2.0], 4, 8)),
    right_half_plane=given(X, DIVISOR),
)
def test_atan2(case):
    case.verify(torch.atan2)


@cases(
    main=given(X, DIVISOR),
    broadcast=given(X, uniform(0.5, 2, 3, 1, 1)),
    negative_divisor=given(X, uniform(-2, -0.5, 5)),
    scalar=given(X, 3.0),
    tiny_divisor=given(tensor([-0.005, -3.0, 1.0, 3.0]), tensor([0.005, 3.0, 1.0, 3.0])).at("8a8w", "16a8w"),
)
@fault("tiny_divisor", "division-of-zeros")
def test_div(case):
    case.verify(torch.div)


@cases(main=given(DIVIDENDS, DIVISORS, rounding_mode="floor"), scalar=given(DIVIDENDS, 2.0, rounding_mode="floor"))
def test_div_floor(case):
    case.verify(torch.div)


@cases(main=given(DIVIDENDS, DIVISORS, rounding_mode="trunc"), scalar=given(DIVIDENDS, 2.0, rounding_mode="trunc"))
def test_div_trunc(case):
    case.verify(torch.div)


@cases(
    main=given(DIVIDENDS, DIVISORS),
    integers=given(*WHOLE),
    scalar=given(DIVIDENDS, 2.0),
    by_a_number=given(indices(900, 4, 8), 8).at("fp16"),
    large=given(indices(60000, 4, 64), constant(torch.tensor([7]))),
)
@fault("by_a_number", "floor-divide-by-a-number")
@fault("large", "floor-divide-large-integers")
@fault("integers", "floor-divide-mixed-integers")
def test_floor_divide(case):
    case.verify(torch.floor_divide)


@cases(
    main=given(X, X), broadcast=given(X, randn(5)), different_ranges=given(uniform(0, 1, 4, 8), randn(4, 8, scale=4))
)
def test_maximum(case):
    case.verify(torch.maximum)


@cases(main=given(X, X), different_ranges=given(uniform(0, 1, 4, 8), randn(4, 8, scale=4)))
def test_minimum(case):
    case.verify(torch.minimum)


@cases(
    main=given(X, X),
    broadcast=given(randn(3, 1, 5), randn(4, 1)),
    by_mask=given(X, bools(4, 5)),
    scalar=given(X, -0.3),
)
@fault("by_mask", "mul-by-mask")
def test_mul(case):
    case.verify(torch.mul)


@pytest.mark.qnn_extended
@pytest.mark.parametrize("qnn_precision", ["8a8w"])
def test_mul_of_integers(export_and_verify, qnn_precision):
    """What the process holds in memory decides whether the fault shows, so no strict mark can expect it."""
    i, mask = torch.randint(-9, 9, (4, 7)), torch.randint(2, (4, 7))
    try:
        export_and_verify(torch.mul, (i, mask), no_diagnosis=True)
    except NotDelegated as error:
        assert [each.id for each in error.faults] == ["integer-product"]
    assert export_and_verify(lambda i, mask: i * mask * 5, (i, mask), workarounds=True).workarounds


@cases(
    main=given(DIVISOR, 2),
    cube_of_negatives=given(X, 3),
    fractional=given(DIVISOR, 0.5),
    negative_exponent=given(DIVISOR, -1.5),
    tensor_exponent=given(DIVISOR, uniform(0.5, 2, 5)),
    broadcast_base=given(uniform(0.5, 4, 5, 1), uniform(0.5, 3, 5)).at("8a8w", "16a8w", "fp16"),
)
@fault("broadcast_base", "pow-broadcast-base")
def test_pow(case):
    case.verify(torch.pow)


@cases(main=given(2.0, tensor([-1.0, 0.0, 1.0, 2.0])))
@fault("main", "pow-scalar-base")
def test_pow_scalar_base(case):
    case.verify(torch.pow)


@cases(
    main=given(DIVIDENDS, DIVISORS),
    scalar=given(DIVIDENDS, 2.0),
    integers=given(indices(900, 4, 8), 8).at("8a8w", "fp16"),
)
@fault("integers", "integer-remainder", raises=OutputMismatch, precision=QUANTIZED)
@fault("integers", "integer-remainder", raises=NotDelegated, precision="fp16")
def test_remainder(case):
    case.verify(torch.remainder)


@cases(main=given(X, 1.0), alpha=given(X, X, alpha=2))
@fault("alpha", "rsub-alpha")
def test_rsub(case):
    case.verify(torch.rsub)


@cases(
    main=given(X, X),
    alpha=given(X, X, alpha=3),
    broadcast=given(randn(5), X),
    int32=given(integers(-99, 99, 4, 7), integers(-99, 99, 4, 7)),
    scalar=given(X, 10.0),
    offset=given(uniform(199.5, 200.5, 4, 64), 200.0).at("16a8w"),
)
@fault("offset", "sub-far-below-its-operand")
def test_sub(case):
    case.verify(torch.sub)
