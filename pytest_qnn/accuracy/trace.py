"""Lining up the graph that was lowered with the user's float graph, op by op, with the values of both."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN, Captured, restored, state_of
from pytest_qnn.graph.source import location
from pytest_qnn.graph.tensors import Tensors, dense_copy, describe
from pytest_qnn.records import Culprit

_SAME_TENSOR_DB = 10


@dataclass(eq=False)
class Tap:
    """A result of one of the user's ops: `origin` in the float graph, `node` in the lowered one."""

    origin: Node
    node: Node
    parts: list[Node] = field(default_factory=list)  # the ops that the backend's passes made of it

    @property
    def op(self) -> Node:
        source = self.origin.all_input_nodes[0]
        return source if self.origin.target is operator.getitem or _folds_with_its_norm(source) else self.origin

    @property
    def label(self) -> str:
        path = queries.module_path(self.op)
        return queries.op_name(self.op.target).split(".")[-2:][0] + (f" ({path[-40:]})" if path else "")


@dataclass(frozen=True)
class Trace:
    """Each op's result in one call, in the float graph and in the graph that is lowered. It needs only the CPU."""

    captured: Captured
    graph: GraphModule
    call: int
    floats: dict[Node, Any]
    values: dict[Node, Any]
    taps: list[Tap]

    @classmethod
    def of(cls, captured: Captured, graph: GraphModule, call: int = 0) -> Trace:
        calls = captured.calls[: call + 1]
        floats, values = evaluate(captured.graph, calls), evaluate(graph, calls)
        return cls(captured, graph, call, floats, values, _align(captured.graph, floats, graph, values))

    def describe(self, tap: Tap, reason: str) -> Culprit:
        inputs = [self.floats[node] for node in tap.op.all_input_nodes]
        shapes = ", ".join(describe(value) for value in inputs if isinstance(value, torch.Tensor))
        sources = [node for part in tap.parts for node in part.all_input_nodes if not made_by(node, tap.parts)]
        sides = {"in": ", ".join(dict.fromkeys(filter(None, map(parameters, sources)))), "out": parameters(tap.node)}
        return Culprit(
            op=queries.op_name(tap.op.target),
            module=queries.module_path(tap.op),
            location=location(tap.op, self.captured.model),
            shapes=f"{shapes} -> {describe(self.floats[tap.origin])}",
            quantization="; ".join(f"{side}: {text}" for side, text in sides.items() if text),
            reason=reason,
        )


def evaluate(
    graph: GraphModule, calls: Sequence[Tensors], replace: Callable[[Node, Any], Any] = lambda _, value: value
) -> dict[Node, Any]:
    """Every node's value in the last of the calls. `replace` decides what later nodes see in its place."""
    values: dict[Node, Any] = {}

    class Noting(Interpreter):
        def run_node(self, node: Node) -> Any:
            value = super().run_node(node)
            values[node] = value.clone() if isinstance(value, torch.Tensor) else value  # ops may work in place
            return replace(node, value)

    with torch.no_grad(), quiet(), restored(state_of(graph)):
        for earlier in calls[:-1]:
            graph(*map(dense_copy, earlier))
        Noting(graph).run(*map(dense_copy, calls[-1]), enable_io_processing=False)
    return values


def _align(float_graph: GraphModule, floats: dict[Node, Any], graph: GraphModule, values: dict[Node, Any]) -> list[Tap]:
    """Most nodes carry their origin's name. Passes put new nodes where the replaced one stood."""
    origins = _results(float_graph, floats)
    position = {node.name: index for index, node in enumerate(origins)}
    nodes = _results(graph, values)
    marked = [position.get(node.meta.get(ORIGIN, "")) for node in nodes]
    taps: dict[int, Tap] = {}
    upcoming, parts = 0, []
    for index, node in enumerate(nodes):
        parts.append(node)
        own, later = marked[index], [at for at in marked[index + 1 :] if at is not None]
        if own in later or _folds_with_its_norm(node):
            continue  # more parts of the same op follow
        # A folded BatchNorm leaves its convolution with the value of the node after it.
        candidates = range(upcoming if own is None else own, later[0] if later else len(origins))
        scores = {at: _likeness(values[node], floats[origins[at]]) for at in candidates[:8]}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is None or scores[best] < _SAME_TENSOR_DB:
            closes_a_gap = own is None and scores and (index + 1 == len(nodes) or marked[index + 1] is not None)
            best = candidates[-1] if closes_a_gap else own
        elif own is not None and scores[own] >= _SAME_TENSOR_DB and not _is_norm(origins[best]):
            best = own
        if best is not None and values[node].shape == floats[origins[best]].shape:
            ops = [part.all_input_nodes[0] if part.target is operator.getitem else part for part in parts]
            taps[best] = Tap(origins[best], _dequantized(node), ops)
            upcoming, parts = best + 1, []
    return list(taps.values())


def parameters(node: Node) -> str:
    if not queries.is_dequantize(node):
        return ""
    given, bits = queries.arguments(node), queries.quantized_bits(node)
    if not isinstance(given.get("scale"), float):
        return f"{bits} bits per channel"
    return f"{bits} bits, scale {given['scale']:.3g}, zero point {given['zero_point']}"


def made_by(node: Node, ops: list[Node]) -> bool:
    return queries.producer(node) in ops


def _results(graph: GraphModule, values: dict[Node, Any]) -> list[Node]:
    varying = queries.input_dependent(graph)
    return [
        node
        for node in graph.graph.nodes
        if node in varying
        and node.users
        and (queries.is_op(node) or node.target is operator.getitem)
        and isinstance(values[node], torch.Tensor)
    ]


def _dequantized(node: Node) -> Node:
    """Where an op's result can be read without changing how the op is quantized."""
    users = list(node.users)
    return next(iter(users[0].users)) if len(users) == 1 and queries.is_quantize(users[0]) else node


def _is_norm(node: Node) -> bool:
    return "batch_norm" in queries.op_name(node.target)


def _folds_with_its_norm(node: Node) -> bool:
    """The two are lowered as one convolution. Reading between them would test a BatchNorm that the program lacks."""
    return queries.op_name(node.target).startswith("aten.conv") and [*map(_is_norm, node.users)] == [True]


def _likeness(one: torch.Tensor, other: torch.Tensor) -> float:
    return Difference(one, other).sqnr_db if one.shape == other.shape and one.numel() else -1000
