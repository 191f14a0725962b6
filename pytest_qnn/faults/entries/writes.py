"""Faults of ops that write into a tensor, or into a part of one."""

from __future__ import annotations

from typing import Any

from pytest_qnn.errors import NotDelegated
from pytest_qnn.faults.deferred import Kind, MatchContext, OpView, Tensor, capture, copies, queries, torch
from pytest_qnn.faults.entry import ANY_OP, FP16, QUANTIZED, SIXTEEN_BITS, Entry
from pytest_qnn.faults.rewrite import (
    GraphRewrite,
    Replacement,
    Unsupported,
    replace_with,
    same_op,
)
from pytest_qnn.faults.symptoms import MISPLACED, WRONG_TYPES

_MIN_MAX = "pass `observer=MinMaxObserver`, from torchao.quantization.pt2e"
_SHARED_OBSERVER = "the quantizer gives the operands and the result one moving-average observer"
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
