"""What `diagnose` is given, and what it finds."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from torch.fx import Node

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.accuracy.trace import Tap, Trace
from pytest_qnn.errors import QnnError
from pytest_qnn.faults.entry import ANY_OP, Symptom
from pytest_qnn.faults.matching import Match, find_matches
from pytest_qnn.faults.site import Scene
from pytest_qnn.records import Culprit, Fault
from pytest_qnn.targets.base import Job

Figures = Mapping[Tap, tuple[float | None, float | None]]  # the SQNR so far, and of the op alone


@dataclass(frozen=True, kw_only=True)
class Failure:
    """An error, with as much as the stages had made by then."""

    error: QnnError
    scene: Scene | None = None
    trace: Trace | None = None
    verdict: Verdict | None = None
    job: Job | None = None
    cached: bool = False  # whether the program came from the cache
    notes: Sequence[str] = ()
    against_emulator: Sequence[str] = ()

    @functools.cached_property
    def matches(self) -> list[Match]:
        return find_matches(self.scene) if self.scene else []

    @functools.cached_property
    def shown(self) -> list[Match]:
        """The matches whose symptom this run agrees with. Those that name the op come first."""
        agreeing = [match for match in self.matches if match.entry.fits(self.symptom_at(match.site.node))]
        return sorted(agreeing, key=lambda match: match.entry.ops == ANY_OP)

    def symptom_at(self, op: Node) -> Symptom:
        if not (verdict := self.verdict) or not verdict.blame:
            return Symptom(type(self.error), self.error.statement)
        blame = next((cause.blame for cause in verdict.causes if cause.op is op), verdict.blame)
        own = [each.sqnr_db for each in (verdict.report.wrong if verdict.report else ()) if op in each.group.ops]
        return Symptom(type(self.error), "", blame, next(iter(own), verdict.accuracy and verdict.accuracy.sqnr_db))


class Suspect(NamedTuple):
    op: Node | None
    reason: str = ""  # without an op: why there is none
    figures: Figures = MappingProxyType({})
    sure: bool = True


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """What was tried on the fake-quantized module."""

    passes_with: Mapping[str, object] | None = None  # an argument with its value; None if none did
    tried: bool = True
    last_resort: str = ""
    ranking: Sequence[tuple[str, float]] = ()  # each layer, with the outputs' SQNR if it alone is coarse
    layer_precision: Mapping[str, str] | None = None
    layers_raised: int = 0
    out_of_time: bool = False


class CpuTrial(NamedTuple):
    """What came of trying `allow_cpu`."""

    ops: Sequence[str]
    whole: bool  # whether the whole test was tried, or else each op by itself
    error: Exception | None


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    suspect: Suspect = field(default=Suspect(None))
    culprit: Culprit | None = None
    also_wrong: Sequence[Culprit] = ()
    on_cpu: Sequence[Culprit] = ()
    faults: Sequence[Fault] = ()  # of the culprit
    faults_elsewhere: Sequence[Fault] = ()  # of other ops, which may be the next error
    would_pass: Check | None = None
    others: Sequence[tuple[Failure, Diagnosis]] = ()  # each further kind of wrong op, as if it were the only one
    # The rest takes a Lab.
    remedy: Remedy | None = None
    cpu_trial: CpuTrial | None = None
    files: Mapping[str, bytes] | None = None  # of a reproducer; empty if none failed alike, and None if none was sought
    unrepeatable: bool = False
    stopped_by: Exception | None = None
