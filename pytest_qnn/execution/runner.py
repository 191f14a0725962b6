"""Lowering and running any graph with one test's options and target. Nothing here is recorded."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from pytest_qnn.errors import NotDelegated, QnnError
from pytest_qnn.execution.estimate import Workload
from pytest_qnn.execution.session import Session
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.interpreter import run_graph
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.target import Target
from pytest_qnn.toolchain.compile_pool import Lowering
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.util.progress import Progress


@dataclass(frozen=True, kw_only=True, repr=False)
class GraphRunner:
    """Lowers and runs graphs as the test's own is. Past its deadline, each method raises TimeoutError."""

    session: Session
    settings: Settings
    target: Target
    progress: Progress
    compiler: CompilerConfig
    options: Mapping[str, Any]  # of the lowering
    allow_cpu: Allowed
    deadline: float = math.inf  # on the monotonic clock

    def on_the_emulator(self) -> GraphRunner:
        settings = dataclasses.replace(self.settings, device=(), shared_buffer=False)
        return dataclasses.replace(self, settings=settings, target=self.session.emulator)

    def start_lowering(self, graph: GraphModule, example: Tensors) -> Lowering:
        """Queue the graph. It is lowered as soon as a core is free, or when its result is asked for."""
        check_the_time(self.deadline)
        source = LoweringInput(graph, example, self.options)
        return self.session.start_lowering(source, Request(self.compiler), self.settings, self.deadline)

    def lower(self, graph: GraphModule, example: Tensors) -> Program:
        lowering = self.start_lowering(graph, example)
        with contextlib.closing(lowering), in_time(self.deadline):
            return lowering.result()

    def run(self, graph: GraphModule, program: Program, calls: Sequence[Tensors]) -> Sequence[Tensors]:
        if not program.partitions and not program.cpu_ops:
            raise NotDelegated("nothing was left to run")
        like = run_graph(graph, calls) if "dynamic_shapes" in self.options else ()
        return self.run_job(self.job(program, "forward", calls, like, graph))

    def job(
        self, program: Program, method: str, calls: Sequence[Tensors], like: Sequence[Tensors], graph: GraphModule
    ) -> Job:
        """Make a Job of these calls.

        Args:
            like: Tensors in the shapes of each call's outputs, if they are known.
            graph: What was lowered. It tells how long a call takes.
        """
        shapes = [[tensor.shape for tensor in call] for call in like] or None
        seconds = Workload.of(graph).call_seconds(self.compiler.precision)
        form = read_method(program.pte, method)
        return Job(program.pte, form, calls, self.compiler.soc, shapes, call_seconds=seconds)

    def run_job(self, job: Job) -> Sequence[Tensors]:
        return run_in_time(self.target, job, self.settings, self.deadline).outputs

    @contextlib.contextmanager
    def stepping(self, job: Job) -> Iterator[Callable[[Tensors], Execution]]:
        """Yield a function that makes the job's next call, as `Target.stepping` does."""
        with self.target.stepping(dataclasses.replace(job, deadline=self.deadline), self.settings) as step:

            def step_in_time(call: Tensors) -> Execution:
                with in_time(self.deadline):
                    return _in_floats(job, step(call))

            yield step_in_time

    def check_the_time(self) -> None:
        check_the_time(self.deadline)


def run_in_time(target: Target, job: Job, settings: Settings, deadline: float) -> Execution:
    """Run a job, with a timeout that ends at the deadline."""
    with in_time(deadline):
        if deadline < math.inf:
            settings = dataclasses.replace(settings, timeout=min(deadline - time.monotonic(), settings.seconds_allowed))
        return _in_floats(job, target.run(dataclasses.replace(job, deadline=deadline), settings))


def _in_floats(job: Job, execution: Execution) -> Execution:
    if not (job.encodings and job.encodings.outputs):
        return execution
    return dataclasses.replace(execution, outputs=DiskBackedCalls(map(job.in_floats, execution.outputs)))


def check_the_time(deadline: float) -> None:
    if time.monotonic() >= deadline:
        raise TimeoutError("it ran out of time")


@contextlib.contextmanager
def in_time(deadline: float) -> Iterator[None]:
    """Raise TimeoutError in place of a step that starts, or fails, after the deadline."""
    check_the_time(deadline)
    try:
        yield
    except QnnError:
        check_the_time(deadline)  # then it is the search's time that is up, and --qnn-timeout would not help
        raise
