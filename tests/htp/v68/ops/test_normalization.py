"""Normalization."""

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


@cases(
    main=given(IMAGE, num_features=4),
    no_affine=given(IMAGE, num_features=4, affine=False),
    no_running_stats=given(IMAGE, num_features=4, track_running_stats=False),
    rank2=given(randn(5, 7), num_features=7).of(nn.BatchNorm1d),
    rank3=given(randn(2, 4, 9), num_features=4).of(nn.BatchNorm1d),
)
def test_batch_norm(case):
    case.verify(nn.BatchNorm2d)


@cases(
    main=given(IMAGE, num_groups=2, num_channels=4),
    no_affine=given(IMAGE, num_groups=1, num_channels=4, affine=False),
    rank3=given(randn(2, 6, 9), num_groups=3, num_channels=6),
)
def test_group_norm(case):
    case.verify(nn.GroupNorm)


@cases(
    main=given(IMAGE, num_features=4, affine=True),
    batch=given(randn(3, 4, 5, 7), num_features=4),
    running_stats=given(IMAGE, num_features=4, track_running_stats=True),
)
def test_instance_norm(case):
    case.verify(nn.InstanceNorm2d)


@cases(
    main=given(randn(2, 5, 16), normalized_shape=16),
    large_eps=given(randn(2, 5, 16), normalized_shape=16, eps=0.5),
    no_affine=given(randn(5, 16), normalized_shape=16, elementwise_affine=False),
    two_dims=given(X, normalized_shape=(4, 5)),
)
def test_layer_norm(case):
    case.verify(nn.LayerNorm)


@cases(
    main=given(randn(2, 5, 16), normalized_shape=16, eps=1e-5),
    default_eps=given(randn(5, 16), normalized_shape=16),
    no_affine=given(randn(5, 16), normalized_shape=16, eps=1e-5, elementwise_affine=False),
)
def test_rms_norm(case):
    case.verify(nn.RMSNorm)
