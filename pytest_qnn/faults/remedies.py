"""Rewrites that need no entry in the catalogue: another spelling of an op, torch's own decomposition, a lower rank."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from pytest_qnn.faults.deferred import OpView, Tensor, fx, internals, queries, torch
from pytest_qnn.faults.rewrite import Replacement, Unsupported

_USUAL_RANK = 4
_Spelling = Callable[..., Any]
# For the ops that torch does not decompose, or decomposes into values of too wide a range to quantize. Each takes the
# op's arguments by position.
_SPELLINGS: dict[str, _Spelling] = {
    "abs": lambda x: torch.maximum(x, x * -1),
    "amax": lambda x, dim, keepdim: (x * -1).amin(dim, keepdim) * -1,
    "amin": lambda x, dim, keepdim: (x * -1).amax(dim, keepdim) * -1,
    "argmin": lambda x, dim, keepdim: (x * -1).argmax(dim, keepdim),
    "bmm": lambda x, other: (x[None] @ other[None]).squeeze(0),
    "ceil": lambda x: (x * -1).floor() * -1,
    "clamp": lambda x, low, high: _clamped(x, low, high),
    "cos": lambda x: (x + math.pi / 2).sin(),
    "cosh": lambda x: (x.exp() + (x * -1).exp()) * 0.5,
    "cumsum": lambda x, dim, dtype: (x.transpose(dim, -1) @ _upper_triangle(x.shape[dim])).transpose(dim, -1),
    "div": lambda x, other: x * (1 / other),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "expm1": lambda x: x.exp() - 1,
    "flip": lambda x, dims: _flipped(x, dims),
    "ge": lambda x, other: (x < other).logical_not(),
    "gt": lambda x, other: (x <= other).logical_not(),
    "hardtanh": lambda x, low, high: x.clamp(low, high),
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "le": lambda x, other: (x > other).logical_not(),
    "log10": lambda x: x.log() * (1 / math.log(10)),
    "log1p": lambda x: (x + 1).log(),
    "log2": lambda x: x.log() * (1 / math.log(2)),
    "log_sigmoid": lambda x: _softplus(x * -1) * -1,
    "log_softmax": lambda x, dim, dtype: _log_softmax(x, dim),
    "logaddexp": lambda x, other: other + _softplus(x - other),
    "logsumexp": lambda x, dim, keepdim: _logsumexp(x, dim, keepdim),
    "lt": lambda x, other: (x >= other).logical_not(),
    "max": lambda x, dim, keepdim: (x.amax(dim, keepdim), x.argmax(dim, keepdim)),
    "maximum": lambda x, other: x + (other - x).relu(),
    "mean": lambda x, dim, keepdim, dtype: x.sum(dim, keepdim) * (1 / math.prod(x.shape[each] for each in dim)),
    "min": lambda x, dim, keepdim: (x.amin(dim, keepdim), x.argmin(dim, keepdim)),
    "minimum": lambda x, other: x - (x - other).relu(),
    "mish": lambda x: x * _softplus(x).tanh(),
    "mm": lambda x, other: (x[None] @ other[None]).squeeze(0),
    "ne": lambda x, other: (x == other).logical_not(),
    "neg": lambda x: x * -1,
    "pow": lambda x, exponent: _power(x, exponent),
    "reciprocal": lambda x: torch.ones(1) / x,
    "relu": lambda x: x.clamp(min=0),
    "rsqrt": lambda x: torch.ones(1) / x.sqrt(),
    "sigmoid": lambda x: (x * 0.5).tanh() * 0.5 + 0.5,
    "sin": lambda x: (x - math.pi / 2).cos(),
    "sinh": lambda x: (x.exp() - (x * -1).exp()) * 0.5,
    "softplus": lambda x, beta, threshold: _softplus(x) if beta == 1 else _softplus(x * beta) * (1 / beta),
    "sqrt": lambda x: x**0.5,
    "sub": lambda x, other, alpha: x + other * -alpha,
    "sum": lambda x, dim, keepdim, dtype: x.mean(dim, keepdim) * math.prod(x.shape[each] for each in dim),
    "tan": lambda x: x.sin() / x.cos(),
    "tanh": lambda x: (x * 2).sigmoid() * 2 - 1,
}


def decompose(op: OpView) -> Replacement:
    """The first remedy that can be traced for the op. One on more than four dims first gets fewer."""
    is_high = max(map(len, op.shapes)) > _USUAL_RANK
    for remedy in (*[in_fewer_dims] * is_high, _respelled, _as_torch_decomposes_it, in_fewer_dims):
        try:
            replacement = remedy(op)
            if _is_made_of_aten_ops(replacement, op):
                return replacement
        except Exception:  # it does not fit this overload, or these arguments
            continue
    raise Unsupported("it has no other spelling, no decomposition into other ATen ops, and no form with fewer dims")


def can_be_decomposed(op: OpView) -> bool:
    try:
        decompose(op)
    except Unsupported:
        return False
    return True


def _is_made_of_aten_ops(replacement: Replacement, op: OpView) -> bool:
    """Torch can decompose into primitives, which nothing lowers, and into a convolution that no rule quantizes."""
    operands = op.node.all_input_nodes

    def call(*tensors: Tensor) -> Any:
        return replacement(**fx.map_arg(op.arguments, dict(zip(operands, tensors, strict=True)).__getitem__))

    examples = [torch.empty(x.shape, dtype=x.dtype) for node in operands for x in queries.values(node)]
    names = queries.op_names(internals.traced(call, examples))
    return all(name.startswith("aten.") and name != "aten.convolution.default" for name in names)


def _respelled(op: OpView) -> Replacement:
    spelling = _SPELLINGS[op.name]
    return lambda **given: spelling(*given.values())


def _as_torch_decomposes_it(op: OpView) -> Replacement:
    decomposition = internals.decomposition_of(op.target)
    return _calling(op, decomposition)


def _calling(op: OpView, function: Callable[..., Any]) -> Replacement:
    """Call a function as the op is called: its parameters may have other names than the schema's."""
    by_name = {each.name for each in internals.schema_of(op.target).arguments if each.kwarg_only}
    return lambda **given: function(
        *(x for name, x in given.items() if name not in by_name),
        **{name: x for name, x in given.items() if name in by_name and x is not None},
    )


