"""What the precision loses although the outputs may clear their floor, in an output or inside the graph."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy import near_ties
from pytest_qnn.accuracy.difference import FP16_LARGEST, Difference, sqnr_db, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.loss_source import last_known, origin_of_loss
from pytest_qnn.accuracy.outputs import FEW_VALUES
from pytest_qnn.accuracy.slices import DEAD, LOST_DB, STANDS_OUT_DB, Calls, Lost, lost_slices
from pytest_qnn.accuracy.trace import Cause, OpTensor, Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.interpreter import evaluate, run_graph
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import NodeValues, TensorFile, column, lazy_map
from pytest_qnn.graph.tensors import Tensors, describe

_SLICES_LISTED = 4
# A trained network has faint channels. Losing them inside is harmless while it makes under half the outputs' noise.
_HARMFUL_SHARE = 0.5**0.5


@dataclass(frozen=True, eq=False, repr=False)
class Losses:
    """Iterates over the losses, each as a Cause."""

    expectation: Expectation
    outputs: Sequence[Tensors]
    results: Mapping[Node, Any]  # each op's in the trace's call: the fake-quantized module's, or else the target's
    tainted: Collection[Node]  # these nodes are wrong on the target by the backend's fault
    skipped: Collection[int]  # and so are these outputs

    @property
    def _part_db(self) -> float:
        """A whole part has a floor of its own, and scatters around the output's. A user's check replaces that."""
        tolerances = self.expectation.tolerances
        floor = min(tolerances.quantization_rule().db - 3, tolerances.soundness_rule().db)
        return LOST_DB if self.expectation.checks or self.expectation.tasks else max(LOST_DB, floor)

    def __iter__(self) -> Iterator[Cause]:
        trace = self.expectation.trace
        if trace and self.expectation.quantized and (dropped := list(_dropped_writes(trace))):
            yield from dropped  # all that is computed from such a tensor seems lost too
            return
        in_outputs = [cause for index in range(len(self.outputs[0])) for cause in self._in_an_output(index)]
        yield from in_outputs or self._inside()

    def _in_an_output(self, index: int) -> Iterator[Cause]:
        expectation = self.expectation
        trace = expectation.trace
        node = trace and queries.outputs(trace.captured.graph)[index]
        source = expectation.quantized if index in self.skipped else self.outputs
        if source is None or not expectation.floats[0][index].is_floating_point():
            return
        count = len(expectation.real_calls)
        want = column(expectation.floats, index)[:count]
        found = lost_slices(
            lazy_map(with_masks_restored, column(source, index), want),
            want,
            expectation.step(index),
            labels=column(expectation.parts, index)[:count],
            part_db=self._part_db,
            pre_activation=(lambda: column(self._pre_activation, index)) if trace else None,
        )
        if lost := next(found, None):
            what = f"in output {index}, {_describe(lost, want)}"
            if trace and node:
                yield origin_of_loss(trace, node, what, self._lossy, self.results)
            else:
                yield Cause(None, "quantization", what)

    def _inside(self) -> Iterator[Cause]:
        """Yield the loss inside the graph that makes most of the outputs' error, if there is one."""
        trace = self.expectation.trace
        lossy = list(self._lossy)
        if not (trace and lossy):
            return
        graph = trace.captured.graph
        final = graph.graph.output_node()
        calls = trace.calls

        def is_harmful(count: int) -> bool:
            def with_losses(position: int, node: Node, value: Any) -> Any:
                if position + 1 < len(calls) or node not in lossy[: count + 1]:
                    return value
                return self.results[node].where(self._lossy[node][0], value)

            perturbed = evaluate(graph, calls, with_losses, {final}, trace.floats.__getitem__)[-1][final]
            return any(
                0 < _HARMFUL_SHARE * _rms_error(got, want) < _rms_error(x, exact)
                for x, exact, got, want in zip(
                    perturbed,
                    trace.floats[final],
                    self.outputs[trace.call],
                    self.expectation.floats[trace.call],
                    strict=True,
                )
            )

        if is_harmful(len(lossy)):
            node = lossy[bisect.bisect_left(range(len(lossy) - 1), True, key=is_harmful)]
            what = f"{self._lossy[node][1]}, which makes most of the outputs' error"
            yield origin_of_loss(trace, node, what, self._lossy, self.results)

    @functools.cached_property
    def _lossy(self) -> Mapping[Node, tuple[torch.Tensor, str]]:
        """For each result that has lost something: the lost elements, and what they are."""
        trace = self.expectation.trace
        if trace is None or trace.call not in self.expectation.real_calls:
            return {}
        tied = [tensor.origin for tensor in trace.tensors if _decides_otherwise(trace, tensor, self.results)]
        skipped = queries.descendants(tied) | (set() if self.expectation.quantized else set(self.tainted))
        found = NodeValues(TensorFile())
        reached = dict[Node, float]()
        for node, got in self.results.items():
            want = trace.floats[node]
            if node in skipped or not want.is_floating_point() or not want.numel() or got.shape != want.shape:
                continue
            if not self.expectation.quantized:  # a value that saturates does its harm later, if it does any
                got = want.where((want.abs() > FP16_LARGEST) | want.isnan(), got)
            got = with_masks_restored(got, want)
            reached[node] = db = sqnr_db(got, want)
            before = min((reached.get(last_known(x, self.results), 200) for x in node.all_input_nodes), default=200)
            falls = db < min(self._part_db, before - STANDS_OUT_DB) and _rms_error(got, want) > DEAD
            if falls and not self._may_be_near_zero_by_chance(want):
                found[node] = want.isfinite(), f"its values fall to {db:.1f} dB"
            elif lost := list(lost_slices([got], [want], queries.step_of(trace.lowered_as(node)))):
                gone = torch.stack([each.axis.spread_over(0, each.slices, want) for each in lost]).any(0)
                found[node] = gone & want.isfinite(), _describe(lost[0], [want])
        return found

    def _may_be_near_zero_by_chance(self, result: torch.Tensor) -> bool:
        """Whether it has few values, in the worst of several calls: the one sentence that a classifier is unsure of."""
        return bool(self.expectation.quantized) and len(self.expectation.real_calls) > 1 and result.numel() < FEW_VALUES

    @functools.cached_property
    def _pre_activation(self) -> Sequence[Tensors]:
        """The outputs without the activations after the last products."""
        trace = self.expectation.trace
        assert trace
        graph = copy_graph(trace.captured.graph)
        final = graph.graph.output_node()
        for node in sorted(queries.from_the_last_products_on(graph), reverse=True):
            source = node.args[0] if node in Kind.SQUASHING else None
            if isinstance(source, Node) and list(map(describe, queries.values(source))) == list(
                map(describe, queries.values(node))
            ):
                node.replace_all_uses_with(source)
                graph.graph.erase_node(node)
        calls = trace.captured.calls[: len(self.expectation.real_calls)]
        by_name = {node.name: node for node in trace.floats}
        found = evaluate(graph, calls, keep={final}, rescue=lambda node: trace.floats[by_name[node.name]])
        return lazy_map(lambda values: tuple(x.double().nan_to_num(0, 0, 0) for x in values[final]), found)


