"""A failed verification, with the means to repeat parts of it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import GraphModule

from pytest_qnn.accuracy.explain import Verdict
from pytest_qnn.accuracy.trace import Tap
from pytest_qnn.accuracy.verdict import Expectation
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.quantize import Quantized


@dataclass(frozen=True)
class Subject:
    quantized: Quantized
    expectation: Expectation
    verdict: Verdict
    run: Callable[[GraphModule, float], list[Tensors]]  # lowers and runs another graph, before a deadline


class Finding(NamedTuple):
    tap: Tap | None
    reason: str
    figures: dict[Tap, tuple[float, float | None]]  # SQNR so far, and of the op alone
    advice: str = ""
