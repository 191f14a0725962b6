"""Results as Markdown for a job page, and as CSV."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from pytest_qnn.reports.changes import KINDS, Change, other_failures
from pytest_qnn.reports.results import OUTCOMES, ResultRow, Results
from pytest_qnn.toolchain.sdk import describe_versions
from pytest_qnn.util.tables import csv_text, printable

# A job page takes at most 1 MiB.
_LISTED = 50
_CELL_LENGTH = 400


def markdown(results: Results, changes: list[Change] | None) -> str:
    rows = results.rows
    counts = Counter((row.target, row.soc, row.outcome) for row in rows)
    present = [outcome for outcome in OUTCOMES if any(key[2] == outcome for key in counts)]
    places = sorted({key[:2] for key in counts})
    toolchains = dict.fromkeys(describe_versions(row.toolchain) for row in rows if row.toolchain)
    parts = ["## QNN results", *(f"Toolchain: {as_text(toolchain)}" for toolchain in toolchains)]
    parts += map(as_text, dict.fromkeys(row.runtime for row in rows if row.runtime))
    parts += [f"**Incomplete run:** {as_text(source)}" for source in results.incomplete]
    parts += [f"**Not compared:** {as_text(change.detail)}" for change in changes or () if not change.name]
    parts.append(_table(["target", "SoC", *present], ([*at, *(counts[*at, o] for o in present)] for at in places)))
    for kind in KINDS:
        if some := [[c.name, c.soc, c.target, c.detail] for c in changes or () if c.kind == kind and c.name]:
            parts += _listing(f"Since the earlier run: {kind}", some)
    if changes == []:
        parts.append("Nothing changed since the earlier run.")
    if failed := [[r.name, r.soc, r.target, r.summary] for r in other_failures(rows, changes or ())]:
        parts += _listing("Failed" if changes is None else "Failed in both runs", failed)
    passed = [row for row in rows if row.outcome == "passed"]
    if noted := [[r.name, r.soc, r.target, note] for r in passed for note in r.notes]:
        parts += _listing("Passed, with a note", noted)
    return "\n\n".join(parts) + "\n"


def csv(rows: Iterable[ResultRow]) -> str:
    plain = ("name", "op", "soc", "precision", "target", "device", "outcome", "stage", "partitions")
    others = ("ops", "sqnr_db", "latency_p50_ms", "toolchain", "message", "notes", "size_bytes", "traffic_bytes")
    return csv_text(
        [*plain, *others, "method", "scores", "runtime", "timed_by"],
        (
            [
                *(getattr(row, name) for name in plain),
                " ".join(row.ops),
                row.accuracy and row.accuracy.sqnr_db,
                row.profile and row.profile.p50_ms,
                describe_versions(row.toolchain),
                row.message,
                "\n".join(row.notes),
                row.cost and row.cost.size_bytes,
                row.cost and row.cost.traffic_bytes,
                row.method,
                "\n".join(f"{check}: {score}" for check, score in row.scores.items()),
                row.runtime,
                row.profile and row.profile.timed_by,
            ]
            for row in rows
        ),
    )


def as_text(value: object) -> str:
    """One line that Markdown shows as it is: no markup, links or mentions."""
    line = printable(str(value).strip().partition("\n")[0].replace("\r", " ")[:_CELL_LENGTH])
    return re.sub(r"[!#$&*:<>@\[\\\]_`|~]|(?<=www)\.", lambda match: f"&#{ord(match[0])};", line)


def _listing(title: str, rows: Sequence[Sequence[object]]) -> list[str]:
    more = [f"... and {len(rows) - _LISTED} more"] if len(rows) > _LISTED else []
    return [f"### {title} ({len(rows)})", _table(["test", "SoC", "target", "detail"], rows[:_LISTED]), *more]


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(as_text, row)) + " |" for row in (header, ["---"] * len(header), *rows))
