"""What follows a mismatch: a second run, and the search for the culprit."""

from __future__ import annotations

import dataclasses
import time

import torch
from torch.fx import GraphModule

from pytest_qnn.errors import ExecutionError, LoweringError, OutputMismatch
from pytest_qnn.graph.capture import run_graph
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.toolchain.delegation import check_delegated
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput


def tell_if_unrepeatable(mismatch: OutputMismatch, stages: Stages, job: Job, first: Execution) -> None:
    """The emulator's process serves many programs, and some ops read memory that they did not write."""
    if first.target != "emulator" or mismatch.blame != "backend":
        return
    try:
        again = stages.session.target.run(dataclasses.replace(job, fresh_process=True), stages.settings).outputs
    except ExecutionError:
        again = []
    if _raw(again) != _raw(first.outputs):
        mismatch.message += (
            "\nThis output does not repeat: in a fresh emulator process, the same program and inputs gave another "
            "result. An op may read memory before it is written."
        )


@dataclasses.dataclass(frozen=True)
class Variants:
    """Runs other graphs as the test's own was run: the same options, target and inputs. Nothing is recorded."""

    stages: Stages
    source: LoweringInput
    compiler: CompilerConfig
    job: Job

    def run(self, graph: GraphModule, deadline: float) -> list[Tensors]:
        session, calls = self.stages.session, self.job.calls
        try:
            program = session.lower(
                dataclasses.replace(self.source, module=graph), self.compiler, self._until(deadline)
            )
            check_delegated(program, program.cpu_ops)
            like = run_graph(graph, calls) if "dynamic_shapes" in self.source.options else ()
            return session.target.run(self.stages.job(program, "forward", calls, like), self._until(deadline)).outputs
        except (LoweringError, ExecutionError):
            self._until(deadline)  # it is the search's time that is up, and --qnn-timeout would not help
            raise

    def _until(self, deadline: float) -> Settings:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError("it ran out of time")
        return dataclasses.replace(self.stages.settings, timeout=min(seconds, self.stages.settings.timeout))


def _raw(outputs: list[tuple[torch.Tensor, ...]]) -> list[RawTensor]:
    return [RawTensor.of(tensor) for call in outputs for tensor in call]
