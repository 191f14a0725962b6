"""What changed between two runs. Only results of one test, SoC and target are ever compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_qnn.profiling import baseline
from pytest_qnn.reports.results import Row, worst

REGRESSIONS = ("broke", "less accurate", "slower")
UNTIMED = "not compared in latency"
KINDS = (*REGRESSIONS, "fixed", "no longer run", UNTIMED)
_WORKS = ("passed", "compiled")
# Above this, a change in SQNR is the float arithmetic's own noise.
_EXACT_ENOUGH_DB = 90


class Change(NamedTuple):
    kind: str
    name: str
    soc: str
    target: str
    detail: str


def find_changes(old: list[Row], new: list[Row], max_sqnr_drop: float, max_slowdown: str) -> list[Change]:
    before, after = _by_key(old), _by_key(new)
    changes = [
        Change(kind, *key, detail)
        for key in sorted(before.keys() | after.keys())
        for kind, detail in _differences(before.get(key), after.get(key), max_sqnr_drop, max_slowdown)
    ]
    return sorted(changes, key=lambda change: KINDS.index(change.kind))


def _by_key(rows: list[Row]) -> dict[tuple[str, str, str], Row]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row["name"], row["soc"], row["target"]].append(row)
    return {key: worst(group) for key, group in grouped.items()}


def _differences(old: Row | None, new: Row | None, max_drop: float, max_slowdown: str) -> Iterator[tuple[str, str]]:
    was, now = (_state(row) for row in (old, new))
    why = f"{was} -> {now}" + (f": {new['message'].splitlines()[0]}" if new and new["message"] else "")
    if now in ("absent", "skipped"):
        if was not in ("absent", "skipped", "unsupported"):
            yield "no longer run", why
    elif (now == "failed" and was != "failed") or (was in _WORKS and now not in _WORKS):
        yield "broke", why
    elif now in _WORKS and was in ("failed", "xfailed", "refused"):
        yield "fixed", why
    elif old and new and was == now == "passed":
        earlier, later = ((row["accuracy"] or {}).get("sqnr_db") for row in (old, new))
        if earlier is not None and later is not None and later < min(earlier, _EXACT_ENOUGH_DB) - max_drop:
            yield "less accurate", f"{earlier:.1f} -> {later:.1f} dB against float"
        if old["profile"] and not new["profile"]:
            yield UNTIMED, "only the earlier run was profiled"
        elif old["profile"] and old["profile"]["level"] != new["profile"]["level"]:
            yield UNTIMED, f"profile level {old['profile']['level']} -> {new['profile']['level']}"
        elif old["profile"]:
            fresh, saved = (baseline.entry_of(row["profile"], row["toolchain"]) for row in (new, old))
            if (comparison := baseline.compare(fresh, saved, max_slowdown)).slower:
                yield "slower", comparison.text


def _state(row: Row | None) -> str:
    if row is None:
        return "absent"
    return "passed" if row["message"].startswith("[XPASS(strict)]") else str(row["outcome"])  # a fault that is gone
