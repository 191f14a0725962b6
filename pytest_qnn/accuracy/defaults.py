"""The default verdict's two rules. `docs/accuracy.md` gives the reasoning behind each number."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_qnn.accuracy.checks import Check, Sqnr, Steps
from pytest_qnn.accuracy.difference import Difference, Mask

# By activation bits; None is fp16.
_STEPS = {8: 2, 16: 64, None: 0}
_BACKEND_DB = {8: 35.0, 16: 50.0, None: 50.0}
_LOWEST_BACKEND_DB = {8: 20.0, 16: 25.0, None: 25.0}
_ACTIVATION_DB = {8: 20.0, 16: 30.0, None: 50.0}
_WEIGHT_DB = {2: 5.0, 4: 12.0, 8: 25.0, 16: 30.0}
# Lowering rounds each block's scale to 4 bits, which the fake-quantized module does not: 35 to 40 dB.
_BLOCKWISE_DB = 30.0
_MAX_GAIN_ERROR = 0.05
_MAX_SPIKE = 0.3


@dataclass(frozen=True, repr=False)
class Rounding(Check):
    """No more than rounding explains: a few steps, or little noise and no spike; and never a changed scale."""

    steps: float
    db: float

    def passes(self, difference: Difference) -> bool:
        steps = difference.steps
        if steps is not None and steps <= min(1, self.steps):
            return True
        near = steps is not None and steps <= self.steps
        faint = difference.sqnr_db >= self.db and difference.max_error <= self._spike * difference.peak
        return (near or faint) and abs(difference.gain - 1) <= _MAX_GAIN_ERROR

    def offenders(self, difference: Difference) -> Mask:
        beyond = difference.above_noise(self.db)
        if difference.step and (far := beyond & Steps(self.steps).offenders(difference)).any():
            return far
        return beyond

    def fitted(self, difference: Difference) -> Check | None:
        return Steps(0, against=self.against).fitted(difference) or Sqnr(0, against=self.against).fitted(difference)

    def __repr__(self) -> str:
        noise = f"{self.db:.0f} dB with no error above {self._spike:.1%} of the peak"
        return (f"{self.steps:g} steps, or " if self.steps else "") + f"{noise}; scale within {_MAX_GAIN_ERROR:.0%}"

    @property
    def _spike(self) -> float:
        return min(_MAX_SPIKE, 3 * math.pow(10, -self.db / 20))


@dataclass(frozen=True)
class Tolerances:
    """What the defaults depend on: the narrowest activations and weights, and the number of ops."""

    activation_bits: int | None
    weight_bits: int | None
    depth: int
    blockwise: bool = False

    def backend_rule(self, quantization_db: float | None) -> Rounding:
        """For the target against the fake-quantized module, or against float if nothing is quantized."""
        base = _BACKEND_DB[self._activations]
        floor = max(base - self._accumulated_db, _LOWEST_BACKEND_DB[self._activations])
        if self._activations == 8 and quantization_db is not None:
            # Depth excuses only as much noise as the fake-quantized module itself shows.
            floor = max(floor, min(base, quantization_db - 6))
        if self.blockwise:
            floor = min(floor, _BLOCKWISE_DB)
        if quantization_db is not None:
            # A thousandth of the quantizer's own noise changes nothing; this matters only for 2-bit weights.
            floor = min(floor, max(quantization_db, 0) + 30)
        return Rounding(_STEPS[self._activations], floor, against="float" if quantization_db is None else "quantized")

    def quantization_rule(self) -> Sqnr:
        """For the fake-quantized module against float."""
        weights = next((db for bits, db in _WEIGHT_DB.items() if (self.weight_bits or 32) <= bits), math.inf)
        floor = min(_ACTIVATION_DB[self._activations], weights) - min(10.0, self._accumulated_db / 2)
        return Sqnr(max(3, round(floor)))

    def float_rule(self) -> Rounding:
        """For the target against float, when there is no fake-quantized module."""
        if self.activation_bits is None and self.weight_bits is None:
            return self.backend_rule(None)
        return Rounding(0, self.quantization_rule().db)

    @property
    def _activations(self) -> int | None:
        return self.activation_bits and (8 if self.activation_bits <= 8 else 16)

    @property
    def _accumulated_db(self) -> float:
        """Independent rounding errors add up in power."""
        return 10 * math.log10(max(1, self.depth))
