"""What changed between two runs, and what could not be compared although it was asked for."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.profiling import baseline
from pytest_qnn.records import plain
from pytest_qnn.reports.results import ResultRow, Results, worst
from pytest_qnn.settings import COUNTS, DEFAULT_THRESHOLD, parse_threshold

NEW_AND_FAILING = "new and failing"
LESS_CHECKED = "less checked"
NOT_COMPARED = "not compared"
UNTIMED = "not compared in latency"  # which no threshold has asked for
FAILING = ("broke", NEW_AND_FAILING, "less accurate", "slower", "costlier", LESS_CHECKED, NOT_COMPARED)
KINDS = (*FAILING, "fixed", "new", "no longer run", UNTIMED)
ALWAYS_COUNTED = ("broke", "less accurate", "slower", "fixed", "no longer run")
DEFAULT_SQNR_DROP_DB = 3.0
_WORKS = ("passed", "compiled")
_IDLE = ("absent", "skipped", "unsupported")
_COMPILE_ONLY = "compile-only"
# Above this, a change in SQNR is the float arithmetic's own noise.
_EXACT_ENOUGH_DB = 90
_Key = tuple[str, str, str]  # a result's name, SoC and target
_Found = Iterator[tuple[str, str]]  # kinds of change, each with its detail


class Change(NamedTuple):
    kind: str
    name: str  # empty if it concerns no single test, and then `detail` is a sentence
    soc: str
    target: str
    detail: str
    result: ResultRow | None = None  # the new run's worst, if it has the test


class _Pair(NamedTuple):
    """One test on one SoC, in both runs. A side has several results if the test was repeated."""

    key: _Key
    old: list[ResultRow]
    new: list[ResultRow]

    @property
    def was(self) -> str:
        return _state(self.old)

    @property
    def now(self) -> str:
        return _state(self.new)

    @property
    def result(self) -> ResultRow | None:
        return worst(self.new) if self.new else None


def find_changes(old: Results, new: Results, max_sqnr_drop: float | None, max_slowdown: str | None) -> list[Change]:
    """Compare two runs.

    A threshold that is given must be applied to every test. One that is None has its default, where it fits.
    """
    pairs = list(_pairs(old.rows, new.rows))
    _refuse_runs_that_do_not_meet(old.rows, new.rows)
    timed: set[str] = {row.target for row in (*old.rows, *new.rows) if row.profile}
    figures = _Figures(max_sqnr_drop, max_slowdown, timed, {row.test for row in new.rows if row.name != row.test})
    if max_slowdown and figures.statistic not in COUNTS and not timed:
        raise InputError(
            f"the threshold {max_slowdown} has nothing to compare, since neither run was profiled. "
            "Run the tests with --profile, or gate on a count, such as traffic:5%."
        )
    changes = [
        Change(kind, *pair.key, detail, pair.result) for pair in pairs for kind, detail in _differences(pair, figures)
    ]
    gaps = [*_cut_short(old, new), *_places_lost(pairs)] or figures.unused_thresholds()
    changes[:0] = [Change(NOT_COMPARED, "", "", "", gap) for gap in gaps]
    return sorted(changes, key=lambda change: KINDS.index(change.kind))


def other_failures(rows: Iterable[ResultRow], changes: Iterable[Change]) -> list[ResultRow]:
    """The failures that no change is about, so that a report lists each failure once."""
    listed = {id(change.result) for change in changes}
    return [row for row in rows if row.outcome == "failed" and id(row) not in listed]


def _comparable(one: str, other: str) -> bool:
    """Whether results of two targets belong together. The emulator's and a device's never do."""
    return one == other or _COMPILE_ONLY in (one, other)


def _refuse_runs_that_do_not_meet(old: list[ResultRow], new: list[ResultRow]) -> None:
    before = {(row.soc, row.target) for row in old}
    after = {(row.soc, row.target) for row in new}
    if not any(soc == other and _comparable(was, now) for soc, was in before for other, now in after):
        raise InputError("the two runs share no SoC and target, so nothing can be compared. Check the folders.")


def _pairs(old: list[ResultRow], new: list[ResultRow]) -> Iterator[_Pair]:
    before = _by_key(old)
    after = _by_key(new)
    targets = sorted({row.target for row in new})
    unpaired = set(after)
    for key in sorted(before):
        name, soc, target = key
        others = [(name, soc, other) for other in targets if _comparable(target, other)]
        others.sort(key=lambda other: other in before)  # first those that have no partner of their own
        partner = next((each for each in (key, *others) if each in after), key)
        unpaired.discard(partner)
        yield _Pair(key, before[key], after.get(partner, []))
    for key in sorted(unpaired):
        yield _Pair(key, [], after[key])


def _by_key(rows: list[ResultRow]) -> dict[_Key, list[ResultRow]]:
    grouped: dict[_Key, list[ResultRow]] = defaultdict(list)
    for row in rows:
        grouped[row.name, row.soc, row.target].append(row)
    return dict(grouped)


def _state(rows: list[ResultRow]) -> str:
    if not rows:
        return "absent"
    row = worst(rows)
    return "passed" if row.message.startswith("[XPASS(strict)]") else row.outcome  # a fault that is gone


def _cut_short(old: Results, new: Results) -> Iterator[str]:
    for which, results in (("earlier", old), ("new", new)):
        for source in results.incomplete:
            yield f"the {which} run did not reach its end, so some tests were not compared. Make it again: {source}"


def _places_lost(pairs: list[_Pair]) -> Iterator[str]:
    """Report each SoC whose tests are all gone. Single tests may come and go."""
    worked = {pair.key[1:] for pair in pairs if pair.was in _WORKS}
    # A test that fails now is listed as broken, and then the cause is not a missing job.
    still_run = {pair.key[1:] for pair in pairs if pair.was in _WORKS and pair.now in (*_WORKS, "failed")}
    for soc, target in sorted(worked - still_run):
        yield (
            f"no test that passed on {soc} ({target}) passes there now. Check that its job is among the folders, "
            "and that its tests were neither all skipped nor all renamed."
        )
    if not worked and all(pair.was in _IDLE or pair.now in _IDLE for pair in pairs):
        yield "no test ran in both runs, so nothing was compared. Make the earlier run again."


def _differences(pair: _Pair, figures: _Figures) -> _Found:
    was = pair.was
    now = pair.now
    reason = pair.result.summary if pair.result else ""
    why = f"{was} -> {now}: {reason}".removesuffix(": ")
    if pair.old and pair.new:
        old = worst(pair.old)
        new = worst(pair.new)
        if now == "compiled" and (was == "passed" or (old.target != new.target and was in ("failed", "xfailed"))):
            yield LESS_CHECKED, "it was run and judged, and now it is only compiled"
            return
        if now == "xfailed" and was == "compiled" and old.target != new.target:  # only a run can show that fault
            return
        if now == "passed" and old.ops_checked and new.ops_checked is False:
            yield LESS_CHECKED, "each op was checked, and now only the outputs are"
        elif now == "passed" and new.simulated_calls and _calls_run(new) < _calls_run(old):
            yield LESS_CHECKED, f"fewer calls ran on the target: {new.simulated_calls} of {new.calls} are simulated now"
        elif now == "passed" and was == "passed" and old.accuracy and not new.accuracy:
            yield LESS_CHECKED, "its outputs were judged, and now they are not"
    if was == "absent" or (was in _IDLE and now not in _IDLE):
        yield (NEW_AND_FAILING, reason) if now == "failed" else ("new", why.removeprefix("absent -> "))
    elif (now == "failed" and was != "failed") or (was in _WORKS and now not in (*_WORKS, "absent", "skipped")):
        yield "broke", why
    elif now in ("absent", "skipped"):
        if was not in _IDLE:
            yield "no longer run", why
    elif now in _WORKS and was in _WORKS:
        yield from figures.worse_in(pair)
    elif now in _WORKS:
        yield "fixed", why


def _calls_run(row: ResultRow) -> float:
    """How many calls ran on the target. An earlier release did not count them, and ran them all."""
    return math.inf if row.calls is None else row.calls - row.simulated_calls


@dataclass
class _Figures:
    """Compares the figures of tests that work in both runs, and remembers which thresholds it has used."""

    max_sqnr_drop: float | None
    max_slowdown: str | None
    timed_targets: set[str]
    tests_of_several_results: set[str]
    _used: set[str] = field(default_factory=set)

    @property
    def statistic(self) -> str:
        return parse_threshold(self.max_slowdown or DEFAULT_THRESHOLD)[0]

    def worse_in(self, pair: _Pair) -> _Found:
        """Yield each figure that has got worse.

        Each new result counts, whatever the order of the folders. It must be worse than all the earlier ones.
        """
        earlier = [row for row in pair.old if _state([row]) in _WORKS]
        found: dict[str, str] = {}
        for new in (row for row in pair.new if _state([row]) in _WORKS):
            against = [dict([*self._accuracy(old, new), *self._growth(old, new)]) for old in earlier]
            found |= {kind: text for kind, text in against[0].items() if all(kind in each for each in against)}
        yield from found.items()

    def unused_thresholds(self) -> list[str]:
        asked = {"SQNR": self.max_sqnr_drop, self.statistic: self.max_slowdown}
        return [
            f"no test has its {figure} in both runs, so its threshold compared nothing. Make both runs alike."
            for figure, threshold in asked.items()
            if threshold is not None and figure not in self._used
        ]

    def _accuracy(self, old: ResultRow, new: ResultRow) -> _Found:
        earlier = old.accuracy.sqnr_db if old.accuracy else None
        later = new.accuracy.sqnr_db if new.accuracy else None
        if earlier is None or later is None:
            return
        self._used.add("SQNR")
        drop = DEFAULT_SQNR_DROP_DB if self.max_sqnr_drop is None else self.max_sqnr_drop
        if later < min(earlier, _EXACT_ENOUGH_DB) - drop:
            yield "less accurate", f"{earlier:.1f} -> {later:.1f} dB against float"

    def _growth(self, old: ResultRow, new: ResultRow) -> _Found:
        if not self._is_gated(old, new):
            return
        if old.method is None and old.cost and new.only_lowered and new.test in self.tests_of_several_results:
            yield NOT_COMPARED, "the earlier figure is from a release that kept only a test's last lowering"
            return
        now, before = (
            baseline.entry_of(plain(row.profile), row.toolchain, plain(row.cost), row.method) for row in (new, old)
        )
        comparison = baseline.compare(now, before, self.max_slowdown or DEFAULT_THRESHOLD)
        if comparison.slower is None:
            yield NOT_COMPARED if self.max_slowdown else UNTIMED, comparison.text.removeprefix("not compared: ")
            return
        self._used.add(self.statistic)
        if comparison.slower:
            yield "costlier" if self.statistic in COUNTS else "slower", comparison.text

    def _is_gated(self, old: ResultRow, new: ResultRow) -> bool:
        """Whether the gate asks for this figure.

        A count is asked of every program, and a time of every one that ran on a target where any was timed.
        """
        if self.statistic in COUNTS:
            return bool(old.cost or new.cost or new.partitions)
        ran = new.outcome != "compiled" and new.partitions and new.target in self.timed_targets
        return bool(old.profile or (self.max_slowdown and ran))
