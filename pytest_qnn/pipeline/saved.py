"""`--qnn-save-programs`: the evidence that a `.pte` needs to be saved, and the record of it that goes beside it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pytest_qnn.accuracy.checks import describe_checks
from pytest_qnn.accuracy.verdict import SkipOpsReason, Verdict
from pytest_qnn.errors import InputError, QnnError
from pytest_qnn.graph.inputs import input_names
from pytest_qnn.graph.tensors import describe
from pytest_qnn.pipeline.task import Task
from pytest_qnn.precision import PrecisionName
from pytest_qnn.records import HtpNode, Program, Result, plain
from pytest_qnn.reports.saved_files import KIND, VERSION, Candidate, digest_of, is_record
from pytest_qnn.settings import Settings
from pytest_qnn.toolchain.encodings import IoEncodings
from pytest_qnn.toolchain.encodings import quantized as quantized_values
from pytest_qnn.toolchain.pte import read_method, read_methods
from pytest_qnn.toolchain.quantize import Quantized
from pytest_qnn.toolchain.sdk import describe_versions, versions
from pytest_qnn.util.files import read_document_as

_ONLY_SEEN_INPUTS = (
    "was judged only on inputs that also calibrated it. Pass other batches as calibration=, or verify the program on "
    "new inputs too."
)
_UNKNOWN_CALIBRATION = (
    "was calibrated on data that the plugin did not see, so no input is known to be new to it. Calibrate what "
    "prepare() returns, by calling it or with quantize(), and pass the quantized module to lower(), or to verify() as "
    "quantized=."
)


class _Verification(NamedTuple):
    """One method's pass. Each `lacks_` is the end of a sentence, or empty if that evidence is there."""

    name: str  # of its record in the results
    facts: dict[str, Any]
    lacks_op_checks: str
    lacks_new_inputs: str


@dataclass
class VerifiedPrograms:
    """The programs that one test or script has verified, with the evidence for each. It writes no file."""

    folder: Path | None = None  # None: nothing is to be saved
    _verifications: dict[str, list[_Verification]] = field(default_factory=dict)  # by the program's hash
    _failed: set[str] = field(default_factory=set)
    _changed: dict[str, Program] = field(default_factory=dict)

    @contextlib.contextmanager
    def unless_it_fails(self, program: Program) -> Iterator[None]:
        """Rule the program out if a check of it fails. Inputs that are refused say nothing of the program."""
        __tracebackhide__ = True
        try:
            yield
        except QnnError as error:
            if self.folder and not isinstance(error, InputError):
                digest = digest_of(program.pte)
                self._failed.add(digest)
                self._changed[digest] = program
            raise

    def keep(
        self, name: str, task: Task, result: Result, verdict: Verdict, quantized: Quantized, settings: Settings
    ) -> None:
        """Note that one method of a program has passed."""
        if self.folder is None:
            return
        new_calls = _count_new_calls(task, result.program, verdict, quantized)
        verification = _Verification(
            name,
            _facts(task, result, verdict, quantized) | {"new_calls": new_calls},
            _lacks_op_checks(verdict, settings),
            _lacks_new_inputs(quantized, new_calls),
        )
        digest = digest_of(result.program.pte)
        self._verifications.setdefault(digest, []).append(verification)
        self._changed.setdefault(digest, result.program)

    def take(self) -> list[Candidate]:
        """The programs that have passed some check, and have been checked since the last call."""
        changed, self._changed = self._changed, {}
        return [self._candidate(*each) for each in changed.items() if each[0] in self._verifications]

    def _candidate(self, digest: str, program: Program) -> Candidate:
        first, *others = verifications = self._verifications[digest]
        record = {"sha256": digest, "toolchain": versions(), "name": first.name, "soc": program.soc, **first.facts}
        record["also_verified"] = [each.facts for each in others]
        record |= {"cpu_ops": program.cpu_ops, "htp_nodes": program.htp_nodes, "traffic": program.traffic}
        failed = digest in self._failed
        lacking = "A check of the program has failed." if failed else _lacking_evidence(program, verifications)
        return Candidate(program.pte, plain(record), [each.name for each in verifications], lacking, failed)


def _lacking_evidence(program: Program, verifications: list[_Verification]) -> str:
    """Why the program cannot be saved, and what to pass; empty if it can. A method's passes add up."""
    methods = [method.name for method in read_methods(program.pte).values() if method.inputs]  # others are constants
    reasons = []
    for method in methods:
        subject = f"Its method {method!r}" if len(methods) > 1 else "The program"
        passes = [each for each in verifications if each.facts["method"] == method]
        if not passes:
            reasons.append(f"{subject} was not verified. Call verify() with method={method!r}.")
            continue
        for lacks in ([each.lacks_op_checks for each in passes], [each.lacks_new_inputs for each in passes]):
            if all(lacks):
                reasons.append(f"{subject} {lacks[0]}")
    return " ".join(reasons)


