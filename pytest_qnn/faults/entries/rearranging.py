"""Faults of ops that join, repeat, reorder or mask elements."""

from __future__ import annotations

from typing import Any

from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, Kind, OpView, Tensor, nn, torch
from pytest_qnn.faults.entry import FP16, QUANTIZED, Entry, then, without_a_rule
from pytest_qnn.faults.rewrite import (
    Replacement,
    applied_to,
    replace_with,
    same_op,
)
from pytest_qnn.faults.symptoms import CHANGED_FORM, EITHER, IN_FLOAT, MISPLACED, NOT_BUILT, WRONG_TYPES


def _compute_the_constants(op: OpView, tensors: list[Tensor], dim: int) -> Tensor:
    fixed = [node not in op.context.varying for node in op["tensors"]]
    zeros = tensors[fixed.index(False)].narrow(dim, 0, 1) * 0
    return torch.cat([zeros + x if is_fixed else x for x, is_fixed in zip(tensors, fixed, strict=True)], dim)


CAT_CONSTANT_AFTER_CONVOLUTION = Entry(
    "cat-constant-after-convolution",
    "cat",
    "beside a convolution's result, a constant comes out as 0",
    "compute the constant from the other operand: `torch.cat([y, y * 0 + 0.5], 1)`",
    when=lambda op: (
        any(e.node not in op.context.varying and e.result().any() for e in op.before)
        and any(e.channels_last for e in op.before)
    ),
    precisions=QUANTIZED,
    rewrite=replace_with(_compute_the_constants),
    example=lambda: (
        then(nn.Conv2d(4, 4, 1), lambda y: torch.cat([y, torch.ones(y.shape)], 1)),
        torch.rand(1, 4, 8, 8),
    ),
)


def _pick_by_index(op: OpView) -> Replacement:
    index = torch.arange(op.shape()[op["dim"]]).repeat_interleave(op["repeats"])
    return lambda input, dim, **_: input.index_select(dim, index)


REPEAT_INTERLEAVE = Entry(
    "repeat-interleave",
    "repeat_interleave",
    "its reshapes are left in float, and HTP rejects the mixed types; at fp16, HTP cannot build it",
    "write `x.index_select(dim, torch.arange(x.shape[dim]).repeat_interleave(n))`, with the index in a buffer",
    when=lambda op: op.overload == "self_int" and op["dim"] is not None and op.varies(),
    errors=(NotDelegated, LoweringError, QuantizeError),
    may=True,
    says=f"{WRONG_TYPES}|{NOT_BUILT}|{IN_FLOAT}",
    rewrite=_pick_by_index,
    example=lambda: (lambda x: (x * 2).repeat_interleave(3, 1) + 1, torch.randn(1, 3, 16, 64)),
)


def _add_the_dims(op: OpView) -> Replacement:
    return lambda input, repeats: input.view(*[1] * (len(repeats) - input.dim()), *input.shape).repeat(repeats)


REPEAT_NEW_DIMS = Entry(
    "repeat-new-dims",
    "repeat",
    "with more repeats than dims, HTP rejects the ranks",
    "add the dims first: `x[None].repeat(2, 1, 2)`",
    when=lambda op: len(op["repeats"]) > len(op.shape()) and op.varies(),
    errors=(NotDelegated,),
    cause="the builder does not add the new dims",
    says="parameter multiples",
    rewrite=_add_the_dims,
    example=lambda: (torch.Tensor.repeat, torch.randn(3, 4), (2, 1, 2)),
)


PIXEL_UNSHUFFLE_RANK_5 = Entry(
    "pixel-unshuffle-rank-5",
    "pixel_shuffle pixel_unshuffle",
    "with five dims, an unshuffle's builder fails an assertion, and a shuffle is not delegated",
    "merge the leading dims: `F.pixel_unshuffle(x.flatten(0, 1), factor)`",
    when=lambda op: len(op.shape()) == 5,
    errors=(LoweringError, NotDelegated),
    says="block size|incorrect Rank 5",
    rewrite=replace_with(lambda op, input, **_: applied_to(op, input.flatten(0, 1)).view(op.shape_out)),
    example=lambda: (F.pixel_unshuffle, torch.randn(2, 4, 4, 4, 4), 2),
)
ROLL_NEGATIVE_DIM = Entry(
    "roll-negative-dim",
    "roll",
    "along a negative dim it rolls the wrong one: the shape is wrong, or a pass raises",
    "count the dim from the front: `x.roll(1, x.dim() - 2)`",
    when=lambda op: len(op.shape()) > 1 and op.has_a_negative_dim,
    errors=(OutputMismatch, LoweringError, QuantizeError),
    cause="_passes/decompose_roll.py repeats a slice `dim` times",
    says=f"{CHANGED_FORM}|DecomposeRoll|shape|size",
    rewrite=same_op,
    example=lambda: (torch.roll, torch.randn(2, 4, 6), 1, -2),
)


