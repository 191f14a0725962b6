"""Reading each op's result from the target, a segment at a time."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.instrument import FusedGroup, make_returnable, plan
from pytest_qnn.accuracy.ops import Intermediates
from pytest_qnn.accuracy.segments import can_cut_at, divide
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import ExecutionError, InputError, LoweringError, NotDelegated
from pytest_qnn.execution.runner import GraphRunner, in_time
from pytest_qnn.graph import queries
from pytest_qnn.graph.fingerprint import UNNAMED
from pytest_qnn.graph.segment import Segment
from pytest_qnn.graph.storage import NodeValues, TensorFile, lazy_map, picked
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.compile_pool import Lowering

FAULTS_OF_THE_GRAPH = (LoweringError, NotDelegated, ExecutionError, InputError)
# Each costs the whole of --qnn-timeout. After these, a segment has been halved three times.
_MOST_TIMEOUTS = 3
# Each call's results; and the graph's own outputs, if it was run whole.
_Read = tuple[list[NodeValues], Sequence[Tensors] | None]


class _Lowered(NamedTuple):
    graph: GraphModule
    undo: Mapping[int, Callable[[torch.Tensor], torch.Tensor]]  # for the outputs that come in another form
    lowering: Lowering


class IntermediatesReader:
    """Lowers segments that return their ops' results, and runs each on the target's results of those before it."""

    def __init__(self, runner: GraphRunner) -> None:
        self.runner = runner
        self._lowered: dict[tuple[tuple[Node, ...], ...], _Lowered] = {}
        self._cut_at: set[Node] = set()
        self._read_ahead: _Read | None = None

    def close(self) -> None:
        """End the lowerings that are still under way."""
        while self._lowered:
            self._lowered.popitem()[1].lowering.close()

    def start(self, trace: Trace) -> None:
        """Queue the segments, so that free cores lower them beside the program that ships."""
        groups = plan(trace)
        if _extra_results(trace, groups):
            with contextlib.suppress(*FAULTS_OF_THE_GRAPH):  # `read` meets it again
                for segment in self._segments(trace, self._divide(trace, groups), ()):
                    self._start(trace, segment)

    def finish_lowering(self) -> None:
        for lowered in self._lowered.values():
            with contextlib.suppress(*FAULTS_OF_THE_GRAPH), self.runner.progress("lowering the segments"):
                lowered.lowering.result()

    def on_the_emulator(self) -> IntermediatesReader:
        """A reader that runs the same programs on the emulator."""
        other = IntermediatesReader(self.runner.on_the_emulator())
        other._lowered = self._lowered
        return other

    def read(
        self,
        trace: Trace,
        calls: Sequence[int],
        outputs: Sequence[Tensors],
        *,
        halved: bool = False,
        uncut: Collection[Node] = (),
    ) -> Intermediates:
        """Return each op's result in these calls.

        Args:
            outputs: The shipped program's, in all calls. They serve if nothing else needs to be read.
            halved: Make each segment half as long.
            uncut: Results that a later segment computes again, instead of taking them as inputs.
        """
        own = queries.outputs(trace.graph)
        shipped = picked(outputs, calls)
        ahead = self._read_ahead if list(calls) == [0] and not (halved or uncut) else None
        results, whole = ahead or self._read_all(trace, calls, halved, uncut)
        for values, call in zip(results, shipped, strict=True):
            for node, output in zip(own, call, strict=True):
                if node not in values:
                    values[node] = output
        overwritten = queries.overwritten(trace.graph)

        def as_computed(values: Mapping[Node, Any], real: Tensors) -> Tensors:
            return tuple(x if node in overwritten else values[node] for node, x in zip(own, real, strict=True))

        return Intermediates(calls, results, whole or lazy_map(as_computed, results, shipped))

    def read_ahead(self, trace: Trace) -> None:
        """Read the first call now, while another core runs the program that ships. A failure is left for `read`."""
        with contextlib.suppress(*FAULTS_OF_THE_GRAPH):
            self._read_ahead = self._read_all(trace, [0], False, ())

    def _read_all(self, trace: Trace, calls: Sequence[int], halved: bool, uncut: Collection[Node]) -> _Read:
        file = TensorFile()
        results = [NodeValues(file) for _ in calls]
        groups = plan(trace)
        if not _extra_results(trace, groups):
            return results, None
        runs = self._divide(trace, groups)
        if halved:
            runs = [half for run in runs for half in _halves(run)]
        self._cut_at.clear()
        return results, self._read_runs(trace, calls, runs, results, (), uncut)

    def read_unfused(self, trace: Trace, fused: Intermediates, ops: Collection[Node]) -> Intermediates:
        """Read these ops one by one, although that undoes their fusion. The other results are those of `fused`."""
        groups = plan(trace, ops)
        chosen = [group.tensor.node for group in groups if group.op in ops]
        known = [group.tensor.node for group in groups if group.op not in ops]
        computed = trace.cutter.segment(chosen, self._cuts_among(trace, known, ())).nodes
        again = [group for group in groups if group.tensor.node in computed]
        file = TensorFile()
        results = [ChainMap[Node, Any](NodeValues(file), earlier) for earlier in fused.results]  # type: ignore[arg-type]
        known = [node for node in known if node not in computed]
        self._read_runs(trace, fused.calls, self._divide(trace, again), results, known, ())
        return Intermediates(fused.calls, results, fused.outputs, ops)

    def cuts_before(self, groups: Collection[FusedGroup]) -> set[Node]:
        """The operands of these groups at which the last reading cut the graph."""
        operands = (operand for group in groups for node in group.nodes for operand in node.all_input_nodes)
        return self._cut_at.intersection(twin for operand in operands for twin in queries.twins(operand))

    def _read_runs(
        self,
        trace: Trace,
        calls: Sequence[int],
        runs: list[list[FusedGroup]],
        results: Sequence[Any],
        known: Collection[Node],
        uncut: Collection[Node],
    ) -> Sequence[Tensors] | None:
        """Fill in `results`, and halve each run that fails. Return the outputs if the graph was run whole."""
        timeouts = 0
        done = 0
        while True:
            segments = list(self._segments(trace, runs, known, uncut))[done:]
            try:
                for segment in segments:
                    self._start(trace, segment)
                for segment in segments:
                    count = f", in segment {done + 1} of {len(runs)}" if len(runs) > 1 else ""
                    with self.runner.progress(f"reading each op's result{count}"):
                        outputs = self._run(trace, segment, calls, results)
                    done += 1
            except FAULTS_OF_THE_GRAPH as error:
                timeouts += error.timed_out
                if len(runs[done]) == 1 or timeouts > _MOST_TIMEOUTS:
                    raise
                runs[done : done + 1] = _halves(runs[done])
            else:
                return outputs if segment.own_outputs else None

    def _divide(self, trace: Trace, groups: list[FusedGroup]) -> list[list[FusedGroup]]:
        """A lowering option can name a node or a dynamic size of the whole graph, which a segment would not have."""
        return [groups] if self.runner.options else divide(trace, groups)

    def _cuts_among(self, trace: Trace, nodes: Collection[Node], uncut: Collection[Node]) -> set[Node]:
        if trace.captured.dims:  # each segment then runs from the graph's inputs
            return set()
        return {node for node in nodes if node not in uncut and can_cut_at(trace, node)}

    def _segments(
        self, trace: Trace, runs: list[list[FusedGroup]], known: Collection[Node], uncut: Collection[Node] = ()
    ) -> Iterator[Segment]:
        """A segment for each run, cut at the results in `known` and at those of the runs before it."""
        if len(runs) == 1 and not known and runs[0][-1].tensor is plan(trace)[-1].tensor:
            yield trace.cutter.whole(_extra_results(trace, runs[0]))
            return
        cuts = self._cuts_among(trace, known, uncut)
        for run in runs:
            results = [group.tensor.node for group in run]
            yield trace.cutter.segment(results, cuts)
            cuts |= self._cuts_among(trace, results, uncut)

    def _start(self, trace: Trace, segment: Segment) -> _Lowered:
        key = segment.cut_at, segment.results
        if key not in self._lowered:
            graph = segment.as_graph()
            graph.meta[UNNAMED] = not self.runner.options
            undo = make_returnable(graph)
            example = [trace.captured.signature.example[at] for at in segment.graph_inputs]
            example += [torch.zeros(x.shape, dtype=x.dtype) for x in map(trace.values.like, segment.cut_at)]
            self._lowered[key] = _Lowered(graph, undo, self.runner.start_lowering(graph, tuple(example)))
        return self._lowered[key]

    def _run(self, trace: Trace, segment: Segment, calls: Sequence[int], results: Sequence[Any]) -> Sequence[Tensors]:
        """Run a segment and store its results. Return the graph's own outputs, if it has them."""
        graph, undo, lowering = self._start(trace, segment)
        with in_time(self.runner.deadline):
            program = lowering.result()
        for moved in program.cpu_nodes:
            is_allowed = self.runner.allow_cpu.covers(moved.op, moved.layer)
            if not is_allowed and "_to_" not in moved.op:  # integers are cast back there
                raise NotDelegated(f"reading the ops' results moves {moved.op} to the CPU")
        positions = segment.graph_inputs

        def inputs(call: Tensors, values: Mapping[Node, Any]) -> Tensors:
            return *(call[at] for at in positions), *(values[node] for node in segment.cut_at)

        def restored(answer: Tensors) -> Tensors:
            if len(answer) != len(segment.own_outputs) + len(segment.results):
                raise ExecutionError("the program that returns each op's result has the wrong number of outputs")
            return tuple(undo[at](x) if at in undo else x for at, x in enumerate(answer))

        answers = self.runner.run(graph, program, lazy_map(inputs, picked(trace.captured.calls, calls), results))
        for values, answer in zip(results, map(restored, answers), strict=True):
            for node, value in zip((*segment.own_outputs, *segment.results), answer, strict=True):
                values[node] = value
        self._cut_at.update(segment.cut_at)
        return lazy_map(lambda answer: restored(answer)[: len(segment.own_outputs)], answers)


def _halves(groups: list[FusedGroup]) -> list[list[FusedGroup]]:
    middle = len(groups) // 2
    return [half for half in (groups[:middle], groups[middle:]) if half]


def _extra_results(trace: Trace, groups: Sequence[FusedGroup]) -> list[Node]:
    """The results that the program does not return already."""
    returned = set(queries.outputs(trace.graph)) - queries.overwritten(trace.graph)
    return [group.tensor.node for group in groups if group.tensor.node not in returned]
