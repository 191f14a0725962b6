"""Faults of ops that pick elements by index, or give indices."""

from __future__ import annotations

import math
from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import OpView, Tensor, nn, torch
from pytest_qnn.faults.entry import QUANTIZED, SIXTEEN_BITS, Entry
from pytest_qnn.faults.rewrite import (
    Replacement,
    Unsupported,
    constant,
    replace_with,
    same_op,
)
from pytest_qnn.faults.symptoms import MISPLACED, NOISE, NOT_BUILT

_NARROW_ROWS = (4, 8, 16)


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
