"""Turning a dump into a test's Profile, its ops into the user's layers, and a Profile into text."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pytest_qnn.profiling.dump import ETDump, Stats
from pytest_qnn.records import BY_ETDUMP, HtpNode, Profile, TargetName
from pytest_qnn.util.names import with_method
from pytest_qnn.util.tables import table

_ACCELERATOR = "Accelerator (execute) time"
_OPS_SHOWN = 8
OVERHEAD = "(inputs, outputs and layout)"
_OPS_KEPT = 20
_PRODUCTS = ("aten.convolution.", "aten.linear.", "aten.matmul.", "aten.mm.", "aten.bmm.", "aten.add.")
_MOVES = ("aten.view", "aten.permute", "aten.squeeze", "aten.unsqueeze")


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
    clock = {} if profile.timed_by == BY_ETDUMP else {"timed_by": profile.timed_by}
    return latency | clock | {name: getattr(profile, name) for name in others} | cycles


class Names(NamedTuple):
    layer: str  # an op that lies in no layer goes by its own name
    fused_from: tuple[tuple[str, str], ...]  # the name and layer of each op before it that HTP may fuse into it


def layer_names(nodes: Sequence[HtpNode]) -> dict[str, Names]:
    before = {node.user: node for node in nodes}

    def layer(node: HtpNode) -> str:
        return node.layer or node.op

    def fused_from(node: HtpNode) -> tuple[tuple[str, str], ...]:
        while (source := before.get(node.name)) and source.op.startswith(_MOVES):
            node = source
        return ((source.name, layer(source)), *fused_from(source)) if source and source.op.startswith(_PRODUCTS) else ()

    return {node.name: Names(layer(node), fused_from(node)[:2]) for node in nodes}


def by_layer(op_cycles: Mapping[str, float], names: Mapping[str, Names]) -> dict[str, float]:
    """Sum the cycles by layer. QNN counts a fused group on its last op, and here its first op gets them."""
    cycles: dict[str, float] = {}
    idle = {key.partition("@")[0] for key, count in op_cycles.items() if not count}
    for key, count in op_cycles.items() if names else ():
        layer, earlier = names.get(key.partition("@")[0], (OVERHEAD, ()))
        for name, other in earlier:
            if name not in idle:
                break
            layer = other
        if count:
            cycles[layer] = cycles.get(layer, 0) + count
    return cycles


def slowest_ops(op_cycles: Mapping[str, float], nodes: Sequence[HtpNode]) -> dict[str, float]:
    """Return the slowest ops' cycles, each named by its layer and type.

    What the compiler has added keeps QNN's name.
    """
    seen = Counter[str]()
    labelled = []
    for node in nodes:
        kind = node.op.split(".")[-2:][0].strip("_").removesuffix("_copy")
        label = f"{node.layer} ({kind})" if node.layer else kind
        seen[label] += 1
        labelled.append(node._replace(layer=label if seen[label] == 1 else f"{label} #{seen[label]}"))
    added = {name: Names(name, ()) for key in op_cycles for name in [key.partition("@")[0]]}
    return dict(Counter(by_layer(op_cycles, added | layer_names(labelled))).most_common(_OPS_KEPT))


def to_trace(profiles: Iterable[Mapping[str, Any]], earlier: Iterable[dict[str, Any]] = ()) -> str:
    """For Perfetto: a track for each profile, on which the layers share the median latency by their cycles."""
    events = list(earlier)
    for track, profile in enumerate(profiles, 1 + sum(event.get("ph") == "M" for event in events)):
        where = f"device {profile['device']}" if profile["device"] else "emulator, not device latency"
        name = with_method(profile["name"], profile.get("method"))
        title = f"{name} on {profile['soc']} ({where}; shares, not a timeline)"
        events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": track, "args": {"name": title}})
        start = 0.0
        total = sum(profile["layer_cycles"].values())
        for layer, cycles in profile["layer_cycles"].items():
            length = 1000 * profile["p50_ms"] * cycles / total
            events.append({"ph": "X", "name": layer, "pid": 1, "tid": track, "ts": start, "dur": length})
            start += length
    return json.dumps({"traceEvents": events}) + "\n"
