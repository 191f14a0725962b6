"""Lowering and running any graph with one test's options and target. Nothing here is recorded."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from pytest_qnn.errors import NotDelegated, QnnError
from pytest_qnn.execution.session import Session
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.interpreter import run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Program
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Job
from pytest_qnn.targets.target import Target
from pytest_qnn.toolchain.compile_pool import Lowering
from pytest_qnn.toolchain.compile_worker import Request
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.pte import read_method

Progress = Callable[[str], AbstractContextManager[None]]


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
    deadline: float | None = None

    def on_the_emulator(self) -> GraphRunner:
        settings = dataclasses.replace(self.settings, device=(), shared_buffer=False)
        return dataclasses.replace(self, settings=settings, target=self.session.emulator)

    def searching(self, doing: str) -> AbstractContextManager[None]:
        """Show progress for a step of the search that follows a failure."""
        assert self.deadline is not None
        return self.progress(f"{doing}, for up to {max(0, self.deadline - time.monotonic()):.0f} s")

    def start_lowering(self, graph: GraphModule, example: Tensors) -> Lowering:
        """Queue the graph. It is lowered as soon as a core is free, or when its result is asked for."""
        with self.in_time() as settings:
            source = LoweringInput(graph, example, self.options)
            return self.session.start_lowering(source, Request(self.compiler), settings)

    def lower(self, graph: GraphModule, example: Tensors) -> Program:
        lowering = self.start_lowering(graph, example)
        with self.in_time(), contextlib.closing(lowering):
            return lowering.result()

    def run(self, graph: GraphModule, program: Program, calls: Sequence[Tensors]) -> Sequence[Tensors]:
        if not program.partitions and not program.cpu_ops:
            raise NotDelegated("nothing was left to run")
        like = run_graph(graph, calls) if "dynamic_shapes" in self.options else ()
        return self.run_job(self.job(program, "forward", calls, like))

    def job(self, program: Program, method: str, calls: Sequence[Tensors], like: Sequence[Tensors] = ()) -> Job:
        """Make a Job of these calls. `like` holds tensors in the shapes of each call's outputs, if they are known."""
        shapes = [[tensor.shape for tensor in call] for call in like] or None
        return Job(program.pte, read_method(program.pte, method), calls, self.compiler.soc, shapes)

    def run_job(self, job: Job) -> Sequence[Tensors]:
        with self.in_time() as settings:
            return self.target.run(job, settings).outputs

    def check_the_time(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise TimeoutError("it ran out of time")

    @contextlib.contextmanager
    def in_time(self) -> Iterator[Settings]:
        """Yield the settings for one step, with a timeout that ends at the deadline."""
        self.check_the_time()
        settings = self.settings
        if self.deadline is not None:
            left = self.deadline - time.monotonic()
            settings = dataclasses.replace(settings, timeout=min(left, settings.timeout or left))
        try:
            yield settings
        except QnnError:
            self.check_the_time()  # then it is the search's time that is up, and --qnn-timeout would not help
            raise
