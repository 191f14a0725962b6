"""Running other graphs as the test's own is run: with the same options, target and inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.judging import Inside
from pytest_qnn.accuracy.ops import Unreadable, extra_nodes
from pytest_qnn.accuracy.taps import as_read, for_reading, plan
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import ExecutionError, InputError, LoweringError, NotDelegated, QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured, run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.toolchain.delegation import is_allowed
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.worker import Request

_FAULTS_OF_THE_GRAPH = (LoweringError, NotDelegated, ExecutionError, InputError)


class HowLowered(NamedTuple):
    module: object
    compiler: CompilerConfig
    options: Mapping[str, Any]
    allow_cpu: Allowed


@dataclass(frozen=True)
class Variants:
    """Nothing here is recorded. `source` holds the test's own graph."""

    stages: Stages
    source: LoweringInput
    compiler: CompilerConfig
    calls: Sequence[Tensors]
    allow_cpu: Allowed
    _ready: dict[tuple[Node, ...], tuple[GraphModule, Program | QnnError]] = dataclasses.field(default_factory=dict)

    def inside(self, trace: Trace, allow_inexact: Allowed) -> Inside:
        settings = self.stages.settings
        if settings.outputs_only or self.compiler.options.get("saver"):
            return Inside(
                trace, None, "outputs_only is set" if settings.outputs_only else "the saver is on", allow_inexact
            )
        emulated = dataclasses.replace(self, stages=self.stages.on_the_emulator()).read
        return Inside(trace, self.read, "", allow_inexact, not settings.no_diagnosis, emulated)

    @contextlib.contextmanager
    def lowering_taps(self, inside: Inside) -> Iterator[None]:
        """Lower the program that returns each op's result while the body lowers the real one, or else after it."""
        nodes = tuple(extra_nodes(inside.trace, plan(inside.trace))) if inside.trace and inside.read else ()
        if not nodes:
            yield
            return
        graph = for_reading(self.source.module, nodes)
        with self.stages.session.lowering(self._source(graph), Request(self.compiler), self.stages.settings) as finish:
            yield
            try:
                with self.stages.progress("lowering with each op's result as an output"):
                    self._ready[nodes] = graph, finish()
            except _FAULTS_OF_THE_GRAPH as error:
                self._ready[nodes] = graph, error

    def read(self, nodes: Sequence[Node], calls: Sequence[int]) -> list[Tensors]:
        """For each of these calls: the graph's outputs, and then the results of the nodes."""
        graph, program = self._ready.get(tuple(nodes)) or (for_reading(self.source.module, nodes), None)
        try:
            if isinstance(program, QnnError):
                raise program
            with self.stages.progress("reading each op's result"):
                program = program or self.lower(graph, None)
                moved = [node.op for node in program.cpu_nodes if not is_allowed(node, self.allow_cpu)]
                if moved := [op for op in moved if "_to_" not in op]:  # an integer result is cast back on the CPU
                    raise Unreadable(f"reading the ops' results moves {moved[0]} to the CPU")
                answers = self._run(graph, program, [self.calls[call] for call in calls], None)
                return [as_read(graph, answer) for answer in answers]
        except _FAULTS_OF_THE_GRAPH as error:
            problem = " ".join(error.message.split("\n")[:2]).strip()[:200]
            raise Unreadable(f"the program that returns each op's result failed ({problem})") from error

    def run(self, graph: GraphModule, deadline: float) -> list[Tensors]:
        try:
            return self._run(graph, None, self.calls, deadline)
        except (LoweringError, ExecutionError):
            self._until(deadline)  # it is the search's time that is up, and --qnn-timeout would not help
            raise

    def lower(self, graph: GraphModule, deadline: float | None) -> Program:
        try:
            return self.stages.session.lower(self._source(graph), self.compiler, self._until(deadline))
        except LoweringError:
            self._until(deadline)
            raise

    def _run(
        self, graph: GraphModule, program: Program | None, calls: Sequence[Tensors], deadline: float | None
    ) -> list[Tensors]:
        session = self.stages.session
        program = program or session.lower(self._source(graph), self.compiler, self._until(deadline))
        if not program.partitions and not program.cpu_ops:
            raise NotDelegated("nothing was left to run")
        like = run_graph(graph, calls) if "dynamic_shapes" in self.source.options else ()
        return self.stages.target.run(self.stages.job(program, "forward", calls, like), self._until(deadline)).outputs

    def _source(self, graph: GraphModule) -> LoweringInput:
        return dataclasses.replace(self.source, module=graph)

    def _until(self, deadline: float | None) -> Settings:
        if deadline is None:
            return self.stages.settings
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("it ran out of time")
        return dataclasses.replace(self.stages.settings, timeout=min(seconds, self.stages.settings.timeout))


def inside_of_staged(
    stages: Stages, captured: Captured | None, quantized: GraphModule | None, how: HowLowered | None, allowed: Allowed
) -> Inside:
    """A program's ops can be checked only if its graph is at hand, and can be lowered again in the same way."""
    if captured is None:
        return Inside(None, unread="the module cannot be exported")
    if len({tuple(x.shape for x in call) for call in captured.calls}) > 1:
        return Inside(None, unread="verify() was given calls of different shapes")
    if quantized is None and stages.precision.weight_bits:
        several = sum(queries.is_op(node) for node in captured.graph.graph.nodes) > 1
        return Inside(None, unread="pass quantized= to verify()" * several)
    trace = Trace.of(captured, quantized or captured.graph)
    if how is None or how.module is not (quantized or captured.model):
        return Inside(trace, None, "the program is not what this pipeline's lower() made of this module", allowed)
    source = LoweringInput(trace.graph, captured.signature.example, how.options)
    return Variants(stages, source, how.compiler, captured.calls, how.allow_cpu).inside(trace, allowed)
