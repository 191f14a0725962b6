"""Lining up the graph that was lowered with the user's float graph, op by op, with the values of both."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Interpreter, Node, map_arg

from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.compat.internals import pytree
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import Blame
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN, Captured
from pytest_qnn.graph.kinds import Kind, short_name
from pytest_qnn.graph.running import restored, state_of
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.graph.tensors import Tensors, dense_copy
from pytest_qnn.records import Culprit

_SAME_TENSOR_DB = 10
_LARGE = 2**18  # elements


@dataclass(eq=False)
class Tap:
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
    def has_state(self) -> bool:
        return bool(state_of(self.graph))

    @functools.cached_property
    def ops(self) -> list[Node]:
        return queries.varying_ops(self.captured.graph)

    @functools.cached_property
    def is_one_op(self) -> bool:
        return len(queries.computing_ops(self.captured.graph)) <= 1

    @functools.cached_property
    def quantization_db(self) -> dict[Tap, float]:
        """The fake-quantized module against float, after each op."""
        return {tap: sqnr_db(self.values[tap.node], self.floats[tap.origin]) for tap in self.taps}

    def lowered_as(self, node: Node) -> Node:
        """For an input or a result in the user's graph, where it can be read in the graph that is lowered."""
        return self._twins.get(node, node)

    @functools.cached_property
    def _twins(self) -> dict[Node, Node]:
        ours, theirs = (graph.graph.find_nodes(op="placeholder") for graph in (self.captured.graph, self.graph))
        inputs = dict(zip(ours, map(queries.dequantized, theirs), strict=True))
        return inputs | {tap.origin: tap.node for tap in self.taps}

    def describe(self, op: Node, reason: str) -> Culprit:
        sides = {}
        if tap := next((tap for tap in self.taps if tap.op is op), None):
            sources = [
                node for part in tap.parts for node in part.all_input_nodes if queries.producer(node) not in tap.parts
            ]
            sides = {
                "in": " | ".join(dict.fromkeys(filter(None, map(parameters, sources)))),
                "out": parameters(tap.node),
            }
        quantization = "; ".join(f"{side}: {text}" for side, text in sides.items() if text)
        return culprit_at(op, self.captured.model, reason, quantization)


def evaluate(
    graph: GraphModule,
    calls: Iterable[Tensors],
    replace: Callable[[int, Node, Any], Any] = lambda _, node, value: value,
    keep: Collection[Node] | None = None,
    rescue: Callable[[Node], Any] | None = None,
    known: Mapping[Node, Any] | None = None,
    after: Callable[[dict[Node, Any]], None] | None = None,
) -> list[dict[Node, Any]]:
    """For each call in turn, the value of every node, or of those in `keep`.

    `replace` is given the call's position, a node and its value, and decides what later nodes see in its place.
    `rescue` gives the value of a node that raises. A node in `known` has that value, and is not run.
    `after` is given each call's values, which are then dropped.
    """
    noted: list[dict[Node, Any]] = []
    overwritten = queries.overwritten(graph)

    class Noting(Interpreter):
        def run_node(self, node: Node) -> Any:
            try:
                value = known[node] if known and node in known else super().run_node(node)
            except (RuntimeError, IndexError):
                if rescue is None:
                    raise
                value = rescue(node)
            value = value.detach() if isinstance(value, torch.nn.Parameter) else value
            if keep is None or node in keep:
                shared = node in overwritten or (overwritten and node.op == "output")
                noted[-1][node] = pytree.tree_map_only(torch.Tensor, torch.clone, value) if shared else value
            return replace(len(noted) - 1, node, value)

    interpreter = Noting(graph)
    with torch.no_grad(), quiet(), restored(state_of(graph)):
        for call in calls:
            noted.append({})
            interpreter.run(*map(dense_copy, call), enable_io_processing=False)
            if after:
                after(noted[-1])
                noted[-1] = {}
    return noted


