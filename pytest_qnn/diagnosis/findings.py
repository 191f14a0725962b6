"""What `diagnose` is given, and what it finds."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import NamedTuple

from torch.fx import Node

from pytest_qnn.accuracy.simulation import Costs
from pytest_qnn.accuracy.trace import OpTensor, Trace
from pytest_qnn.accuracy.verdict import Verdict
from pytest_qnn.errors import QnnError
from pytest_qnn.faults.context import MatchContext
from pytest_qnn.faults.entry import ANY_OP
from pytest_qnn.faults.matching import Match, find_matches
from pytest_qnn.faults.symptoms import Symptom
from pytest_qnn.records import Culprit, Fault, Program, Result
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain.quantize import Quantized

Figures = Mapping[OpTensor, tuple[float | None, float | None]]  # the SQNR so far, and of the op alone


@dataclass(frozen=True, kw_only=True, repr=False)
class Failure:
    """An error, with as much as the stages had made by then."""

    error: QnnError
    context: MatchContext | None = None
    quantized: Quantized | None = None
    trace: Trace | None = None
    program: Program | None = None
    verdict: Verdict | None = None
    job: Job | None = None
    notes: Sequence[str] = ()
    against_emulator: Sequence[str] = ()

    @functools.cached_property
    def matches(self) -> list[Match]:
        if self.context is None:
            return []
        return find_matches(replace(self.context, worst_call=self.trace.call if self.trace else 0))

    @functools.cached_property
    def shown(self) -> list[Match]:
        """The matches whose symptom this run agrees with. Those that name the op come first."""
        agreeing = [match for match in self.matches if match.entry.fits(self.symptom_at(match.op.node))]
        return sorted(agreeing, key=lambda match: match.entry.ops == ANY_OP)

    def symptom_at(self, op: Node) -> Symptom:
        verdict = self.verdict
        if not (verdict and verdict.blame):
            return Symptom(type(self.error), self.error.statement)
        blame = next((cause.blame for cause in verdict.causes if cause.op is op), verdict.blame)
        own = [each.sqnr_db for each in (verdict.report.wrong if verdict.report else ()) if op in each.group.ops]
        overall = verdict.accuracy.sqnr_db if verdict.accuracy else None
        return Symptom(type(self.error), "", blame, next(iter(own), overall))


class Suspect(NamedTuple):
    op: Node | None
    reason: str = ""  # without an op: why there is none
    figures: Figures = MappingProxyType({})
    sure: bool = True


class NoAdviceReason(enum.Enum):
    """Why no other setting was tried."""

    CUSTOM = "the test has a quantizer of its own"
    TRAINED = "the module was trained with its quantization"
    BEYOND_FLOAT = "the float module itself does not meet the check"
    NO_DATA = "quantize() was given no calibration data"
    FOREIGN = "the fake-quantized module is not from this pipeline's prepare() and lower()"


@dataclass(frozen=True, kw_only=True)
class Advice:
    """Other arguments for the test: those that passed, or that were next to be tried, or else that came nearest."""

    changes: Mapping[str, object] = field(default_factory=dict)
    result: Result | None = None
    error: QnnError | None = None
    layers: tuple[int, int] = (0, 0)  # how many get a precision of their own, and of how many
    out_of_time: bool = False
    nearest: Advice | None = None  # of those that had failed when the time ran out
    no_advice: NoAdviceReason | None = None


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
    # The rest comes from the search that follows.
    costs: Costs | None = None
    advice: Advice | None = None
    cpu_trial: CpuTrial | None = None
    files: Mapping[str, bytes] | None = None  # of a reproducer; empty if none failed alike, and None if none was sought
    unrepeatable: bool = False
    stopped_by: Exception | None = None
