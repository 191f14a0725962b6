"""Latency baselines: the file, and the rule for "slower"."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pytest_qnn.errors import InputError
from pytest_qnn.settings import STATISTICS, Settings, parse_threshold
from pytest_qnn.util.files import read_document, write_document
from pytest_qnn.util.locks import locked

_VERSION = 1
_FIGURES = tuple(f"{name}_ms" for name in (*STATISTICS, "iqr"))
Entry = Mapping[str, Any]
# By "SoC/target", then by test.
Entries = dict[str, dict[str, Entry]]


class Comparison(NamedTuple):
    slower: bool | None  # None: there was nothing to compare with
    text: str
    p50_ms: float | None = None  # the baseline's


def group_of(soc: str, target: str) -> str:
    return f"{soc}/{target}"


def entry_of(profile: Mapping[str, Any], toolchain: Mapping[str, str]) -> Entry:
    return {name: profile[name] for name in (*_FIGURES, "iterations", "level", "device", "thermal")} | {
        "toolchain": toolchain
    }


def read_baseline(path: Path) -> Entries:
    entries = read_document(path, "baseline", _VERSION).get("entries")
    if not isinstance(entries, dict) or not all(isinstance(group, dict) for group in entries.values()):
        raise InputError(f"{path} is damaged: it has no entries. Save it again with --qnn-save-baseline.")
    for name, entry in (item for group in entries.values() for item in group.items()):
        figures = [entry.get(figure) for figure in _FIGURES] if isinstance(entry, dict) else [None]
        if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in figures):
            raise InputError(f"{path} is damaged: {name} lacks a figure. Save it again with --qnn-save-baseline.")
    return entries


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
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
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
        return Comparison(None, "not compared: it is not in the baseline")
    if before.get("level") != now["level"]:
        return Comparison(None, f"not compared: the baseline is of profile level {before.get('level')}")
    statistic, share = parse_threshold(threshold)
    new, old, noise = now[f"{statistic}_ms"], before[f"{statistic}_ms"], now["iqr_ms"] + before["iqr_ms"]
    change = f"{new / old - 1:+.0%}" if old else "up"
    text = f"{statistic} {old:.3f} -> {new:.3f} ms ({change}; allowed +{share:.0%} and {noise:.3f} ms of noise)"
    old_tools = tools if isinstance(tools := before.get("toolchain"), dict) else {}
    if changed := [f"{k} {old_tools.get(k)} -> {v}" for k, v in now["toolchain"].items() if old_tools.get(k) != v]:
        text += f"; the toolchain changed: {', '.join(changed)}"
    if now["level"] == 2:
        text += "; both were timed at profile level 2, which slows a device"
        text += ". To time at level 1, save the baseline again in a run without --qnn-baseline"
    if before.get("device") != now["device"]:
        text += f"; the baseline is from device {before.get('device')}"
    slower = max(new - now["iqr_ms"], now["min_ms"]) > old * (1 + share) + before["iqr_ms"]
    return Comparison(slower, text, before["p50_ms"])
