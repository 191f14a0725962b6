"""Statistics over the runs in a dump."""

from __future__ import annotations

import math
import statistics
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
        values = list(map(float, samples))
        several = values * 2 if len(values) == 1 else values  # the library wants two, and one run has no spread
        percentile = [math.nan, *statistics.quantiles(several, n=100, method="inclusive")]
        mean = statistics.fmean(values)
        stdev = statistics.stdev(several)
        iqr = percentile[75] - percentile[25]
        return cls(len(values), min(values), percentile[50], percentile[90], max(values), mean, stdev, iqr)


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