def _lacks_op_checks(verdict: Verdict, settings: Settings) -> str:
    if verdict.ops_checked or settings.outputs_only:
        return ""
    skip_ops = verdict.run.skip_ops
    why = f", since {skip_ops.value}" if skip_ops else ""
    fix = "Verify what lower() returns, or pass" if skip_ops is SkipOpsReason.LOWERED_ELSEWHERE else "Pass"
    return f"did not have its ops checked{why}. {fix} outputs_only=True to save it on its outputs alone."


def _is_calibrated(task: Task, program: Program) -> bool:
    widths = program.widths.get(task.method)
    return bool(widths.activations if widths else task.config.precision.activation_bits)


def _count_new_calls(task: Task, program: Program, verdict: Verdict, quantized: Quantized) -> int | None:
    """How many of the user's calls ran on the target, and did not calibrate. None if the calibration is unknown."""
    expectation = verdict.expectation
    ran = [call for call in verdict.run.on_target or expectation.user_calls if call in expectation.user_calls]
    if not _is_calibrated(task, program):
        return len(ran)
    if quantized.calibration is None:
        return None
    return sum(not quantized.calibrated_on([expectation.calls[call]]) for call in ran)


def _lacks_new_inputs(quantized: Quantized, new_calls: int | None) -> str:
    if new_calls or quantized.captured.single_op:
        return ""
    return _UNKNOWN_CALIBRATION if new_calls is None else _ONLY_SEEN_INPUTS


def _facts(task: Task, result: Result, verdict: Verdict, quantized: Quantized) -> dict[str, Any]:
    widths = result.program.widths.get(task.method)
    names = input_names(task.module, task.signature)
    method = read_method(result.program.pte, task.method)
    encodings = IoEncodings.of(result.program.pte, method)
    return {
        "method": task.method,
        "precision": str(widths) if widths and widths.mixed else result.precision,
        "base_precision": result.precision,
        "layer_precision": task.config.layers.names,
        "calibration": quantized.calibration,
        "workarounds": list(map(str, result.workarounds)),
        "inputs": list(
            zip(names, map(describe, quantized_values(task.signature.example, encodings.inputs)), strict=True)
        ),
        "masks": list(result.program.masks.get(task.method, {}).items()),
        "outputs": list(map(describe, quantized_values(verdict.run.outputs[0], encodings.outputs))),
        "scales": encodings.as_data(),
        "decoder": task.forcing and task.forcing.description,
        "calls": len(verdict.expectation.user_calls),
        "simulated_calls": verdict.simulated_calls,
        "check": describe_checks(task.checks),
        "ops_checked": verdict.ops_checked,
        **{name: getattr(result, name) for name in ("target", "device", "accuracy", "notes", "profile")},
    }


@dataclass(frozen=True)
class SavedMethod:
    method: str
    precision: str
    target: str
    base_precision: PrecisionName | None = None  # version 1 has that as `precision`, even for a mixed program
    masks: tuple[tuple[int, str], ...] = ()
    check: str | None = None
    inputs: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True, kw_only=True)
class Saved(SavedMethod):
    """What the plugin itself reads of a record."""

    version: int
    sha256: str
    soc: str
    toolchain: dict[str, str]
    cpu_ops: tuple[str, ...]
    htp_nodes: tuple[HtpNode, ...]
    also_verified: tuple[SavedMethod, ...] = ()
    traffic: dict[str, dict[Literal["read_bytes", "write_bytes", "spill_bytes", "fill_bytes"], int]] = field(
        default_factory=dict
    )

    @property
    def all_masks(self) -> dict[str, dict[int, str]]:
        """The masks of each method, as `Program.masks` has them."""
        return {each.method: dict(each.masks) for each in (self, *self.also_verified) if each.masks}

    def of(self, method: str) -> SavedMethod:
        return next((each for each in (self, *self.also_verified) if each.method == method), self)

    def precision_of(self, method: str) -> str:
        verified = self.of(method)
        return verified.base_precision or verified.precision

    def __str__(self) -> str:
        toolchain = describe_versions(self.toolchain)
        return f"verified at {self.precision} for {self.soc} on the {self.target}, with {toolchain}"


def read_record(path: Path, pte: bytes) -> Saved | None:
    """Read the record beside a `.pte`. None if it has none."""
    record = path.with_suffix(".json")
    if not is_record(record):
        return None
    saved = read_document_as(Saved, record, KIND, VERSION, "Run its test again with --qnn-save-programs.")
    if saved.sha256 != digest_of(pte):
        raise InputError(
            f"{path} is not the program that {record.name} describes: its SHA-256 differs. Save it again, or move the "
            "record away to run it unverified."
        )
    if saved.version == 1:  # its paths start with the name of the wrapper that capturing puts around a module
        nodes = tuple(node._replace(layer=f"{node.layer}.".removeprefix("model.")[:-1]) for node in saved.htp_nodes)
        return dataclasses.replace(saved, htp_nodes=nodes)
    return saved
