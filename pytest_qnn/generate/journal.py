"""What became of one generated case, and the journal that lets a search resume. Nothing here needs torch."""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from pytest_qnn.errors import InputError
from pytest_qnn.util.files import check_version, parse_as, read_text, refuse_foreign, write_atomically
from pytest_qnn.util.tables import table

_FORMAT = "pytest-qnn fuzz"
_VERSION = 1
_Text = TypeVar("_Text", bound=str)
JOURNAL = "journal.jsonl"
_HEADER = "# Found by pytest-qnn fuzz."
Outcome = Literal[
    "passed",
    "not delegated",
    "refused as input",
    "precision",
    "left in float",
    "failed to lower",
    "failed to run",
    "wrong",
]
_FAULTS: tuple[Outcome, ...] = ("left in float", "failed to lower", "failed to run", "wrong")


class Finding(NamedTuple):
    name: str
    precision: str
    outcome: Outcome
    op: str = ""  # the culprit, or else all ops
    message: str = ""
    faults: tuple[str, ...] = ()  # the catalogue's entries that explain it
    source: str = ""  # a test that shows it

    def is_new(self, catalogue: bool) -> bool:
        return self.outcome in _FAULTS and not (catalogue and self.faults)

    @property
    def cause(self) -> tuple[str, str, str]:
        """What failures with one cause share: the outcome, the op, and the message but for its numbers."""
        said = "" if self.outcome == "wrong" else re.sub(r"[0-9]+", "N", self.message.partition("\n")[0])[:120]
        return self.outcome, self.op, said


@dataclass
class _Version:
    version: int


@dataclass
class _Header:
    search: dict[str, Any]


class Journal:
    """The file that lets a search resume: a line that says which search it is, then one for each finished case."""

    def __init__(self, folder: Path, search: dict[str, Any]) -> None:
        self.folder = folder
        self._path = folder / JOURNAL
        header = {"format": _FORMAT, "version": _VERSION, "search": search}
        refuse_foreign(self._path, _FORMAT)
        text = read_text(self._path, "journal") if self._path.exists() else ""
        lines = [line for line in text.split("\n") if line.strip()]
        if lines and not text.endswith("\n"):
            try:
                json.loads(lines[-1])
            except ValueError:  # a kill has cut it
                lines.pop()
        first, *rest = lines or [json.dumps(header)]
        fix = "Delete it, or choose another --output."
        check_version(self._path, parse_as(_Version, first, str(self._path), fix).version, _VERSION)
        if (stored := parse_as(_Header, first, str(self._path), fix).search) != search:
            raise InputError(f"{self._path} is of another search ({stored}). Choose another --output.")
        self.findings = [
            parse_as(Finding, line, f"case {number} of {self._path}", fix) for number, line in enumerate(rest, 1)
        ]
        write_atomically(self._path, *(f"{line}\n" for line in (first, *rest)))

    def add(self, findings: list[Finding]) -> None:
        self.findings += findings
        with self._path.open("a") as file:
            file.writelines(json.dumps(each._asdict()) + "\n" for each in findings)


def summarize(journal: Journal, *, catalogue: bool) -> tuple[list[str], int]:
    """The lines to print, and the number of new causes. The smallest case of each is written beside the journal."""
    findings = journal.findings
    counts = Counter((each.outcome, each.precision) for each in findings)
    precisions = _distinct(f.precision for f in findings)
    rows = [[outcome, *(counts[outcome, p] for p in precisions)] for outcome in _distinct(sorted(o for o, _ in counts))]
    lines = table([f"{len(findings)} cases", *precisions], rows)
    if known := _distinct(sorted(fault for each in findings for fault in each.faults)):
        told = "set aside, since the catalogue explains them" if catalogue else "faults of the catalogue, found again"
        lines.append(f"{told}: {', '.join(known)}")
    causes = defaultdict(list)
    for each in (each for each in findings if each.is_new(catalogue)):
        causes[each.cause].append(each)
    for number, ((outcome, op, _), some) in enumerate(causes.items(), 1):
        smallest = min(some, key=lambda each: (not each.source, len(each.source)))
        path = journal.folder / f"found_{number}_{re.sub(r'[^a-z0-9]+', '_', op.lower())[:40]}.py"
        lines.append(f"new: {op}: {outcome} in {len(some)} cases at {', '.join(_distinct(f.precision for f in some))}")
        comment = "".join(f"# {line}\n" for line in smallest.message.splitlines())
        refuse_foreign(path, _HEADER)
        write_atomically(path, f"{_HEADER} It is case {smallest.name}.\n{comment}\n{smallest.source}")
        lines[-1] += f"; see {path}"
    return lines, len(causes)


def _distinct(names: Iterable[_Text]) -> list[_Text]:
    return list(dict.fromkeys(names))
