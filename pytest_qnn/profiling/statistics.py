"""Statistics over the runs in a dump."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple


class Stats(NamedTuple):
    runs: int
    min: float
    p50: float
    p90: float
    max: float
    mean: float
    stdev: float
    iqr: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> Stats:
        values = sorted(map(float, samples))
        count = len(values)
        mean = math.fsum(values) / count

        def percentile(share: float) -> float:
            below, part = divmod((count - 1) * share, 1)
            return values[int(below)] + part * (values[min(int(below) + 1, count - 1)] - values[int(below)])

        stdev = math.sqrt(math.fsum((value - mean) ** 2 for value in values) / max(1, count - 1))
        spread = percentile(0.75) - percentile(0.25)
        return cls(count, values[0], percentile(0.5), percentile(0.9), values[-1], mean, stdev, spread)


class Row(NamedTuple):
    """One event, op or partition. `instruction_id` tells apart equal names in different partitions."""

    name: str
    instruction_id: int
    unit: str
    stats: Stats


class Summary(NamedTuple):
    """Per execution, all in the dump's clock: `ops` is the time in kernels and delegates, `framework` the rest."""

    unit: str
    total: Stats
    ops: Stats
    framework: Stats
    load: float | None
