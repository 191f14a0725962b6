"""Normalization."""

import torch
from torch import nn

from pytest_qnn.cases import cases, constant, fault, given, randn, refusal
from tests.htp.shared import IMAGE, X, needs_v73


class LargeShift(nn.BatchNorm1d):
    def __init__(self, num_features):
        super().__init__(num_features)
        self.bias.data = torch.linspace(0, 3, num_features)


class SharedBias(nn.Sequential):
    def __init__(self, num_features):
        super().__init__(nn.BatchNorm2d(num_features), nn.BatchNorm2d(num_features))
        self[1].bias = self[0].bias


@cases(
    main=given(IMAGE, num_features=4),
    large_eps=given(IMAGE, num_features=4, eps=0.5).at("fp16"),
    no_affine=given(IMAGE, num_features=4, affine=False),
    no_running_stats=given(IMAGE, num_features=4, track_running_stats=False),
    rank2=given(randn(5, 7), num_features=7).of(nn.BatchNorm1d),
    rank3=given(randn(2, 4, 9), num_features=4).of(LargeShift),
    shared_bias=given(IMAGE, num_features=4).of(SharedBias).at("fp16"),
)
@fault("shared_bias", "batch-norm-shared-bias")
@fault("main rank2 rank3", "batch-norm-16-bits")
@fault("rank3", "batch-norm-8-bits")
@fault("no_affine", "batch-norm-no-bias", precision=("8a8w", "fp16"))
@fault("no_affine", "batch-norm-16-bits", htp=">=v73")
@fault("no_running_stats", "batch-norm-batch-statistics")
@needs_v73("no_affine")
@fault("large_eps", "batch-norm-eps")
def test_batch_norm(case):
    case.verify(nn.BatchNorm2d)


@cases(
    main=given(IMAGE, num_groups=2, num_channels=4),
    no_affine=given(IMAGE, num_groups=1, num_channels=4, affine=False),
    rank3=given(randn(2, 6, 9), num_groups=3, num_channels=6),
    rank2=given(randn(2, 40), num_groups=2, num_channels=40),
    rank5=given(randn(1, 4, 4, 4, 4), num_groups=2, num_channels=4).at("8a8w", "16a8w"),
)
@fault("rank5", "group-norm-rank-5")
@fault("rank2", "group-norm-3d-input")
@fault("rank3", "group-norm-3d-input")
def test_group_norm(case):
    case.verify(nn.GroupNorm)


@cases(
    main=given(IMAGE, num_features=4, affine=True),
    batch=given(randn(3, 4, 5, 7), num_features=4),
    running_stats=given(IMAGE, num_features=4, track_running_stats=True),
    large_eps=given(IMAGE, num_features=4, eps=0.1),
)
@fault("large_eps", "instance-norm-eps")
@fault("running_stats", "instance-norm-running-statistics")
def test_instance_norm(case):
    case.verify(nn.InstanceNorm2d)


@cases(
    main=given(randn(2, 5, 16), normalized_shape=16),
    large_eps=given(randn(2, 5, 16), normalized_shape=16, eps=0.5),
    no_affine=given(randn(5, 16), normalized_shape=16, elementwise_affine=False),
    two_dims=given(X, normalized_shape=(4, 5)),
    statistics=given(randn(2, 16), [16], None, None, 1e-5).of(torch.native_layer_norm).at("fp16"),
    computed_weight=given(randn(4, 16), constant(randn(16)))
    .of(lambda x, w: nn.functional.layer_norm(x, [16], w + 1))
    .at("8a8w", "fp16"),
)
@fault("computed_weight", "weight-computed")
@fault("statistics", "norm-returns-its-statistics")
@fault("no_affine", "layer-norm-no-weight")
@needs_v73("main large_eps no_affine")
@refusal("two_dims", "Only supports normalization with last input dimension")
def test_layer_norm(case):
    case.verify(nn.LayerNorm)


@cases(
    main=given(randn(2, 5, 16), normalized_shape=16, eps=1e-5),
    default_eps=given(randn(5, 16), normalized_shape=16),
    no_affine=given(randn(5, 16), normalized_shape=16, eps=1e-5, elementwise_affine=False),
    one_value=given(randn(4, 1), normalized_shape=1, eps=1e-5).at("8a8w", "16a8w"),
    many_rows=given(randn(1, 12, 4, 8), normalized_shape=8, eps=1e-5).at("fp16"),
)
@fault("many_rows", "rms-norm-many-rows")
@fault("one_value", "rms-norm-of-one-value")
def test_rms_norm(case):
    case.verify(nn.RMSNorm)
