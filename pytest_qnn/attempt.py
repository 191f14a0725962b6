"""Bookkeeping around one pass through the pipeline: its record, and its folder if it fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pytest_qnn.errors import QnnError, UnsupportedPrecision
from pytest_qnn.evidence import Evidence
from pytest_qnn.precision import DEFAULT_PRECISION, Precision
from pytest_qnn.profiling.baseline import Entries
from pytest_qnn.progress import progress
from pytest_qnn.records import Record
from pytest_qnn.socs import Soc


@dataclass
class Caller:
    """Whoever the pipeline works for: a test, or a script."""

    name: str = ""
    precision: str = DEFAULT_PRECISION
    folder: Path | None = None
    rerun: str | None = None
    uses_precision: Callable[[str], None] = lambda _: None  # told as each attempt starts
    expects: Callable[[QnnError, str], bool] = lambda *_: False  # whether this error, at this precision, is known
    progress: Callable[[str], contextlib.AbstractContextManager[None]] = progress
    baseline: Entries = field(default_factory=dict)
    records: list[Record] = field(default_factory=list)
    lowered: Record | None = None  # of the latest stage that only made a program
    _reported: int = 0

    def unreported(self) -> list[Record]:
        """The records made since the last call. With subtests, one test has several reports."""
        fresh, self._reported = self.records[self._reported :], len(self.records)
        return fresh

    @contextlib.contextmanager
    def attempt(self, soc: Soc, precision: Precision, target: str, *, keep_on_pass: bool = True) -> Iterator[Evidence]:
        """A stage run by itself leaves no record unless it fails: `keep_on_pass` is for whole verifications."""
        __tracebackhide__ = True
        name = f"{self.name} #{len(self.records) + 1}" if self.records else self.name
        evidence = Evidence(Record(soc.name, precision.name, target, name))
        if reason := precision.missing_on(soc):
            evidence.record.stage = UnsupportedPrecision.stage
            self.records.append(evidence.record)
            raise UnsupportedPrecision(reason)
        self.uses_precision(precision.name)
        try:
            with torch.inference_mode(False):  # export and lowering cannot work with inference tensors
                yield evidence
        except QnnError as error:
            record = evidence.record
            record.stage = error.stage
            error.where = f"{soc}, {precision.name}, {target}{f' {record.device}' if record.device else ''}"
            error.precision, error.rerun = precision.name, self.rerun
            if self.folder and not self.expects(error, precision.name):
                self._keep(evidence, error, self.folder)
            self.records.append(record)
            raise
        if keep_on_pass:
            self.records.append(evidence.record)
        elif evidence.program:
            self.lowered = evidence.record

    def _keep(self, evidence: Evidence, error: QnnError, folder: Path) -> None:
        if earlier := sum(record.artifacts is not None for record in self.records):
            folder = folder.with_name(f"{folder.name}-{earlier + 1}")
        try:
            evidence.save(folder, error)
        except (OSError, RuntimeError) as problem:  # torch.save raises RuntimeError on a full disk
            error.message += f"\nIts files could not be kept in {folder}: {problem}. Set --qnn-artifacts-dir."
        else:
            error.artifacts, evidence.record.artifacts = folder, str(folder)
