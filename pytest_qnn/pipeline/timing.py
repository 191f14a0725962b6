"""Timing a program on a target, and holding it to its budget and its baseline."""

from __future__ import annotations

import dataclasses

from pytest_qnn.errors import DeviceError, ExecutionError, InputError, LatencyError
from pytest_qnn.pipeline.recorder import Attempt
from pytest_qnn.profiling import baseline, latency
from pytest_qnn.profiling.dump import ETDump, ETDumpError
from pytest_qnn.records import Profile, plain
from pytest_qnn.settings import Settings
from pytest_qnn.targets.base import Job, Target
from pytest_qnn.toolchain.sdk import versions

# A disturbance passes and a regression stays, so only a slowdown that repeats fails a test.
_MEASUREMENTS = 3


def measure(target: Target, job: Job, settings: Settings) -> tuple[Profile, bytes]:
    """The profile of the job's first call, and the ETDump behind it.

    This is a run of its own: repeating a call changes a program's state, so its outputs cannot be judged.
    """
    warmup, iterations = latency.run_counts(settings)
    level = settings.profile_level
    job = dataclasses.replace(job, calls=job.calls[:1], warmup=warmup, iterations=iterations, profile_level=level)
    run = target.run(job, settings)
    at_fault = DeviceError if run.device else ExecutionError
    try:
        profile = latency.profile_of(ETDump(run.etdump or b""), warmup, level, run.target, run.device, run.thermal)
    except ETDumpError as error:
        raise at_fault(f"the run left no usable ETDump: {error.message}", log=run.log) from None
    if profile.iterations != iterations:
        raise at_fault(f"the ETDump holds {profile.iterations} timed runs, not {iterations}.", log=run.log)
    return profile, run.etdump or b""


def hold_to_limits(
    target: Target,
    job: Job,
    settings: Settings,
    before: baseline.Entry | None,
    budget_ms: float | None,
    attempt: Attempt,
) -> Profile | None:
    """The profile, if one is wanted. It raises if the program is over its budget or slower than its baseline."""
    if budget_ms is not None and not (isinstance(budget_ms, int | float) and budget_ms > 0):
        raise InputError(f"max_latency_ms must be a positive number, not {budget_ms!r}.")
    budget_ms = budget_ms if settings.device else None  # the emulator's time says nothing about a budget
    if not (settings.profiling or budget_ms):
        return None
    for _ in range(_MEASUREMENTS):
        profile = measure(target, job, settings)[0]
        now = baseline.entry_of(plain(profile), versions())
        comparison = baseline.compare(now, before, settings.max_slowdown) if settings.baseline else None
        attempt.profiled(profile, comparison)
        complaint = f"slower than its baseline: {comparison.text}" if comparison and comparison.slower else None
        if budget_ms and profile.p50_ms > budget_ms:
            complaint = f"over its budget: p50 is {profile.p50_ms:.3f} ms, and max_latency_ms is {budget_ms:g}"
        if complaint is None:
            return profile
    raise LatencyError(
        f"the program is {complaint}, in the last of {_MEASUREMENTS} slow measurements.\n{latency.describe(profile)}\n"
        "If that is to be expected, save a new baseline or raise the budget."
    )
