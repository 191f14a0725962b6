"""One self-contained HTML page. The data goes in as JSON, and the script only ever writes it as text.

An index, with what the tables need of each result, comes first. The details follow in chunks, which the script reads
only when it needs them.
"""

from __future__ import annotations

import base64
import gzip
import json
import re
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from pytest_qnn.precision import PRECISION_IN_AN_ID, PRECISIONS
from pytest_qnn.records import BY_ETDUMP
from pytest_qnn.reports.changes import Change, other_failures
from pytest_qnn.reports.results import OUTCOMES, ResultRow, Results
from pytest_qnn.socs import SOCS

_DETAILS = (
    *("message", "rerun", "ops", "stage", "accuracy", "profile", "partitions", "check", "notes", "workarounds"),
    *("emulator_differences", "culprit", "faults", "next_steps", "layers", "slowest_ops", "baseline", "cost"),
    *("scores", "saved", "calls", "simulated_calls"),
)
_CHUNK = 2000  # results. A report of several chunks has them compressed
_SCRIPTS = ("data", "view", "details", "search", "grid", "tables", "attention", "main")
_FILES = ("page.html", "page.css", *(f"{name}.js" for name in _SCRIPTS))


def render(results: Results, changes: list[Change] | None = None, earlier: Sequence[ResultRow] = ()) -> str:
    """Make the page. Latencies that no baseline was given for are shown against those of the `earlier` run."""
    rows = results.rows
    before = {_timed_as(row): row.profile.p50_ms for row in earlier if row.profile}
    columns: dict[str, Iterable[Any]] = {
        **{name: [getattr(row, name) for row in rows] for name in ("name", "soc", "precision", "target", "outcome")},
        "heading": _headings(rows),
        "model": (_without_precision(row.test) for row in rows),
        "method": (None if row.method == "forward" else row.method for row in rows),
        **{name: [getattr(row, name) for row in rows] for name in ("toolchain", "device", "runtime")},
        "outputs_only": (row.ops_checked is False for row in rows),
        "fault_ids": (list(dict.fromkeys(fault.id for fault in row.faults)) for row in rows),
        "avoided_ids": (list(dict.fromkeys(row.workaround_ids)) for row in rows),
        "summary": (row.summary if row.outcome == "failed" else None for row in rows),
        "difference": (next(iter(row.emulator_differences or ()), None) for row in rows),
        "p50_ms": (row.profile and row.profile.p50_ms for row in rows),
        "p90_ms": (row.profile and row.profile.p90_ms for row in rows),
        "thermal": (row.profile and row.profile.thermal for row in rows),
        "timed_by": (row.profile and row.profile.timed_by != BY_ETDUMP and row.profile.timed_by for row in rows),
        "baseline_p50_ms": (row.baseline_p50_ms or before.get(_timed_as(row)) for row in rows),
        "too_slow": (row.stage == "profile" for row in rows),
    }
    numbers = {id(row): number for number, row in enumerate(rows)}
    symptoms = {fault_id: symptom for row in rows for fault_id, symptom in row.workaround_symptoms.items()}
    data = {
        "columns": {name: _pooled(values) for name, values in columns.items()},
        "chunk": _CHUNK,
        "symptoms": symptoms | {fault.id: fault.symptom for row in rows for fault in row.faults},
        "incomplete": results.incomplete,
        "compared": changes is not None,
        "changes": [change._asdict() | {"result": numbers.get(id(change.result))} for change in changes or ()],
        "other_failures": [numbers[id(row)] for row in other_failures(rows, changes or ())],
        "outcomes": OUTCOMES,
        "precisions": list(PRECISIONS),
        "socs": [[name, soc.htp, soc.vtcm_mb] for name, soc in SOCS.items()],
    }
    chunks = (_chunk(rows[at : at + _CHUNK], packed=len(rows) > _CHUNK) for at in range(0, len(rows), _CHUNK))
    html, style, *scripts = (resources.files(__package__).joinpath("web", name).read_text("utf-8") for name in _FILES)
    parts = {"style": style, "script": "\n".join(scripts), "data": _json(data), "details": "\n".join(chunks)}
    return re.sub(r"/\* (style|script|data|details) \*/", lambda marker: parts[marker[1]], html)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), default=vars).replace("<", "\\u003c")


def _pooled(values: Iterable[Any]) -> tuple[list[Any], list[int]]:
    """The distinct values, and which of them each result has."""
    found: dict[str, tuple[int, Any]] = {}
    numbers = [found.setdefault(repr(value), (len(found), value))[0] for value in values]
    return [value for _, value in found.values()], numbers


def _chunk(rows: Sequence[ResultRow], *, packed: bool) -> str:
    text = _json([{name: value for name in _DETAILS if (value := getattr(row, name))} for row in rows])
    if packed:
        text = base64.b64encode(gzip.compress(text.encode(), 3, mtime=0)).decode()
    return f'<script class="details" type="application/{"gzip" if packed else "json"}">{text}</script>'


def _without_precision(test: str) -> str:
    """The name that a test has at all of its precisions: `test_it[fp16-big]` becomes `test_it[big]`."""
    return re.sub(rf"-{PRECISION_IN_AN_ID.pattern}|{PRECISION_IN_AN_ID.pattern}-?", "", test).removesuffix("[]")


def _timed_as(row: ResultRow) -> tuple[object, ...]:
    return row.name, row.soc, row.target, row.profile and (row.profile.level, row.profile.timed_by)


def _headings(rows: Sequence[ResultRow]) -> list[str]:
    """Each result's row of the grid. One that captured nothing goes with the same test on another SoC or precision."""

    def captured(row: ResultRow) -> str | None:
        op = row.single_op
        if op is None and row.ops:  # an earlier release did not record it
            op = row.ops[0] if len(row.ops) == 1 else ""
        return op if op is None else op.split(".")[-2:][0].removesuffix("_") or row.op

    own = list(map(captured, rows))
    cases = [PRECISION_IN_AN_ID.sub("", row.name) for row in rows]
    alike = {case: heading for case, heading in zip(cases, own, strict=True) if heading}
    return [heading or alike.get(case) or row.op for row, case, heading in zip(rows, cases, own, strict=True)]
