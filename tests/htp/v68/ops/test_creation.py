"""Constants, casts and autocast regions. A constant is added to an input, since HTP refuses a graph without one."""

import torch

from pytest_qnn import NotDelegated
from pytest_qnn.cases import among, bools, cases, fault, given, indices, integers, refusal
from tests.htp.shared import NO_SUCH_TYPES, X


def under_autocast(x, y):
    with torch.autocast("cpu", enabled=False):
        return (x * y).relu()


@cases(
    main=X,
    fractional_step=given(X).of(lambda x: x + torch.arange(-1, 1.5, 0.5)),
    int32=given(integers(0, 9, 4, 5)).of(lambda x: x + torch.arange(5, dtype=torch.int32)),
    negated=given(X).of(lambda x: x.index_select(3, -torch.arange(-4, 1))),
)
@fault("negated", "computed-constant", raises=NotDelegated)
@fault("fractional_step", "arange-fractional-step")
def test_arange(case):
    case.verify(lambda x: x + torch.arange(5.0))


@cases(main=given(X, X))
def test_autocast(case):
    case.verify(under_autocast)


@cases(
    main=given(among([-3.7, -1.3, 0.4, 2.6, 9.2], 4, 8), torch.int32),
    bool_to_float=given(bools(4, 8), torch.float32).at("8a8w", "16a8w", "fp16"),
    float_to_bool=given(among([0.0, -1.0, 2.0], 4, 8), torch.bool),
    int32_to_float=given(integers(-99, 99, 4, 8), torch.float32).at("8a8w", "16a8w", "fp16"),
    int64_to_int32=given(indices(99, 4, 8), torch.int32),
    uint8_to_float=given(integers(0, 256, 4, 8, dtype=torch.uint8), torch.float32).at("16a8w", "fp16"),
    int64_to_bool=given(integers(-3, 3, 4, 8, dtype=torch.int64), torch.bool),
)
@fault("int64_to_bool", "cast-float-to-bool")
@fault("uint8_to_float", "cast-uint8-to-float")
@fault("bool_to_float uint8_to_float", "cast-integer-to-float", raises=NotDelegated, precision="16a8w")
@fault("main", "cast-float-to-integer", precision="8a8w")
@fault("float_to_bool", "cast-float-to-bool")
@fault("int32_to_float", "cast-integer-to-float")
@refusal("main", NO_SUCH_TYPES, precision="16a8w")
def test_cast(case):
    case.verify(torch.Tensor.to)


@cases(main=given(X))
@fault("main", "cond")
def test_cond(case):
    case.verify(lambda x: torch.cond(x.sum((0, 1, 2, 3), keepdim=True) > 0, torch.sigmoid, torch.tanh, (x,)))


@cases(main=X, strided=given(X).of(lambda x: x + torch.empty_strided((4, 5), (5, 1)).fill_(1.5)))
def test_empty(case):
    case.verify(lambda x: x + torch.empty(4, 5).fill_(1.5))


@cases(main=X, value_outside_range=given(X).of(lambda x: x + torch.fill(x, -12.0)))
def test_fill(case):
    case.verify(lambda x: x + torch.fill(x, 0.75))


@cases(main=X, ones_and_zeros=given(X).of(lambda x: x * torch.ones(5) - torch.zeros(4, 1)))
def test_full(case):
    case.verify(lambda x: x + torch.full((4, 5), 0.5))


@cases(main=X, alone=given(X, 3.0).of(torch.full_like).at("fp16"))
@fault("alone", "input-only-for-its-shape")
def test_full_like(case):
    case.verify(lambda x: x * torch.full_like(x, -1.5))


@cases(main=X)
def test_scalar_tensor(case):
    case.verify(lambda x: x + torch.scalar_tensor(2.5))
