"""The errors that the pipeline raises, one class per kind of failure."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, Self

from pytest_qnn.records import Accuracy, CpuNode, Culprit, Fault, Result, Stage

Blame = Literal["backend", "quantization"]


class QnnError(Exception):
    """Base of all errors. The pipeline fills in where it happened as the error passes through."""

    stage: Stage = "verify"

    def __init__(self, message: str, *, log: str = "", timed_out: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.log = log
        self.timed_out = timed_out
        self.precision: str | None = None
        self.where: str | None = None
        self.artifacts: Path | None = None
        self.rerun: str | None = None
        self.culprit: Culprit | None = None
        self.faults: tuple[Fault, ...] = ()
        # Private:
        self.statement = message  # what was said as it was raised, before any diagnosis
        self.suspect: object = None  # a graph's node, or its name, on the way to becoming the culprit
        self.explanation: object = None  # the failure with its graphs, on the way to the search for advice
        self.others: tuple[QnnError, ...] = ()  # each further kind of wrong op, as if it were the only one
        self.next_steps = ""  # that part of the message
        self.unkept = ""  # why there are no files

    def blaming(self, suspect: object) -> Self:
        self.suspect = suspect
        return self

    def __str__(self) -> str:
        lines = [self.message]
        if self.where:
            lines.append(f"stage: {self.stage} ({self.where})")
        if self.artifacts or self.unkept:
            lines.append(f"files: {self.artifacts or self.unkept}")
        if self.rerun:
            lines.append(f"rerun: {self.rerun}")
        return "\n".join(lines)


class InputError(QnnError):
    """The module, its inputs, an argument or a file cannot be used as given."""

    stage = "input"


class UnsupportedPrecision(InputError):
    """The SoC lacks the precision. Under pytest this is a skip."""


class NothingRuns(InputError):
    """A run was asked for in compile-only mode. Under pytest this is a skip."""


class NeedsExecuTorch(NothingRuns):
    """The program is more than a context binary, so ONNX Runtime cannot run it. It says nothing about the module."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(
            f"the program was not run, since {reason}{f' ({detail})' if detail else ''}. That needs ExecuTorch's "
            "runtime, and over ssh there is only ONNX Runtime. Run it on the local emulator, or over adb."
        )
        self.reason = reason


class ExportError(QnnError):
    """`torch.export` could not capture the module."""

    stage = "export"


class QuantizeError(QnnError):
    """Quantization failed, or did not give the precision that was asked for."""

    stage = "quantize"


class LoweringError(QnnError):
    """ExecuTorch's passes or the QNN compiler failed, crashed or hung."""

    stage = "lower"


class NotDelegated(QnnError):
    """Ops were left on the CPU. `ops` maps each to the compiler's reason."""

    stage = "partition"

    def __init__(
        self,
        message: str,
        *,
        ops: Mapping[str, str] | None = None,
        log: str = "",
        nodes: tuple[CpuNode, ...] = (),
        advice: str = "",
    ) -> None:
        super().__init__(message, log=log)
        self.ops = dict(ops or {})
        self.nodes = nodes  # private, as is `advice`
        self.advice = advice


class ExecutionError(QnnError):
    """The program failed, crashed or hung while it ran."""

    stage = "run"


class OutputMismatch(QnnError):
    """An output or an op is wrong. `result` is None if that was clear before anything was compiled."""

    stage = "compare"

    def __init__(self, message: str, *, blame: Blame = "backend", result: Result | None = None) -> None:
        super().__init__(message)
        self.blame = blame
        self.result = result
        self.accuracy: Accuracy | None = None  # private


class LatencyError(QnnError):
    """The output is right, but the program is over its budget, or slower or costlier than its baseline."""

    stage = "profile"


class SetupError(QnnError):
    """The host, the toolchain or the settings are at fault; it says nothing about the module."""

    stage = "setup"


class DeviceError(QnnError):
    """A device or the link to it is at fault; it says nothing about the module."""

    stage = "device"
    # Private: for a failure of the runner, what it is if the device then runs a known-good program.
    unless_healthy: type[QnnError] | None = None


def summarize(error: BaseException, lines: int = 8) -> str:
    """A third-party exception's type and the start of its text, which can run to pages."""
    text = str(error).strip().splitlines()
    return f"{type(error).__name__}: " + "\n".join(line[:400] for line in text[:lines])
