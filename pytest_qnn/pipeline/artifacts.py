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
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.floors import Tolerances
from pytest_qnn.accuracy.judging import Run, judge
from pytest_qnn.diagnosis.diagnosing import diagnose
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.diagnosis.render import render
from pytest_qnn.errors import Blame, InputError, OutputMismatch, QnnError, summarize
from pytest_qnn.graph.tensors import Tensors, identical
from pytest_qnn.records import Culprit, Fault, Program, plain
from pytest_qnn.targets.base import Execution
from pytest_qnn.util.failure_folder import remove_failure
from pytest_qnn.util.files import read_document_as, read_text, write_document

CASE_FILE = "case.json"
_VERSION = 3
_CHECKS = {kind.__name__: kind for kind in (checks.Steps, checks.Sqnr, checks.Cosine, checks.Close)}
_FIX = "Run the test again."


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
class Case:
    """`case.json`. Each field with a default is missing from some earlier version."""

    soc: str
    precision: str
    method: str
    verdict: _Rule | None  # None with a task check, since a Metric's function cannot be stored
    blame: Blame | None = None
    error: str | None = None  # the name of its class
    culprit: Culprit | None = None
    faults: tuple[Fault, ...] = ()


@dataclass
class Artifacts:
    """The files of a failure. Each is kept if the attempt got far enough to make it."""

    soc: str
    precision: str
    method: str = "forward"
    calls: Sequence[Tensors] = ()
    program: Program | None = None
    expectation: Expectation | None = None
    execution: Execution | None = None
    extra_files: dict[str, bytes] = field(default_factory=dict)

    def save(self, folder: Path, error: QnnError) -> None:
        tensors = {"input": self.calls, "target": self.execution.outputs if self.execution else ()}
        if expectation := self.expectation:
            tensors |= {
                "float": expectation.floats,
                "quantized": expectation.quantized or (),
                "parts": expectation.parts,
            }
        lines = [
            " ".join(f"input_{call}_{at}.pt" for at in range(len(xs))) + "\n" for call, xs in enumerate(self.calls)
        ]
        logs = [item.log for item in (self.program, self.execution, error) if item]
        texts = {
            "error.txt": error.message + "\n",
            "log.txt": "".join(dict.fromkeys(logs)),
            "input_list.txt": "".join(lines),
        }
        files = {name: text.encode(errors="backslashreplace") for name, text in texts.items()}
        files |= {**self.extra_files, "model.pte": self.program.pte if self.program else b""}
        case = Case(
            soc=self.soc,
            precision=self.precision,
            method=self.method,
            verdict=_rule_of(expectation) if expectation and not expectation.tasks else None,
            blame=error.blame if isinstance(error, OutputMismatch) and self.execution else None,
            error=type(error).__name__,
            culprit=error.culprit,
            faults=error.faults,
        )
        remove_failure(folder)
        if foreign := [path for name in (*files, CASE_FILE) if (path := folder / name).exists()]:
            raise InputError(f"{foreign[0].name} there was not written by pytest-qnn")
        write_document(folder / CASE_FILE, "case", _VERSION, plain(case))
        for name, data in files.items():
            if data or name == "log.txt":
                (folder / name).write_bytes(data)
        for kind, calls in tensors.items():
            for call, each in enumerate(calls):
                for index, tensor in enumerate(each):
                    with (folder / f"{kind}_{call}_{index}.pt").open("xb") as file:
                        torch.save(tensor.contiguous(), file)


def _rule_of(expectation: Expectation) -> _Rule:
    scale = expectation.tolerances
    return _Rule(
        calls=len(expectation.floats),
        outputs=len(expectation.floats[0]),
        quantized=expectation.quantized is not None,
        steps=list(expectation.steps),
        scale=_Scale(scale.activation_bits, scale.weight_bits, scale.depth, scale.blockwise),
        parts=bool(expectation.parts),
        checks=[{"kind": type(check).__name__, **dataclasses.asdict(check)} for check in expectation.checks],
        added=expectation.added,
        made_up=expectation.made_up,
    )


class Replay:
    """A failed test's folder. It has no module, so the diagnosis that it gives is the stored one."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.case = read_document_as(Case, folder / CASE_FILE, "case", _VERSION, _FIX)
        try:
            self.expectation = self._expectation(rule) if (rule := self.case.verdict) else None
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(f"{folder / CASE_FILE} is damaged ({summarize(error)}). {_FIX}") from None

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
        """The test's own if the outputs are the very same, since they may hide a wrong op; and else a new verdict's."""
        failed_on_them = self.case.blame or self.case.error == QnnError.__name__
        if failed_on_them and identical(outputs, self._load("target", len(outputs), len(outputs[0]), missing_ok=True)):
            return self.stored_error("the outputs are the same as when the test failed")
        verdict = judge(self.expectation, Run(outputs)) if self.expectation else None
        if not (verdict and verdict.blame):
            return None
        failure = Failure(error=OutputMismatch("", blame=verdict.blame), verdict=verdict)
        return OutputMismatch(render(failure, diagnose(failure, None)), blame=verdict.blame)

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
            made_up=rule.made_up,
        )
        judge(expectation, Run(expectation.floats))  # it uses every field, so that a bad one shows here
        return expectation

    def _load(self, kind: str, calls: int, outputs: int, *, missing_ok: bool = False) -> list[Tensors]:
        paths = ((self._folder / f"{kind}_{call}_{index}.pt" for index in range(outputs)) for call in range(calls))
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
