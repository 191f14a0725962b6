"""What a test should remember. The stages write here and never read."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.accuracy.verdict import Expectation
from pytest_qnn.errors import OutputMismatch, QnnError, UnsupportedPrecision
from pytest_qnn.graph import queries
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.graph.tensors import Tensors, describe
from pytest_qnn.pipeline.artifacts import Artifacts
from pytest_qnn.pipeline.disk import blaming_a_full_disk
from pytest_qnn.pipeline.saved import save_program
from pytest_qnn.precision import Precision
from pytest_qnn.profiling.baseline import Comparison
from pytest_qnn.records import Fault, Layer, Profile, Program, Record, Result
from pytest_qnn.settings import TargetName
from pytest_qnn.socs import Soc
from pytest_qnn.targets.base import Execution

_LAYERS_KEPT = 24


class Attempt:
    """One module's pass through the stages: its record, and the files to keep should it fail."""

    def __init__(self, record: Record, artifacts: Artifacts) -> None:
        self._record, self._artifacts = record, artifacts
        self._input_names: Sequence[str] = ()

    def called(self, calls: Sequence[Tensors], method: str = "forward") -> None:
        self._artifacts.calls, self._artifacts.method = calls, method

    def named(self, inputs: Sequence[str]) -> None:
        self._input_names = inputs

    def captured(self, graph: GraphModule) -> None:
        self._record.ops, self._record.single_op = queries.op_names(graph), queries.single_op(graph)

    def rewrote(self, faults: Sequence[Fault]) -> None:
        self._record.workarounds = tuple(map(str, faults))

    def expected(self, expectation: Expectation) -> None:
        self._artifacts.expectation = expectation
        given: list[Check | TaskCheck] = [*expectation.checks, *expectation.tasks]
        self._record.check = "; ".join(f"{c!r}{c.reason and ': '}{c.reason}" for c in given) or None

    def lowered(self, program: Program, cached: bool | None) -> None:
        """`cached` is None if the cache was not asked."""
        record, self._artifacts.program = self._record, program
        record.partitions, record.cpu_ops, record.cached = program.partitions, program.cpu_ops, cached

    def executed(self, execution: Execution) -> None:
        self._artifacts.execution = execution
        self._record.device, self._record.host_cpu = execution.device, execution.host_cpu

    def judged(self, verdict: Verdict) -> None:
        self._artifacts.expectation = verdict.expectation
        self._record.accuracy, self._record.ops_checked = verdict.accuracy, verdict.ops_checked
        self.noted(verdict.notes)

    def noted(self, notes: Sequence[str]) -> None:
        self._record.notes += tuple(notes)

    def profiled(self, profile: Profile, comparison: Comparison | None) -> None:
        self._record.profile = profile
        if comparison:
            self._record.baseline, self._record.compared = comparison.text, comparison.slower is not None
            self._record.baseline_p50_ms = comparison.p50_ms

    def verified(self, result: Result, folder: Path | None, details: Mapping[str, object]) -> None:
        """With a `folder`, the program is saved there."""
        if folder:
            inputs = dict(zip(self._input_names, map(describe, self._artifacts.calls[0]), strict=True))
            outputs = [describe(each) for each in result.outputs if isinstance(each, torch.Tensor)]
            details = {**details, "inputs": list(inputs.items()), "outputs": outputs}
            self._record.saved = str(save_program(folder, self._record, result, details))

    def compared_with_emulator(self, differences: Sequence[str]) -> None:
        self._record.emulator_differences = tuple(differences)

    def unrecorded(self) -> Attempt:
        return Attempt(copy.copy(self._record), Artifacts(self._artifacts.soc, self._artifacts.precision))

    def attach(self, files: Mapping[str, bytes]) -> None:
        self._artifacts.extra_files |= files


@dataclass
class Recorder:
    """The records of one test, or of one script's Pipeline."""

    name: str = ""
    folder: Path | None = None
    rerun: str | None = None
    on_start: Callable[[str], None] = lambda _: None  # is given each attempt's precision
    expects: Callable[[QnnError, str], bool] = lambda *_: False  # whether this error, at this precision, is known
    records: list[Record] = field(default_factory=list)
    lowered: Record | None = None  # of the latest stage that only made a program
    _reported: int = 0

    @property
    def next_name(self) -> str:
        return f"{self.name} #{len(self.records) + 1}" if self.records else self.name

    def unreported(self) -> list[Record]:
        """The records made since the last call. With subtests, one test has several reports."""
        fresh, self._reported = self.records[self._reported :], len(self.records)
        return fresh

    @contextlib.contextmanager
    def attempt(self, soc: Soc, precision: Precision, target: TargetName, *, whole: bool) -> Iterator[Attempt]:
        """An attempt that is not `whole` is a stage run by itself, and leaves no record unless it fails."""
        __tracebackhide__ = True
        record, artifacts = Record(soc.name, precision.name, target, self.next_name), Artifacts(soc, precision.name)
        if reason := precision.missing_on(soc):
            record.stage = UnsupportedPrecision.stage
            self.records.append(record)
            raise UnsupportedPrecision(reason)
        self.on_start(precision.name)
        try:
            # Export and lowering cannot work with inference tensors.
            with blaming_a_full_disk(), torch.inference_mode(False):
                yield Attempt(record, artifacts)
        except QnnError as error:
            if isinstance(error.suspect, Node) and not error.culprit:  # there was no float graph to look it up in
                error.culprit = culprit_at(error.suspect, None, "")
            record.stage, error.suspect = error.stage, None
            record.culprit, record.faults = error.culprit, error.faults
            record.layers = _around_the_culprit(error)
            machine = f" {record.device}" if record.device else f" on {record.host_cpu}" if record.host_cpu else ""
            error.where = f"{soc}, {precision.name}, {target}{machine}"
            error.precision, error.rerun = precision.name, self.rerun
            if self.folder and not self.expects(error, precision.name):
                self._keep(record, artifacts, error, self.folder)
            self.records.append(record)
            raise
        if whole:
            self.records.append(record)
        elif artifacts.program:
            self.lowered = record

    def _keep(self, record: Record, artifacts: Artifacts, error: QnnError, folder: Path) -> None:
        if earlier := sum(each.artifacts is not None for each in self.records):
            folder = folder.with_name(f"{folder.name}-{earlier + 1}")
        try:
            artifacts.save(folder, error)
        except (OSError, RuntimeError) as problem:  # torch.save raises RuntimeError on a full disk
            error.message += f"\nIts files could not be kept in {folder}: {problem}. Set --qnn-artifacts-dir."
        else:
            error.artifacts, record.artifacts = folder, str(folder)


def _around_the_culprit(error: QnnError) -> tuple[Layer, ...]:
    """For the report's chart. Without a culprit, a sample of all."""
    layers = error.result.layers if isinstance(error, OutputMismatch) and error.result else ()
    places = [(layer.op, layer.module, layer.location) for layer in layers]
    if not (culprit := error.culprit) or (place := (culprit.op, culprit.module, culprit.location)) not in places:
        return layers[:: len(layers) // _LAYERS_KEPT + 1]
    wrong = [index for index, layer in enumerate(layers) if layer.error and places[index] == place]
    start = max(0, (wrong or [places.index(place)])[0] - _LAYERS_KEPT // 2)
    return layers[start : start + _LAYERS_KEPT]
