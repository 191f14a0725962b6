"""What the precision loses although the outputs may clear their floor, and the op at which that starts."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy import ties
from pytest_qnn.accuracy.difference import FP16_LARGEST, Difference, pool, sqnr_db, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.origins import origin_of_loss
from pytest_qnn.accuracy.outputs import FEW_VALUES
from pytest_qnn.accuracy.slices import DEAD, LOST_DB, STANDS_OUT_DB, Calls, Lost, lost_slices
from pytest_qnn.accuracy.trace import Cause, Tap, Trace, evaluate
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.running import run_graph
from pytest_qnn.graph.tensors import Tensors, describe

_SLICES_LISTED = 4
# A trained network has faint channels. Losing them inside is harmless while it makes under half the outputs' noise.
_HARMFUL_SHARE = 0.5**0.5


class Losses:
    """`results` holds the float results in the trace's call: the fake-quantized module's, or else the target's."""

    def __init__(
        self,
        expectation: Expectation,
        outputs: Sequence[Tensors],
        results: Mapping[Node, Any],
        tainted: Collection[Node],
        skipped: Collection[int],
    ) -> None:
        """The nodes in `tainted` and the outputs in `skipped` are wrong on the target by the backend's fault."""
        self._expectation = expectation
        self._trace = expectation.trace
        self._outputs = outputs
        self._results = results
        self._tainted = tainted
        self._skipped = skipped
        # A whole part has a floor of its own, and scatters around the output's. A check of the user's replaces that.
        replaced = expectation.checks or expectation.tasks
        floor = min(expectation.tolerances.quantization_rule().db - 3, expectation.tolerances.soundness_rule().db)
        self._part_db = LOST_DB if replaced else max(LOST_DB, floor)

    def __iter__(self) -> Iterator[Cause]:
        if self._trace and self._expectation.quantized and (dropped := list(_dropped_writes(self._trace))):
            yield from dropped  # all that is computed from such a tensor seems lost too
            return
        in_outputs = [cause for index in range(len(self._outputs[0])) for cause in self._in_an_output(index)]
        yield from in_outputs or self._inside()

    def _in_an_output(self, index: int) -> Iterator[Cause]:
        expectation = self._expectation
        trace = self._trace
        node = trace and queries.outputs(trace.captured.graph)[index]
        source = expectation.quantized if index in self._skipped else self._outputs
        if source is None or not expectation.floats[0][index].is_floating_point():
            return
        want = [expectation.floats[call][index] for call in expectation.lifelike]

        def lost_in(calls: Sequence[Tensors]) -> Lost | None:
            got = [with_masks_restored(call[index], exact) for call, exact in zip(calls, want, strict=False)]
            labels = [call[index] for call in expectation.parts[: len(want)]]
            unsquashed = (lambda: [call[index] for call in self._unsquashed]) if trace else None
            step = expectation.step(index)
            return next(lost_slices(got, want, step, labels=labels, part_db=self._part_db, unsquashed=unsquashed), None)

        if lost := lost_in(source):
            what = f"in output {index}, {_describe(lost, want)}"
            if trace and node:
                yield origin_of_loss(trace, self._first_to_lose(node), what)
            else:
                yield Cause(None, "quantization", what)

    def _inside(self) -> Iterator[Cause]:
        """A loss inside the graph counts if it reaches the outputs, where it need not show in any one slice."""
        trace = self._trace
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
                return self._results[node].where(self._lossy[node][0], value)

            spoiled = evaluate(graph, calls, with_losses, {final}, trace.floats.__getitem__)[-1][final]
            return any(
                0 < _HARMFUL_SHARE * _rms_error(got, want) < _rms_error(x, exact)
                for x, exact, got, want in zip(
                    spoiled,
                    trace.floats[final],
                    self._outputs[trace.call],
                    self._expectation.floats[trace.call],
                    strict=True,
                )
            )

        if is_harmful(len(lossy)):
            node = lossy[bisect.bisect_left(range(len(lossy) - 1), True, key=is_harmful)]
            what = f"{self._lossy[node][1]}, which makes most of the outputs' error"
            yield origin_of_loss(trace, self._first_to_lose(node), what)

    def _first_to_lose(self, node: Node) -> Node:
        """From a result that has lost something, back through those that had lost something already."""
        while earlier := [source for source in map(self._last_known, node.all_input_nodes) if source in self._lossy]:
            node = earlier[0]
        return node

    def _last_known(self, node: Node) -> Node:
        while node not in self._results and node.all_input_nodes:
            node = node.all_input_nodes[0]
        return node

    @functools.cached_property
    def _lossy(self) -> dict[Node, tuple[torch.Tensor, str]]:
        """For each result that has lost something: the lost elements, and what they are."""
        if not (trace := self._trace) or trace.call not in self._expectation.lifelike:
            return {}
        tied = [tap.origin for tap in trace.taps if _decides_otherwise(trace, tap, self._results)]
        skipped = queries.descendants(tied) | (set() if self._expectation.quantized else set(self._tainted))
        found = {}
        reached = dict[Node, float]()
        for node, got in self._results.items():
            want = trace.floats[node]
            if node in skipped or not want.is_floating_point() or not want.numel() or got.shape != want.shape:
                continue
            if not self._expectation.quantized:  # a value that saturates does its harm later, if it does any
                got = want.where((want.abs() > FP16_LARGEST) | want.isnan(), got)
            got = with_masks_restored(got, want)
            reached[node] = db = sqnr_db(got, want)
            before = min((reached.get(self._last_known(x), 200) for x in node.all_input_nodes), default=200)
            falls = db < min(self._part_db, before - STANDS_OUT_DB) and _rms_error(got, want) > DEAD
            if falls and not self._may_be_near_zero_by_chance(want):
                found[node] = want.isfinite(), f"its values fall to {db:.1f} dB"
            elif lost := list(lost_slices([got], [want], queries.step_of(trace.lowered_as(node)))):
                gone = torch.stack([each.axis.spread_over(0, each.slices, want) for each in lost]).any(0)
                found[node] = gone & want.isfinite(), _describe(lost[0], [want])
        return found

    def _may_be_near_zero_by_chance(self, result: torch.Tensor) -> bool:
        """The trace's call is the worst of several, such as the one sentence that a classifier is unsure of."""
        return bool(self._expectation.quantized) and len(self._expectation.lifelike) > 1 and result.numel() < FEW_VALUES

    @functools.cached_property
    def _unsquashed(self) -> list[Tensors]:
        """The outputs without the activations after the last products."""
        assert self._trace
        graph = copy_graph(self._trace.captured.graph)
        final = graph.graph.output_node()
        last = {final}
        for node in reversed(graph.graph.nodes):
            if any(user in last and user not in Kind.PRODUCT for user in node.users):
                last.add(node)
        for node in sorted(last, reverse=True):
            source = node.args[0] if node in Kind.SQUASHING else None
            if isinstance(source, Node) and list(map(describe, queries.values(source))) == list(
                map(describe, queries.values(node))
            ):
                node.replace_all_uses_with(source)
                graph.graph.erase_node(node)
        calls = self._trace.captured.calls[: len(self._expectation.lifelike)]
        floats = {node.name: value for node, value in self._trace.floats.items()}
        found = evaluate(graph, calls, keep={final}, rescue=lambda node: floats[node.name])
        return [tuple(x.double().nan_to_num(0, 0, 0) for x in each[final]) for each in found]


