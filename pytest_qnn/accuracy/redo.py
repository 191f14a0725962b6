"""Redoing each op on the CPU from the target's own inputs, which tells an op that errs from one that inherits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.difference import pool
from pytest_qnn.accuracy.floors import FP16_ROUNDING, FP16_SMALLEST, TERMS
from pytest_qnn.accuracy.taps import twins
from pytest_qnn.accuracy.ties import decision_of
from pytest_qnn.accuracy.trace import Trace, evaluate
from pytest_qnn.graph import norms, queries
from pytest_qnn.graph.tensors import Tensors

Values = list[dict[Node, Any]]
_SHAKES = 4


class Redo:
    """Each way to redo the ops costs a pass over the graph, and is made only when it is asked for."""

    def __init__(self, trace: Trace, calls: Sequence[Tensors], readings: Sequence[Mapping[Node, torch.Tensor]]) -> None:
        self._trace = trace
        self.calls = calls
        self.readings = readings
        self.constants = trace.values
        self._read_as = {twin: node for node in readings[0] for twin in twins(node)}
        unread = [node for node in trace.graph.graph.nodes if queries.is_dequantize(node) and node not in self._read_as]
        self._rounded = set(filter(queries.is_op, map(queries.producer, unread)))  # between the results that were read
        self._discarded: dict[Node, bool] = {}
        self.raised: set[Node] = set()  # on garbage, such as wild indices

    @functools.cached_property
    def plain(self) -> Values:
        """Beside the results that were read, it holds the outputs and the operands of each decision."""
        graph = self._trace.graph.graph
        operands = [x for node in graph.nodes if (made := decision_of(node)) for x in made.op.all_input_nodes]
        return self._pass(lambda node, value, seen: value, also=[*operands, graph.output_node()])

    @functools.cached_property
    def fused(self) -> Values:
        """As a fused op computes: no rounding between the results that were read, and fp16 inputs and weights."""

        def change(node: Node, value: Any, seen: Mapping[Node, Any]) -> Any:
            if queries.is_dequantize(node) and (source := queries.producer(node)) in seen:
                return seen[source].clone()
            if _is_given_float(node, value):
                return value.half().to(value.dtype)
            return value

        return self._pass(change)

    @functools.cached_property
    def whole_norms(self) -> Values:
        """With each spelled-out RMS norm computed from its input, as its fused op does, whatever its parts gave."""
        parts = {part for node in self.readings[0] for part in norms.parts_before(node)}
        return self._pass(lambda node, value, seen: value, unread=parts)

    @functools.cached_property
    def unclipped(self) -> Values:
        """With each value that lies beyond its calibrated range kept as it is."""
        sources: dict[Node, Any] = {}
        kept: Values = [{} for _ in self.calls]

        def replace(position: int, node: Node, value: Any) -> Any:
            if any(map(queries.is_quantize, node.users)):
                sources[node] = value
            step = queries.step_of(node) if queries.is_dequantize(node) else None
            if step and (exact := sources.get(queries.producer(node))) is not None:
                value = value.where((value - exact).abs() <= step, exact)
            if (read := self._read_as.get(node)) is None:
                return value
            kept[position][read] = value
            return self.readings[position][read].clone()

        evaluate(self._trace.graph, self.calls, replace, (), self._trace.values.__getitem__)
        return kept

    @functools.cached_property
    def shaken(self) -> list[Values]:
        """With each op's inputs off by a few random fp16 roundings, which shows how large the terms of a sum are."""
        generator = torch.Generator().manual_seed(0)

        def shake(value: torch.Tensor) -> torch.Tensor:
            share = torch.where(value.abs() < FP16_SMALLEST, 1, TERMS.limit * FP16_ROUNDING)  # HTP flushes the smallest
            return value * (1 + share * torch.randn(value.shape, generator=generator)).to(value.dtype)

        def change(node: Node, value: Any, seen: Mapping[Node, Any]) -> Any:
            return shake(value) if _is_given_float(node, value) else value

        return [self._pass(change, lambda x: shake(x) if x.is_floating_point() else x.clone()) for _ in range(_SHAKES)]

    def seen(self, node: Node, position: int) -> Any:
        """The node's value as the next op got it on the target."""
        return self.readings[position][self._read_as[node]] if node in self._read_as else self.plain[position][node]

    def discards_what_is_not_finite(self, read: Node) -> bool:
        """Whether no output depends on what the target has in place of an inf or a NaN, as after a `where`."""

        def as_on_the_target(position: int, node: Node, value: Any) -> Any:
            return value.where(value.isfinite(), self.readings[position][read]) if node is read else value

        def outputs(**how: Any) -> torch.Tensor:
            final = self._trace.graph.graph.output_node()
            calls = evaluate(self._trace.graph, self.calls, keep={final}, **how)
            return pool(x.double() for each in calls for x in each[final])

        if read not in self._discarded:
            self._discarded[read] = outputs().allclose(outputs(replace=as_on_the_target), 0, 0, equal_nan=True)
        return self._discarded[read]

    def _pass(
        self,
        change: Callable[[Node, Any, Mapping[Node, Any]], Any],
        alter: Callable[[torch.Tensor], torch.Tensor] = torch.clone,
        also: Sequence[Node] = (),
        unread: Collection[Node] = (),
    ) -> Values:
        seen: dict[Node, Any] = {}

        def replace(position: int, node: Node, value: Any) -> Any:
            read = None if node in unread else self._read_as.get(node)
            value = change(node, value, seen) if read is None else alter(self.readings[position][read])
            if node in self._rounded:
                seen[node] = value
            return value

        def rescue(node: Node) -> Any:
            self.raised.add(node)
            return self._trace.values[node]

        return evaluate(self._trace.graph, self.calls, replace, {*self.readings[0], *also}, rescue)


def _is_given_float(node: Node, value: Any) -> bool:
    """An input or a weight that HTP holds in fp16. State is left alone: a write to a copy of it would be lost."""
    given = node.op in ("placeholder", "get_attr") and isinstance(value, torch.Tensor) and value.is_floating_point()
    quantized = any(queries.is_quantize(user) or queries.is_dequantize(user) for user in node.users)
    return given and not quantized and not any(queries.writes_to(user) is node for user in node.users)
