"""How far one array is from another, in each of the measures that checks use."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
# Equal arrays have no finite SQNR, and neither has an all-zero reference; reports need numbers.
SQNR_LIMIT_DB = 200.0
# HTP has no infinity: at fp16, a value beyond this saturates.
FP16_LARGEST = 65504
MASK = -1e8  # nobody computes with a value below this; it stands for minus infinity
_ENOUGH_FOR_A_SPREAD = 16  # values


def with_masks_restored(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """`got`, with a mask's own value wherever the target rightly saturates on it."""
    return want.where((want <= MASK) & (got <= -FP16_LARGEST), got) if want.is_floating_point() else got


def as_array(values: Any) -> Array:
    return np.asarray(values.detach().double().numpy() if hasattr(values, "detach") else values, dtype=np.float64)


def pool(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def sqnr_db(got: torch.Tensor, want: torch.Tensor) -> float:
    """The SQNR alone, over the finite part of `want`. It is several times as fast as a Difference."""
    if got.shape != want.shape:
        return -SQNR_LIMIT_DB
    error = got.double() - want.double()
    want = want.double()
    if not math.isfinite(signal := float(want.norm())):
        error = error[want.isfinite()]
        signal = float(want[want.isfinite()].norm())
    return _decibels(signal**2, float(error.norm()) ** 2)


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return SQNR_LIMIT_DB
    if signal == 0 or not math.isfinite(noise):
        return -SQNR_LIMIT_DB
    return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, 10 * (math.log10(signal) - math.log10(noise))))


class Difference:
    """`got` against `want`. A NaN or an infinity is right only where the reference has the same one."""

    def __init__(self, got: Any, want: Any, step: float | None = None, *, beside: Difference | None = None) -> None:
        """`beside` holds all calls. The signal is then taken to be no weaker than it is there."""
        got = as_array(got)
        want = as_array(want)
        finite = np.isfinite(got) & np.isfinite(want)
        self.step = step
        self.got: Array = np.where(finite, got, 0.0)
        self.want: Array = np.where(np.isfinite(want), want, 0.0)
        same = (got == want) | (np.isnan(got) & np.isnan(want))
        self.error: Array = np.where(finite, np.abs(self.got - self.want), np.where(same, 0.0, np.inf))
        self.max_error = float(self.error.max())
        self.peak = float(np.abs(self.want).max())
        self._signal = float(np.square(self.want).sum())
        self._noise = float(np.square(self.error).sum())
        self._offset = 0.0  # the part of the signal that does not count
        if beside:
            self.peak = beside.peak
            self._signal = max(self._signal, beside.rms**2 * want.size)

    def without_a_large_offset(self) -> Difference:
        """The same, with a common offset counting as signal only up to three times the values' spread."""
        spread = float(self.want.var()) * self.want.size
        if self.want.size < _ENOUGH_FOR_A_SPREAD or not 0 < 10 * spread < self._signal:
            return self
        other = copy.copy(self)
        other._offset = self._signal - 10 * spread
        return other

    @property
    def sqnr_db(self) -> float:
        return _decibels(self._signal - self._offset, self._noise)

    @property
    def rms(self) -> float:
        return math.sqrt(self._signal / self.want.size)

    @property
    def rms_error(self) -> float:
        return math.sqrt(self._noise / self.want.size)

    @property
    def steps(self) -> float | None:
        """Rounded, so that float error does not turn 2 steps into 2.0000001."""
        return round(self.max_error / self.step, 2) if self.step else None

    @property
    def gain(self) -> float:
        """The factor by which `got` scales `want`, by least squares."""
        return 1 + float(((self.got - self.want) * self.want).sum()) / self._signal if self._signal else 1.0

    @property
    def cosine(self) -> float:
        if self.max_error == 0:
            return 1.0
        norms = math.sqrt(self._signal) * math.sqrt(float(np.square(self.got).sum()))
        return float((self.got * self.want).sum()) / norms if norms and math.isfinite(self.max_error) else 0.0

    def above_noise(self, sqnr_db: float) -> Mask:
        """The elements whose error exceeds the RMS error that `sqnr_db` allows."""
        return self.error > self.rms * 10 ** (-sqnr_db / 20)
