"""A run's profiles and costs: the terminal's tables, the JSON file, and saving and comparing with the baseline."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qnn.profiling.baseline import UNAPPLIED_BUDGET, Entries, entry_of, group_of, save_baseline
from pytest_qnn.records import Cost
from pytest_qnn.reports.outcomes import FinishedTest
from pytest_qnn.socs import SOCS
from pytest_qnn.util.files import (
    parse_as,
    read_document_as,
    read_text,
    refuse_foreign,
    starts_with_mark,
    write_atomically,
    write_document,
)
from pytest_qnn.util.locks import updating
from pytest_qnn.util.names import byte_size, plural, with_method
from pytest_qnn.util.tables import first_lines, printable, table

_VERSION = 1
_ROWS_SHOWN = 30
_MODELS_SHOWN = 5
_FEW_LAYERS = 2
# A record that has a profile or a cost, with its test's toolchain and whether that test failed.
Profiled = dict[str, Any]
_SAVE = "Save the baseline again, with --qnn-save-baseline=FILE in place of --qnn-baseline=FILE."


@dataclass
class _Profiles:
    profiles: list[dict[str, Any]]


@dataclass
class _Trace:
    traceEvents: list[dict[str, Any]]


def measured_in(tests: list[FinishedTest], *, every_cost: bool) -> list[Profiled]:
    """The records that were profiled or held to a baseline. With `every_cost`, so are those that were only lowered."""

    def is_measured(record: dict[str, Any]) -> bool:
        costed = every_cost and record["cost"] and not record["stage"]
        return bool(costed or record["profile"] or record["compared"] is not None)

    measured = [
        record | {"toolchain": part["toolchain"], "test_failed": test.outcome == "failed"}
        for test in tests
        for part in test.parts
        for record in part["records"]
        if is_measured(record)
    ]
    return sorted(measured, key=lambda record: (record["name"], record["soc"]))


def _label(record: Profiled) -> str:
    return with_method(record["name"].rpartition("/")[2], record["method"])


def latency_table(profiled: list[Profiled], *, on_device: bool, whole: bool) -> list[str]:
    records = sorted(profiled, key=lambda record: -record["profile"]["p50_ms"])
    shown = records if whole else records[:_ROWS_SHOWN]
    figures = ("min", "p50", "p90", "mean", "stdev", "load", "accelerator", "framework")
    rows = [
        [
            _label(record),
            record["soc"],
            f"{record['profile']['device']} ({record['profile']['thermal']})" if on_device else "emulator",
            *(record["profile"][f"{name}_ms"] for name in figures),
        ]
        for record in shown
    ]
    lines = table(["test", "SoC", "device (thermal)" if on_device else "target", *figures], rows, left=3)
    if len(shown) < len(records):
        lines.append(f"... and {len(records) - len(shown)} faster ones; -v shows all")
    for record in [each for each in shown if len(each["profile"]["layer_cycles"]) > _FEW_LAYERS][:_MODELS_SHOWN]:
        cycles = record["profile"]["layer_cycles"]
        slowest = sorted(cycles, key=cycles.get, reverse=True)[: _FEW_LAYERS + 1]
        shares = ", ".join(f"{layer} {cycles[layer] / sum(cycles.values()):.0%}" for layer in slowest)
        lines.append(printable(f"slowest layers of {_label(record)} on {record['soc']}: {shares}"))
    return lines


def cost_table(records: list[Profiled], *, whole: bool) -> list[str]:
    """Tabulate the costs, a test's SoCs together: first those that spill, and then those with the most traffic."""
    costs = [(_label(r), r["soc"], Cost(**r["cost"])) for r in records if r["cost"]]
    worst: dict[str, tuple[int, int]] = {}
    for name, _, cost in costs:
        worst[name] = min(worst.get(name, (0, 0)), (-(cost.spill_bytes or 0), -(cost.traffic_bytes or 0)))
    shown = sorted(costs, key=lambda each: (worst[each[0]], *each[:2]))[: None if whole else _ROWS_SHOWN]
    rows = [
        [name, soc, *(None if n is None else byte_size(n) for n in vars(cost).values())] for name, soc, cost in shown
    ]
    lines = table(["test", "SoC", "file", "read", "written", "spilled", "filled"], rows, left=2)
    if len(shown) < len(costs):
        lines.append(f"... and {len(costs) - len(shown)} more; -v shows all")
    return lines + [printable(f"{name}: {describe_spill(soc, cost)}") for name, soc, cost in shown if cost.spill_bytes]


def describe_spill(soc: str, cost: Cost) -> str:
    return (
        f"on {soc}, it does not fit in the {SOCS[soc].vtcm_mb} MB of VTCM, so each call spills "
        f"{byte_size(cost.spill_bytes or 0)} to DDR."
    )


