"""How far one array is from another, in each of the measures that checks use."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]
Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]  # each call's result, beside its reference
# Equal arrays have no finite SQNR, and neither has an all-zero reference; reports need numbers.
SQNR_LIMIT_DB = 200.0
# HTP has no infinity: at fp16, a value beyond this saturates.
FP16_LARGEST = 65504
MASK = -1e8  # nobody computes with a value below this; it stands for minus infinity
_ENOUGH_FOR_A_SPREAD = 16  # values
_CONSTANT = 1e-12  # a spread below this share of the signal is only the rounding of the sums
_CHUNK = 1 << 18  # values


def with_masks_restored(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    """`got`, with a mask's own value wherever the target rightly saturates on it."""
    return want.where((want <= MASK) & (got <= -FP16_LARGEST), got) if want.is_floating_point() else got


def as_array(values: torch.Tensor) -> Array:
    return values.detach().double().numpy()


def sqnr_db(got: torch.Tensor, want: torch.Tensor) -> float:
    """The SQNR alone, over the finite part of `want`. It is several times as fast as a Difference."""
    if got.shape != want.shape:
        return -SQNR_LIMIT_DB
    signal = noise = 0.0
    for result, reference in _chunks(got, want):
        error = result - reference
        if not reference.isfinite().all():
            error = error[reference.isfinite()]
            reference = reference[reference.isfinite()]
        signal += float(reference @ reference)
        noise += float(error @ error)
    return _decibels(signal, noise)


def _chunks(got: torch.Tensor, want: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Both in float64, a part at a time."""
    for result, reference in zip(*(x.detach().reshape(-1).split(_CHUNK) for x in (got, want)), strict=True):
        yield result.double(), reference.double()


def _compared(got: Array, want: Array) -> tuple[Array, Array, Array]:
    """Both with zeros for what is not finite, and each element's error."""
    with np.errstate(invalid="ignore"):
        error = np.abs(got - want)
    if np.isfinite(error).all():
        return got, want, error
    finite = np.isfinite(got) & np.isfinite(want)
    same = (got == want) | (np.isnan(got) & np.isnan(want))
    error = np.where(finite, error, np.where(same, 0.0, np.inf))
    return np.where(finite, got, 0.0), np.where(np.isfinite(want), want, 0.0), error


def _decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return SQNR_LIMIT_DB
    if signal == 0 or not math.isfinite(noise):
        return -SQNR_LIMIT_DB
    return max(-SQNR_LIMIT_DB, min(SQNR_LIMIT_DB, 10 * (math.log10(signal) - math.log10(noise))))


class Difference:
    """`got` against `want`. A NaN or an infinity is right only where the reference has the same one."""

    def __init__(self, got: torch.Tensor, want: torch.Tensor, step: float | None = None) -> None:
        self._add_up([(got, want)], step)

    @classmethod
    def pooled(cls, pairs: Pairs, step: float | None = None, *, beside: Difference | None = None) -> Difference:
        """The difference over several calls, of which it keeps only running sums.

        `beside` is the difference over all calls. The signal is then taken to be no weaker than it is there.
        """
        self = cls.__new__(cls)
        self._add_up(pairs, step)
        if beside:
            self.peak = beside.peak
            self._signal = max(self._signal, beside.rms**2 * self.size)
        return self

    def _add_up(self, pairs: Pairs, step: float | None) -> None:
        self._pairs = pairs
        self.step = step
        self.size = self.differing = 0
        self.max_error = self.peak = 0.0
        self._signal = self._noise = self._power = self._product = self._sum = 0.0
        self._offset = 0.0  # the part of the signal that does not count
        for chunk in (chunk for pair in pairs for chunk in _chunks(*pair)):
            got, want, error = _compared(*(x.numpy() for x in chunk))
            self.size += want.size
            self.differing += int(np.count_nonzero(error))
            self.max_error = max(self.max_error, float(error.max(initial=0)))
            self.peak = max(self.peak, float(np.abs(want).max(initial=0)))
            self._signal += float(np.square(want).sum())
            self._noise += float(np.square(error).sum())
            self._power += float(np.square(got).sum())
            self._product += float(((got - want) * want).sum())
            self._sum += float(want.sum())

    def elements(self) -> tuple[Array, Array]:
        """The reference and the error of each element, in the first call."""
        _, want, error = _compared(*map(as_array, self._pairs[0]))
        return want, error

    @property
    def error(self) -> Array:
        return self.elements()[1]

    def without_a_large_offset(self) -> Difference:
        """The same, with a common offset counting as signal only up to three times the values' spread."""
        spread = self._signal - self._sum**2 / self.size
        if self.size < _ENOUGH_FOR_A_SPREAD or not _CONSTANT * self._signal < spread < self._signal / 10:
            return self
        other = copy.copy(self)
        other._offset = self._signal - 10 * spread
        return other

    @property
    def sqnr_db(self) -> float:
        return _decibels(self._signal - self._offset, self._noise)

    @property
    def rms(self) -> float:
        return math.sqrt(self._signal / self.size)

    @property
    def rms_error(self) -> float:
        return math.sqrt(self._noise / self.size)

    @property
    def steps(self) -> float | None:
        """Rounded, so that float error does not turn 2 steps into 2.0000001."""
        return round(self.max_error / self.step, 2) if self.step else None

    @property
    def gain(self) -> float:
        """The factor by which `got` scales `want`, by least squares."""
        return 1 + self._product / self._signal if self._signal else 1.0

    @property
    def cosine(self) -> float:
        if self.max_error == 0:
            return 1.0
        norms = math.sqrt(self._signal * self._power)
        return (self._product + self._signal) / norms if norms and math.isfinite(self.max_error) else 0.0

    def above_noise(self, sqnr_db: float) -> Mask:
        """The elements whose error exceeds the RMS error that `sqnr_db` allows."""
        return self.error > self.rms * 10 ** (-sqnr_db / 20)
