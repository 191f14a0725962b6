"""The one question about what quantization loses: does each channel or slice of a tensor survive?"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from pytest_qnn.accuracy.difference import MASK

# A slice is lost if its error is half its size, while the rest of its tensor is this much more exact.
LOST_DB = 6
STANDS_OUT_DB = 20
# A slice is dead if it is below this, or below this share of a tensor that is itself small.
DEAD = 1e-3
# A variation of this size matters whatever stands beside it: a score beside pixels, or on top of an offset.
_MATTERS = 0.02
# A constant below this share of the peak is lost even at 16 bits, and harms nothing: a class token of 1e-6.
_NEGLIGIBLE_CONSTANT = 1e-4
# Fewer values can all lie near zero by chance: of twelve healthy one-logit heads, one does on 3 inputs of 25.
_FEWEST_VALUES = 4
Calls = Sequence[torch.Tensor]  # one tensor, in each of several calls


@dataclass(frozen=True)
class Axis:
    """A way to cut a tensor into slices: along a dim, or by the labels of a concatenation's parts."""

    dim: int = 0
    labels: Calls = ()
    numbers: torch.Tensor | None = None  # the different labels, in order

    def sums(self, call: int, values: torch.Tensor) -> torch.Tensor:
        if self.numbers is None:
            others = [dim for dim in range(values.dim()) if dim != self.dim]
            return values.sum(others) if others else values
        return self._slices(call).flatten().bincount(values.flatten(), len(self.numbers))

    def spread_over(self, call: int, chosen: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        """A mask of the elements of the chosen slices."""
        if self.numbers is None:
            return chosen.view(-1, *[1] * (like.dim() - 1 - self.dim)).expand(like.shape)
        return chosen[self._slices(call)]

    def _slices(self, call: int) -> torch.Tensor:
        assert self.numbers is not None
        return torch.searchsorted(self.numbers, self.labels[call].contiguous())


@dataclass(frozen=True)
class Lost:
    axis: Axis
    slices: torch.Tensor  # for each one, whether it is lost
    db: float  # their SQNR: of their variation, or else of their values
    in_variation: bool


class _Moments:
    """For each slice, over all calls: its number of values, their mean square, and their variance."""

    def __init__(self, axis: Axis, calls: Calls) -> None:
        self._axis = axis
        self._calls = calls
        self.count = self._total(torch.ones_like)
        self.power = self._total(torch.square) / self.count
        self.variance = (self.power - (self._total(lambda x: x) / self.count).square()).clamp(min=0)

    @functools.cached_property
    def active(self) -> torch.Tensor:
        return self._total(lambda x: (x != 0).double()) / self.count

    def _total(self, of: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return torch.stack([self._axis.sums(call, of(x.double())) for call, x in enumerate(self._calls)]).sum(0)


def lost_slices(
    got: Calls,
    want: Calls,
    step: float | None,
    *,
    labels: Calls = (),
    part_db: float = LOST_DB,
    unsquashed: Callable[[], Calls] | None = None,
) -> Iterator[Lost]:
    """`unsquashed` gives the tensor without its last activations, which tells faint slices from dead ones."""
    errors = [(x - exact).nan_to_num(0, 0, 0) for x, exact in zip(got, want, strict=True)]
    want = [exact.where(exact > MASK, 0).nan_to_num(0, 0, 0) for exact in want]
    peak = _peak(want)
    dead = DEAD * min(1, peak)
    for axis in _axes(want, labels) if peak and _peak(errors) else ():
        signal = _Moments(axis, want)
        error = _Moments(axis, errors)

        # Its variation is lost: it is under one step, or far smaller than the other slices', and not by saturation.
        enough = signal.count >= _FEWEST_VALUES + 2 * math.log10(len(signal.count))
        alive = enough & (signal.variance >= dead**2) & (signal.active > 0.25)
        flat = alive & (_db(signal.variance, error.variance) < LOST_DB)
        lost = flat & (signal.variance >= _MATTERS**2) & (signal.variance < (step or 0) ** 2)
        if unsquashed and flat.any() and _db(*_rest(flat, signal.variance, error.variance)) >= LOST_DB + STANDS_OUT_DB:
            opened = unsquashed()
            would_be = _Moments(axis, opened).variance * (peak / (_peak(opened) or 1)) ** 2
            lost |= flat & (_db(would_be, error.variance) < LOST_DB + STANDS_OUT_DB / 2)
        if lost.any():
            yield Lost(axis, lost, float(_db(*_rest(~lost, signal.variance, error.variance))), in_variation=True)

        # Its values are wrong: it is a part of a concatenation, or its error is far beyond the other slices'.
        db = _db(signal.power, error.power)
        wrong = db < (LOST_DB if axis.numbers is None else part_db)
        rest, noise = _rest(wrong, signal.power, error.power)
        lost = wrong & ~wrong.all() & (_db(rest, noise) >= db.clamp(min=0) + STANDS_OUT_DB)
        if axis.numbers is None:
            noise = torch.where(signal.count < _FEWEST_VALUES, error.power.where(~wrong, 0).max(), noise)
            lost &= (_db(error.power, noise) >= STANDS_OUT_DB) & (error.power > max(dead, 2 * (step or 0)) ** 2)
        else:
            matters = signal.power > (axis.numbers < 0) * (_NEGLIGIBLE_CONSTANT * peak) ** 2
            lost &= matters & (signal.count >= _FEWEST_VALUES) & (signal.active > 0.25)
        if lost.any():
            yield Lost(axis, lost, float(_db(*_rest(~lost, signal.power, error.power))), in_variation=False)


def _axes(calls: Calls, labels: Calls) -> Iterator[Axis]:
    for dim, size in enumerate(calls[0].shape):
        if size > 1 and all(x.shape[dim] == size for x in calls):
            yield Axis(dim)
    if labels and len(numbers := torch.cat([each.unique() for each in labels]).unique()) > 1:
        yield Axis(labels=labels, numbers=numbers)


def _rest(chosen: torch.Tensor, signal: torch.Tensor, error: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The means over the slices that are not chosen."""
    return signal[~chosen].mean(), error[~chosen].mean()


def _db(signal: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    return 10 * (signal / noise).log10()


def _peak(calls: Calls) -> float:
    return max(float(x.abs().max()) for x in calls)
