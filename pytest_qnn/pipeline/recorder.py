"""What a test should remember. The stages write here and never read."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from torch.fx import Node

from pytest_qnn.accuracy.checks import describe_checks
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.verdict import Verdict
from pytest_qnn.errors import (
    ExecutionError,
    ExportError,
    InputError,
    LoweringError,
    OutputMismatch,
    QnnError,
    QuantizeError,
    SetupError,
    UnsupportedPrecision,
)
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.artifacts import Artifacts
from pytest_qnn.precision import Precision
from pytest_qnn.profiling.baseline import Comparison
from pytest_qnn.profiling.latency import slowest_ops
from pytest_qnn.records import Accuracy, Fault, Layer, Profile, Program, Record, Result, Soc, TargetName
from pytest_qnn.targets.base import Execution
from pytest_qnn.toolchain.pte import read_methods
from pytest_qnn.util.files import full_temporary_folder

_LAYERS_KEPT = 24
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


class Unverified:
    """The methods that a test has lowered and then left alone. Each still has a cost, and so a record of its own."""

    def __init__(self) -> None:
        # Each with a hash of its program, which may be too large to keep.
        self._records: list[tuple[int, Record]] = []

    def add(self, record: Record, program: Program) -> None:
        """Note each method that reached HTP. `record` is that of the stage that lowered the program."""
        if not program.pte:
            return
        methods = read_methods(program.pte)
        on_htp = [name for name, method in methods.items() if method.partitions]
        for name in sorted(on_htp or list(methods)[:1]):
            own = dataclasses.replace(record, method=name, cost=program.cost_of(name), only_lowered=True)
            self._records.append((hash(program.pte), own))

    def discard(self, program: Program, method: str) -> None:
        """Forget a method that a call has verified or run, since that call has its own record."""
        used = hash(program.pte), method
        self._records = [(key, record) for key, record in self._records if (key, record.method) != used]

    def records(self, test: str, others: int) -> list[Record]:
        """The records, numbered on from the `others` that the test has."""
        for number, (_, record) in enumerate(self._records, others + 1):
            record.name = test if number == 1 else f"{test} #{number}"
        return [record for _, record in self._records]


class Attempt:
    """One module's pass through the stages: its record, and the files to keep should it fail."""

    def __init__(
        self, record: Record, artifacts: Artifacts, keep: Callable[[QnnError], None], add: Callable[[Record], str]
    ) -> None:
        """`keep` records an error, and writes its folder. `add` keeps a finished record, and names the next."""
        self.failed = keep
        self._add = add
        self._record = record
        self._artifacts = artifacts

    @classmethod
    def unrecorded(cls) -> Attempt:
        return cls(Record("", "", "emulator"), Artifacts("", ""), lambda _: None, lambda _: "")

    @property
    def name(self) -> str:
        return self._record.name

    def next_method(self) -> None:
        """One method has passed, and keeps its record. What follows is about the next one."""
        record = self._record
        name = self._add(dataclasses.replace(record))
        vars(record).update(vars(Record(record.soc, record.precision, record.target, name)))
        self._artifacts.execution = self._artifacts.verdict = None

    def called(self, calls: Sequence[Tensors], method: str) -> None:
        self._artifacts.calls = calls
        self._artifacts.method = method
        self._note_the_cost()

    def captured(self, captured: Captured) -> None:
        self._record.ops = captured.ops
        self._record.single_op = captured.single_op
        self._worked_around(captured.workarounds)

    def expected(self, expectation: Expectation) -> None:
        self._artifacts.expectation = expectation
        self._artifacts.calls = expectation.calls
        self._record.check = describe_checks([*expectation.checks, *expectation.tasks])

    def lowered(self, program: Program, cached: bool | None) -> None:
        """Record the program. `cached` is None if the cache was not asked."""
        self._artifacts.program = program
        self._record.partitions = program.partitions
        self._record.cpu_ops = program.cpu_ops
        self._record.cached = cached
        self._note_the_cost()

    def answered(self, calls: int) -> None:
        """The target has answered so many more calls of a run."""
        self._artifacts.answered += calls

    def executed(self, execution: Execution) -> None:
        self._artifacts.answered = 0
        self._artifacts.execution = execution
        self._record.device = execution.device
        self._record.host_cpu = execution.host_cpu
        self._record.runtime = execution.runtime
        self._record.cached_run = execution.cached

    def judged(self, verdict: Verdict) -> None:
        self._artifacts.expectation = verdict.expectation
        self._artifacts.verdict = verdict
        self._record.accuracy = verdict.accuracy
        self._record.scores = {repr(score.task): score.task.show(score.reached) for score in verdict.scores}
        self._record.ops_checked = verdict.ops_checked
        self._record.calls = len(verdict.expectation.user_calls)
        self._record.simulated_calls = verdict.simulated_calls

    def record_precheck(self, verdict: Verdict) -> None:
        """Record a failure of the fake-quantized module. Nothing has run, so there is no figure of the target's."""
        self._artifacts.verdict = verdict
        if verdict.accuracy:
            self._record.accuracy = Accuracy(quantization_sqnr_db=verdict.accuracy.quantization_sqnr_db)

    def concluded(self, result: Result) -> Result:
        self._record.notes = tuple(note for note in result.notes if note != self._record.runtime)
        self._worked_around(result.workarounds)
        return result

    def noted(self, notes: Sequence[str]) -> None:
        self._record.notes += tuple(notes)

    def profiled(self, profile: Profile, comparison: Comparison | None) -> None:
        self._record.profile = profile
        if program := self._artifacts.program:
            self._record.slowest_ops = slowest_ops(profile.op_cycles, program.htp_nodes)
        if comparison:
            self.compared(comparison)

    def compared(self, comparison: Comparison) -> None:
        self._record.baseline = comparison.text
        self._record.compared = comparison.slower is not None
        self._record.baseline_p50_ms = comparison.p50_ms

    def compared_with_emulator(self, differences: Sequence[str]) -> None:
        self._record.emulator_differences = tuple(differences)

    def attach(self, files: Mapping[str, bytes]) -> None:
        self._artifacts.extra_files |= files

    def _note_the_cost(self) -> None:
        """Record the cost once both the program and its method are known, which happens in either order."""
        program = self._artifacts.program
        if program and program.pte:
            self._record.method = self._artifacts.method
            self._record.cost = program.cost_of(self._artifacts.method)

    def _worked_around(self, faults: Sequence[Fault]) -> None:
        self._record.workarounds = tuple(map(str, faults))
        self._record.workaround_ids = tuple(fault.id for fault in faults)
        self._record.workaround_symptoms = {fault.id: fault.symptom for fault in faults}


