"""The explicit checks that `check=` takes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from pytest_qnn.accuracy.difference import SQNR_LIMIT_DB, Difference, Mask
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.errors import InputError

Reference = Literal["float", "quantized"]


@dataclass(frozen=True, repr=False)
class Check:
    """`against` names the reference, "float" or "quantized". `reason` says why the default does not do."""

    _: KW_ONLY
    against: Reference = "float"
    reason: str = ""

    def __post_init__(self) -> None:
        if self.against not in ("float", "quantized"):
            raise InputError(f"against must be 'float' or 'quantized', not {self.against!r}.")
        for name, limit in self._limits().items():
            if not isinstance(limit, int | float) or not math.isfinite(limit) or limit < 0:
                raise InputError(f"{type(self).__name__}'s {name} must be a number of at least 0, not {limit!r}.")

    def passes(self, difference: Difference) -> bool:
        return not self.offenders(difference).any()

    def offenders(self, difference: Difference) -> Mask:
        raise NotImplementedError

    def __repr__(self) -> str:
        limits = self._limits()
        parts = [f"{value:.12g}" if len(limits) == 1 else f"{name}={value:.12g}" for name, value in limits.items()]
        if self.against != type(self).against:
            parts.append(f"against={self.against!r}")
        return f"{type(self).__name__}({', '.join(parts)})"

    def _limits(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in dataclasses.fields(self) if not item.kw_only}


@dataclass(frozen=True, repr=False)
class Steps(Check):
    """Every element within `count` quantization steps of the fake-quantized module's."""

    count: float
    _: KW_ONLY
    against: Reference = "quantized"

    def offenders(self, difference: Difference) -> Mask:
        if difference.step is None:
            raise InputError(f"{self!r} needs a quantized output, and this one is float. Use Sqnr or Close.")
        return difference.error > (self.count + 0.005) * difference.step


@dataclass(frozen=True, repr=False)
class Sqnr(Check):
    """A signal-to-noise ratio of at least `db` decibels."""

    db: float

    def passes(self, difference: Difference) -> bool:
        return difference.sqnr_db >= min(self.db, SQNR_LIMIT_DB)

    def offenders(self, difference: Difference) -> Mask:
        return difference.above_noise(self.db)


@dataclass(frozen=True, repr=False)
class Cosine(Check):
    """A cosine similarity of at least `minimum`. It is blind to scale, so pair it with another check."""

    minimum: float

    def passes(self, difference: Difference) -> bool:
        return difference.cosine >= self.minimum - 1e-12

    def offenders(self, difference: Difference) -> Mask:
        return difference.above_noise(-10 * math.log10(max(1 - self.minimum**2, 1e-20)))


@dataclass(frozen=True, repr=False)
class Close(Check):
    """Every element within `atol + rtol * abs(reference)`."""

    rtol: float = 0.0
    atol: float = 0.0

    def offenders(self, difference: Difference) -> Mask:
        want, error = difference.elements()
        return error > self.atol + self.rtol * np.abs(want)


def describe_checks(checks: Iterable[Check | TaskCheck]) -> str | None:
    return "; ".join(f"{check!r}: {check.reason}" if check.reason else repr(check) for check in checks) or None


def as_checks(check: Any) -> tuple[Check | TaskCheck, ...]:
    checks = () if check is None else tuple(check) if isinstance(check, Iterable) else (check,)
    if not all(isinstance(item, Check | TaskCheck) for item in checks):
        raise InputError(
            f"check must be a Steps, Sqnr, Cosine, Close, Agreement, Metric or Perplexity, or a list of them, not "
            f"{check!r}."
        )
    return checks
