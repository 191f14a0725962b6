"""A failed verification, with the means to repeat parts of it."""

from __future__ import annotations

import dataclasses
import time
from dataclasses import dataclass

from torch.fx import GraphModule

from pytest_qnn.accuracy.verdict import Expectation, Failure, judge
from pytest_qnn.errors import ExecutionError, LoweringError
from pytest_qnn.evidence import Evidence
from pytest_qnn.pte import read_method
from pytest_qnn.request import Request
from pytest_qnn.session import Session
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Job
from pytest_qnn.tensors import Tensors
from pytest_qnn.toolchain.capture import run_graph
from pytest_qnn.toolchain.lower import Compilation
from pytest_qnn.toolchain.lowered import check_delegated
from pytest_qnn.toolchain.quantize import Scheme


@dataclass(frozen=True)
class Subject:
    request: Request
    scheme: Scheme
    graph: GraphModule  # as it was lowered
    compilation: Compilation
    evidence: Evidence
    session: Session
    settings: Settings

    @property
    def expectation(self) -> Expectation:
        assert self.evidence.expectation is not None
        return self.evidence.expectation

    def failure(self) -> Failure:
        assert self.evidence.execution is not None
        return judge(self.expectation, self.evidence.execution.outputs)[1][0]

    def run(self, graph: GraphModule, deadline: float) -> list[Tensors]:
        """Lower another graph as the failed one was lowered, and run it on the same target and inputs."""
        try:
            return self._run(graph, deadline)
        except (LoweringError, ExecutionError):
            self._until(deadline)  # it is the search's time that is up, and --qnn-timeout would not help
            raise

    def _run(self, graph: GraphModule, deadline: float) -> list[Tensors]:
        program = self.session.lower(self.request.source(graph), self.compilation, self._until(deadline))
        check_delegated(program, program.cpu_ops)
        calls = self.request.calls
        shapes = [[x.shape for x in call] for call in run_graph(graph, calls)] if self.request.dims else None
        job = Job(program.pte, read_method(program.pte, "forward"), calls, self.request.soc, shapes)
        return self.session.target.run(job, self._until(deadline)).outputs

    def _until(self, deadline: float) -> Settings:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("it ran out of time")
        return dataclasses.replace(self.settings, timeout=min(seconds, self.settings.timeout))