def baseline_lines(records: list[Profiled], *, whole: bool) -> list[str]:
    """List the comparisons with the baseline: first the programs that have grown, and then those not compared."""
    held = sorted((r for r in records if r["baseline"]), key=lambda record: (not record["stage"], record["compared"]))
    lines = [printable(f"baseline: {with_method(r['name'], r['method'])} on {r['soc']}: {r['baseline']}") for r in held]
    return first_lines(lines, _ROWS_SHOWN, whole=whole)


def budget_lines(tests: list[FinishedTest]) -> list[str]:
    """Warn of budgets that were not applied. The notes name those tests, but a long run shows only its first notes."""
    notes = [note for test in tests for record in test.records for note in record["notes"]]
    count = sum(note.startswith(UNAPPLIED_BUDGET) for note in notes)
    return [f"warning: {UNAPPLIED_BUDGET} to {plural(count, 'program')}, since this run has no device"] if count else []


def write_profiles(path: Path, profiled: list[Profiled], started_ns: int) -> str:
    """Replace the file of profiles, but keep what another run has put there since this one started."""
    shared = ("name", "soc", "precision", "method", "baseline", "toolchain", "cost")
    profiles = [{name: record[name] for name in shared} | record["profile"] for record in profiled]
    with updating(path):
        if _written_since(started_ns, path, "pytest-qnn profiles"):
            profiles = read_document_as(_Profiles, path, "profiles", _VERSION).profiles + profiles
        write_document(path, "profiles", _VERSION, {"profiles": profiles})
    return f"profiles: {path}"


def write_trace(path: Path, profiled: list[Profiled], started_ns: int) -> str:
    from pytest_qnn.profiling.export import TRACE_MARK
    from pytest_qnn.profiling.latency import to_trace

    with updating(path):
        refuse_foreign(path, TRACE_MARK)
        others = []
        if _written_since(started_ns, path, TRACE_MARK):
            others = parse_as(_Trace, read_text(path, "trace"), str(path)).traceEvents
        write_atomically(path, to_trace((record | record["profile"] for record in profiled), others))
    return f"layers, for Perfetto: {path}"


def _written_since(moment_ns: int, path: Path, mark: str) -> bool:
    return path.is_file() and path.stat().st_mtime_ns > moment_ns and starts_with_mark(path, mark)


def add_to_baseline(path: Path, measured: list[Profiled]) -> str:
    """Save the figures of the tests that passed. Those of a failed test must not become the new normal."""
    fresh: Entries = {}
    for record in measured:
        if not (record["stage"] or record["test_failed"]):
            group = fresh.setdefault(group_of(record["soc"], record["target"]), {})
            group[record["name"]] = entry_of(record["profile"], record["toolchain"], record["cost"], record["method"])
    if fresh:
        save_baseline(path, fresh)
    line = f"baseline: {sum(map(len, fresh.values()))} saved in {path}"
    left_out = sum(record["test_failed"] for record in measured)
    return f"{line}; {left_out} left out, since a test that failed is never saved" if left_out else line


def baseline_gaps(tests: list[FinishedTest], entries: Entries) -> Iterator[str]:
    """Each reason why the gate cannot be green. A program that has grown fails its own test instead."""
    records = [record for test in tests for record in test.records]
    held = [record for record in records if record["compared"] is not None]
    compared = [record for record in held if record["compared"]]
    if not held and any(test.outcome == "failed" for test in tests):  # the run is red, and its failures say why
        return
    if not held:
        yield "no test was profiled or lowered, so nothing was compared with the baseline. Check which tests ran."
    elif not compared:
        yield (
            f"nothing was compared with the baseline. {_SAVE} Write the '=', or pytest may take the file for a test "
            "path and rename every test."
        )
    else:
        if missed := sum(not record["compared"] and not record["stage"] for record in held):
            yield f"{missed} of {len(held)} programs could not be compared with the baseline. {_SAVE}"
        skipping = {soc for _, soc in skipped_in_baseline(tests, entries)}
        for soc in sorted(skipping - {record["soc"] for record in compared}):
            yield f"nothing was compared on {soc}, since the tests that its baseline has were skipped. -rs says why."


def skipped_in_baseline(tests: list[FinishedTest], entries: Entries) -> list[tuple[str, str]]:
    """The name and the SoC of each test that the baseline has, and that was skipped."""
    found = {(test.main["test"], test.records[0]["soc"]) for test in tests if test.outcome == "skipped"}
    return [
        (name, soc)
        for name, soc in sorted(found)
        if any(name in names for group, names in entries.items() if group.startswith(group_of(soc, "")))
    ]