def _decides_otherwise(trace: Trace, tap: Tap, results: Mapping[Node, Any]) -> bool:
    """What follows a tie differs from float by right."""
    decided = tap.origin in results and ties.decision_of(tap.origin)
    return bool(decided) and not torch.equal(results[tap.origin].long(), trace.floats[tap.origin].long())


def _describe(lost: Lost, want: Calls) -> str:
    where = "a part of the concatenation"
    if lost.axis.numbers is None:
        indices = lost.slices.nonzero().flatten().tolist()
        more = f", ... ({len(indices)} in all)" if indices[_SLICES_LISTED:] else ""
        where = f"index {', '.join(map(str, indices[:_SLICES_LISTED]))}{more} of dim {lost.axis.dim}"
    values = pool(x[lost.axis.spread_over(call, lost.slices, x)] for call, x in enumerate(want))
    span = f"in float its values span {values.min():.3g} to {values.max():.3g}"
    what = "their variation keeps" if lost.in_variation else "they keep"
    return f"{where} is lost: {span}, and {what} an SQNR of only {lost.db:.1f} dB"


def _rms_error(got: torch.Tensor, want: torch.Tensor) -> float:
    return Difference(with_masks_restored(got, want), want).rms_error if want.is_floating_point() else 0


def _dropped_writes(trace: Trace) -> Iterator[Cause]:
    """A quantize between a tensor and its slice makes the slice a copy, so the program lacks a write to it."""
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
