"""Running the failed test again with other arguments, or another module in its place. Nothing here is recorded."""

from __future__ import annotations

import contextlib
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.diagnosis.diagnose import remedies_in
from pytest_qnn.diagnosis.render import as_arguments
from pytest_qnn.errors import QnnError
from pytest_qnn.execution.runner import GraphRunner, in_time
from pytest_qnn.pipeline.explain import Explanation
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.pipeline.verify import quantize_and_expect, verify_module
from pytest_qnn.records import Result
from pytest_qnn.toolchain.quantize import Quantized

Changes = Mapping[str, Any]  # arguments of `export_and_verify`, in place of the test's own


@dataclass(frozen=True, repr=False)
class Trials:
    """Each method raises TimeoutError once the runner's deadline has passed."""

    task: Task
    stages: Stages
    runner: GraphRunner
    remedies: list[list[str]] = field(default_factory=list)  # `remedies_in` the trial that failed last

    def verify_with(self, changes: Changes) -> Result:
        """Verify the test's module with these changes. It compiles only if the fake-quantized module passes."""
        task = self.task.varied(changes)
        doing = f"trying {textwrap.shorten(as_arguments(changes), 80)} on the {self.stages.settings.target}"
        with self.stages.progress(doing), self._unrecorded(task.config.precision.name) as stages:
            return verify_module(task, stages, only_if_simulation_passes=True)

    def quantize_with(self, changes: Changes) -> tuple[Quantized, Expectation]:
        """Go only as far as the CPU is enough."""
        task = self.task.varied(changes)
        doing = f"simulating {as_arguments(changes)}"
        with self.stages.progress(doing), self._unrecorded(task.config.precision.name) as stages:
            return quantize_and_expect(task, stages)

    def export_and_verify(self, module: object, inputs: object, precision: str | None = None, **options: Any) -> None:
        """Verify another module, such as a reproducer."""
        with self._unrecorded(precision) as stages:
            verify_module(stages.task(module, inputs, **options), stages)

    @contextlib.contextmanager
    def _unrecorded(self, precision: str | None) -> Iterator[Stages]:
        with in_time(self.runner.deadline), self.stages.for_trials(self.runner.deadline).call(precision) as stages:
            try:
                yield stages
            except QnnError as error:
                found = error.explanation
                self.remedies[:] = remedies_in(found.failure, found.diagnosis) if isinstance(found, Explanation) else ()
                error.explanation = None  # it holds the trial's graphs and tensors
                raise
