"""The folder that a failed test keeps, and judging a replay of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pytest_qnn import errors
from pytest_qnn.accuracy import checks
from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.floors import Tolerances
from pytest_qnn.accuracy.tasks import Agreement
from pytest_qnn.accuracy.verdict import Run, Verdict, judge
from pytest_qnn.diagnosis.diagnose import diagnose
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.diagnosis.render import render
from pytest_qnn.errors import Blame, ExecutionError, InputError, OutputMismatch, QnnError, summarize
from pytest_qnn.graph.tensors import Tensors, identical
from pytest_qnn.records import Culprit, Fault, Program, TargetName, plain
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.util.failure_folder import CASE_FILE, replacing_failure
from pytest_qnn.util.files import read_document_as, read_text, write_document

_VERSION = 4
_CHECKS = {kind.__name__: kind for kind in (checks.Steps, checks.Sqnr, checks.Cosine, checks.Close)}
_FIX = "Run the test again."
_CALLS_KEPT = 8
# A target answers several calls at a time, so any of the next few may be the one that it failed in.
_UNANSWERED_CALLS_KEPT = 32


@dataclass(frozen=True)
class _Scale:
    activation_bits: int | None
    weight_bits: int | None
    depth: int
    blockwise: bool = False


@dataclass(frozen=True, kw_only=True)
class _Rule:
    """An Expectation without its tensors."""

    calls: int
    outputs: int
    quantized: bool
    steps: list[float | None]
    scale: _Scale
    parts: bool
    checks: list[dict[str, Any]]
    added: int = 0
    made_up: int = 0


@dataclass(frozen=True, kw_only=True)
class StoredFailure:
    """`case.json`. Each field with a default is missing from some earlier version."""

    soc: str
    precision: str
    method: str
    verdict: _Rule | None  # None with a task check, since a Metric's function cannot be stored
    blame: Blame | None = None
    error: str | None = None  # the name of its class
    culprit: Culprit | None = None
    faults: tuple[Fault, ...] = ()
    target: TargetName | None = None
    calls: int | None = None  # how many the test made
    kept: tuple[int, ...] | None = None  # the numbers of those in the folder. None: all


@dataclass
class Artifacts:
    """The files of a failure. Each is kept if the attempt got far enough to make it."""

    soc: str
    precision: str
    target: TargetName = "emulator"
    method: str = "forward"
    calls: Sequence[Tensors] = ()
    program: Program | None = None
    expectation: Expectation | None = None
    execution: Execution | None = None
    answered: int = 0  # how many calls of a run that has not ended the target has answered
    verdict: Verdict | None = None
    extra_files: dict[str, bytes] = field(default_factory=dict)

    def save(self, folder: Path, error: QnnError) -> None:
        """Replace the folder's earlier failure. Each file of a call has that call's number in the test."""
        answered = self.answered if isinstance(error, ExecutionError) and not self.verdict else None
        kept = calls_to_keep(len(self.calls), self.verdict, answered, has_state=self._has_state())
        tensors = {"input": self.calls, "target": self.execution.outputs if self.execution else ()}
        if expectation := self.expectation:
            tensors |= {
                "float": expectation.floats,
                "quantized": expectation.quantized or (),
                "parts": expectation.parts,
            }
        lines = [" ".join(f"input_{call}_{at}.pt" for at in range(len(self.calls[call]))) + "\n" for call in kept]
        # A run that failed while decoding has other calls than the references are for.
        can_be_judged = expectation and not expectation.tasks and len(expectation.floats) == len(self.calls)
        logs = [item.log for item in (self.program, self.execution, error) if item]
        texts = {
            "error.txt": error.message + "\n",
            "log.txt": "".join(dict.fromkeys(logs)),
            "input_list.txt": "".join(lines),
        }
        files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        files |= {**self.extra_files, "model.pte": self.program.pte if self.program else b""}
        case = StoredFailure(
            soc=self.soc,
            precision=self.precision,
            method=self.method,
            verdict=_rule_of(expectation, kept) if expectation and can_be_judged else None,
            blame=error.blame if isinstance(error, OutputMismatch) and self.execution else None,
            error=type(error).__name__,
            culprit=error.culprit,
            faults=error.faults,
            target=self.target,
            calls=len(self.calls),
            kept=tuple(kept),
        )
        with replacing_failure(folder):
            if foreign := [path for name in (*files, CASE_FILE) if (path := folder / name).exists()]:
                raise InputError(f"{foreign[0].name} there was not written by pytest-qnn")
            write_document(folder / CASE_FILE, "case", _VERSION, plain(case))
            for name, data in files.items():
                if data or name == "log.txt":
                    (folder / name).write_bytes(data)
            for kind, calls in tensors.items():
                for call in (call for call in kept if call < len(calls)):
                    _save_tensors(calls[call], folder, f"{kind}_{call}")

    def _has_state(self) -> bool:
        if not (self.program and self.program.pte):
            return False
        try:
            return Job(self.program.pte, read_method(self.program.pte, self.method), (), self.program.soc).has_state
        except InputError:  # the method cannot be run at all
            return False


def _save_tensors(tensors: Tensors, folder: Path, prefix: str) -> None:
    """Save a copy of each tensor, since `torch.save` would write all of a larger tensor that it is a view of."""
    for index, tensor in enumerate(tensors):
        with (folder / f"{prefix}_{index}.pt").open("xb") as file:
            torch.save(tensor.clone(memory_format=torch.contiguous_format), file)


def _rule_of(expectation: Expectation, kept: Sequence[int]) -> _Rule:
    scale = expectation.tolerances
    return _Rule(
        calls=len(kept),
        outputs=len(expectation.floats[0]),
        quantized=expectation.quantized is not None,
        steps=list(expectation.steps),
        scale=_Scale(scale.activation_bits, scale.weight_bits, scale.depth, scale.blockwise),
        parts=bool(expectation.parts),
        checks=[{"kind": type(check).__name__, **dataclasses.asdict(check)} for check in expectation.checks],
        added=sum(call not in expectation.user_calls for call in kept),
        made_up=sum(call >= len(expectation.floats) - expectation.synthetic for call in kept),
    )


class Replay:
    """A failed test's folder. It has no module, so the diagnosis that it gives is the stored one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.case = read_document_as(StoredFailure, folder / CASE_FILE, "case", _VERSION, _FIX)
        try:
            self.expectation = self._expectation(self.case.verdict) if self.case.verdict else None
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{folder / CASE_FILE} is damaged ({summarize(error)}). {_FIX}") from None

    @property
    def caveat(self) -> str:
        """What a reader must know if the folder has only some of the test's calls."""
        kept = self.case.kept
        if kept is None or len(kept) == self.case.calls:
            return ""
        numbers = f"0 to {kept[-1]}" if len(kept) > 1 and kept[-1] == len(kept) - 1 else ", ".join(map(str, kept))
        return (
            f"the folder keeps {len(kept)} of the test's {self.case.calls} calls ({numbers}), and the replay numbers "
            "them from 0. Only the test judges all of them together"
        )

    def stored_error(self, introduction: str) -> QnnError:
        case = self.case
        text = f"{introduction}:\n{read_text(self._folder / 'error.txt', 'error').strip()}"
        kind = getattr(errors, case.error or "", QnnError)
        kind = kind if isinstance(kind, type) and issubclass(kind, QnnError) else QnnError
        error = OutputMismatch(text, blame=case.blame) if case.blame else kind(text)
        error.culprit = case.culprit
        error.faults = case.faults
        return error

    def error_for(self, outputs: Sequence[Tensors]) -> QnnError | None:
        """Return the error that these outputs of a replay amount to, if any.

        The test's own if the outputs are the very same, since they may hide a wrong op; and else a new verdict's.
        """
        failed_on_them = self.case.blame or self.case.error == QnnError.__name__
        if failed_on_them and identical(outputs, self._load("target", len(outputs), len(outputs[0]), missing_ok=True)):
            return self.stored_error("the outputs are the same as when the test failed")
        verdict = judge(self.expectation, Run(outputs)) if self.expectation else None
        if not (verdict and verdict.blame):
            return None
        failure = Failure(error=OutputMismatch("", blame=verdict.blame), verdict=verdict)
        return OutputMismatch(render(failure, diagnose(failure)), blame=verdict.blame)

    def _expectation(self, rule: _Rule) -> Expectation:
        scale = rule.scale
        expectation = Expectation(
            floats=self._load("float", rule.calls, rule.outputs),
            quantized=self._load("quantized", rule.calls, rule.outputs) if rule.quantized else None,
            steps=rule.steps,
            tolerances=Tolerances(scale.activation_bits, scale.weight_bits, scale.depth, scale.blockwise),
            checks=tuple(_CHECKS[check.pop("kind")](**check) for check in map(dict, rule.checks)),
            parts=self._load("parts", rule.calls, rule.outputs) if rule.parts else (),
            added=rule.added,
            synthetic=rule.made_up,
        )
        judge(expectation, Run(expectation.floats))  # it uses every field, so that a bad one shows here
        return expectation

    def _load(self, kind: str, calls: int, outputs: int, *, missing_ok: bool = False) -> list[Tensors]:
        numbers = range(calls) if self.case.kept is None else self.case.kept
        paths = ((self._folder / f"{kind}_{call}_{index}.pt" for index in range(outputs)) for call in numbers)
        return [tuple(load_tensor(path) for path in call if path.exists() or not missing_ok) for call in paths]


