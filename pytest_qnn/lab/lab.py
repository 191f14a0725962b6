"""Lowering and running graphs with one test's options and target. Nothing here is recorded."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.errors import NotDelegated, QnnError
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.running import run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.lab.session import Session
from pytest_qnn.records import Program, Result
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Job, Target
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import Quantized

Progress = Callable[[str], AbstractContextManager[None]]
Changes = Mapping[str, Any]  # arguments of `export_and_verify`, in place of the test's own


@dataclass(frozen=True, kw_only=True)
class Lab:
    """Past its deadline, each method raises TimeoutError."""

    session: Session
    settings: Settings
    progress: Progress
    compiler: CompilerConfig
    options: Mapping[str, Any]  # of the lowering
    allow_cpu: Allowed
    trial: Callable[..., None]  # `export_and_verify` for another module, with these settings
    retry: Callable[[Settings, Changes], Result]  # the test's own call, changed
    rehearse: Callable[[Changes], tuple[Quantized, Expectation]]  # likewise, as far as it needs only the CPU
    deadline: float | None = None
    # The programs that return ops' results, or the errors of lowering them, by the names of those ops.
    readers: dict[tuple[str, ...], Program | QnnError] = field(default_factory=dict)

    @property
    def target(self) -> Target:
        return self.session.target if self.settings.device else self.session.emulator

    def on_the_emulator(self) -> Lab:
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, device=(), shared_buffer=False))

    def searching(self, doing: str) -> AbstractContextManager[None]:
        """Progress for a step of a diagnosis."""
        assert self.deadline is not None
        return self.progress(f"{doing}, for up to {max(0, self.deadline - time.monotonic()):.0f} s")

    def lower(self, graph: GraphModule, example: Tensors) -> Program:
        with self._in_time() as settings:
            return self.session.lower(LoweringInput(graph, example, self.options), self.compiler, settings)

    def run(self, graph: GraphModule, program: Program, calls: Sequence[Tensors]) -> list[Tensors]:
        if not program.partitions and not program.cpu_ops:
            raise NotDelegated("nothing was left to run")
        like = run_graph(graph, calls) if "dynamic_shapes" in self.options else ()
        return self.run_job(self.job(program, "forward", calls, like))

    def job(self, program: Program, method: str, calls: Sequence[Tensors], like: Sequence[Tensors] = ()) -> Job:
        """`like` holds tensors in the shapes of each call's outputs, if they are known."""
        shapes = [[tensor.shape for tensor in call] for call in like] or None
        return Job(program.pte, read_method(program.pte, method), calls, self.compiler.soc, shapes)

    def run_job(self, job: Job) -> list[Tensors]:
        with self._in_time() as settings:
            return self.target.run(job, settings).outputs

    def verify(self, module: object, inputs: object, **options: object) -> None:
        with self._in_time() as settings:
            self.trial(settings, module, inputs, **options)

    def verify_with(self, changes: Changes) -> Result:
        """It compiles only if the fake-quantized module passes."""
        with self._in_time() as settings:
            return self.retry(settings, changes)

    def check_the_time(self) -> None:
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise TimeoutError("it ran out of time")

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[Settings]:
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
