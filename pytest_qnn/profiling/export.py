"""A dump as text tables, JSON, CSV or a trace."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from pytest_qnn.profiling.dump import DELEGATE_CALL, ETDump, Event, Row, Stats
from pytest_qnn.util.tables import csv_text, table

# How each format's files begin.
TRACE_MARK = re.escape('{"traceEvents": [{"ph": "M", "name": "thread_name", "pid": 1, "tid": 1, "args": {"name": ')
MARKS = ("[0-9]+ executions, after [0-9]+ warm-ups", "pytest-qnn etdump", "table,name,instruction_id,", TRACE_MARK)
_NANOSECONDS = {"ns": 1, "us": 1000, "ms": 1_000_000}


def tables_of(dump: ETDump, warmup: int) -> dict[str, list[Row]]:
    summary = dump.summary(warmup)
    totals = [Row(name, -1, summary.unit, getattr(summary, name)) for name in ("total", "ops", "framework")]
    loading = [Row("load", -1, summary.unit, Stats.of([summary.load]))] if summary.load else []
    return {
        "summary": totals + loading,
        "partitions": dump.partitions(warmup),
        "ops": dump.ops(warmup),
        "events": dump.events(warmup),
    }


def to_plain(dump: ETDump, warmup: int) -> dict[str, Any]:
    return {
        title: [{"name": r.name, "instruction_id": r.instruction_id, "unit": r.unit, **r.stats._asdict()} for r in rows]
        for title, rows in tables_of(dump, warmup).items()
    }


def to_text(dump: ETDump, warmup: int) -> str:
    lines = [f"{len(dump.executions(warmup))} executions, after {warmup} warm-ups"]
    for title, rows in tables_of(dump, warmup).items():
        if rows and title != "events":
            header = [title, "instruction", "unit", "min", "p50", "p90", "mean", "stdev"]
            lines += ["", *table(header, map(_readable, rows), left=3)]
    return "\n".join(lines) + "\n"


def to_json(dump: ETDump, warmup: int) -> str:
    document = {"format": "pytest-qnn etdump", "version": 1, "warmup": warmup, **to_plain(dump, warmup)}
    return json.dumps(document, indent=1) + "\n"


def to_csv(dump: ETDump, warmup: int) -> str:
    rows = ([title, *row[:3], *row.stats] for title, some in tables_of(dump, warmup).items() for row in some)
    return csv_text(["table", "name", "instruction_id", "unit", *Stats._fields], rows)


def to_trace(dump: ETDump, warmup: int) -> str:
    """The Trace Event format, which Perfetto opens. A clock in cycles is drawn as one nanosecond per cycle."""
    dropped = set(map(id, dump.executions()[:warmup])) if dump.executions(warmup) else set()
    runs = [run for run in dump.runs if id(run) not in dropped]
    origin = min(event.start for run in runs for event in run.events if event.start is not None)
    tracks = [f"runtime ({dump.clock})", "ops in the delegate (share of its cycles, not a timeline)"]
    entries: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": name}}
        for tid, name in enumerate(tracks, 1)
    ]
    for run in runs:
        for event, track, start, length in _spans(run.events):
            args = {"value": event.value, "unit": event.unit, "instruction_id": event.instruction_id}
            span = {"ts": (start - origin) / 1000, "dur": length / 1000}
            entries.append({"ph": "X", "name": event.name, "pid": 1, "tid": track, **span, "args": args})
    return json.dumps({"traceEvents": entries}) + "\n"


def _spans(events: tuple[Event, ...]) -> Iterator[tuple[Event, int, int, int]]:
    """Yield each event with its track, start and length.

    QNN's ops have no start time, so they are laid end to end across their delegate call.
    """
    inside: dict[int, list[Event]] = {}
    for event in events:
        if event.start is None and "OpId_" in event.name and event.value:
            inside.setdefault(event.instruction_id, []).append(event)
    for event in events:
        if event.start is not None:
            yield event, 1, event.start, event.value
            ops = inside.pop(event.instruction_id, []) if event.name == DELEGATE_CALL else []
            at = event.start
            total = sum(op.value for op in ops)
            for op in ops:
                length = event.value * op.value // total
                yield op, 2, at, length
                at += length


def _readable(row: Row) -> list[object]:
    """Make a table's row, with times in milliseconds and everything else in its own unit."""
    scale = _NANOSECONDS[row.unit] / 1e6 if row.unit in _NANOSECONDS else 1
    figures = (row.stats.min, row.stats.p50, row.stats.p90, row.stats.mean, row.stats.stdev)
    place = "" if row.instruction_id < 0 else row.instruction_id
    if scale == 1 and row.unit != "ms":
        return [row.name, place, row.unit, *(round(figure) for figure in figures)]
    return [row.name, place, "ms", *(f"{figure * scale:.3f}" for figure in figures)]
