"""`--qnn-save-programs`: a verified `.pte`, and beside it a record of what was verified."""

from __future__ import annotations

import hashlib
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from pytest_qnn.errors import InputError, SetupError
from pytest_qnn.precision import PrecisionName, find_precision
from pytest_qnn.records import HtpNode, Record, Result, plain
from pytest_qnn.toolchain.sdk import describe_versions, versions
from pytest_qnn.util.files import read_document, refuse_foreign, starts_with_mark, write_atomically, write_document

_KIND, _VERSION = "saved program", 1
_RECORDED = ("name", "soc", "precision", "target", "device", "check", "accuracy", "ops_checked", "notes", "workarounds")


class Saved(NamedTuple):
    precision: PrecisionName
    cpu_ops: tuple[str, ...]
    htp_nodes: tuple[HtpNode, ...]
    summary: str


def save_program(folder: Path, record: Record, result: Result, details: Mapping[str, object]) -> Path:
    program, digest = result.program, hashlib.sha256(result.program.pte).hexdigest()
    # Different ids can look alike once they are made safe for a file name. A script's program has no test's name.
    test = re.sub(r"[^A-Za-z0-9_.]+", "-", record.name.rpartition("::")[2]).strip("-.")[:120] or "program"
    unique = f"{zlib.crc32(ascii(record.name).encode()):08x}" if record.name.strip(" #0123456789") else digest[:8]
    path = folder / f"{test}-{record.soc}-{record.precision}-{unique}.pte"
    content = {"sha256": digest, "toolchain": versions(), **{name: getattr(record, name) for name in _RECORDED}}
    content |= {**details, "profile": result.profile, "cpu_ops": program.cpu_ops, "htp_nodes": program.htp_nodes}
    refuse_foreign(path.with_suffix(".json"), f"pytest-qnn {_KIND}")
    try:
        write_atomically(path, program.pte)
        write_document(path.with_suffix(".json"), _KIND, _VERSION, plain(content))
    except OSError as error:
        raise SetupError(f"cannot save {error.filename}: {error.strerror}. Check --qnn-save-programs.") from None
    return path


def read_record(path: Path, pte: bytes) -> Saved | None:
    """None for a `.pte` that has no record beside it."""
    if not starts_with_mark(record := path.with_suffix(".json"), f"pytest-qnn {_KIND}"):
        return None
    saved = read_document(record, _KIND, _VERSION)
    if saved.get("sha256") != hashlib.sha256(pte).hexdigest():
        raise InputError(
            f"{path} is not the program that {record.name} describes: its SHA-256 differs. Save it again, or move the "
            "record away to run it unverified."
        )
    try:
        summary = f"verified at {saved['precision']} for {saved['soc']} on the {saved['target']}, with "
        nodes = tuple(HtpNode(*map(str, node)) for node in saved["htp_nodes"])
        precision, cpu_ops = find_precision(saved["precision"]).name, tuple(map(str, saved["cpu_ops"]))
        return Saved(precision, cpu_ops, nodes, summary + describe_versions(saved["toolchain"]))
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{record} is damaged ({error!r}). Run its test again with --qnn-save-programs.") from None
