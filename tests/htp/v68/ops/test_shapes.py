"""Ops that only move elements about."""

import torch
import torch.nn.functional as F

from pytest_qnn import LoweringError, OutputMismatch, QuantizeError
from pytest_qnn.cases import bools, cases, distinct, fault, given, indices, integers, randn, uniform
from tests.htp.common import CatConstant
from tests.htp.shared import IMAGE, QUANTIZED, X


def unshuffle_by_hand(x, height, width):
    return x.view(1, 2, height, 2, width, 2).permute(0, 1, 3, 5, 2, 4).reshape(1, 8, height, width)


def assign_to_a_slice(x):
    y = x * 2
    y[:, 1:2] = y[:, 1:2].sigmoid()
    return y


def then_relu(op):
    """By itself such an op is optimized away, and nothing would be left to delegate."""
    return lambda *args, **kwargs: op(*args, **kwargs).relu()


@cases(main=X)
def test_alias(case):
    case.verify(then_relu(torch.ops.aten.alias.default))


@cases(main=given(randn(4, 6), (3, 4), (6, 1)), overlapping=given(randn(24), (4, 5), (3, 2), 1))
def test_as_strided(case):
    case.verify(torch.as_strided)


@cases(
    main=given([X, randn(2, 1, 4, 5)], 1),
    constant_after_conv=given(IMAGE, channels=4).of(CatConstant),
    different_ranges=given([uniform(0, 1, 4, 8), randn(4, 8, scale=4)]),
    int32=given([integers(-9, 9, 2, 3), integers(-9, 9, 2, 4)], 1),
    negative_dim=given([X, X, X], -1),
    with_constant=given(IMAGE).of(lambda x: torch.cat([x.relu(), torch.full(x.shape, 0.5)], 1)),
)
@fault("constant_after_conv", "cat-constant-after-convolution")
def test_cat(case):
    case.verify(torch.cat)


@cases(main=given(randn(1, 6, 4, 5), 2), three_groups=given(randn(2, 6, 3, 3), 3))
def test_channel_shuffle(case):
    case.verify(F.channel_shuffle)


@cases(main=given(IMAGE, 2, 1), uneven=given(X, 2, -1))
def test_chunk(case):
    case.verify(torch.chunk)


@cases(main=X)
def test_clone(case):
    case.verify(then_relu(torch.clone))


@cases(main=given(X, X), broadcast=given(X, randn(5)), to_a_slice=given(X).of(assign_to_a_slice))
@fault("to_a_slice", "slice-assignment")
@fault("broadcast", "copy-broadcast")
def test_copy(case):
    case.verify(lambda x, y: (x * 2).copy_(y).relu())


@cases(main=randn(5, 5), offset=given(X, 1, -2, -1), linalg=given(X).of(lambda x: torch.linalg.diagonal(x)))
@fault("linalg", "linalg-diagonal")
def test_diagonal(case):
    case.verify(torch.diagonal)


@cases(main=given(randn(3, 1, 5), (3, 4, 5)), new_dims=given(randn(4, 1), (2, 3, -1, 5)))
def test_expand(case):
    case.verify(torch.Tensor.expand)


@cases(main=given(randn(3, 1, 5), X))
def test_expand_as(case):
    case.verify(lambda x, y: x.expand_as(y) + y)


@cases(main=given(X, 1), whole=X)
def test_flatten(case):
    case.verify(torch.flatten)


@cases(main=given(X, (1,)), negative_dims=given(X, (-1, -2)))
def test_flip(case):
    case.verify(torch.flip)


@cases(main=given(X, 2, 1, 2), negative_start=given(X, -1, -3, 2))
def test_narrow(case):
    case.verify(torch.narrow)


@cases(
    main=given(X, (0, 2, 3, 1)),
    bool=given(bools(3, 4), (1, 0)),
    negative_dims=given(X, (-1, 0, -2, 1)),
    rank5=given(randn(2, 1, 3, 5, 3), (4, 2, 0, 3, 1)),
    movedim=given(X, 0, -2).of(torch.movedim),
    rank6=given(randn(2, 8, 8, 3)).of(lambda x: x.view(2, 2, 4, 2, 4, 3).transpose(2, 3).reshape(8, 16, 3)),
)
@fault("rank6", "rank-above-5")
@fault("movedim", "movedim-function")
def test_permute(case):
    case.verify(torch.permute)


@cases(main=given(randn(1, 8, 3, 5), 2), factor3=given(randn(2, 9, 2, 3), 3))
def test_pixel_shuffle(case):
    case.verify(F.pixel_shuffle)


