"""Every floor of the default verdict, with the measurement behind it. `docs/accuracy.md` shows this table."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from pytest_qnn.accuracy.checks import Check, Sqnr, Steps
from pytest_qnn.accuracy.difference import Difference, Mask

FP16_SMALLEST = 2.0**-14
FP16_ROUNDING = 2.0**-11


class Floor(NamedTuple):
    limit: float
    unit: str
    applies_to: str
    measured: str


# One op, given its own inputs.
OP_8 = Floor(35, "dB", "an op at 8 bits", "right ops reach 35.5 dB, and the mildest real fault 25")
OP_16 = Floor(50, "dB", "an op at 16 bits or fp16", "right ops reach 53 dB, and the mildest real fault 31")
STEPS_8 = Floor(2, "steps", "each element at 8 bits, in place of the dB", "a step for each of two roundings")
STEPS_16 = Floor(64, "steps", "each element at 16 bits, in place of the dB", "a right GELU is off by 19")
BLOCKS_DB = 30  # for block weights whose scales lowering has yet to round

# The outputs, against float.
ACTIVATIONS_8 = Floor(20, "dB", "outputs with 8-bit activations", "one linear leaves 38 dB")
ACTIVATIONS_16 = Floor(30, "dB", "outputs with 16-bit activations or weights", "one linear leaves 88 dB")
WEIGHTS_8 = Floor(25, "dB", "outputs with 8-bit weights", "one linear leaves 49 dB")
WEIGHTS_4 = Floor(12, "dB", "outputs with 4-bit weights", "one linear leaves 23 dB")
WEIGHTS_2 = Floor(5, "dB", "outputs with 2-bit weights", "one linear leaves 9.5 dB")
ADDED_UP = Floor(25, "dB", "outputs whose error the ops explain", "ResNet-50 at fp16 reaches 58 dB")

TABLE = [floor for floor in list(globals().values()) if isinstance(floor, Floor)]

MAX_GAIN_ERROR = 0.05
_MAX_SPIKE = 0.3
_WEIGHTS = {2: WEIGHTS_2, 4: WEIGHTS_4, 8: WEIGHTS_8, 16: ACTIVATIONS_16}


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
        return (near or faint) and abs(difference.gain - 1) <= MAX_GAIN_ERROR

    def offenders(self, difference: Difference) -> Mask:
        beyond = difference.above_noise(self.db)
        if difference.step and (far := beyond & Steps(self.steps).offenders(difference)).any():
            return far
        return beyond

    def __repr__(self) -> str:
        noise = f"{self.db:.0f} dB with no error above {self._spike:.1%} of the peak"
        return (f"{self.steps:g} steps, or " if self.steps else "") + f"{noise}; scale within {MAX_GAIN_ERROR:.0%}"

    @property
    def _spike(self) -> float:
        return min(_MAX_SPIKE, 3 * math.pow(10, -self.db / 20))


def op_rule(bits: int | None) -> Rounding:
    """The rule for one op whose result has these bits, or is fp16. `tolerated.py` has the exceptions."""
    if bits is None:
        return Rounding(0, OP_16.limit)
    return Rounding(STEPS_8.limit, OP_8.limit) if bits <= 8 else Rounding(STEPS_16.limit, OP_16.limit)


@dataclass(frozen=True)
class Tolerances:
    """What the outputs' floors depend on: the narrowest activations and weights, and the number of ops."""

    activation_bits: int | None
    weight_bits: int | None
    depth: int
    blockwise: bool = False

    @property
    def quantized(self) -> bool:
        return bool(self.activation_bits or self.weight_bits)

    def backend_rule(self, quantization_db: float | None) -> Rounding:
        """For the target against the fake-quantized module, or against float if nothing is quantized."""
        base = op_rule(self.activation_bits)
        floor = max(base.db - added_db(self.depth), (ACTIVATIONS_8 if self._eight_bits else ADDED_UP).limit)
        if self._eight_bits and quantization_db is not None:
            # Depth excuses only as much noise as the fake-quantized module itself shows.
            floor = max(floor, min(base.db, quantization_db - 6))
        if self.blockwise:
            floor = min(floor, BLOCKS_DB)
        if quantization_db is not None:
            # A thousandth of the quantizer's own noise changes nothing; this matters only for 2-bit weights.
            floor = min(floor, max(quantization_db, 0) + 30)
        return Rounding(base.steps, floor, against="float" if quantization_db is None else "quantized")

    def quantization_rule(self) -> Sqnr:
        """For the fake-quantized module against float, however many ops it has."""
        activations = ACTIVATIONS_8 if self._eight_bits else ACTIVATIONS_16 if self.activation_bits else OP_16
        weights = [floor.limit for bits, floor in _WEIGHTS.items() if (self.weight_bits or 32) <= bits]
        return Sqnr(min([activations.limit, *weights]))

    def soundness_rule(self) -> Sqnr:
        """For the target against float, when every op is right and only their rounding adds up."""
        return Sqnr(min(ADDED_UP.limit, self.quantization_rule().db - 3))

    @property
    def output_floor_db(self) -> float:
        """What a right program must keep of float's outputs."""
        return self.quantization_rule().db if self.quantized else self.soundness_rule().db

    def of_one_op(self) -> Tolerances:
        """For the outputs of a graph whose ops were measured, so that no floor needs to guess at their errors."""
        return Tolerances(self.activation_bits, self.weight_bits, 1)

    def float_rule(self) -> Rounding:
        """For the target against float, when there is no fake-quantized module."""
        return Rounding(0, self.quantization_rule().db) if self.quantized else self.backend_rule(None)

    @property
    def _eight_bits(self) -> bool:
        return self.activation_bits is not None and self.activation_bits <= 8


def added_db(roundings: int) -> float:
    """The noise of this many independent roundings over that of one. They add up in power."""
    return 10 * math.log10(max(1, roundings))
