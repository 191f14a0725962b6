"""The default verdict's floors. `docs/accuracy.md` gives the reasoning behind each number."""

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
# HTP takes a GELU or a sigmoid that is fused into a linear from a coarser table: 40 to 48 dB, where it is 64 dB alone.
_FUSED_CURVE_DB = 37.0
# A quantized softmax of a few values scatters around the common floor: 34 to 38 dB at 8 bits, 49 to 53 at 16.
_SOFTMAX_DB = {8: 31.0, 16: 45.0}
# A thousandth of the noise of 2-bit weights changes nothing.
_TWO_BIT_DB = 35.0
FP16_LARGEST, FP16_SMALLEST = 65504, 2.0**-14
FP16_OP_DB = _BACKEND_DB[None]
FP16_HARMED_DB = _LOWEST_BACKEND_DB[None]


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
class Explained:
    """The error in an output that its ops account for: its RMS, its largest value, and the RMS of a changed scale."""

    rms: float
    spike: float
    scaling: float

    def covers(self, difference: Difference) -> bool:
        by_chance = 2 * self.rms / math.sqrt(difference.want.size)
        scaling = max(_MAX_GAIN_ERROR * difference.rms, self.scaling, by_chance)
        quiet = difference.rms_error <= self.rms and difference.max_error <= self.spike
        return quiet and abs(difference.gain - 1) * difference.rms <= scaling


def op_rule(
    bits: int | None,
    weight_bits: int | None = None,
    *,
    parts: int = 1,
    blockwise: bool = False,
    fused_curve: bool = False,
    softmax: bool = False,
) -> Rounding:
    """For one op, wherever it stands. `parts` counts the ops that the quantizer made of it, each of which rounds."""
    rule = Tolerances(bits, weight_bits, parts, blockwise).backend_rule(None)
    lower = [_FUSED_CURVE_DB] * (fused_curve and bits is None) + [_TWO_BIT_DB] * (weight_bits == 2)
    lower += [_SOFTMAX_DB[8 if bits <= 8 else 16]] if softmax and bits else []
    return Rounding(rule.steps, min([rule.db, *lower]))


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

    def soundness_rule(self) -> Sqnr:
        """For the target against float, when every op is right and only their rounding adds up."""
        if self.activation_bits is None and self.weight_bits is None:
            return Sqnr(FP16_HARMED_DB)
        return Sqnr(min(FP16_HARMED_DB, self.quantization_rule().db - 3))

    def part_rule(self) -> Sqnr:
        """For one part of a concatenation against float. A part's figure scatters around the whole's."""
        return Sqnr(max(3, self.quantization_rule().db - 3))

    def of_one_op(self) -> Tolerances:
        """For the outputs of a graph whose ops were measured, so that no floor needs to guess at their errors."""
        return Tolerances(self.activation_bits, self.weight_bits, 1)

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