def in_fewer_dims(op: OpView) -> Replacement:
    """The same op, with those neighbouring dims merged that it treats alike."""
    out = op.shape_out
    dim = op["dim"][0] if isinstance(op["dim"], list) and len(op["dim"]) == 1 else op["dim"]
    rank = max(map(len, op.shapes))
    dim = dim % rank if isinstance(dim, int) else dim
    changes: dict[str, Any] = {}
    if op.is_pointwise:
        runs = runs_broadcast_alike(op, range(rank))
    elif op.name in ("matmul", "linear") and min(map(len, op.shapes[:3])) > 1:
        runs = [*runs_broadcast_alike(op, range(rank - 2)), [rank - 2], [rank - 1]]
    elif isinstance(dim, int) and op.name != "stack":
        runs = [list(range(dim)), [dim], list(range(dim + 1, rank))]
        changes = {"dim": [1] if isinstance(op["dim"], list) else 1}
    else:
        raise Unsupported(f"{op.name} has no form with fewer dims")
    if len(runs) >= rank:
        raise Unsupported("none of its dims can be merged")
    call = _calling(op, op.target)

    def merged(x: Tensor) -> Tensor:
        is_a_weight = op.name == "linear" and x.dim() <= 2
        if is_a_weight or not x.dim() or (changes and x.dim() < rank):  # or the indices along that dim
            return x
        return x.reshape([math.prod((*[1] * (rank - x.dim()), *x.shape)[each] for each in run) for run in runs])

    def compute(**given: Any) -> Any:
        result = call(**internals.pytree.tree_map_only(torch.Tensor, merged, given) | changes)
        return internals.pytree.tree_map(lambda x: x.reshape(out), result)

    return compute


def runs_broadcast_alike(op: OpView, dims: range) -> list[list[int]]:
    """Group the result's dims. Neighbours can merge if each operand is broadcast along both or along neither."""
    out = op.shape_out
    shapes = [(*[1] * (len(out) - len(each.shape_out)), *each.shape_out) for each in op.before]
    sized = [dim for dim in dims if out[dim] > 1]
    return [list(run) for _, run in itertools.groupby(sized, lambda dim: [each[dim] > 1 for each in shapes])]


def _softplus(x: Tensor) -> Tensor:
    """The exponential stays below 1."""
    return x.relu() + ((x.abs() * -1).exp() + 1).log()


def _log_softmax(x: Tensor, dim: int) -> Tensor:
    """The logarithm is taken of a sum of at least 1, and not of each probability."""
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).log()


def _logsumexp(x: Tensor, dim: list[int], keepdim: bool) -> Tensor:
    largest = x.amax(dim, keepdim=True)
    result = largest + (x - largest).exp().sum(dim, keepdim=True).log()
    return result if keepdim else result.squeeze(dim)


def _clamped(x: Tensor, low: Any, high: Any) -> Tensor:
    x = x if low is None else (x - low).relu() + low
    return x if high is None else x - (x - high).relu()


def _power(x: Any, exponent: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return (exponent * math.log(x)).exp()
    if not isinstance(exponent, torch.Tensor) and exponent in range(2, 9):
        return math.prod([x] * (int(exponent) - 1), start=x)
    return (x.log() * exponent).exp()


def _flipped(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.tensor(range(x.shape[dim])[::-1]))
    return x


def _upper_triangle(size: int) -> Tensor:
    return torch.tensor([[float(row <= column) for column in range(size)] for row in range(size)])
