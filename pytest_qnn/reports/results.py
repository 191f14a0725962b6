"""`results.json`: one record per verified module, per method that was only lowered, or per test that has neither."""

from __future__ import annotations

import contextlib
import datetime
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, get_args

from pytest_qnn.errors import InputError
from pytest_qnn.records import Outcome, Record
from pytest_qnn.util.files import (
    parse_as,
    read_document,
    read_document_as,
    refuse_foreign,
    write_atomically,
    write_document,
)

FILE = "results.json"
PREVIOUS = "results.previous.json"
_VERSION = 1
_READ_BY_PEOPLE = 1000
_SUMMARY_LENGTH = 280
_WITHOUT_RESULTS = 4096  # bytes, at most
# Where several results share a cell, the first one present decides its look.
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclass(kw_only=True)
class ResultRow(Record):
    """A record with what its test adds. Files of earlier releases lack newer fields, so each needs a default."""

    test: str
    op: str
    outcome: Outcome
    message: str
    rerun: str
    host: str
    toolchain: dict[str, str]

    def __post_init__(self) -> None:
        self.name = self.name or self.test

    @property
    def summary(self) -> str:
        """The reason for the outcome, in one line. Every report words a failure with it."""
        if self.outcome != "failed" or not self.culprit:
            first, _, rest = self.message.strip().partition("\n")
            line = f"{first} {rest}" if first.endswith(":") else first
        elif self.stage == "partition":
            line = f"{self.culprit.place} did not reach HTP: {self.culprit.reason}"
        else:
            line = f"culprit: {self.culprit.place}"
        line = " ".join(line.split())
        if len(line) > _SUMMARY_LENGTH:
            line = line[:_SUMMARY_LENGTH] + "\N{HORIZONTAL ELLIPSIS}"
        if self.outcome == "failed" and self.faults:
            line = f"{line.removesuffix('.')}; {self.faults[0].standing} {self.faults[0].id}"
        return line


@dataclass
class _Document:
    results: list[ResultRow]
    complete: bool = False


class Results(NamedTuple):
    rows: list[ResultRow]
    incomplete: list[str]  # the inputs whose run did not reach its end


def rows_of(test: Mapping[str, Any]) -> list[ResultRow]:
    """A test's report data as flat records, each with its own module's outcome."""
    shared = {name: test[name] for name in ("test", "outcome", "message", "rerun", "host", "toolchain")}
    scope = test["test"].partition("[")[0].split("::")[1:]
    shared["op"] = ".".join(name.removeprefix("test_") for name in scope)
    flat = (shared | record for record in test["records"])
    rows = [parse_as(ResultRow, json.dumps(each), f"the result of {test['test']}", "Run it again.") for each in flat]
    if test["outcome"] in ("passed", "compiled", "refused"):
        settled = rows
    elif not any(row.stage for row in rows):  # no module explains the test's outcome
        settled = []
    elif test["outcome"] == "failed":  # Hypothesis, for one, catches errors that the test does not expect
        settled = [row for row in rows if not row.stage]
    else:
        settled = rows[:-1] if rows[-1].stage else []
    for row in settled:
        if row.stage:
            row.outcome = "xfailed" if row.stage in ("run", "compare", "profile") else "refused"
            row.message = "the test expects this"
        elif row.partitions == 0:
            row.outcome = "refused"
            row.message = "nothing reached HTP, and allow_cpu accepts that"
        else:
            unrun = row.only_lowered or row.target == "compile-only" or test["outcome"] == "compiled"
            row.outcome = "compiled" if unrun else "passed"
            row.message = ""
    return rows


def check_folder(folder: Path) -> None:
    """Refuse a folder in which a report would replace someone else's files."""
    refuse_foreign(folder / FILE, "pytest-qnn results")
    refuse_foreign(folder / "index.html", "<!doctype html>.*<title>QNN results</title>")


def keep_previous(folder: Path) -> None:
    """Copy the results aside before a run replaces them, unless no test had ended in them."""
    if not (folder / FILE).is_file():
        return
    with contextlib.suppress(InputError):  # damaged results, or a later release's, are kept
        is_small = (folder / FILE).stat().st_size < _WITHOUT_RESULTS
        if is_small and read_document(folder / FILE, "results", _VERSION).get("results") == []:
            return
    refuse_foreign(folder / PREVIOUS, "pytest-qnn results")
    write_atomically(folder / PREVIOUS, (folder / FILE).read_bytes())


def write_results(folder: Path, rows: list[ResultRow], *, complete: bool) -> None:
    created = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    ordered = sorted(rows, key=lambda row: (row.name, row.soc, row.target))
    content = {"created": created, "complete": complete, "results": ordered}
    write_document(folder / FILE, "results", _VERSION, content, indent=1 if len(rows) < _READ_BY_PEOPLE else None)


def file_of(source: Path) -> Path:
    """Return the `results.json` of a source, which is a report folder or that file."""
    return source / FILE if source.is_dir() else source


def read_results(sources: Iterable[Path], on_row: Callable[[], object] = lambda: None) -> Results:
    def as_a_row(found: dict[str, Any]) -> Any:
        """Convert a result as it is read, so that a large file is never held as dicts too.

        A damaged one stays a dict.
        """
        if "outcome" in found and "test" in found:
            on_row()
            with contextlib.suppress(InputError):
                return parse_as(ResultRow, json.dumps(found), "")
        return found

    merged = Results([], [])
    for path in {path.resolve(): path for path in map(file_of, sources)}.values():
        if not path.exists():
            raise InputError(f"{path} does not exist. Run pytest with --qnn-report=DIR, and pass that folder.")
        document = read_document(path, "results", _VERSION, as_a_row)
        rows: Any = document.get("results")
        complete = document.get("complete", False)
        is_sound = isinstance(rows, list) and all(isinstance(row, ResultRow) for row in rows)
        if not (is_sound and isinstance(complete, bool)):
            rows = read_document_as(_Document, path, "results", _VERSION, "Run its job again.").results  # it says why
        merged.rows.extend(rows)
        if not complete:
            merged.incomplete.append(str(path))
    return merged


def worst(rows: Iterable[ResultRow]) -> ResultRow:
    return min(rows, key=lambda row: (OUTCOMES.index(row.outcome), row.ops_checked is not False))
