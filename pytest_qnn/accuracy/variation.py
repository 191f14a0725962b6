"""The SQNR of what varies in an output, without its offsets."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from pytest_qnn.accuracy.difference import MASK, SQNR_LIMIT_DB, Pairs
from pytest_qnn.accuracy.slices import DEAD

# With fewer values, it is chance how much they vary.
_FEWEST_IN_A_CALL = 8
_FEWEST_IN_A_SLICE = 16
# Each channel's own offset can be signal in part, as a class's prior is.
_SLICE_MARGIN_DB = 3


class Variation(NamedTuple):
    db: float = SQNR_LIMIT_DB
    margin_db: float = 0

    def needed(self, floor_db: float) -> float:
        return max(0, floor_db - self.margin_db)

    def reaches(self, floor_db: float) -> bool:
        return self.db >= self.needed(floor_db)


def variation_of(calls: Pairs) -> Variation:
    """The worst SQNR around the mean of each call, or of each slice along one dim."""
    if calls[0][1].numel() < _FEWEST_IN_A_CALL:
        results, references = ([x.flatten() for x in side] for side in zip(*calls, strict=True))
        calls = [(torch.cat(results), torch.cat(references))]
    sums: dict[int | None, torch.Tensor] = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))
    peak = 0.0
    for got, want in calls:
        ordinary = want.isfinite() & (want > MASK)
        error = (got - want).nan_to_num(0, 0, 0).where(ordinary, 0).float()
        want = want.where(ordinary, 0).float()
        peak = max(peak, float(want.abs().max()))
        for dim, others in _ways_to_centre(want):
            variances = [float(x.var(others, correction=0).mean()) for x in (want, error)]
            sums[dim] += want.numel() * torch.tensor([*variances, 1], dtype=torch.float64)
    found = [Variation()]
    for dim, (signal, noise, count) in ((dim, each.tolist()) for dim, each in sums.items()):
        if noise and signal / count > (DEAD * min(1, peak)) ** 2:
            found.append(Variation(10 * math.log10(signal / noise), 0 if dim is None else _SLICE_MARGIN_DB))
    return min(found, key=lambda each: each.db + each.margin_db)


def _ways_to_centre(x: torch.Tensor) -> Iterator[tuple[int | None, list[int]]]:
    if x.numel() >= _FEWEST_IN_A_CALL:
        yield None, list(range(x.dim()))
    for dim, size in enumerate(x.shape):
        if size > 1 and x.numel() >= size * _FEWEST_IN_A_SLICE:
            yield dim, [other for other in range(x.dim()) if other != dim]
