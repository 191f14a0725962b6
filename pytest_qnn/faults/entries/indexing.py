"""Faults of ops that move, pick or join elements."""

from __future__ import annotations

import math
from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, Kind, MatchContext, OpView, Tensor, capture, copies, nn, queries, torch
from pytest_qnn.faults.entry import ANY_OP, FP16, QUANTIZED, SIXTEEN_BITS, Entry, then, without_a_rule
from pytest_qnn.faults.rewrite import (
    GraphRewrite,
    Replacement,
    Unsupported,
    applied_to,
    constant,
    replace_with,
    same_op,
)
from pytest_qnn.faults.symptoms import CHANGED_FORM, EITHER, IN_FLOAT, MISPLACED, NOISE, NOT_BUILT, WRONG_TYPES

_NARROW_ROWS = (4, 8, 16)
_MIN_MAX = "pass `observer=MinMaxObserver`, from torchao.quantization.pt2e"
_SHARED_OBSERVER = "the quantizer gives the operands and the result one moving-average observer"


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
COPY_BROADCAST = Entry(
    "copy-broadcast",
    "copy",
    "the quantizer leaves a source that is broadcast in float, and HTP rejects the mixed types",
    "write `source.expand_as(x)`",
    when=lambda op: (
        op.shape("src") != op.shape() and op.varies("src") and not (op.writes_to_a_slice or op.writes_state)
    ),
    precisions=QUANTIZED,
    errors=(NotDelegated,),
    says=WRONG_TYPES,
    rewrite=replace_with(lambda op, input, src, **_: input * 0 + src),
    example=lambda: (lambda x, y: (x * 2).copy_(y).relu(), torch.randn(2, 3, 4, 5), torch.randn(5)),
)


def _use_index_select(op: OpView) -> Replacement:
    dims = [dim for dim, index in enumerate(op["indices"]) if index is not None]
    views = [OpView(op.context, op["indices"][dim]) for dim in dims]
    if dims[-1] - dims[0] >= len(dims) or any(each.dtype() in ("bool", "uint8") for each in views):
        raise Unsupported("it has a mask as an index, or a slice between two indices")
    sizes = [op.shape()[dim] for dim in dims]
    wraps = [op.range_of(each.node).low < 0 for each in views]

    def flat(indices: list[Tensor]) -> Any:
        wrapped = [
            torch.where(index < 0, index + size, index) if wrap else index
            for index, size, wrap in zip(indices, sizes, wraps, strict=True)
        ]
        total = wrapped[0]
        for index, size in zip(wrapped[1:], sizes[1:], strict=True):
            total = total * size + index
        return total.flatten()

    varies = any(each.node in op.context.varying for each in views)
    known = None if varies else flat([each.result() for each in views]).clone()
    if known is not None and torch.equal(known, torch.arange(math.prod(sizes))):
        return lambda input, **_: input.reshape(op.shape_out)

    def pick(input: Tensor, indices: list[Any]) -> Tensor:
        index = flat([indices[dim] for dim in dims]) if known is None else known
        x = input.flatten(dims[0], dims[-1])
        picked = x.int().index_select(dims[0], index) != 0 if x.dtype == torch.bool else x.index_select(dims[0], index)
        return picked.reshape(op.shape_out)

    return pick


INDEX_INNER_DIM = Entry(
    "index-inner-dim",
    "index",
    "x[:, i] with a 2-D index is right only for the first batch, and at fp16 it fails to run",
    "write `x.index_select(1, i.flatten()).unflatten(1, i.shape)`",
    when=lambda op: op["indices"][0] is None and op.shape()[0] > 1 and any(len(e.shape_out) > 1 for e in op.before[1:]),
    errors=(OutputMismatch, ExecutionError),
    says="Fail to execute graph",
    db=NOISE,
    rewrite=_use_index_select,
    example=lambda: (lambda x, i: x[:, i], torch.randn(2, 3, 4, 5), torch.randint(3, (2, 2))),
)
INDEX_WITH_SEVERAL = Entry(
    "index-with-several",
    "index",
    "with several index tensors, as in the masks of transformers, or on booleans, it is not delegated",
    "merge the dims, and pick with one index: `x.flatten(0, 1).index_select(0, (i * x.shape[1] + j).flatten())`",
    when=lambda op: op.varies() and (sum(i is not None for i in op["indices"]) > 1 or op.dtype() == "bool"),
    errors=(NotDelegated, LoweringError, QuantizeError, OutputMismatch),
    says="aten.index.Tensor|in the pass",
    rewrite=_use_index_select,
    example=lambda: (lambda x, i, j: x[i, j], torch.randn(6, 5), *torch.randint(5, (2, 4))),
)
INDEX_NEGATIVE = Entry(
    "index-negative",
    "index",
    "negative indices pick the wrong rows",
    "write `x[torch.where(i < 0, i + len(x), i)]`",
    when=lambda op: op.range("indices").low < 0,
    precisions=QUANTIZED,
    cause="builders/op_index.py does not wrap them",
    may=True,
    db=MISPLACED,
    rewrite=_use_index_select,
    example=lambda: (lambda x, i: x[i], torch.randn(6, 5), torch.tensor([-1, 2, -3])),
)