def _both(
    float_graph: GraphModule, graph: GraphModule, calls: Sequence[Tensors]
) -> tuple[dict[Node, Any], dict[Node, Any]]:
    floats = evaluate(float_graph, calls)[-1]
    if graph is float_graph:
        return floats, floats
    kept = {node for node in graph.graph.nodes if not _is_a_large_weight(graph, node)}
    return floats, _Values(evaluate(graph, calls, keep=kept)[-1])


class _Values(dict[Node, Any]):
    """A large weight is dequantized when it is asked for, since in float it takes four times the memory."""

    def __missing__(self, node: Node) -> Any:
        if not queries.is_dequantize(node):
            raise KeyError(node)
        return node.target(*map_arg(node.args, self.__getitem__), **node.kwargs)  # type: ignore[operator]


def _is_a_large_weight(graph: GraphModule, node: Node) -> bool:
    stored = node.all_input_nodes[0] if queries.is_dequantize(node) else node
    return stored is not node and stored.op == "get_attr" and queries.attribute(graph, stored).numel() >= _LARGE


def _align(float_graph: GraphModule, floats: dict[Node, Any], graph: GraphModule, values: dict[Node, Any]) -> list[Tap]:
    """Most nodes carry their origin's name. Passes put new nodes where the replaced one stood."""
    origins = _results(float_graph, floats)
    position = {node.name: index for index, node in enumerate(origins)}
    nodes = _results(graph, values)
    marked = [position.get(node.meta.get(ORIGIN, "")) for node in nodes]
    taps: dict[int, Tap] = {}
    upcoming = 0
    parts = []
    for index, node in enumerate(nodes):
        parts.append(node)
        own = marked[index]
        later = [at for at in marked[index + 1 :] if at is not None]
        if own in later or queries.folds_with_its_norm(node):
            continue  # more parts of the same op follow
        # A folded BatchNorm leaves its convolution with the value of the node after it.
        candidates = range(upcoming if own is None else own, later[0] if later else len(origins))
        if own is not None and (len(candidates) == 1 or graph is float_graph) and origins[own] not in Kind.BATCH_NORM:
            candidates = range(own, own + 1)
        scores = {at: _likeness(values[node], floats[origins[at]]) for at in candidates[:8] if [own] != [*candidates]}
        best = max(scores, key=scores.__getitem__, default=None)
        if best is None or scores[best] < _SAME_TENSOR_DB:
            closes_a_gap = own is None and scores and (index + 1 == len(nodes) or marked[index + 1] is not None)
            best = candidates[-1] if closes_a_gap else own
        elif own is not None and scores[own] >= _SAME_TENSOR_DB and origins[best] not in Kind.BATCH_NORM:
            best = own
        if best is not None and values[node].shape == floats[origins[best]].shape:
            ops = [part.all_input_nodes[0] if part.target is operator.getitem else part for part in parts]
            taps[best] = Tap(origins[best], queries.dequantized(node), ops)
            upcoming = best + 1
            parts = []
    return list(taps.values())


def parameters(node: Node) -> str:
    if not queries.is_dequantize(node):
        return ""
    given = queries.arguments(node)
    bits = queries.quantized_bits(node)
    if not isinstance(given.get("scale"), float):
        return f"{bits} bits per channel"
    return f"{bits} bits, scale {given['scale']:.3g}, zero point {given['zero_point']}"


def _results(graph: GraphModule, values: dict[Node, Any]) -> list[Node]:
    varying = queries.input_dependent(graph, state=True)
    return [
        node
        for node in graph.graph.nodes
        if node in varying
        and node.users
        and (queries.is_op(node) or node.target is operator.getitem)
        and isinstance(values[node], torch.Tensor)
    ]


def _likeness(one: torch.Tensor, other: torch.Tensor) -> float:
    return sqnr_db(one, other) if one.shape == other.shape and one.numel() else -1000
