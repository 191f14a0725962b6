"""Normalization."""

from torch import nn

from pytest_qnn import (
    NotDelegated,
)
from tests.htp.cases import (
    IMAGE,
    X,
    cases,
    fault,
    given,
    needs_v73,
    randn,
    refusal,
)


@cases(
    main=given(IMAGE, num_features=4),
    large_eps=given(IMAGE, num_features=4, eps=0.5).at("fp16"),
    no_affine=given(IMAGE, num_features=4, affine=False),
    no_running_stats=given(IMAGE, num_features=4, track_running_stats=False),
    rank2=given(randn(5, 7), num_features=7).of(nn.BatchNorm1d),
    rank3=given(randn(2, 4, 9), num_features=4).of(nn.BatchNorm1d),
)
@fault("main rank2 rank3", "by itself at 16 bits it gives noise, about 0 dB", precision="16a8w")
@fault("rank3", "one channel of four is off by up to 45 steps, and the others are right", precision="8a8w")
@fault("no_affine", "without a bias the running mean is not subtracted: about 10 dB", precision=("8a8w", "fp16"))
@fault("no_affine", "by itself at 16 bits it gives noise, about 0 dB", precision="16a8w", htp=">=v73")
@fault("no_running_stats", "momentum and eps are used as the mean and the variance: 300 times too large at fp16")
@needs_v73("no_affine")
@fault("large_eps", "eps is ignored, and 1e-9 is used instead")
def test_batch_norm(case):
    case.verify(nn.BatchNorm2d)


@cases(
    main=given(IMAGE, num_groups=2, num_channels=4),
    no_affine=given(IMAGE, num_groups=1, num_channels=4, affine=False),
    rank3=given(randn(2, 6, 9), num_groups=3, num_channels=6),
)
@fault("rank3", "a 3-D input is normalized wrongly: 12 to 17 dB")
def test_group_norm(case):
    case.verify(nn.GroupNorm)


@cases(
    main=given(IMAGE, num_features=4, affine=True),
    batch=given(randn(3, 4, 5, 7), num_features=4),
    running_stats=given(IMAGE, num_features=4, track_running_stats=True),
)
@fault("running_stats", "it should use the running statistics, and does not: about 10 dB")
def test_instance_norm(case):
    case.verify(nn.InstanceNorm2d)


@cases(
    main=given(randn(2, 5, 16), normalized_shape=16),
    large_eps=given(randn(2, 5, 16), normalized_shape=16, eps=0.5),
    no_affine=given(randn(5, 16), normalized_shape=16, elementwise_affine=False),
    two_dims=given(X, normalized_shape=(4, 5)),
)
@fault(
    "no_affine",
    "the weight that the builder makes up has an offset that HTP rejects",
    raises=NotDelegated,
    precision="16a8w",
    htp=">=v73",
)
@needs_v73("main large_eps no_affine")
@refusal("two_dims", "Only supports normalization with last input dimension")
def test_layer_norm(case):
    case.verify(nn.LayerNorm)


@cases(
    main=given(randn(2, 5, 16), normalized_shape=16, eps=1e-5),
    default_eps=given(randn(5, 16), normalized_shape=16),
    no_affine=given(randn(5, 16), normalized_shape=16, eps=1e-5, elementwise_affine=False),
)
def test_rms_norm(case):
    case.verify(nn.RMSNorm)