def _decides_otherwise(trace: Trace, tensor: OpTensor, results: Mapping[Node, Any]) -> bool:
    """Whether this is a decision that differs from float's, so that all after it may differ too."""
    decided = tensor.origin in results and near_ties.decision_of(tensor.origin)
    return bool(decided) and not torch.equal(results[tensor.origin].long(), trace.floats[tensor.origin].long())


def _describe(lost: Lost, want: Calls) -> str:
    where = "a part of the concatenation"
    if lost.axis.numbers is None:
        indices = lost.slices.nonzero().flatten().tolist()
        more = f", ... ({len(indices)} in all)" if len(indices) > _SLICES_LISTED else ""
        where = f"index {', '.join(map(str, indices[:_SLICES_LISTED]))}{more} of dim {lost.axis.dim}"
    chosen = (x[lost.axis.spread_over(call, lost.slices, x)] for call, x in enumerate(want))
    ends = torch.cat([torch.stack(values.aminmax()) for values in chosen if values.numel()])
    span = f"in float its values span {ends.min():.3g} to {ends.max():.3g}"
    what = "their variation keeps" if lost.in_variation else "they keep"
    return f"{where} is lost: {span}, and {what} an SQNR of only {lost.db:.1f} dB"


def _rms_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return Difference(with_masks_restored(got, want), want).rms_error if want.is_floating_point() else 0


def _dropped_writes(trace: Trace) -> Iterator[Cause]:
    """Yield each write to a slice that the program lacks. A quantize before the slice has made it a copy."""
    for write in trace.ops:
        if (target := queries.writes_to(write)) and queries.is_view(target):
            matters = [_matters(graph, write.name, trace) for graph in (trace.captured.graph, trace.graph)]
            if matters == [True, False]:
                reason = "the quantized graph drops this assignment to a slice, so the tensor keeps its old values"
                yield Cause(write, "quantization", reason)


def _matters(graph: GraphModule, origin: str, trace: Trace) -> bool:
    without = copy_graph(graph)
    for node in [node for node in without.graph.nodes if node.meta.get(ORIGIN) == origin and queries.writes_to(node)]:
        node.replace_all_uses_with(node.args[0])
        without.graph.erase_node(node)
    without.recompile()
    return not all(map(torch.equal, run_graph(graph, trace.calls)[-1], run_graph(without, trace.calls)[-1]))
