"""What changed between two runs. Only results of one test, SoC and target are ever compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from pytest_qnn.profiling import baseline
from pytest_qnn.records import plain
from pytest_qnn.reports.results import Row, worst
from pytest_qnn.settings import COUNTS, parse_threshold

LESS_CHECKED = "less checked"
COSTLIER = "costlier"
REGRESSIONS = ("broke", "less accurate", "slower", COSTLIER, LESS_CHECKED)
UNTIMED = "not compared in latency"
UNCOUNTED = "not compared in cost"
KINDS = (*REGRESSIONS, "fixed", "no longer run", UNTIMED, UNCOUNTED)
ALWAYS_COUNTED = ("broke", "less accurate", "slower", "fixed", "no longer run")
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
    before = _by_key(old)
    after = _by_key(new)
    changes = [
        Change(kind, *key, detail)
        for key in sorted(before.keys() | after.keys())
        for kind, detail in _differences(before.get(key), after.get(key), max_sqnr_drop, max_slowdown)
    ]
    return sorted(changes, key=lambda change: KINDS.index(change.kind))


def compares_a_cost(old: list[Row], new: list[Row], threshold: str) -> bool:
    """Whether a gate on a count has at least one pair of programs to look at."""
    before = _by_key(old)
    pairs = ((row.cost, before[key].cost) for key, row in _by_key(new).items() if key in before)
    return any(baseline.compare_costs(*pair, threshold).slower is not None for pair in pairs)


def _by_key(rows: list[Row]) -> dict[tuple[str, str, str], Row]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.name, row.soc, row.target].append(row)
    return {key: worst(group) for key, group in grouped.items()}


def _differences(old: Row | None, new: Row | None, max_drop: float, max_slowdown: str) -> Iterator[tuple[str, str]]:
    was = _state(old)
    now = _state(new)
    why = f"{was} -> {now}"
    if new and new.message:
        why += f": {new.message.splitlines()[0]}"
    if old and new and now == "passed" and old.ops_checked and new.ops_checked is False:
        yield LESS_CHECKED, "each op was checked, and now only the outputs are"
    if now in ("absent", "skipped"):
        if was not in ("absent", "skipped", "unsupported"):
            yield "no longer run", why
    elif (now == "failed" and was != "failed") or (was in _WORKS and now not in _WORKS):
        yield "broke", why
    elif now in _WORKS and was in ("failed", "xfailed", "refused"):
        yield "fixed", why
    elif was == "passed" and now == "compiled":
        yield LESS_CHECKED, "it was run and judged, and now it is only compiled"
    elif old and new and was in _WORKS and now in _WORKS:
        yield from _worse_figures(old, new, max_drop, max_slowdown)


def _worse_figures(old: Row, new: Row, max_drop: float, max_slowdown: str) -> Iterator[tuple[str, str]]:
    earlier = old.accuracy.sqnr_db if old.accuracy else None
    later = new.accuracy.sqnr_db if new.accuracy else None
    if earlier is not None and later is not None and later < min(earlier, _EXACT_ENOUGH_DB) - max_drop:
        yield "less accurate", f"{earlier:.1f} -> {later:.1f} dB against float"
    if parse_threshold(max_slowdown)[0] in COUNTS:
        if (
            comparison := baseline.compare_costs(new.cost, old.cost, max_slowdown)
        ).slower is not False and new.partitions:
            yield COSTLIER if comparison.slower else UNCOUNTED, comparison.text
    elif not old.profile:
        return
    elif not new.profile:
        yield UNTIMED, "only the earlier run was profiled"
    elif old.profile.level != new.profile.level:
        yield UNTIMED, f"profile level {old.profile.level} -> {new.profile.level}"
    else:
        fresh = baseline.entry_of(plain(new.profile), new.toolchain)
        saved = baseline.entry_of(plain(old.profile), old.toolchain)
        if (comparison := baseline.compare(fresh, saved, max_slowdown)).slower:
            yield "slower", comparison.text


def _state(row: Row | None) -> str:
    if row is None:
        return "absent"
    return "passed" if row.message.startswith("[XPASS(strict)]") else row.outcome  # a fault that is gone
