"""Reading QNN's own profile, as ONNX Runtime writes it: a CSV file with a row for each event of each run."""

from __future__ import annotations

import csv
import io
from collections import defaultdict

from pytest_qnn.profiling.dump import QNN_OP, Stats
from pytest_qnn.records import BY_QNN, Profile, TargetName

_EXECUTE = "QNN (execute) time", "US"
_LOAD = "QNN (load binary) time", "US"
_ACCELERATOR = "Accelerator (execute) time"


def profile_of(
    text: str, warmup: int, level: int, target: TargetName, device: str | None, thermal: str | None
) -> Profile | None:
    """Return the profile of the runs after the warm-ups, or None if there is no such run."""
    events: dict[tuple[str, str], list[int]] = defaultdict(list)  # by name and unit: the amount in each run
    for row in csv.DictReader(io.StringIO(text), restval=""):
        if row.get("Time", "").isdecimal():
            name = row.get("Event Identifier", "").removesuffix(" (cycles)")
            events[name, row.get("Unit of Measurement", "")].append(int(row["Time"]))
    timed = {key: Stats.of(amounts[warmup:]) for key, amounts in events.items() if len(amounts) > warmup}
    if _EXECUTE not in timed:
        return None
    op_cycles: dict[str, float] = defaultdict(float)
    for (name, unit), stats in timed.items():
        if unit == "CYCLES" and QNN_OP.search(name):
            op_cycles[QNN_OP.sub("", name)] += stats.mean
    total = timed[_EXECUTE]
    microseconds = timed.get((_ACCELERATOR, "US"))
    cycles = timed.get((_ACCELERATOR, "CYCLES"))
    return Profile(
        target=target,
        device=device,
        thermal=thermal,
        warmup=warmup,
        iterations=total.runs,
        level=level,
        **{f"{name}_ms": getattr(total, name) / 1e3 for name in ("min", "p50", "p90", "mean", "stdev", "iqr")},
        load_ms=sum(events[_LOAD]) / 1e3 or None,
        accelerator_ms=microseconds.p50 / 1e3 if microseconds else None,
        framework_ms=None,
        accelerator_cycles=cycles.mean if cycles else None,
        op_cycles=dict(op_cycles),
        timed_by=BY_QNN,
    )
