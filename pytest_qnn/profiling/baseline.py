"""Baselines: the file, and the rules for a latency and a cost that have grown."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.records import BY_ETDUMP, Cost, plain
from pytest_qnn.settings import COUNTS, Settings, parse_threshold
from pytest_qnn.util.files import read_document_as, write_document
from pytest_qnn.util.locks import updating
from pytest_qnn.util.names import byte_size

_VERSION = 2
UNAPPLIED_BUDGET = "max_latency_ms was not applied"  # the start of a note
Entry = Mapping[str, Any]
# By "SoC/target", then by test.
Entries = dict[str, dict[str, Entry]]


@dataclasses.dataclass
class _Entry:
    """One program's figures in the baseline. The times are None for a program that was not run."""

    min_ms: float | None
    p50_ms: float | None
    p90_ms: float | None
    mean_ms: float | None
    iqr_ms: float | None
    iterations: int | None
    level: int | None
    device: str | None
    thermal: str | None
    toolchain: dict[str, str]
    cost: Cost | None = None
    method: str | None = None  # version 1 names none
    timed_by: str | None = None  # None: the ETDump

    def __post_init__(self) -> None:
        times = [self.min_ms, self.p50_ms, self.p90_ms, self.mean_ms, self.iqr_ms]
        given = [time for time in times if time is not None]
        if given and (len(given) < len(times) or min(given) < 0):
            raise ValueError("a time is missing or negative")


@dataclasses.dataclass
class _Document:
    entries: dict[str, dict[str, _Entry]]


class Comparison(NamedTuple):
    slower: bool | None  # None: there was nothing to compare with
    text: str
    p50_ms: float | None = None  # the baseline's


def _not_compared(reason: str) -> Comparison:
    return Comparison(None, f"not compared: {reason}")


def group_of(soc: str, target: str) -> str:
    return f"{soc}/{target}"


def entry_of(
    profile: Mapping[str, Any] | None, toolchain: Mapping[str, str], cost: Mapping[str, Any] | None, method: str | None
) -> Entry:
    known = {**(profile or {}), "toolchain": toolchain, "cost": cost, "method": method}
    return {field.name: known.get(field.name) for field in dataclasses.fields(_Entry)}


def find_entry(entries: Entries, soc: str, name: str, settings: Settings) -> Entry | None:
    found = [entries[group][name] for group in _groups_for(entries, soc, settings) if name in entries[group]]
    return found[0] if found else None


def _groups_for(entries: Entries, soc: str, settings: Settings) -> list[str]:
    """List the groups in which to look for an entry.

    A time belongs to its target. A cost is the compiler's, so another target's serves if the own one has none.
    """
    own = group_of(soc, settings.target)
    others = [group for group in entries if group != own and group.startswith(group_of(soc, ""))]
    return [group for group in (own, *(others if settings.gates_a_count else ())) if group in entries]


def read_baseline(path: Path) -> Entries:
    """Read the baseline into builtin types, which xdist can send to its workers."""
    fix = "Restore it, or delete it and save it again with --qnn-save-baseline."
    entries = read_document_as(_Document, path, "baseline", _VERSION, fix).entries
    return {
        group: {name: vars(entry) | {"cost": plain(entry.cost)} for name, entry in tests.items()}
        for group, tests in entries.items()
    }


def baseline_for(settings: Settings, socs: Iterable[str]) -> Entries:
    """The entries that a run is held to. A file that cannot serve is refused now, and not after the run."""
    if settings.save_baseline and settings.save_baseline.exists():
        read_baseline(settings.save_baseline)
    if not settings.baseline:
        return {}
    entries = read_baseline(settings.baseline)
    if missing := [group_of(soc, settings.target) for soc in socs if not _groups_for(entries, soc, settings)]:
        raise InputError(
            f"{settings.baseline} has figures for {', '.join(entries) or 'nothing'}, and none for "
            f"{', '.join(missing)}. Record them first, with --qnn-save-baseline in place of --qnn-baseline."
        )
    return entries


def save_baseline(path: Path, fresh: Entries) -> None:
    """Write these entries to the baseline. Those of other tests, SoCs and targets stay."""
    with updating(path):
        entries = read_baseline(path) if path.exists() else {}
        for group, tests in fresh.items():
            _renew_costs(entries, group, tests)
        merged = {
            group: {
                name: _stored(each) for name, each in sorted((entries.get(group, {}) | fresh.get(group, {})).items())
            }
            for group in sorted(entries | fresh)
        }
        write_document(path, "baseline", _VERSION, {"entries": merged})


def _stored(entry: Entry) -> Entry:
    """Leave out a `timed_by` that goes without saying."""
    return {key: value for key, value in entry.items() if key != "timed_by" or value not in (None, BY_ETDUMP)}


