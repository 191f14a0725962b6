"""`--qnn-save-programs`: a verified `.pte`, and beside it a record of what was verified."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pytest_qnn.accuracy.checks import describe_checks
from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.errors import InputError, QnnError, SetupError
from pytest_qnn.graph.tensors import describe
from pytest_qnn.pipeline.task import Task
from pytest_qnn.precision import PrecisionName
from pytest_qnn.records import HtpNode, Program, Result, plain
from pytest_qnn.reports.saved_files import KIND, VERSION, is_record, remove_program, stem_of
from pytest_qnn.toolchain.quantize import Quantized
from pytest_qnn.toolchain.sdk import describe_versions, versions
from pytest_qnn.util.files import read_document_as, write_atomically, write_document


@dataclass
class Shelf:
    """The programs that one test or script has saved. A program stays only while each check of it has passed."""

    folder: Path | None = None  # None: nothing is saved
    _kept: dict[str, tuple[Path, dict[str, Any]]] = field(default_factory=dict)  # by the program's hash
    _failed: set[str] = field(default_factory=set)

    @contextlib.contextmanager
    def unless_it_fails(self, program: Program) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except QnnError:
            if self.folder:
                self._failed.add(digest := _digest(program.pte))
                if digest in self._kept:
                    remove_program(self._kept.pop(digest)[0])
            raise

    def withdraw(self) -> None:
        """For a test that has not passed."""
        self.folder = None
        while self._kept:
            remove_program(self._kept.popitem()[1][0])

    def keep(self, name: str, task: Task, result: Result, verdict: Verdict, quantized: Quantized) -> Path | None:
        """A further method of a program is added to its record."""
        if self.folder is None or (digest := _digest(result.program.pte)) in self._failed:
            return None
        method = _method(task, result, verdict, quantized)
        if digest in self._kept:
            path, record = self._kept[digest]
            record["also_verified"].append(method)
        else:
            # Different ids can look alike once they are made safe for a file name. A script has no test's name.
            unique = f"{zlib.crc32(ascii(name).encode()):08x}" if name.strip(" #0123456789") else digest[:8]
            path = self.folder / f"{stem_of(name)}-{result.soc}-{method['precision']}-{unique}.pte"
            record = {"sha256": digest, "toolchain": versions(), "name": name, "soc": result.soc, **method}
            record |= {"also_verified": [], "cpu_ops": result.cpu_ops, "htp_nodes": result.program.htp_nodes}
            record |= {"traffic": result.program.traffic}
            if path.exists() and not is_record(path.with_suffix(".json")):
                raise InputError(f"{path} was not saved by pytest-qnn, and would be overwritten. Move it away.")
        try:
            write_document(path.with_suffix(".json"), KIND, VERSION, plain(record))
            if digest not in self._kept:
                self._kept[digest] = path, record
                write_atomically(path, result.program.pte)
        except OSError as error:
            raise SetupError(f"cannot save {error.filename}: {error.strerror}. Check --qnn-save-programs.") from None
        return path


def _method(task: Task, result: Result, verdict: Verdict, quantized: Quantized) -> dict[str, Any]:
    widths = result.program.widths.get(task.method)
    names = task.signature.keywords(task.module) or task.signature.names
    return {
        "method": task.method,
        "precision": str(widths) if widths and widths.mixed else result.precision,
        "base_precision": result.precision,
        "layer_precision": task.config.layers.names,
        "calibration": quantized.calibration,
        "workarounds": list(map(str, result.workarounds)),
        "inputs": list(zip(names, map(describe, task.signature.example), strict=True)),
        "outputs": list(map(describe, verdict.run.outputs[0])),
        "calls": len(verdict.expectation.given),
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

    def precision_of(self, method: str) -> str:
        verified = next((each for each in self.also_verified if each.method == method), self)
        return verified.base_precision or verified.precision

    def __str__(self) -> str:
        toolchain = describe_versions(self.toolchain)
        return f"verified at {self.precision} for {self.soc} on the {self.target}, with {toolchain}"


def read_record(path: Path, pte: bytes) -> Saved | None:
    """None for a `.pte` that has no record beside it."""
    if not is_record(record := path.with_suffix(".json")):
        return None
    saved = read_document_as(Saved, record, KIND, VERSION, "Run its test again with --qnn-save-programs.")
    if saved.sha256 != _digest(pte):
        raise InputError(
            f"{path} is not the program that {record.name} describes: its SHA-256 differs. Save it again, or move the "
            "record away to run it unverified."
        )
    if saved.version == 1:  # its paths start with the name of the wrapper that capturing puts around a module
        nodes = tuple(node._replace(layer=f"{node.layer}.".removeprefix("model.")[:-1]) for node in saved.htp_nodes)
        return dataclasses.replace(saved, htp_nodes=nodes)
    return saved


def _digest(pte: bytes) -> str:
    return hashlib.sha256(pte).hexdigest()
