"""Computing one op on the CPU from the inputs that it had on the target, so that it answers only for its own error."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.floors import FP16_ROUNDING, FP16_SMALLEST
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import Compute, GraphInterpreter, run_graph
from pytest_qnn.graph.storage import DiskBackedCalls, lazy_map
from pytest_qnn.graph.tensors import Tensors

_JITTERED_DRAWS = 4


class OpReferences:
    """Each method runs only the nodes between a result and those that were read before it, and gives it by call."""

    def __init__(
        self, trace: Trace, calls: Sequence[Tensors], results: Sequence[Mapping[Node, Any]], read: Collection[Node]
    ) -> None:
        """`results` holds the target's results in each of the calls. Only those in `read` are used."""
        self.trace = trace
        self.calls = calls
        self.results = results
        self.read = read
        self._read_as = {twin: node for node in read for twin in queries.twins(node)}
        self._cuts = set(filter(trace.cutter.can_cut_at, read))
        self._interpreter = GraphInterpreter(trace.graph)

    def plain(self, node: Node, *, unread: Collection[Node] = ()) -> Sequence[Any]:
        """As the fake-quantized module computes it. It raises if an operand is garbage, such as a wild index."""
        return self._compute(node, lambda _, value: value, unread=unread)

    def as_used(self, node: Node) -> Sequence[Any]:
        """The value as the next op got it on the target."""
        if node in self._read_as:
            return lazy_map(lambda results: results[self._read_as[node]], self.results)
        return self.plain(node)

    def fused(self, node: Node) -> Sequence[Any]:
        """As a fused op computes it: with no rounding between its parts, and with fp16 inputs and weights."""
        unrounded: dict[Node, Any] = {}

        def change(each: Node, value: Any) -> Any:
            if queries.is_op(each):
                unrounded[each] = value
            elif each not in self._read_as and queries.is_dequantize(each) and queries.producer(each) in unrounded:
                return unrounded[queries.producer(each)].clone()
            return value.half().to(value.dtype) if _is_held_in_fp16(each, value) else value

        return self._compute(node, change)

    def whole_norm(self, node: Node) -> Sequence[Any]:
        """A spelled-out RMS norm from its input, as its fused op computes it, whatever its parts gave."""
        return self.plain(node, unread=queries.rms_norm_parts(node))

    def unclipped(self, node: Node) -> Sequence[Any]:
        """With each value that lies beyond its calibrated range kept as it is."""
        unrounded: dict[Node, Any] = {}

        def change(each: Node, value: Any) -> Any:
            if any(map(queries.is_quantize, each.users)):
                unrounded[each] = value
            step = queries.step_of(each) if queries.is_dequantize(each) else None
            exact = unrounded.get(queries.producer(each))
            return value.where((value - exact).abs() <= step, exact) if step and exact is not None else value

        return self._compute(node, change)

    def jittered(self, node: Node, roundings: float) -> list[Sequence[Any]]:
        """A few draws, each with the operands off by this many fp16 roundings. They show how large the terms are."""
        generator = torch.Generator().manual_seed(0)

        def jitter(value: torch.Tensor) -> torch.Tensor:
            if not value.is_floating_point():
                return value.clone()
            share = torch.where(value.abs() < FP16_SMALLEST, 1, roundings * FP16_ROUNDING)  # HTP flushes the smallest
            return value * (1 + share * torch.randn(value.shape, generator=generator)).to(value.dtype)

        def change(each: Node, value: Any) -> Any:
            return jitter(value) if _is_held_in_fp16(each, value) else value

        return [self._compute(node, change, alter=jitter) for _ in range(_JITTERED_DRAWS)]

    def discards_what_is_not_finite(self, read: Node) -> bool:
        """Whether no output depends on what the target has in place of an inf or a NaN, as after a `where`."""

        def as_on_the_target(position: int, values: Mapping[Node, Any]) -> Any:
            args, kwargs = torch.fx.map_arg((read.args, read.kwargs), values.__getitem__)
            value = read.target(*args, **kwargs)  # type: ignore[operator]
            return value.where(value.isfinite(), self.results[position][read])

        graph = self.trace.graph
        calls = zip(run_graph(graph, self.calls), run_graph(graph, self.calls, {read: as_on_the_target}), strict=True)
        pairs = (pair for call in calls for pair in zip(*call, strict=True))
        return all(one.double().allclose(other.double(), 0, 0, equal_nan=True) for one, other in pairs)

    def _compute(
        self,
        result: Node,
        change: Callable[[Node, Any], Any],
        *,
        alter: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
        unread: Collection[Node] = (),
    ) -> Sequence[Any]:
        """`change` is applied to each value that is computed, and `alter` to each that is the target's."""
        segment = self.trace.cutter.segment([result], self._cuts.difference(unread) if unread else self._cuts)

        def from_the_target(node: Node) -> Compute:
            return lambda position, _: alter(self.results[position][node])

        given = {twin: from_the_target(node) for node in segment.cut_at for twin in queries.twins(node)}
        found = DiskBackedCalls()

        def replace(position: int, node: Node, value: Any) -> Any:
            if node in given:
                return value
            value = change(node, value)
            if node is result:
                found.append([value.clone() if node in self._interpreter.overwritten else value])
            if node in self._read_as and node not in unread:  # a later write or state uses the target's own
                return alter(self.results[position][self._read_as[node]])
            return value

        self._interpreter.run(self.calls, replace, nodes=sorted({*segment.nodes, *given}), instead=given)
        return found.column(0)


def _is_held_in_fp16(node: Node, value: Any) -> bool:
    """An input or a weight that is not quantized. State is left alone: a write to a copy of it would be lost."""
    given = node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor) and value.is_floating_point()
    quantized = any(queries.is_quantize(user) or queries.is_dequantize(user) for user in node.users)
    return given and not quantized and not any(queries.writes_to(user) is node for user in node.users)
