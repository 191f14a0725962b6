"""Lining up the graph that was lowered with the user's float graph, op by op, with the values of both."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import Blame
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN, Captured
from pytest_qnn.graph.interpreter import GraphInterpreter, state_of
from pytest_qnn.graph.kinds import Kind, short_name
from pytest_qnn.graph.segment import Cutter
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.graph.storage import NodeValues, TensorFile
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Culprit

_SAME_TENSOR_DB = 10
_NEARER_DB = 6
_TRACED_BYTES = 64 << 20  # kept in memory, of each graph's values


@dataclass(eq=False)
class OpTensor:
    """A result of one of the user's ops: `origin` in the float graph, `node` in the lowered one."""

    origin: Node
    node: Node
    parts: list[Node] = field(default_factory=list)  # the ops that the backend's passes made of it

    @property
    def op(self) -> Node:
        source = self.origin.all_input_nodes[0]
        return source if self.origin.target is operator.getitem or queries.folds_with_its_norm(source) else self.origin

    @property
    def label(self) -> str:
        path = queries.module_path(self.op)
        return f"{path} ({short_name(self.op.target)})" if path else short_name(self.op.target)


class Cause(NamedTuple):
    op: Node | None  # in the user's graph; None if that is not at hand
    blame: Blame
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """Each op's result in one call, in the float graph and in the graph that is lowered. It needs only the CPU."""

    captured: Captured
    graph: GraphModule
    call: int
    floats: NodeValues  # of the float graph
    values: NodeValues  # of the graph that is lowered
    tensors: list[OpTensor]

    @classmethod
    def of(cls, captured: Captured, graph: GraphModule) -> Trace:
        floats, values = _both(captured.graph, graph, captured.calls[:1])
        return cls(captured, graph, 0, floats, values, _align(captured.graph, floats, graph, values))

    def at(self, call: int) -> Trace:
        if call == self.call:
            return self
        other = dataclasses.replace(self, call=call)
        floats, values = _both(self.captured.graph, self.graph, other.calls)
        return dataclasses.replace(other, floats=floats, values=values)

    @property
    def calls(self) -> Sequence[Tensors]:
        """This call, after those that lead to its state."""
        return self.captured.calls[0 if self.has_state else self.call : self.call + 1]

    @functools.cached_property
    def cutter(self) -> Cutter:
        return Cutter(self.graph)

    @functools.cached_property
    def has_state(self) -> bool:
        return bool(state_of(self.graph))

    @functools.cached_property
    def ops(self) -> list[Node]:
        return queries.varying_ops(self.captured.graph)

    @functools.cached_property
    def is_one_op(self) -> bool:
        return len(queries.computing_ops(self.captured.graph)) <= 1

    @functools.cached_property
    def quantization_db(self) -> dict[OpTensor, float]:
        """The fake-quantized module against float, after each op."""
        return {tensor: sqnr_db(self.values[tensor.node], self.floats[tensor.origin]) for tensor in self.tensors}

    def lowered_as(self, node: Node) -> Node:
        """For an input or a result in the user's graph, where it can be read in the graph that is lowered."""
        return self._twins.get(node, node)

    @functools.cached_property
    def _twins(self) -> dict[Node, Node]:
        ours, theirs = (graph.graph.find_nodes(op="placeholder") for graph in (self.captured.graph, self.graph))
        inputs = dict(zip(ours, map(queries.dequantized, theirs), strict=True))
        return inputs | {tensor.origin: tensor.node for tensor in self.tensors}

    def describe(self, op: Node, reason: str) -> Culprit:
        sides = {}
        if tensor := next((tensor for tensor in self.tensors if tensor.op is op), None):
            sources = [
                node
                for part in tensor.parts
                for node in part.all_input_nodes
                if queries.producer(node) not in tensor.parts
            ]
            sides = {
                "in": " | ".join(dict.fromkeys(filter(None, map(parameters, sources)))),
                "out": parameters(tensor.node),
            }
        quantization = "; ".join(f"{side}: {text}" for side, text in sides.items() if text)
        return culprit_at(op, self.captured.model, reason, quantization)


def _both(float_graph: GraphModule, graph: GraphModule, calls: Sequence[Tensors]) -> tuple[NodeValues, NodeValues]:
    """The values of both graphs in the last of the calls."""
    floats = _last_values(float_graph, calls)
    return floats, floats if graph is float_graph else _last_values(graph, calls)


