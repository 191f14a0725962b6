"""What a test's records amount to: its outcome, its JUnit properties and its section of pytest's report."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_qnn.records import Outcome, Record, plain
from pytest_qnn.util.failure_folder import remove_failure
from pytest_qnn.util.names import plural
from pytest_qnn.util.tables import first_lines, printable

_NOTES_SHOWN = 20
# What one of pytest's reports carries, in builtin types: that of a test's call, a subtest, or a phase that failed.
Part = dict[str, Any]


@dataclass(frozen=True)
class FinishedTest:
    """A test that has ended."""

    parts: list[Part]

    @property
    def main(self) -> Part:
        return next((part for part in self.parts if not part["subtest"]), self.parts[-1])

    @property
    def outcome(self) -> str:
        return "failed" if any(part["outcome"] == "failed" for part in self.parts) else str(self.main["outcome"])

    @property
    def records(self) -> list[dict[str, Any]]:
        return [record for part in self.parts for record in part["records"]]

    @property
    def parts_with_results(self) -> list[Part]:
        """The parts that verified a module, or failed; or else the test itself."""
        return [p for p in self.parts if p["records"][0]["name"] or p["outcome"] == "failed"] or [self.main]


def outcome_of_pass(records: list[Record], *, ran: bool) -> Outcome:
    """Name a passed test's outcome. One that expected a refusal, or ran nothing, must not read as a working op."""
    if records and records[-1].stage in ("quantize", "lower", "partition"):
        return "refused"
    return "passed" if ran else "compiled"


def note_lines(tests: list[FinishedTest], *, whole: bool) -> list[str]:
    """What the tests that passed should still tell their author. A note that several SoCs share stands once."""
    records = [record for test in tests if test.outcome in ("passed", "compiled") for record in test.records]
    records = [record for record in records if not record["stage"]]
    told = (
        f"{kind}: {record['name'].rpartition('/')[2]}: {text}"
        for kind, field in (("rewritten", "workarounds"), ("note", "notes"))
        for record in records
        for text in (record[field] if whole or field == "notes" else _by_fault(record))
    )
    lines = first_lines(list(dict.fromkeys(told)), _NOTES_SHOWN, whole=whole, rest="more notes")
    if partial := sum(record["ops_checked"] is False for record in records):
        lines.insert(0, f"warning: for {plural(partial, 'module')} that passed, only the outputs were checked")
    if some := [record for record in records if record["simulated_calls"]]:
        simulated, calls = (sum(record[name] for record in some) for name in ("simulated_calls", "calls"))
        lines.insert(
            0, f"simulated: {simulated} of the {calls} calls of {plural(len(some), 'module')} with target_calls"
        )
    return list(map(printable, lines))


def _by_fault(record: dict[str, Any]) -> list[str]:
    """List a record's work-arounds with one line for each fault, since a model's repeated blocks meet the same one."""
    alike = defaultdict(list)
    for fault_id, text in zip(record["workaround_ids"], record["workarounds"], strict=True):
        alike[fault_id].append(text)
    return [f"{first}, and {plural(len(rest), 'more op')}" if rest else first for first, *rest in alike.values()]


def _sqnr_db(record: dict[str, Any]) -> float:
    sqnr_db = (record["accuracy"] or {}).get("sqnr_db")
    return math.inf if sqnr_db is None else float(sqnr_db)


def _saved_line(record: dict[str, Any]) -> str:
    figures = record["accuracy"] or {}
    if figures.get("sqnr_db") is None:
        return f"saved: {record['saved']}"
    against_float = f"SQNR {float(figures['sqnr_db']):.1f} dB, largest error {float(figures['max_error']):.3g}"
    return f"saved: {record['saved']} (against float: {against_float})"


def model_lines(tests: list[FinishedTest], *, whole: bool) -> list[str]:
    """Where each program was saved; and with -v, each model's top-1 agreement."""
    records = [record for test in tests for record in test.records]
    agreed = [
        f"top-1 agreement with float: {share:.1%} in {record['name'].rpartition('/')[2]} on {record['soc']}"
        for record in records
        if whole and (share := (record["accuracy"] or {}).get("top1_agreement")) is not None
    ]
    best_first = sorted((record for record in records if record["saved"]), key=_sqnr_db, reverse=True)
    worst = {record["saved"]: record for record in best_first}  # a program may have been verified several times
    saved = [_saved_line(worst[path]) for path in sorted(worst)]
    return list(map(printable, agreed + first_lines(saved, _NOTES_SHOWN, whole=whole)))


def emulator_lines(tests: list[FinishedTest]) -> list[str]:
    """List where the device differs from the emulator, for --qnn-against-emulator."""
    compared = [record for test in tests for record in test.records if record["emulator_differences"] is not None]
    differing = [record for record in compared if record["emulator_differences"]]
    other = "remote emulator" if any(record["target"] == "emulator" for record in compared) else "device"
    lines = [f"against the emulator: {len(differing)} of {plural(len(compared), 'module')} differ on the {other}"]
    for record in differing:
        name = f"{record['name'].rpartition('/')[2]} on {record['soc']}"
        lines += [printable(f"  {name}: {text}") for text in record["emulator_differences"]]
    return lines


def discard_artifacts(records: list[Record]) -> None:
    """Remove the failure folders of a test that expected its errors."""
    for record in records:
        if record.artifacts:
            remove_failure(Path(record.artifacts))
            record.artifacts = None


def junit_properties(record: Record, number: int) -> list[tuple[str, Any]]:
    """Flat values for JUnit. A test's second module gets `qnn.soc.2`, and so on."""
    from pytest_qnn.profiling import latency

    values = {name: getattr(record, name) for name in ("soc", "target", "precision", "device")}
    values["sqnr_db"] = record.accuracy and record.accuracy.sqnr_db
    values |= vars(record.cost) if record.cost else {}
    values |= latency.properties(record.profile) if record.profile else {}
    suffix = f".{number + 1}" if number else ""
    return [(f"qnn.{name}{suffix}", plain(value)) for name, value in values.items() if value not in (None, "")]


def section(record: Record) -> str:
    """Word a record for its section of pytest's report."""
    from pytest_qnn.profiling import latency

    lines = [f"accuracy: {record.accuracy}"] if record.accuracy else []
    lines += [f"note: {note}" for note in record.notes] + [f"rewritten: {each}" for each in record.workarounds]
    lines += [f"against the emulator: {text}" for text in record.emulator_differences or ()]
    lines += [latency.describe(record.profile)] if record.profile else []
    return "\n".join(lines + ([f"baseline: {record.baseline}"] if record.baseline else []))
