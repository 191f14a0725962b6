"""Timing a program on a target, and holding its latency and its cost to their limits."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.errors import DeviceError, ExecutionError, LatencyError
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.recorder import Attempt
from pytest_qnn.profiling import baseline, latency, qnn_profile
from pytest_qnn.profiling.dump import ETDump, ETDumpError
from pytest_qnn.profiling.latency import Names, by_layer
from pytest_qnn.records import Cost, Profile, Record, plain
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.targets.target import Target
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.sdk import versions

# A disturbance passes and a regression stays, so only a slowdown that repeats fails a test.
_MEASUREMENTS = 3
# Counting each op's cycles slows hardware down, so it has a short run of its own.
_WHOLE_GRAPH = 1
_EACH_OP = 2
COUNTING_WARMUP = 2
_COUNTING_ITERATIONS = 5
_SAME_OUTPUT_DB = 50


class Measurement(NamedTuple):
    profile: Profile
    etdump: bytes  # empty if the runtime writes none


class Uncounted(Exception):
    """The run that counts cycles failed. QNN cannot count them for every program that it can time."""


@dataclass(frozen=True)
class Timer:
    """Repeats a job's first call. `verified` holds the outputs that this call gave when it was judged, if it was."""

    target: Target
    job: Job
    settings: Settings
    verified: Tensors | None
    names: Mapping[str, Names]

    def time(self, before: baseline.Entry | None = None) -> Measurement:
        """Time the call, at the profile level of the baseline's entry so that the two can be compared."""
        saved = before.get("level") if before else None
        level = self.settings.profile_level or (_EACH_OP if saved == _EACH_OP else _WHOLE_GRAPH)
        warmup = self.target.warmup if self.settings.warmup is None else self.settings.warmup
        return self._measure(level, warmup, self.settings.iterations or self.target.iterations)

    def count_cycles(self, timed: Profile) -> Measurement | None:
        """`timed` with each op's cycles; None if it has them, or a level was asked for."""
        if timed.level == _EACH_OP or self.settings.profile_level:
            return None
        counts = min(timed.warmup, COUNTING_WARMUP), min(timed.iterations, _COUNTING_ITERATIONS)
        try:
            counted, etdump = self._measure(_EACH_OP, *counts)
        except ExecutionError as error:
            problem = nativelog.first_error(error.log) or error.message.partition("\n")[0]
            raise Uncounted(f"the program was timed, but its ops' cycles could not be counted: {problem}") from error
        cycles = {"accelerator_cycles": counted.accelerator_cycles, "op_cycles": counted.op_cycles}
        cycles |= {"layer_cycles": counted.layer_cycles}
        return Measurement(dataclasses.replace(timed, **cycles), etdump)  # type: ignore[arg-type]

    def _measure(self, level: int, warmup: int, iterations: int) -> Measurement:
        counts = {"warmup": warmup, "iterations": iterations, "profile_level": level, "debug_buffer_size": 0}
        run = self.target.run(dataclasses.replace(self.job, calls=self.job.calls[:1], **counts), self.settings)  # type: ignore[arg-type]
        at_fault = DeviceError if self.target.is_device else ExecutionError
        about = warmup, level, run.target, run.device, run.thermal
        try:
            if run.qnn_profile is None:
                profile: Profile | None = latency.profile_of(ETDump(run.etdump or b""), *about)
            else:
                profile = qnn_profile.profile_of(run.qnn_profile, *about)
        except ETDumpError as error:
            raise at_fault(f"the run left no usable ETDump: {error.message}", log=run.log) from None
        if profile is None:
            raise at_fault("QNN's profile holds no timed run.", log=run.log)
        if profile.iterations != iterations:
            raise at_fault(f"{profile.timed_by} holds {profile.iterations} timed runs, not {iterations}.", log=run.log)
        self._check_outputs(run)
        profile = dataclasses.replace(profile, layer_cycles=by_layer(profile.op_cycles, self.names))
        return Measurement(profile, run.etdump or b"")

    def _check_outputs(self, run: Execution) -> None:
        """Fail if a timed run's outputs are not the verified ones.

        With state, only the first repetition can be checked.
        """
        if self.verified is None:
            return
        for which, outputs in zip(("first", "last"), run.outputs[: 1 if self.job.has_state else 2], strict=False):
            for index, (got, want) in enumerate(zip(*map(self.job.in_floats, (outputs, self.verified)), strict=True)):
                if (db := Difference(got, want).sqnr_db) < _SAME_OUTPUT_DB:
                    raise ExecutionError(
                        f"output {index} of the {which} profiled run differs from the verified one: their SQNR is "
                        f"{db:.1f} dB. The program does not repeat its result, so its latency is not reported.",
                        log=run.log,
                    )


