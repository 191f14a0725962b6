"""A run's profiles: the terminal's table, the JSON file and the baseline."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytest_qnn.profiling.baseline import Entries, entry_of, group_of, save_baseline
from pytest_qnn.util.files import write_document
from pytest_qnn.util.tables import table

_ROWS_SHOWN = 30
# A record that has a profile, with its test's toolchain.
Profiled = dict[str, Any]


def profiled_in(test: dict[str, Any]) -> list[Profiled]:
    return [record | {"toolchain": test["toolchain"]} for record in test["records"] if record["profile"]]


def latency_table(profiled: list[Profiled], *, on_device: bool, whole: bool) -> list[str]:
    records = sorted(profiled, key=lambda record: -record["profile"]["p50_ms"])
    shown = records if whole else records[:_ROWS_SHOWN]
    figures = ("min", "p50", "p90", "mean", "stdev", "load", "accelerator", "framework")
    rows = [
        [
            record["name"].rpartition("/")[2],
            record["soc"],
            f"{record['profile']['device']} ({record['profile']['thermal']})" if on_device else "emulator",
            *(record["profile"][f"{name}_ms"] for name in figures),
        ]
        for record in shown
    ]
    lines = table(["test", "SoC", "device (thermal)" if on_device else "target", *figures], rows, left=3)
    if len(shown) < len(records):
        lines.append(f"... and {len(records) - len(shown)} faster ones; -v shows all")
    lines += [f"baseline: {r['name']} on {r['soc']}: {r['baseline']}" for r in shown if r["baseline"]]
    if uncompared := sum(record["compared"] is False for record in records):
        lines.append(f"warning: {uncompared} of {len(records)} profiles were not compared with the baseline")
    return lines


def write_profiles(path: Path, profiled: list[Profiled]) -> str:
    shared = ("name", "soc", "precision", "baseline", "toolchain")
    profiles = [{name: record[name] for name in shared} | record["profile"] for record in profiled]
    write_document(path, "profiles", 1, {"profiles": profiles})
    return f"profiles: {path}"


def add_to_baseline(path: Path, profiled: list[Profiled]) -> str:
    fresh: Entries = {}
    for record in profiled:
        if record["stage"] is None:  # a regression must not become the new normal by accident
            group = fresh.setdefault(group_of(record["soc"], record["target"]), {})
            group[record["name"]] = entry_of(record["profile"], record["toolchain"])
    save_baseline(path, fresh)
    return f"baseline: {sum(map(len, fresh.values()))} saved in {path}"