@dataclass
class Recorder:
    """The records of one test, or of one script's Pipeline."""

    name: str = ""
    folder: Path | None = None
    rerun: str | None = None
    on_start: Callable[[str], None] = lambda _: None  # is given each attempt's precision
    records: list[Record] = field(default_factory=list)
    unverified: Unverified = field(default_factory=Unverified)
    _reported: int = 0

    def unreported(self) -> list[Record]:
        """The records made since the last call. With subtests, one test has several reports."""
        fresh = self.records[self._reported :]
        self._reported = len(self.records)
        return fresh

    @contextlib.contextmanager
    def attempt(
        self, soc: Soc, precision: Precision, target: TargetName, expects: Callable[[QnnError], bool], *, whole: bool
    ) -> Iterator[Attempt]:
        """Record one attempt.

        One that is not `whole` is a stage run by itself, and leaves no record unless it fails.
        """
        __tracebackhide__ = True
        record = Record(soc.name, precision.name, target, self._next_name())
        artifacts = Artifacts(soc, precision.name, target)
        if reason := precision.missing_on(soc):
            record.stage = UnsupportedPrecision.stage
            self.records.append(record)
            raise UnsupportedPrecision(reason)
        self.on_start(precision.name)

        def keep(error: QnnError) -> None:
            self._note_the_failure(record, error)
            if self.folder and not expects(error):
                self._keep(record, artifacts, error, self.folder)

        try:
            with blaming_a_full_disk():
                yield Attempt(record, artifacts, keep, self._add)
        except QnnError as error:
            keep(error)
            self.records.append(record)
            raise
        finally:
            if whole and artifacts.program:
                self.unverified.discard(artifacts.program, artifacts.method)
        if whole:
            self.records.append(record)
        elif artifacts.program:
            self.unverified.add(record, artifacts.program)

    def _next_name(self) -> str:
        return f"{self.name} #{len(self.records) + 1}" if self.records else self.name

    def _add(self, record: Record) -> str:
        self.records.append(record)
        return self._next_name()

    def _note_the_failure(self, record: Record, error: QnnError) -> None:
        if isinstance(error.suspect, Node):  # it came before there was a graph to diagnose
            error.culprit = culprit_at(error.suspect, None, "")
        machine = f" {record.device}" if record.device else f" on {record.host_cpu}" if record.host_cpu else ""
        error.where = f"{record.soc}, {record.precision}, {record.target}{machine}"
        error.precision = record.precision
        error.rerun = self.rerun
        error.suspect = None
        record.stage = error.stage
        record.culprit = error.culprit
        record.faults = error.faults
        record.next_steps = error.next_steps
        record.layers = _around_the_culprit(error)

    def _keep(self, record: Record, artifacts: Artifacts, error: QnnError, folder: Path) -> None:
        if earlier := sum(each.artifacts is not None for each in self.records):
            folder = folder.with_name(f"{folder.name}-{earlier + 1}")
        try:
            artifacts.save(folder, error)
        except (OSError, RuntimeError, InputError) as problem:  # torch.save raises RuntimeError on a full disk
            error.unkept = f"could not be kept in {folder}: {problem}. Set --qnn-artifacts-dir."
        else:
            error.artifacts = folder
            record.artifacts = str(folder)


def _around_the_culprit(error: QnnError) -> tuple[Layer, ...]:
    """Choose the layers for the report's chart: those around the culprit, or without one, a sample of all."""
    layers = error.result.layers if isinstance(error, OutputMismatch) and error.result else ()
    places = [(layer.op, layer.module, layer.location) for layer in layers]
    culprit = error.culprit
    place = (culprit.op, culprit.module, culprit.location) if culprit else None
    if place not in places:
        return layers[:: len(layers) // _LAYERS_KEPT + 1]
    wrong = [index for index, layer in enumerate(layers) if layer.error and places[index] == place]
    start = max(0, (wrong or [places.index(place)])[0] - _LAYERS_KEPT // 2)
    return layers[start : start + _LAYERS_KEPT]


@contextlib.contextmanager
def blaming_a_full_disk() -> Iterator[None]:
    """Raise a SetupError for a failure that a full disk caused. ExecuTorch and QNN lower through temporary files."""
    __tracebackhide__ = True
    try:
        yield
    except (ExportError, QuantizeError, LoweringError, ExecutionError, OSError) as error:
        # A large file that did not fit is gone by now, so the disk may look fine again.
        said = next((text for text in _NO_ROOM if text in f"{error} {getattr(error, 'log', '')}"), None)
        if not (problem := said or full_temporary_folder()):
            raise
        path = getattr(error, "filename", None) or tempfile.tempdir or "the temporary folder"
        raise SetupError(
            f"cannot write to {path}: {problem}. Free some space there, or point TMPDIR at another disk.",
            log=getattr(error, "log", ""),
        ) from error
