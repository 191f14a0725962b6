"""Which elements of an output come from which operand of a concatenation, wherever they were moved after it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from pytest_qnn.accuracy.checks import Sqnr
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import restored, state_of
from pytest_qnn.graph.tensors import Tensors, dense_copy

SURVIVES = Sqnr(3)
# Fewer values than this can all lie near zero by chance: with twelve healthy one-logit heads at 8a8w, some head
# rounds to zero on 3 inputs of 25, while the output is 37 to 39 dB from float.
_SMALLEST_PART = 4
# A constant below this share of the output's peak is lost even at 16 bits, and harms nothing: a class token of 1e-6.
_NEGLIGIBLE = 1e-4
_JOINS = re.compile(r"aten\.(cat|concat|concatenate|[hvd]?stack|column_stack)\.")
_MOVES = re.compile(
    r"aten\.((un)?flatten|flip|movedim|narrow|permute|reshape|select|slice|(un)?squeeze|swapaxes|t|transpose|view)"
    r"(_copy)?\."
)
_SCALES = re.compile(r"aten\.(abs|div|mul|neg)_?\.")
_KEEPS_PLACES = re.compile(r"aten\.(alias|clone|contiguous|detach|dropout|relu|_?to|type_as)(_|_copy)?\.")


def label_parts(graph: GraphModule, calls: Sequence[Tensors]) -> list[Tensors]:
    """For each call and output, integers of its shape that differ by part, and are negative for a constant.

    It is empty if no output is a concatenation.
    """
    if not any(map(_is_joined, queries.outputs(graph))):
        return []
    with torch.no_grad(), quiet(), restored(state_of(graph)):
        return [_Labeller(graph).label(call) for call in calls]


def first_lost(
    labels: torch.Tensor, exact: torch.Tensor, candidates: Sequence[torch.Tensor], rule: Sqnr, *, constants: bool
) -> int | None:
    """The label of the first part that no candidate keeps. Scores beside pixel coordinates can all round to zero."""
    for number, part in _parts(labels):
        exempt = number < 0 and not (constants and exact[part].abs().max() > _NEGLIGIBLE * exact.abs().max())
        if not exempt and part.sum() >= _SMALLEST_PART and _is_lost(part, exact, candidates, rule):
            return number
    return None


def too_few_to_judge(labels: torch.Tensor, exact: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether a part is lost that may lie near zero by chance."""
    small = [part for number, part in _parts(labels) if number >= 0 and part.sum() < _SMALLEST_PART]
    return any(_is_lost(part, exact, [target], SURVIVES) for part in small)


def _parts(labels: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
    numbers: list[int] = labels.unique().tolist()
    return [(number, labels == number) for number in numbers] if len(numbers) > 1 else []


def _is_lost(part: torch.Tensor, exact: torch.Tensor, candidates: Sequence[torch.Tensor], rule: Sqnr) -> bool:
    return bool(exact[part].any()) and not any(rule.passes(Difference(x[part], exact[part])) for x in candidates)


def is_join(node: Node) -> bool:
    return bool(_JOINS.match(queries.op_name(node.target)))


def _is_joined(node: Node) -> bool:
    node = queries.producer(node)
    name = queries.op_name(node.target)
    hands_on = _MOVES.match(name) or _keeps_places(node)
    return _is_joined(node.all_input_nodes[0]) if hands_on else is_join(node)


def _keeps_places(node: Node) -> bool:
    """Also an op that scales each element, so that what a part has lost stays lost."""
    name = queries.op_name(node.target)
    if _SCALES.match(name):
        return [x.shape for x in queries.values(queries.producer(node.all_input_nodes[0]))] == [
            x.shape for x in queries.values(node)
        ]
    return bool(_KEEPS_PLACES.match(name))


class _Labeller(Interpreter):
    """Runs the graph for its shapes, then repeats its last joins and moves on a label for each operand."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self._outputs, self._varying = queries.outputs(graph), queries.input_dependent(graph)
        self._shapes: dict[Node, torch.Size] = {}
        self._others: dict[Node, Any] = {}
        self._numbers = itertools.count(1)

    def label(self, call: Tensors) -> Tensors:
        self.run(*map(dense_copy, call))
        return tuple(map(self._labels, self._outputs))

    def run_node(self, n: Node) -> Any:
        value = super().run_node(n)
        if isinstance(value, torch.Tensor):
            self._shapes[n] = value.shape
        elif isinstance(value, int):  # a dynamic size
            self._others[n] = value
        return value

    def _labels(self, node: Node) -> Any:
        if node in self._others:
            return self._others[node]
        if not _is_joined(node):
            label = next(self._numbers) * (1 if node in self._varying else -1)
            return torch.full(self._shapes[node], label, dtype=torch.int32)
        op: Any = queries.producer(node)
        if _keeps_places(op):
            return self._labels(op.all_input_nodes[0])
        return op.target(*map_arg(op.args, self._labels), **map_arg(op.kwargs, self._labels)).contiguous()