@cases(
    main=given(randn(1, 2, 4, 6), 2),
    spelled_out=given(randn(1, 2, 6, 6), 3, 3).of(unshuffle_by_hand),
    spelled_out_oblong=given(randn(1, 2, 4, 6), 2, 3).of(unshuffle_by_hand),
    rank5=given(randn(2, 4, 4, 4, 4), 2),
)
@fault("rank5", "pixel-unshuffle-rank-5")
@fault("spelled_out_oblong", "rank-above-5")
def test_pixel_unshuffle(case):
    case.verify(F.pixel_unshuffle)


@cases(
    main=given(randn(2, 3, 4), (1, 2, 3)),
    new_dims=given(randn(3, 4), (2, 1, 2)),
    tile=given(randn(3, 4), [2]).of(torch.tile),
)
@fault("tile", "tile-function")
@fault("new_dims", "repeat-new-dims")
def test_repeat(case):
    case.verify(torch.Tensor.repeat)


@cases(main=given(randn(1, 3, 16, 64), 3, 1))
@fault("main", "repeat-interleave", precision=QUANTIZED)
@fault("main", "repeat-interleave", precision="fp16", raises=LoweringError)
def test_repeat_interleave(case):
    case.verify(lambda x, repeats, dim: (x * 2).repeat_interleave(repeats, dim) + 1)


@cases(main=given(X, (6, -1)), int64=given(indices(99, 4, 6), (3, 8)), to_rank5=given(X, (2, 3, 2, 2, 5)))
def test_reshape(case):
    case.verify(torch.reshape)


@cases(
    main=given(X, 1, 2),
    flattened=given(randn(4, 5), 3),
    two_dims=given(X, (-2, 1), (3, 1)),
    negative_dim=given(randn(2, 4, 6), 1, -2),
)
@fault("negative_dim", "roll-negative-dim", raises=QuantizeError, precision=QUANTIZED)
@fault("negative_dim", "roll-negative-dim", raises=OutputMismatch, precision="fp16")
def test_roll(case):
    case.verify(torch.roll)


@cases(main=given(X, 1, 2), negative_index=given(X, -1, -2), to_scalar=given(randn(7), 0, 3))
@fault("to_scalar", "result-without-dims")
def test_select(case):
    case.verify(torch.select)


@cases(
    main=X,
    negative_bounds=given(X).of(lambda x: x[..., -4:-1]),
    past_the_end=given(X).of(lambda x: x[:, :, 1:99]),
    step=given(X).of(lambda x: x[..., 1::2]),
)
def test_slice(case):
    case.verify(lambda x: x[:, 1:, :, 1:4])


@cases(main=given(X, [1, 2], 1), uneven=given(X, 2, -1))
def test_split(case):
    case.verify(torch.split)


@cases(main=randn(1, 3, 1, 5), one_dim=given(randn(1, 3, 1, 5), -2))
def test_squeeze(case):
    case.verify(torch.squeeze)


@cases(
    main=given([distinct(3, 4), distinct(3, 4)]),
    different_ranges=given([uniform(0, 1, 4, 8), randn(4, 8, scale=4)], 1),
    negative_dim=given([distinct(2, 3, 4, 5)] * 2, -1),
)
@fault("different_ranges", "join-clips-wider-operand")
def test_stack(case):
    case.verify(torch.stack)


@cases(main=given(X, 1, 3))
def test_swapaxes(case):
    case.verify(torch.swapaxes)


@cases(main=given(X, -1, -2), matrix=given(randn(5, 7)).of(torch.t))
@fault("matrix", "t-function")
def test_transpose(case):
    case.verify(torch.transpose)


@cases(main=randn(5, 5), offset=given(X, 1))
def test_triu(case):
    case.verify(torch.triu)


@cases(main=given(randn(2, 3, 4), 1), negative_dim=given(randn(4, 3), -1))
def test_unbind(case):
    case.verify(torch.unbind)


@cases(main=given(randn(2, 12, 5), 1, (3, 4)))
def test_unflatten(case):
    case.verify(torch.unflatten)


@cases(main=given(randn(3, 4, 5), 1), to_rank5=given(X, -1))
def test_unsqueeze(case):
    case.verify(torch.unsqueeze)


@cases(
    main=given(X, (2, 60)),
    between_convolution_layouts=given(IMAGE).of(lambda x: F.max_pool2d(F.max_pool2d(x, 2, 2).view(1, 2, 8, 4), 2, 2)),
)
def test_view(case):
    case.verify(torch.Tensor.view)