def load_tensor(path: Path) -> torch.Tensor:
    try:
        tensor = torch.load(path, weights_only=True, map_location="cpu")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    except Exception:
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise InputError(f"{path} does not hold one tensor. Write it with torch.save(tensor, path).")
    return tensor


def calls_to_keep(count: int, verdict: Verdict | None, answered: int | None, *, has_state: bool) -> list[int]:
    """The numbers of the calls to keep, in order. The first call is always among them.

    Args:
        count: How many calls the test has.
        verdict: The verdict that failed, if the test got so far.
        answered: If the run failed, how many calls the target had answered.
        has_state: Whether a call can be repeated only after all those before it.
    """
    if count <= _CALLS_KEPT:
        return list(range(count))
    if answered is not None:
        unanswered = range(min(answered, count - 1), min(answered + _UNANSWERED_CALLS_KEPT, count))
        return list(range(unanswered.stop)) if has_state else sorted({0, *unanswered})
    if verdict is None or len(verdict.run.outputs) != count:
        return [0]
    blamed = _blamed_calls(verdict)
    worst_first = _worst_first(verdict)
    if has_state:
        return list(range(max(_CALLS_KEPT, (blamed or worst_first)[0] + 1)))
    return sorted(list(dict.fromkeys([0, *blamed, *worst_first]))[:_CALLS_KEPT])


def _blamed_calls(verdict: Verdict) -> list[int]:
    """The calls with a wrong output, and then those in which a wrong op was read."""
    calls = [wrong.output.calls[0] for wrong in verdict.wrong_outputs]
    trace = verdict.expectation.trace
    if verdict.causes and trace:
        calls += [trace.call, *(verdict.run.ops.calls if verdict.run.ops else ())]
    return calls


def _worst_first(verdict: Verdict) -> list[int]:
    """The user's calls: first those that miss float's class, and then by how far their outputs are from float's."""
    missed = [score.task for score in verdict.scores if not score.met and isinstance(score.task, Agreement)]

    def nearness(call: int) -> tuple[float, float]:
        outputs = verdict.run.outputs[call]
        floats = verdict.expectation.floats[call]
        agreement = min((task.measure([outputs], [floats]) for task in missed), default=1)
        return agreement, min(map(sqnr_db, outputs, floats), default=0)

    return sorted(verdict.expectation.user_calls, key=nearness)