def _renew_costs(entries: Entries, group: str, fresh: Mapping[str, Entry]) -> None:
    """Copy the new costs to the other targets' entries.

    A compile-only run makes the programs that the other targets run, so neither may keep an outdated cost.
    """
    soc, _, target = group.partition("/")
    for other, tests in entries.items():
        other_soc, _, other_target = other.partition("/")
        if other_soc != soc or "compile-only" not in (target, other_target):
            continue
        for name in tests.keys() & fresh.keys():
            if tests[name]["method"] in (None, fresh[name]["method"]):
                tests[name] = {**tests[name], "cost": fresh[name]["cost"], "method": fresh[name]["method"]}
            else:  # its times are another method's too
                del tests[name]


def compare(now: Entry, before: Entry | None, threshold: str) -> Comparison:
    """Compare the figure that `threshold` names. Both the gate in pytest and `report --compare` come here."""
    if before is None:
        return _not_compared("it is not in the baseline")
    statistic, share = parse_threshold(threshold)
    method = now.get("method")
    earlier = before.get("method")
    if method and earlier and method != earlier:
        return _not_compared(f"the earlier figure is of the method {earlier}, and this one of {method}")
    # Releases that named no method gave all of a program's methods the traffic of `forward`, or else the highest.
    if statistic == "traffic" and not earlier and method not in (None, "forward"):
        return _not_compared(f"the earlier figure is from a release that did not count the method {method} by itself")
    rule = _compare_costs if statistic in COUNTS else _compare_times
    return rule(now, before, statistic, share)


def _compare_times(now: Entry, before: Entry, statistic: str, share: float) -> Comparison:
    """Compare latencies. Slower means beyond the threshold by more than the two interquartile ranges together.

    A noisy run cannot hide behind its own spread if even its fastest iteration is too slow.
    """
    new = now[f"{statistic}_ms"]
    old = before[f"{statistic}_ms"]
    if old is None or new is None:
        return _not_compared(f"{'the earlier run' if old is None else 'this run'} did not time it")
    clocks = [entry.get("timed_by") or BY_ETDUMP for entry in (before, now)]
    if clocks[0] != clocks[1]:
        return _not_compared(f"it was timed by {clocks[0]}, and now by {clocks[1]}")
    if before["level"] != now["level"]:
        return _not_compared(f"it was timed at profile level {before['level']}, and now at {now['level']}")
    noise = now["iqr_ms"] + before["iqr_ms"]
    text = f"{statistic} {old:.3f} -> {new:.3f} ms ({_growth(old, new, share)} and {noise:.3f} ms of noise)"
    old_tools = before["toolchain"]
    if changed := [f"{k} {old_tools.get(k)} -> {v}" for k, v in now["toolchain"].items() if old_tools.get(k) != v]:
        text += f"; the toolchain changed: {', '.join(changed)}"
    if now["level"] == 2:
        text += "; both were timed at profile level 2, which slows a device"
        text += ". To time at level 1, save the baseline again in a run without --qnn-baseline"
    if before["device"] != now["device"]:
        text += f"; the baseline is from device {before['device']}"
    if now["device"] and before["thermal"] != now["thermal"]:
        text += f"; the thermal state was {before['thermal']}, and is {now['thermal']}"
    slower = max(new - now["iqr_ms"], now["min_ms"]) > old * (1 + share) + before["iqr_ms"]
    return Comparison(slower, text, before["p50_ms"])


def _compare_costs(now: Entry, before: Entry, statistic: str, share: float) -> Comparison:
    """Compare costs. The counts repeat exactly, so there is no noise to allow for."""
    cost, earlier = (Cost(**entry["cost"]) if entry["cost"] else None for entry in (now, before))
    new = getattr(cost, f"{statistic}_bytes", None)
    old = getattr(earlier, f"{statistic}_bytes", None)
    if cost is None:
        return _not_compared(f"this run has no {statistic} for it")
    if new is None:
        return _not_compared("the compiler counted no traffic for it, so only its size can be gated")
    if earlier is None or old is None:
        return _not_compared(f"the earlier run has no {statistic} for it")
    text = f"{statistic} {byte_size(old)} -> {byte_size(new)} ({_growth(old, new, share)})"
    if cost.spill_bytes and earlier.spill_bytes == 0:
        text += f"; it now spills {byte_size(cost.spill_bytes)} out of VTCM"
    return Comparison(new > old * (1 + share), text)


def _growth(old: float, new: float, share: float) -> str:
    """Word a growth, such as "+0.52%; allowed +0.4%"."""
    if old:
        percent = 100 * (new / old - 1)
        change = f"{percent:+.0f}%" if abs(percent) >= 100 else f"{round(percent, 4):+.3g}%"
    else:
        change = "up" if new else "+0%"
    return f"{change}; allowed +{100 * share:g}%"
