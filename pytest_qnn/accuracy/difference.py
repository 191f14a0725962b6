"""How far one array is from another, in each of the measures that checks use."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
# Equal arrays have no finite SQNR, and neither has an all-zero reference; reports need numbers.
SQNR_LIMIT_DB = 200.0


def as_array(values: Any) -> Array:
    return np.asarray(values.detach().double().numpy() if hasattr(values, "detach") else values, dtype=np.float64)


class Difference:
    """`got` against `want`. A NaN or an infinity is right only where the reference has the same one."""

    def __init__(self, got: Any, want: Any, step: float | None = None) -> None:
        got, want = as_array(got), as_array(want)
        finite = np.isfinite(got) & np.isfinite(want)
        self.step = step
        self.got: Array = np.where(finite, got, 0.0)
        self.want: Array = np.where(np.isfinite(want), want, 0.0)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        self.error: Array = np.where(finite, np.abs(self.got - self.want), np.where(same, 0.0, np.inf))
        self.max_error = float(self.error.max())
        self.peak = float(np.abs(self.want).max())
        self._signal = float(np.square(self.want).sum())

    @property
    def sqnr_db(self) -> float:
        noise = float(np.square(self.error).sum())
        if noise == 0:
            return SQNR_LIMIT_DB
        if self._signal == 0 or math.isinf(noise):
            return -SQNR_LIMIT_DB
        return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, 10 * (math.log10(self._signal) - math.log10(noise))))

    @property
    def steps(self) -> float | None:
        """Rounded, so that float error does not turn 2 steps into 2.0000001."""
        return round(self.max_error / self.step, 2) if self.step else None

    @property
    def gain(self) -> float:
        """The factor by which `got` scales `want`, by least squares."""
        return float((self.got * self.want).sum()) / self._signal if self._signal else 1.0

    @property
    def cosine(self) -> float:
        if self.max_error == 0:
            return 1.0
        norms = math.sqrt(self._signal) * math.sqrt(float(np.square(self.got).sum()))
        return float((self.got * self.want).sum()) / norms if norms and math.isfinite(self.max_error) else 0.0

    def above_noise(self, sqnr_db: float) -> Mask:
        """The elements whose error exceeds the RMS error that `sqnr_db` allows."""
        return self.error > math.sqrt(self._signal / self.want.size) * 10 ** (-sqnr_db / 20)
