"""Interval analysis: the values that each node of a graph can have, whatever its inputs and its state hold."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind, short_name

_LARGEST_INTEGER = 2**31 - 2  # HTP holds every integer in int32, whose last value long division keeps for itself
_PICKS = "amax amin chunk expand expand_as gather index index_select repeat roll split split_with_sizes tile unbind"
_RANKINGS = ("max", "min", "sort", "topk")


class Bounds(NamedTuple):
    """What the graph proves of a node's values. By default, nothing."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False  # every value is a whole number
    masks: frozenset[int] = frozenset()  # the positions of the inputs that have to hold only 0 and 1 for this to be so

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    def is_zero_or(self, other: int) -> bool:
        """Whether there are at most two values: 0, and `other`, which is 1 or -1."""
        return self.whole and min(0, other) <= self.low and self.high <= max(0, other)


class Analysis:
    """The bounds of every node. `value_of` gives those in `constants`, and the inputs at `masks` are 0 or 1."""

    def __init__(
        self, module: GraphModule, constants: Collection[Node], value_of: Callable[[Node], Any], masks: Collection[int]
    ) -> None:
        self._value_of = value_of
        self._writes = [node for node in module.graph.nodes if queries.writes_to(node)]
        self._found: dict[Node, Bounds] = {}
        inputs = module.graph.find_nodes(op="placeholder")
        for position in masks:
            self._found[inputs[position]] = Bounds(0, 1, True, frozenset([position]))
        for node in module.graph.nodes:
            if node not in constants and node not in self._found:
                self._found[node] = _within_its_type(node, self._by_its_op(node))

    def of(self, operand: Any, reader: Node) -> Bounds:
        """The bounds of a node or a number, at the time that `reader` takes it."""
        if not isinstance(operand, Node):
            return _exactly(operand)
        if any(operand < write < reader and queries.root(write) is queries.root(operand) for write in self._writes):
            return _within_its_type(operand, Bounds())
        if operand not in self._found:
            self._found[operand] = _exactly(self._value_of(operand))
        return self._found[operand]

    def _by_its_op(self, node: Node) -> Bounds:
        if node.op != "call_function" or not queries.values(node):
            return Bounds()
        name = short_name(node.target)
        given = queries.arguments(node)

        def argument(which: str) -> Bounds:
            return self.of(given[which], node)

        if node.target is operator.getitem:
            source = node.all_input_nodes[0]
            if short_name(source.target) not in _RANKINGS:
                return self.of(source, node)
            return _positions(source) if node.args[1] else self.of(source.args[0], source)
        if node in Kind.CAST:
            source_bounds = self.of(node.args[0], node)
            return source_bounds if queries.yields_float(node) else _mapped(source_bounds, math.trunc, whole=True)
        if node in Kind.RESHAPE or node in Kind.TRANSPOSE or node in Kind.PICK or name in _PICKS.split():
            return self.of(node.args[0], node)
        if node in Kind.JOIN:
            return _union(*map(functools.partial(self.of, reader=node), given["tensors"]))
        if node in Kind.INDICES:
            return _positions(node)
        match name:
            case "add" | "sub" | "rsub":
                first, second = ("other", "self") if name == "rsub" else ("self", "other")
                factor = given.get("alpha", 1) * (1 if name == "add" else -1)
                return _pairwise(operator.add, argument(first), _product(argument(second), _exactly(factor)))
            case "mul":
                return _product(argument("self"), argument("other"))
            case "neg":
                return _product(argument("self"), _exactly(-1))
            case "abs":
                return argument("self")._replace(low=0, high=argument("self").magnitude)
            case "where" if "other" in given:
                return _union(argument("self"), argument("other"))
            case "masked_fill":
                return _union(argument("self"), argument("value"))
            case "relu":
                return _pairwise(max, argument("self"), _exactly(0))
            case "maximum" | "minimum":
                return _pairwise(max if name == "maximum" else min, argument("self"), argument("other"))
            case "clamp" | "clamp_min" | "clamp_max":
                clamped = argument("self")
                for limit, choose in (("min", max), ("max", min)):
                    if given.get(limit) is not None:
                        clamped = _pairwise(choose, clamped, argument(limit))
                return clamped
            case "sum" | "cumsum" if queries.yields_float(node) or argument("self").whole:
                return _product(argument("self"), Bounds(0, _count_along(node), True))
            case "remainder" if argument("other").low > 0:
                divisor = argument("other")
                if queries.yields_float(node):
                    return divisor._replace(low=0, whole=False)
                return divisor._replace(low=0, high=divisor.high - 1)
            case "floor_divide" if argument("other").low >= 1 and not queries.yields_float(node):
                divisor = argument("other")
                quotient = _mapped(_union(argument("self"), _exactly(0)), lambda x: x // divisor.low, whole=True)
                return quotient._replace(masks=quotient.masks | divisor.masks)
            case "sigmoid" | "softmax" | "one_hot":
                return Bounds(0, 1)
        return Bounds()


def _exactly(value: Any) -> Bounds:
    if not isinstance(value, int | float | torch.Tensor):
        return Bounds()
    x = value if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
    if not x.numel() or x.is_complex() or x.isnan().any():
        return Bounds()
    return Bounds(float(x.min()), float(x.max()), not x.is_floating_point() or bool((x == x.round()).all()))


def _mapped(bounds: Bounds, rising: Callable[[float], float], *, whole: bool) -> Bounds:
    low, high = (rising(end) if math.isfinite(end) else end for end in (bounds.low, bounds.high))
    return Bounds(low, high, whole, bounds.masks)


def _pairwise(combine: Callable[[float, float], float], one: Bounds, other: Bounds) -> Bounds:
    """Return the bounds of a function that has its extremes at the ends of both ranges."""
    ends = [combine(a, b) for a in (one.low, one.high) for b in (other.low, other.high)]
    if any(map(math.isnan, ends)):
        return Bounds()
    return Bounds(min(ends), max(ends), one.whole and other.whole, one.masks | other.masks)


def _product(one: Bounds, other: Bounds) -> Bounds:
    return _pairwise(lambda a, b: a * b if a and b else 0, one, other)


def _union(*all_bounds: Bounds) -> Bounds:
    lows, highs, wholes, masks = zip(*all_bounds, strict=True)
    return Bounds(min(lows), max(highs), all(wholes), frozenset().union(*masks))


def _count_along(node: Node) -> float:
    """How many of its first operand's values go into one result of a reduction."""
    shape = queries.values(node.all_input_nodes[0])[0].shape
    default = -1 if node in Kind.ORDERING else None
    dims = queries.arguments(node).get("dim", default)
    dims = [dims] if isinstance(dims, int) else dims
    sizes = [shape[dim] for dim in dims] if dims and shape else list(shape)
    return math.prod(sizes) if all(isinstance(size, int) for size in sizes) else math.inf


def _positions(node: Node) -> Bounds:
    return Bounds(0, _count_along(node) - 1, True)


def _within_its_type(node: Node, bounds: Bounds) -> Bounds:
    """Fit an integer's bounds to its type, in which it can wrap around, and to any table that it indexes."""
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor) or value.is_floating_point() or value.is_complex():
        return bounds
    if value.dtype == torch.bool:
        return Bounds(0, 1, True)
    limits = torch.iinfo(value.dtype)
    low, high = max(limits.min, -_LARGEST_INTEGER), min(limits.max, _LARGEST_INTEGER)
    if bounds.low < low or bounds.high > high:
        bounds = Bounds(low, high)
    rows = _rows_of_its_table(node)
    if rows is None:
        return bounds._replace(whole=True)
    return Bounds(max(bounds.low, 0), min(bounds.high, rows - 1), True, bounds.masks)


def _rows_of_its_table(node: Node) -> int | None:
    """The size of a table that is looked up with all of the node's values, by an op that takes no negative index."""
    for user in node.users:
        given = queries.arguments(user)
        name = short_name(user.target)
        rows = None
        if queries.is_reshape(user) and user.args[0] is node:
            rows = _rows_of_its_table(user)
        elif name in ("embedding", "gather", "index_select") and given.get("indices", given.get("index")) is node:
            shape = queries.values(user.all_input_nodes[0])[0].shape or (1,)
            rows = shape[given.get("dim", 0)]
        is_rewritten = any(queries.writes_to(each) and queries.root(each) is queries.root(node) for each in node.users)
        if isinstance(rows, int) and not is_rewritten:
            return rows
    return None
