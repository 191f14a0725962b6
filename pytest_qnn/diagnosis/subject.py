"""A failed verification, with the means to repeat parts of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.accuracy.ops import Reader
from pytest_qnn.accuracy.trace import Tap
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.quantize import Quantized

Figures = dict[Tap, tuple[float | None, float | None]]  # SQNR so far, and of the op alone


@dataclass(frozen=True)
class Subject:
    quantized: Quantized
    verdict: Verdict
    outputs: Sequence[Tensors]
    run: Callable[[GraphModule, float], list[Tensors]]  # lowers and runs another graph, before a deadline
    read: Reader | None  # if the verdict has not tried to check each op
    allow_inexact: Allowed


class Finding(NamedTuple):
    op: Node | None
    reason: str
    figures: Figures
    advice: str = ""