def _last_values(graph: GraphModule, calls: Sequence[Tensors]) -> NodeValues:
    interpreter = GraphInterpreter(graph)
    values = _TracedValues(TensorFile(_TRACED_BYTES))

    def note(position: int, node: Node, value: Any) -> Any:
        if position + 1 < len(calls):
            return value
        if node in interpreter.overwritten or node.op == "output":
            values[node] = pytree.tree_map_only(torch.Tensor, torch.clone, value) if interpreter.overwritten else value
        elif not _only_rounds(node) or not interpreter.overwritten.isdisjoint(node.all_input_nodes):
            values[node] = value
        return value

    interpreter.run(calls, note)
    return values


class _TracedValues(NodeValues):
    """A quantize or a dequantize is run again when its value is asked for, which saves two thirds of the room."""

    def __getitem__(self, node: Node) -> Any:
        if node in self or not _only_rounds(node):
            return super().__getitem__(node)
        return node.target(*map_arg(node.args, self.__getitem__), **node.kwargs)  # type: ignore[operator]

    def like(self, node: Node) -> Any:
        return super().like(node if node in self else queries.producer(node))


def _only_rounds(node: Node) -> bool:
    return queries.is_quantize(node) or queries.is_dequantize(node)


def _align(float_graph: GraphModule, floats: NodeValues, graph: GraphModule, values: NodeValues) -> list[OpTensor]:
    """Pair each result in the user's graph with its node in the lowered one.

    Most nodes carry their origin's name. Passes put new nodes where the replaced one stood.
    """
    origins = _results(float_graph, floats)
    position = {node.name: index for index, node in enumerate(origins)}
    nodes = _results(graph, values)
    marked = [position.get(node.meta.get(ORIGIN, "")) for node in nodes]
    tensors: dict[int, OpTensor] = {}
    upcoming = 0
    parts = []
    last_part = {own: index for index, own in enumerate(marked) if own is not None}
    for index, node in enumerate(nodes):
        parts.append(node)
        own = marked[index]
        if (own is not None and last_part[own] > index) or queries.folds_with_its_norm(node):
            continue  # more parts of the same op follow
        # A folded BatchNorm leaves its convolution with the value of the node after it.
        later = (marked[at] for at in range(index + 1, len(marked)))
        end = next((at for at in later if at is not None), len(origins))
        candidates = range(upcoming if own is None else own, end)
        if own is not None and (len(candidates) == 1 or graph is float_graph) and origins[own] not in Kind.BATCH_NORM:
            candidates = range(own, own + 1)
        scores = {at: _likeness(values[node], floats[origins[at]]) for at in candidates[:8] if [own] != [*candidates]}
        best = max(scores, key=scores.__getitem__, default=None)
        if own is not None and own + 1 in candidates and _is_the_norm_of(origins[own + 1], origins[own]):
            best = own + 1  # it was folded, however far the noise has taken its value from float's
        elif best is None or scores[best] < _SAME_TENSOR_DB:
            closes_a_gap = own is None and scores and (index + 1 == len(nodes) or marked[index + 1] is not None)
            best = candidates[-1] if closes_a_gap else own
        elif own is not None and scores[own] >= _SAME_TENSOR_DB and origins[best] not in Kind.BATCH_NORM:
            best = own
        elif own is None:
            # An op's first parts can resemble its result, as an attention's values do if they have a large bias.
            unmarked = itertools.takewhile(lambda at: marked[at] is None, range(index + 1, len(nodes)))
            alike = (nodes[at] for at in unmarked if values.like(nodes[at]).shape == values.like(node).shape)
            if any(_likeness(values[each], floats[origins[best]]) > scores[best] + _NEARER_DB for each in alike):
                continue
        if best is not None and values.like(node).shape == floats.like(origins[best]).shape:
            ops = [part.all_input_nodes[0] if part.target is operator.getitem else part for part in parts]
            tensors[best] = OpTensor(origins[best], queries.dequantized(node), ops)
            upcoming = best + 1
            parts = []
    return list(tensors.values())


def _is_the_norm_of(node: Node, source: Node) -> bool:
    return queries.is_folded_norm(node) and node.all_input_nodes[0] is source


def parameters(node: Node) -> str:
    if not queries.is_dequantize(node):
        return ""
    given = queries.arguments(node)
    bits = queries.quantized_bits(node)
    if not isinstance(given.get("scale"), float):
        return f"{bits} bits per channel"
    return f"{bits} bits, scale {given['scale']:.3g}, zero point {given['zero_point']}"


def _results(graph: GraphModule, values: NodeValues) -> list[Node]:
    varying = queries.input_dependent(graph, state=True)
    return [
        node
        for node in graph.graph.nodes
        if node in varying
        and node.users
        and (queries.is_op(node) or node.target is operator.getitem)
        and isinstance(values.like(node), torch.Tensor)
    ]


def _likeness(one: torch.Tensor, other: torch.Tensor) -> float:
    return sqnr_db(one, other) if one.shape == other.shape and one.numel() else -1000
