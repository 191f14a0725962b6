"""The folder that a failed test keeps, and reading it back for a replay."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from pytest_qnn.accuracy import checks
from pytest_qnn.accuracy.defaults import Tolerances
from pytest_qnn.accuracy.verdict import Expectation, judge_outputs
from pytest_qnn.errors import InputError, OutputMismatch, QnnError, summarize
from pytest_qnn.graph.tensors import RawTensor, Tensors
from pytest_qnn.records import Program, plain
from pytest_qnn.targets.base import Execution
from pytest_qnn.util.files import read_document, read_text, write_document

CASE_FILE = "case.json"
_VERSION = 2
_CHECKS = {kind.__name__: kind for kind in (checks.Steps, checks.Sqnr, checks.Cosine, checks.Close)}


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
        if (folder / CASE_FILE).exists():  # ours, from an earlier run
            shutil.rmtree(folder)
        folder.mkdir(parents=True, exist_ok=True)
        case: dict[str, object] = {"soc": self.soc, "precision": self.precision, "method": self.method}
        case["blame"] = error.blame if isinstance(error, OutputMismatch) and self.execution else None
        write_document(folder / CASE_FILE, "case", _VERSION, plain(case | {"verdict": self._verdict()}))
        logs = [item.log for item in (self.program, self.execution, error) if item]
        files = {"error.txt": error.message + "\n", "log.txt": "".join(dict.fromkeys(logs))}
        if names := _save_tensors(folder, "input", self.calls):
            files["input_list.txt"] = "".join(" ".join(line) + "\n" for line in names)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        for name, data in (
            self.extra_files | ({"model.pte": self.program.pte} if self.program and self.program.pte else {})
        ).items():
            (folder / name).write_bytes(data)
        if self.execution:
            _save_tensors(folder, "target", self.execution.outputs)
        if self.expectation:
            _save_tensors(folder, "float", self.expectation.floats)
            _save_tensors(folder, "quantized", self.expectation.quantized or ())
            _save_tensors(folder, "parts", self.expectation.parts)

    def _verdict(self) -> dict[str, object] | None:
        if (expectation := self.expectation) is None or expectation.tasks:  # a Metric's function cannot be stored
            return None
        return {
            "calls": len(expectation.floats),
            "outputs": len(expectation.floats[0]),
            "quantized": expectation.quantized is not None,
            "steps": expectation.steps,
            "scale": expectation.tolerances,
            "parts": bool(expectation.parts),
            "checks": [{"kind": type(check).__name__, **dataclasses.asdict(check)} for check in expectation.checks],
        }


def read_case(folder: Path) -> tuple[str, Expectation | None]:
    """The method and the expectation that a failed test's folder holds."""
    case = read_document(folder / CASE_FILE, "case", _VERSION)
    try:
        verdict = case["verdict"]
        if verdict is None:
            return case["method"], None

        def load(kind: str) -> list[Tensors]:
            indices, calls = range(verdict["outputs"]), range(verdict["calls"])
            return [tuple(load_tensor(folder / f"{kind}_{call}_{index}.pt") for index in indices) for call in calls]

        explicit = tuple(_CHECKS[check.pop("kind")](**check) for check in verdict["checks"])
        quantized = load("quantized") if verdict["quantized"] else None
        scale, parts = Tolerances(**verdict["scale"]), load("parts") if verdict["parts"] else ()
        expectation = Expectation(load("float"), quantized, verdict["steps"], scale, explicit, parts)
        judge_outputs(expectation, expectation.floats)  # uses every field, so that a bad one shows here
        return case["method"], expectation
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"{folder / CASE_FILE} is damaged ({summarize(error)}). Run the test again.") from None


def stored_mismatch(folder: Path, outputs: Sequence[Tensors]) -> OutputMismatch | None:
    """The test's own error, if a replay gave the very outputs that it failed with.

    A replay has no module, so by itself it cannot see a wrong op that the outputs hide.
    """
    if (blame := read_document(folder / CASE_FILE, "case", _VERSION).get("blame")) is None:
        return None
    for call, tensors in enumerate(outputs):
        for index, tensor in enumerate(tensors):
            if RawTensor.of(tensor) != RawTensor.of(load_tensor(folder / f"target_{call}_{index}.pt")):
                return None
    text = read_text(folder / "error.txt", "error").strip()
    return OutputMismatch(f"the outputs are the same as when the test failed:\n{text}", blame=blame)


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


def _save_tensors(folder: Path, kind: str, calls: Sequence[Tensors]) -> list[list[str]]:
    names = [[f"{kind}_{call}_{index}.pt" for index in range(len(tensors))] for call, tensors in enumerate(calls)]
    for line, tensors in zip(names, calls, strict=True):
        for name, tensor in zip(line, tensors, strict=True):
            torch.save(tensor, folder / name)
    return names
