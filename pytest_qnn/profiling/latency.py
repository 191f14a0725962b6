"""Turning a dump into a test's Profile, and a Profile into text."""

from __future__ import annotations

from collections import Counter
from typing import Any

from pytest_qnn.profiling.dump import ETDump, Stats
from pytest_qnn.records import Profile, TargetName
from pytest_qnn.util.tables import table

_ACCELERATOR = "Accelerator (execute) time"
_OPS_SHOWN = 8


def profile_of(
    dump: ETDump, warmup: int, level: int, target: TargetName, device: str | None, thermal: str | None
) -> Profile:
    summary = dump.summary(warmup)
    runs = dump.executions(warmup)

    def accelerator(unit: str) -> Stats | None:
        """Return the accelerator's time in this unit, summed over the partitions."""
        by_run = [[e.value for e in run.events if e.name == _ACCELERATOR and e.unit == unit] for run in runs]
        return Stats.of(map(sum, by_run)) if any(by_run) else None

    ops = [row for row in dump.ops(warmup) if row.unit == "cycles"]
    repeated = Counter(row.name for row in ops)
    microseconds = accelerator("us")
    cycles = accelerator("cycles")
    return Profile(
        target=target,
        device=device,
        thermal=thermal,
        warmup=warmup,
        iterations=len(runs),
        level=level,
        **{f"{name}_ms": getattr(summary.total, name) / 1e6 for name in ("min", "p50", "p90", "mean", "stdev", "iqr")},
        load_ms=summary.load and summary.load / 1e6,
        accelerator_ms=microseconds.p50 / 1e3 if microseconds else None,
        framework_ms=summary.framework.p50 / 1e6,
        # Means, since those of the ops add up to the accelerator's.
        accelerator_cycles=cycles.mean if cycles else None,
        op_cycles={r.name + (f"@{r.instruction_id}" if repeated[r.name] > 1 else ""): r.stats.mean for r in ops},
    )


def describe(profile: Profile) -> str:
    """Word a profile for its section of pytest's report."""
    parts = {"load": profile.load_ms, "accelerator": profile.accelerator_ms, "framework": profile.framework_ms}
    lines = [
        f"measured on: {profile.measured_on}; {profile.iterations} runs after {profile.warmup} warm-ups",
        f"latency: min {profile.min_ms:.3f}, p50 {profile.p50_ms:.3f}, p90 {profile.p90_ms:.3f}, "
        f"mean {profile.mean_ms:.3f}, stdev {profile.stdev_ms:.3f} ms",
        ", ".join(f"{name} {value:.3f} ms" for name, value in parts.items() if value is not None),
    ]
    slowest = sorted((profile.layer_cycles or profile.op_cycles).items(), key=lambda item: -item[1])[:_OPS_SHOWN]
    header = ["layer" if profile.layer_cycles else "op", "cycles" if profile.device else "host time, in QNN's cycles"]
    return "\n".join(lines + (table(header, [(name, round(n)) for name, n in slowest]) if slowest else []))


def properties(profile: Profile) -> dict[str, Any]:
    """Flatten a profile into JUnit properties, each named with its unit."""
    latency = {
        f"latency_{name}_ms": getattr(profile, f"{name}_ms") for name in ("min", "p50", "p90", "mean", "stdev", "iqr")
    }
    others = ("load_ms", "accelerator_ms", "framework_ms", "accelerator_cycles", "iterations", "thermal")
    cycles = {f"cycles.{op}": round(count) for op, count in profile.op_cycles.items()}
    return latency | {name: getattr(profile, name) for name in others} | cycles