def _wrap_the_indices(op: OpView) -> Replacement:
    nodes = op["indices"]
    if any(OpView(op.context, node).dtype() in ("bool", "uint8") for node in nodes if node):
        raise Unsupported("it has a mask as an index")
    sizes = [size if node and op.range_of(node).low < 0 else 0 for node, size in zip(nodes, op.shape(), strict=False)]
    known = [None if not node or node in op.context.varying else op.context.value_of(node) for node in nodes]
    known = [None if x is None else torch.where(x < 0, x + size, x) for x, size in zip(known, sizes, strict=True)]

    def put(indices: list[Any], **rest: Any) -> Any:
        wrapped = [
            stored if stored is not None else torch.where(index < 0, index + size, index) if size else index
            for index, size, stored in zip(indices, sizes, known, strict=True)
        ]
        return same_op(op)(**rest, indices=wrapped)

    return put


INDEX_PUT_NEGATIVE = Entry(
    "index-put-negative",
    "index_put",
    "a write at a negative index is lost",
    "write `x[torch.where(i < 0, i + len(x), i)] = values`",
    when=lambda op: op.node in op.context.varying and op.range("indices").low < 0,
    cause="builders/op_index_put.py does not wrap it",
    db=MISPLACED,
    rewrite=_wrap_the_indices,
    example=lambda: (
        lambda x, i, values: x.index_put((i,), values),
        torch.linspace(-1, 1, 30).view(6, 5),
        torch.tensor([-1, 2]),
        torch.linspace(1, -1, 10).view(2, 5),
    ),
)


def _writes_to_a_reshaped_part(op: OpView) -> bool:
    """Whether the first operand is picked out of a tensor, and then reshaped. A clone is dropped in lowering."""
    source = op.before[0]
    is_reshaped = False
    while queries.is_reshape(source.node):
        is_reshaped |= source.shape() != source.shape_out
        source = source.before[0]
    return is_reshaped and source.node in Kind.PICK and op.varies() and op.kinds[1] == "float"


def _stacked_cache() -> tuple[Any, ...]:
    """The second layer's cache has the highest of the new values, and not the lowest."""

    def write(cache: Tensor, position: Tensor, new: Tensor) -> Tensor:
        return cache[1, None].index_copy(2, position, new)

    cache = torch.stack([torch.linspace(-1, 1, 384), torch.linspace(-0.5, 1, 384)]).view(2, 3, 8, 16)
    return write, cache, torch.tensor([3]), torch.linspace(-1, 1, 48).view(1, 3, 1, 16)


WRITE_TO_A_STACKED_CACHE = Entry(
    "write-to-a-stacked-cache",
    "index_copy index_put",
    "in a write to one layer of a stacked cache, as `keys[layer, None]`, the old values are read with the wrong scale "
    "if that layer holds the highest value and not the lowest: 6 to 22 dB, as in SmolLM2 with four layers",
    "slice, as in `keys[layer : layer + 1]`, or pass each layer's cache as an input of its own",
    when=_writes_to_a_reshaped_part,
    precisions=SIXTEEN_BITS,
    cause="builders/op_index_put.py gives the reshape before it the result's scale, and HTP does not requantize there "
    "if both ranges end at the same value",
    may=True,
    rewrite=replace_with(lambda op, input, **rest: same_op(op)(input=input * 1, **rest)),
    example=_stacked_cache,
)


