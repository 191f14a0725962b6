"""Which elements of an output come from which operand of a concatenation, wherever they were moved after it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from pytest_qnn.compat.quiet import quiet
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import restored, state_of
from pytest_qnn.graph.tensors import Tensors, dense_copy

# The label of every part that does not depend on the inputs. A class token of 1e-6 rounds to zero even at 16 bits,
# and harms nothing.
CONSTANT = -1
_JOINS = re.compile(r"aten\.(cat|concat|concatenate|[hvd]?stack|column_stack)\.")
_MOVES = re.compile(
    r"aten\.((un)?flatten|flip|movedim|narrow|permute|reshape|select|slice|(un)?squeeze|swapaxes|t|transpose|view)"
    r"(_copy)?\."
)
_KEEPS_PLACES = re.compile(r"aten\.(alias|clone|contiguous|detach|dropout|relu|_?to|type_as)(_|_copy)?\.")


def label_parts(graph: GraphModule, calls: Sequence[Tensors]) -> list[Tensors]:
    """For each call and output, integers of its shape that differ by part. Empty if no output is a concatenation."""
    if not any(map(_is_joined, queries.outputs(graph))):
        return []
    with torch.no_grad(), quiet(), restored(state_of(graph)):
        return [_Labeller(graph).label(call) for call in calls]


def is_join(node: Node) -> bool:
    return bool(_JOINS.match(queries.op_name(node.target)))


def _is_joined(node: Node) -> bool:
    node = queries.producer(node)
    name = queries.op_name(node.target)
    hands_on = _MOVES.match(name) or _KEEPS_PLACES.match(name)
    return _is_joined(node.all_input_nodes[0]) if hands_on else is_join(node)


class _Labeller(Interpreter):
    """Runs the graph for its shapes, then repeats its last joins and moves on a label for each operand."""

    def __init__(self, graph: GraphModule) -> None:
        super().__init__(graph)
        self._outputs, self._varying = queries.outputs(graph), queries.input_dependent(graph)
        self._shapes: dict[Node, torch.Size] = {}
        self._others: dict[Node, Any] = {}
        self._numbers = itertools.count()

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
            label = next(self._numbers) if node in self._varying else CONSTANT
            return torch.full(self._shapes[node], label, dtype=torch.int32)
        op: Any = queries.producer(node)
        if _KEEPS_PLACES.match(queries.op_name(op.target)):
            return self._labels(op.all_input_nodes[0])
        return op.target(*map_arg(op.args, self._labels), **map_arg(op.kwargs, self._labels)).contiguous()