def _broadcasts_a_mask_in_five_dims(op: OpView) -> bool:
    mask = op.shape("condition" if op.name == "where" else "mask")
    return len(op.shape_out) == 5 and op.shape_out[0] > 1 and len(mask) > 1 and mask != op.shape_out


def _merge_the_batch(op: OpView) -> Replacement:
    def merged(x: Any) -> Any:
        if not (isinstance(x, torch.Tensor) and x.dim()):
            return x
        x = x.reshape(*[1] * (5 - x.dim()), *x.shape)
        repeats = [whole // own for whole, own in zip(op.shape_out[:2], x.shape, strict=False)]
        return x.flatten(2, 3).repeat(*repeats, 1, 1).reshape(-1, *x.shape[2:]) if max(repeats) > 1 else x.flatten(0, 1)

    if op.name == "masked_fill":
        return lambda input, mask, value: merged(input).masked_fill(merged(mask), value).reshape(op.shape_out)
    return lambda **given: torch.where(*map(merged, given.values())).reshape(op.shape_out)


WHERE_RANK_5 = Entry(
    "where-rank-5",
    "where masked_fill",
    "with five dims, a mask that is broadcast over the batch picks the wrong values: 2 dB",
    "give the mask the whole batch: `torch.cat([mask] * len(x))`",
    when=_broadcasts_a_mask_in_five_dims,
    may=True,
    db=MISPLACED,
    rewrite=_merge_the_batch,
    example=lambda: (torch.where, torch.arange(4).view(1, 4, 1, 1, 1) % 2 > 0, torch.randn(2, 4, 4, 4, 4), 0.0),
)
NARROW_NEGATIVE_DIM = Entry(
    "narrow-negative-dim",
    "narrow",
    "beside a convolution, a negative dim makes the builder raise ValueError",
    "count the dim from the front, or slice: `x[..., 1:5]`",
    when=lambda op: op.has_a_negative_dim and any(each.channels_last for each in (*op.before, *op.after)),
    errors=(LoweringError,),
    says="not in tuple",
    rewrite=same_op,
    example=lambda: (then(nn.Conv2d(4, 6, 3), lambda y: y.narrow(-1, 1, 4)), torch.randn(1, 4, 8, 8)),
)


def _masks_beside_a_convolution(op: OpView) -> bool:
    mask = (0, 0) if op.name == "triu" else op.shape("condition" if op.name == "where" else "mask")
    return 0 < len(mask) < len(op.shape_out) and any(each.channels_last for each in (*op.before, *op.after))


def _give_the_mask_all_dims(op: OpView) -> Replacement:
    rank = len(op.shape_out)

    def lifted(x: Any) -> Any:
        return x.reshape(*[1] * (rank - x.dim()), *x.shape) if isinstance(x, torch.Tensor) and x.dim() else x

    if op.name in ("tril", "triu"):
        kept = lifted(applied_to(op, torch.ones(op.shape()[-2:])).bool())
        return lambda input, **_: kept & input if op.dtype() == "bool" else torch.where(kept, input, 0)
    return lambda **given: op.target(*map(lifted, given.values()))


MASK_BESIDE_CONVOLUTION = Entry(
    "mask-beside-convolution",
    "where masked_fill triu",
    "beside a convolution or a pool, a mask with fewer dims than the tensor makes the builder raise",
    "give the mask all dims: `torch.where(mask[None, None], x, 0.0)`",
    when=_masks_beside_a_convolution,
    errors=(LoweringError,),
    says="number of dimensions in the tensor input",
    rewrite=_give_the_mask_all_dims,
    example=lambda: (lambda x: F.avg_pool2d(x, 3, 1, 1).triu(), torch.randn(1, 4, 8, 8)),
)
TRIL = Entry(
    "tril",
    "tril",
    "it stays in float, or is taken apart into ops that are not delegated; beside a convolution the builder raises",
    "keep the mask in a buffer, with all dims: `torch.where(self.lower, x, 0.0)`",
    when=lambda op: op.varies(),
    errors=(QuantizeError, NotDelegated, LoweringError),
    cause="_passes/decompose_triu.py has no twin for it",
    rewrite=_give_the_mask_all_dims,
    example=lambda: (torch.tril, torch.randn(1, 4, 8, 8)),
)
TILE_FUNCTION = Entry(
    "tile-function",
    "tile",
    "x.tile() stays in float",
    "write `x.repeat(1, 2)`, with a number for each dim",
    rewrite=replace_with(lambda op, input, dims: input.repeat(*[1] * (input.dim() - len(dims)), *dims)),
    example=lambda: (torch.tile, torch.randn(3, 4), [2]),
    **without_a_rule(),
)


def _use_permute(op: OpView) -> Replacement:
    # Dim n of the stand-in has the size n, so its shape afterwards is the order of the dims.
    order = applied_to(op, torch.empty(*range(len(op.shape())), device="meta")).shape
    return lambda input, **_: input.permute(order)


MOVEDIM_FUNCTION = Entry(
    "movedim-function",
    "movedim",
    "x.movedim() stays in float",
    "write `x.permute(1, 2, 0)`, with a number for each dim",
    rewrite=_use_permute,
    example=lambda: (torch.movedim, torch.randn(2, 3, 4, 5), 0, -2),
    **without_a_rule(),
)
T_FUNCTION = Entry(
    "t-function",
    "t mT numpy_T",
    "x.t(), x.T and x.mT stay in float",
    "write `x.transpose(-2, -1)`",
    rewrite=_use_permute,
    example=lambda: (torch.t, torch.randn(5, 7)),
    **without_a_rule(),
)


def _join_with_cat(op: OpView) -> Replacement:
    rank, dim = {"hstack": (1, min(1, len(op.shape_out) - 1)), "vstack": (2, 0), "dstack": (3, 2)}[op.name]

    def lifted(x: Tensor) -> Tensor:
        shape = getattr(torch, f"atleast_{rank}d")(torch.empty(x.shape, device="meta")).shape
        return x if x.shape == shape else x.reshape(shape)

    return lambda tensors: torch.cat([lifted(x) for x in tensors], dim)


STACK_BY_DIRECTION = Entry(
    "stack-by-direction",
    "hstack vstack dstack",
    "torch.hstack, vstack and dstack stay in float",
    "write `torch.cat(tensors, dim)`",
    rewrite=_join_with_cat,
    example=lambda: (lambda x, y: torch.hstack([x, y]), torch.randn(4, 8), torch.randn(4, 3)),
    **without_a_rule(),
)
LINALG_DIAGONAL = Entry(
    "linalg-diagonal",
    "linalg_diagonal",
    "torch.linalg.diagonal stays in float",
    "write `x.diagonal(0, -2, -1)`",
    rewrite=replace_with(lambda op, A, offset, dim1, dim2: A.diagonal(offset, dim1, dim2)),
    example=lambda: (lambda x: torch.linalg.diagonal(x), torch.randn(2, 3, 4, 5)),
    **without_a_rule(),
)


def _is_a_returned_transpose(op: OpView) -> bool:
    return op.node in Kind.TRANSPOSE and op.kinds[1] == "float" and any(x.node.op == "output" for x in op.after)


TRANSPOSES_AS_OUTPUTS = Entry(
    "transposes-as-outputs",
    "mT permute t transpose",
    "if a transpose and a transpose of it are both outputs, the values of both are in the wrong places",
    "put any op between them: `return y, -(-y).transpose(2, 3)`",
    when=lambda op: _is_a_returned_transpose(op) and any(map(_is_a_returned_transpose, (*op.before, *op.after))),
    precisions=FP16,
    blames=EITHER,
    rewrite=replace_with(lambda op, input, **rest: -same_op(op)(input=-input, **rest)),
    example=lambda: (lambda x: (y := x.transpose(1, 2), y.transpose(2, 3)), torch.randn(2, 3, 4, 5)),
)
