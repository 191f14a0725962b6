"""What is peculiar to fp16, which starts with v69. Each op's ordinary fp16 case is with its other cases."""

import torch
from torch import nn

from pytest_qnn.cases import cases, fault, given, randn, tensor, uniform


@cases(
    main=given(uniform(2e4, 3e4, 4, 8), uniform(2e4, 3e4, 4, 8)).at("fp16"),
    overflow=given(tensor([6e4, 1.0]), tensor([9e4, 1.0])).at("fp16"),
)
@fault("overflow", "fp16-overflow")
def test_add_near_the_largest_value(case):
    case.verify(torch.add)


@cases(main=given(randn(4, 64), in_features=64, out_features=16, bias=False).at("fp16a8w"))
def test_linear_with_8_bit_weights(case):
    case.verify(nn.Linear)


@cases(main=given(uniform(1e-3, 1e-2, 4, 8), uniform(0.1, 1, 4, 8)).at("fp16"))
def test_mul_near_the_smallest_value(case):
    case.verify(torch.mul)