def _outgrows_its_first_operand(op: OpView) -> bool:
    if op.config.observer is not None or op.kinds[1] != "float":
        return False
    first = op.range_of(op.before[0].node)
    result = op.range_out
    low = min(first.low, 0)
    high = max(first.high, 0)
    harmless = 0.05 if op.config.precision_at(op.node).activation_bits == 8 else 0.02
    return max(low - result.low, result.high - high) > harmless * (high - low)


def _spliced(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None) -> Tensor:
    start, end, _ = slice(start, end).indices(size := x.shape[dim])
    parts = [x.narrow(dim, 0, start)] if start else []
    return torch.cat([*parts, source, *([x.narrow(dim, end, size - end)] if end < size else [])], dim)


def _use_cat(op: OpView) -> Replacement:
    if op.name == "stack":
        return lambda tensors, dim: torch.cat([x.unsqueeze(dim) for x in tensors], dim)
    if op.name == "select_scatter":
        return lambda input, src, dim, index: _spliced(input, src.unsqueeze(dim), dim, index, index + 1)
    if op["step"] != 1:
        raise Unsupported("it has a step")
    return lambda input, src, dim, start, end, **_: _spliced(input, src, dim, start, end)


JOIN_CLIPS_WIDER_OPERAND = Entry(
    "join-clips-wider-operand",
    "stack select_scatter slice_scatter",
    "the wider operand is clipped to about the first one's range",
    f"write it with `torch.cat`, or {_MIN_MAX}",
    when=_outgrows_its_first_operand,
    precisions=QUANTIZED,
    cause=_SHARED_OBSERVER,
    may=True,
    blames=("quantization",),
    rewrite=_use_cat,
    example=lambda: (torch.select_scatter, torch.rand(4, 4) / 10, torch.randn(4), -1, -1),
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
SCATTER_CLIPS_RESULT = Entry(
    "scatter-clips-result",
    "scatter scatter_add scatter_reduce index_put",
    "what falls outside the first operand's range is clipped",
    _MIN_MAX,
    when=lambda op: op.overload != "value" and op["accumulate"] is not False and _outgrows_its_first_operand(op),
    precisions=QUANTIZED,
    cause=_SHARED_OBSERVER,
    may=True,
    no_rewrite="the remedy is an option of the quantizer, and no change to the module",
    blames=("quantization",),
    example=lambda: (torch.scatter_add, torch.rand(5, 8), 0, torch.zeros(4, 8).long(), torch.rand(4, 8) + 1),
)
SCATTER_VALUE_INTO_INPUT = Entry(
    "scatter-value-into-input",
    "scatter",
    "scattered into an input of the graph, 0.5 comes out as another number, such as -1.3",
    "put any op before it: `(-x).scatter(dim, index, -0.5).neg()`",
    when=lambda op: op.overload == "value" and op.before[0].is_input,
    precisions=QUANTIZED,
    rewrite=replace_with(lambda op, input, dim, index, value: -(-input).scatter(dim, index, -value)),
    example=lambda: (torch.scatter, torch.randn(3, 4), 1, torch.tensor([[0, 2], [1, 3], [2, 0]]), 0.5),
)


def _remove_writes_in_place(context: MatchContext, _: list[OpView]) -> capture.Captured:
    return capture.recapture(context.captured, copies.copy_graph(context.captured.graph), functional=True)


SLICE_ASSIGNMENT = Entry(
    "slice-assignment",
    ANY_OP,
    "the quantized graph drops a write to a slice, such as `y[:, 4:5] = ...` or `y[:, :2].sigmoid_()`, so the tensor "
    "keeps its old values",
    "write `y = torch.cat([y[:, :4], new, y[:, 5:]], 1)`, or `y = y.slice_scatter(new, 1, 4, 5)`",
    when=lambda op: op.writes_to_a_slice and op.write_is_seen_elsewhere and op.node in op.context.varying,
    precisions=QUANTIZED,
    cause="a quantize between a tensor and its slice makes the slice a copy",
    blames=("quantization",),
    rewrite=GraphRewrite(_remove_writes_in_place, order=2),
    example=lambda: (lambda x: ((y := x * 2)[:, 1:2].copy_(x[:, :1]), y)[1], torch.randn(2, 3, 4, 5)),
)


def _writes_to_one_position(op: OpView) -> bool:
    view = op
    while view.before and (view is op or view.only_moves) and view.name != "select":
        view = view.before[0]
    return view.name == "select" and op.write_is_seen_elsewhere and op.node in op.context.varying


SELECT_ASSIGNMENT = Entry(
    "select-assignment",
    ANY_OP,
    "a write to one position, such as `y[:, 0] = 1.0`, is taken apart into ops that are not delegated",
    "write to a slice: `y[:, :1] = 1.0`",
    when=_writes_to_one_position,
    precisions=FP16,
    errors=(NotDelegated,),
    says="arange",
    rewrite=SLICE_ASSIGNMENT.rewrite,
    example=lambda: (lambda x: ((y := x * 2)[:, 0].copy_(x[:, 1]), y)[1], torch.randn(4, 6)),
)


def _cast_the_indices(op: OpView, **given: Any) -> Any:
    values, indices = torch.sort(**given) if op.name == "argsort" else same_op(op)(**given)
    indices = (indices.int() + 0).long() + 0  # or a pass would merge the casts
    return indices if op.name == "argsort" else (values, indices)


def _keeps_int64_indices(op: OpView) -> bool:
    uses = op.after if op.name == "argsort" else op.uses_result(1)
    return op.is_last(op["dim"]) and any(use.dtype() != "int32" for use in uses)


SORT_INDICES = Entry(
    "sort-indices",
    "argsort sort topk",
    "int32 indices are written into the int64 result, and when quantized into the values' place",
    "cast them at once: `x.topk(k).indices.to(torch.int32)`",
    when=_keeps_int64_indices,
    errors=(OutputMismatch, ExecutionError),
    cause="probably builders/op_topk.py never casts them back",
    rewrite=replace_with(_cast_the_indices),
    example=lambda: (torch.sort, torch.randperm(48).view(2, 4, 6) / 10),
)
GATHER_RANK_5 = Entry(
    "gather-rank-5",
    "gather",
    "with five dims it passes validation, and then HTP cannot build it",
    "keep the tensors and the result in four dims: `x.flatten(-2).gather(1, index.flatten(-2))`",
    when=lambda op: len(op.shape()) == 5,
    errors=(LoweringError,),
    says=NOT_BUILT,
    no_rewrite="HTP undoes any reshape that gives the result its five dims back",
    example=lambda: (torch.gather, torch.randn(1, 2, 4, 6, 6), 1, torch.randint(2, (1, 2, 4, 6, 6))),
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


def _picks_many_narrow_rows(op: OpView) -> bool:
    indices = op["indices"] if op.name == "index" else []
    if op.kinds[1] != "float" or op.node not in op.context.varying or (indices and indices[-1] is None):
        return False
    last_picked = len(indices) - 1 if indices else op["dim"] or 0
    width = math.prod(op.shape()[last_picked + 1 :])
    return width in _NARROW_ROWS and math.prod(op.before[-1].shape_out) >= 32


def _widen_the_rows(op: OpView) -> Replacement:
    """Repeat a column of the table until its last dim is odd and above 1, and drop the copies from the result."""
    table = next(iter(op.arguments))
    width = op.shape()[-1]

    def widened(x: Tensor) -> Tensor:
        return torch.cat([x, *[x[..., :1]] * (1 + width % 2)], -1)

    stored = None if op.varies() else widened(constant(op, table))

    def look_up(**given: Any) -> Any:
        wide = widened(given[table]) if stored is None else stored
        return same_op(op)(**given | {table: wide})[..., :width]

    return look_up


LOOKUP_OF_NARROW_ROWS = Entry(
    "lookup-of-narrow-rows",
    "embedding index index_select",
    "with 32 or more indices into rows of 4, 8 or 16 values, the last row is wrong; after a batch dim, most rows are",
    "give the table one more column, and drop it from the result: `F.embedding(i, wider)[..., :-1]`",
    when=_picks_many_narrow_rows,
    precisions=SIXTEEN_BITS,
    may=True,
    rewrite=_widen_the_rows,
    example=lambda: (nn.Embedding(8, 4), torch.arange(64) % 8),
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