def budget_notes(budget_ms: float | None, target: Target) -> tuple[str, ...]:
    """A note if there is a budget and no device. The emulator's time says nothing about a budget."""
    if budget_ms is None or target.is_device:
        return ()
    return (f"{baseline.UNAPPLIED_BUDGET}: the budget of {budget_ms:g} ms needs a device",)


def hold_to_its_cost(
    cost: Cost, method: str, before: baseline.Entry | None, settings: Settings, attempt: Attempt
) -> None:
    comparison = baseline.compare(baseline.entry_of(None, {}, plain(cost), method), before, settings.threshold)
    attempt.compared(comparison)
    if comparison.slower:
        raise _too_costly([(method, comparison)])


def hold_unverified(records: Sequence[Record], entries: baseline.Entries, settings: Settings) -> None:
    """Gate the methods that a test has only lowered. A gate on time asks only for those that the baseline timed."""
    grown = []
    for record in records:
        before = baseline.find_entry(entries, record.soc, record.name, settings)
        if settings.gates_time and not (before and before["p50_ms"] is not None):
            continue
        now = baseline.entry_of(None, {}, plain(record.cost), record.method)
        comparison = baseline.compare(now, before, settings.threshold)
        record.baseline = comparison.text
        record.compared = comparison.slower is not None
        if comparison.slower:
            record.stage = LatencyError.stage
            grown.append((record.method, comparison))
    if grown:
        raise _too_costly(grown)


def _too_costly(grown: Sequence[tuple[str | None, baseline.Comparison]]) -> LatencyError:
    lines = [
        f"{'the program' if method == 'forward' else f'the method {method}'} costs more than its baseline: {each.text}."
        for method, each in grown
    ]
    advice = "If that is to be expected, run again with --qnn-save-baseline in place of --qnn-baseline."
    return LatencyError("\n".join([*lines, advice]))


def hold_to_limits(
    timer: Timer, before: baseline.Entry | None, budget_ms: float | None, attempt: Attempt
) -> tuple[Profile | None, tuple[str, ...]]:
    """Time the program if that is wanted, and raise if it is over its budget or baseline. Return profile and notes."""
    settings = timer.settings
    notes = budget_notes(budget_ms, timer.target)
    budget_ms = budget_ms if timer.target.is_device else None
    if not (settings.profiling or budget_ms):
        return None, notes
    for number in range(_MEASUREMENTS):
        if number:
            time.sleep(timer.target.cooling_seconds)
        profile = timer.time(before).profile
        now = baseline.entry_of(plain(profile), versions(), None, timer.job.method.name)
        comparison = baseline.compare(now, before, settings.threshold) if settings.gates_time else None
        complaint = f"slower than its baseline: {comparison.text}" if comparison and comparison.slower else None
        if budget_ms and profile.p50_ms > budget_ms:
            complaint = f"over its budget: p50 is {profile.p50_ms:.3f} ms, and max_latency_ms is {budget_ms:g}"
        if complaint is None:
            break
    try:
        if counted := timer.count_cycles(profile):
            profile = counted.profile
    except Uncounted as error:
        notes += (str(error),)
        attempt.noted(notes)
    attempt.profiled(profile, comparison)
    if complaint is None:
        return profile, notes
    raise LatencyError(
        f"the program is {complaint}, in the last of {_MEASUREMENTS} slow measurements.\n{latency.describe(profile)}\n"
        "If that is to be expected, save a new baseline or raise the budget."
    )
