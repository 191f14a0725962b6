"""Baselines: the file, and the rules for a latency and a cost that have grown."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.records import Cost, plain
from pytest_qnn.settings import Settings, parse_threshold
from pytest_qnn.util.files import read_document_as, write_document
from pytest_qnn.util.locks import updating
from pytest_qnn.util.names import byte_size

_VERSION = 1
Entry = Mapping[str, Any]
# By "SoC/target", then by test.
Entries = dict[str, dict[str, Entry]]


@dataclasses.dataclass
class _Entry:
    min_ms: float
    p50_ms: float
    p90_ms: float
    mean_ms: float
    iqr_ms: float
    iterations: int
    level: int
    device: str | None
    thermal: str | None
    toolchain: dict[str, str]
    cost: Cost | None = None

    def __post_init__(self) -> None:
        if min(self.min_ms, self.p50_ms, self.p90_ms, self.mean_ms, self.iqr_ms) < 0:
            raise ValueError("a time is negative")


@dataclasses.dataclass
class _Document:
    entries: dict[str, dict[str, _Entry]]


class Comparison(NamedTuple):
    slower: bool | None  # None: there was nothing to compare with
    text: str
    p50_ms: float | None = None  # the baseline's


ABSENT = Comparison(None, "not compared: it is not in the baseline")


def group_of(soc: str, target: str) -> str:
    return f"{soc}/{target}"


def entry_of(profile: Mapping[str, Any], toolchain: Mapping[str, str], cost: object = None) -> Entry:
    known = {**profile, "toolchain": toolchain, "cost": cost}
    return {field.name: known[field.name] for field in dataclasses.fields(_Entry)}


def read_baseline(path: Path) -> Entries:
    """In builtin types, which xdist can send to its workers."""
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
    if missing := [group for soc in socs if (group := group_of(soc, settings.target)) not in entries]:
        raise InputError(
            f"{settings.baseline} has figures for {', '.join(entries) or 'nothing'}, and none for "
            f"{', '.join(missing)}. Record them first, with --qnn-save-baseline."
        )
    return entries


def save_baseline(path: Path, fresh: Entries) -> None:
    """Entries of other tests, SoCs and targets stay."""
    with updating(path):
        entries = read_baseline(path) if path.exists() else {}
        merged = {
            group: dict(sorted((entries.get(group, {}) | fresh.get(group, {})).items()))
            for group in sorted(entries | fresh)
        }
        write_document(path, "baseline", _VERSION, {"entries": merged})


def compare(now: Entry, before: Entry | None, threshold: str) -> Comparison:
    """Slower means beyond the threshold by more than the noise: the two interquartile ranges together.

    A noisy run cannot hide behind its own spread if even its fastest iteration is too slow.
    """
    if before is None:
        return ABSENT
    if before["level"] != now["level"]:
        return Comparison(None, f"not compared: the baseline is of profile level {before['level']}")
    statistic, share = parse_threshold(threshold)
    new = now[f"{statistic}_ms"]
    old = before[f"{statistic}_ms"]
    noise = now["iqr_ms"] + before["iqr_ms"]
    change = f"{new / old - 1:+.0%}" if old else "up"
    text = f"{statistic} {old:.3f} -> {new:.3f} ms ({change}; allowed +{share:.0%} and {noise:.3f} ms of noise)"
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


def compare_costs(now: Cost | None, before: Cost | None, threshold: str) -> Comparison:
    """The counts repeat exactly, so there is no noise to allow for."""
    statistic, share = parse_threshold(threshold)
    old, new = (getattr(cost, f"{statistic}_bytes", None) for cost in (before, now))
    if old is None or new is None:
        lacking = "the earlier run has" if old is None else "the compiler gave"
        return Comparison(None, f"not compared: {lacking} no {statistic} for it")
    change = f"{new / old - 1:+.0%}" if old else "up"
    text = f"{statistic} {byte_size(old)} -> {byte_size(new)} ({change}; allowed +{share:.0%})"
    if now and before and now.spill_bytes and before.spill_bytes == 0:
        text += f"; it now spills {byte_size(now.spill_bytes)} out of VTCM"
    return Comparison(new > old * (1 + share), text)
