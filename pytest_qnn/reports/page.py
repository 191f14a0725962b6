"""One self-contained HTML page. The data goes in as JSON, and the script only ever writes it as text."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from importlib import resources

from pytest_qnn.precision import PRECISIONS
from pytest_qnn.reports.changes import Change
from pytest_qnn.reports.results import OUTCOMES, Results, Row
from pytest_qnn.socs import SOCS

_SHOWN = ("name", "ops", "soc", "precision", "target", "outcome", "message", "rerun")
_SHOWN_IF_ANY = (
    *("device", "stage", "accuracy", "profile", "partitions", "check", "notes", "workarounds", "emulator_differences"),
    *("culprit", "faults", "layers", "baseline", "baseline_p50_ms"),
)
_FILES = ("page.html", "page.css", "state.js", "details.js", "grid.js", "latency.js", "main.js")
_PRECISION = re.compile(rf"(?<=[\[-])(?:{'|'.join(PRECISIONS)})(?=[\]-])")


def render(results: Results, changes: list[Change] | None = None, earlier: Sequence[Row] = ()) -> str:
    """Latencies that no baseline was given for are shown against those of the `earlier` run."""
    toolchains: dict[str, int] = {}
    before = {_timed_as(row): row.profile.p50_ms for row in earlier if row.profile}
    rows = [
        ({"baseline_p50_ms": before.get(_timed_as(row))} if before and row.profile else {})
        | {name: getattr(row, name) for name in _SHOWN}
        | {name: getattr(row, name) for name in _SHOWN_IF_ANY if getattr(row, name)}
        | {"heading": heading, "toolchain": toolchains.setdefault(json.dumps(row.toolchain), len(toolchains))}
        | ({"outputs_only": True} if row.ops_checked is False else {})
        for row, heading in zip(results.rows, _headings(results.rows), strict=True)
    ]
    data = {
        "results": rows,
        "toolchains": list(map(json.loads, toolchains)),
        "incomplete": results.incomplete,
        "changes": None if changes is None else [change._asdict() for change in changes],
        "outcomes": OUTCOMES,
        "precisions": list(PRECISIONS),
        "socs": [[name, soc.htp] for name, soc in SOCS.items()],
    }
    html, style, *scripts = (resources.files(__package__).joinpath("web", name).read_text("utf-8") for name in _FILES)
    page = html.replace("/* style */", style).replace("/* script */", "\n".join(scripts))
    return page.replace("/* data */", json.dumps(data, separators=(",", ":"), default=vars).replace("<", "\\u003c"))


def _timed_as(row: Row) -> tuple[object, ...]:
    return row.name, row.soc, row.target, row.profile and row.profile.level


def _headings(rows: Sequence[Row]) -> list[str]:
    """Each result's row of the grid. One that captured nothing goes with the same test on another SoC or precision."""

    def captured(row: Row) -> str | None:
        op = row.single_op
        if op is None and row.ops:  # an earlier release did not record it
            op = row.ops[0] if len(row.ops) == 1 else ""
        return op if op is None else op.split(".")[-2:][0].removesuffix("_") or row.op

    own = list(map(captured, rows))
    cases = [_PRECISION.sub("", row.name) for row in rows]
    alike = {case: heading for case, heading in zip(cases, own, strict=True) if heading}
    return [heading or alike.get(case) or row.op for row, case, heading in zip(rows, cases, own, strict=True)]
