"""What a test of a graph costs on this machine, from its ops, weights and arithmetic."""

from __future__ import annotations

import functools
import math
import time
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.segments import LIMIT
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.precision import Precision
from pytest_qnn.util.names import byte_size

# Fitted to `python -m benchmarks.pretrained`, on a machine where the loop in `_slowness` takes this long.
_LOOP_SECONDS = 0.0085
_SECONDS_TO_START = 0.3
_SECONDS_TO_EXPORT_AN_OP = 0.01
_SECONDS_TO_QUANTIZE_AN_OP = 0.015
_SECONDS_TO_SIMULATE_A_PRODUCT = 2e-11
_SECONDS_TO_SIMULATE_A_VALUE = 4e-9
_SECONDS_TO_LOWER_AN_OP = 0.035
_SECONDS_TO_LOWER_A_WEIGHT = 1.2e-7
_SECONDS_FOR_A_PRODUCT = {8: 5e-10, 16: 9e-10, None: 6e-10}  # one multiply-add on the emulator, by activation bits
_SECONDS_FOR_A_VALUE = {8: 1e-7, 16: 1e-7, None: 3e-7}
_SECONDS_FOR_A_CURVE_IN_FP16 = 1e-5
_RUNS_TO_JUDGE = 10  # judging the ops takes as long as so many runs of the fake-quantized module
_BYTES_TO_START = 800 << 20
_BYTES_FOR_A_WEIGHT = 20
_BYTES_FOR_A_VALUE = 80  # of the largest tensor


@dataclass(frozen=True)
class Estimate:
    """What a test with one call would cost here, on the emulator and with an empty cache."""

    cpu_seconds: float
    memory_bytes: int

    def __str__(self) -> str:
        memory = byte_size(self.memory_bytes)
        return f"a test with one call would take about {self.cpu_seconds:.0f} CPU seconds and {memory}"


class Workload(NamedTuple):
    ops: int
    weights: int
    products: int  # multiply-adds in one call
    values: int  # of all the ops' results
    curved: int  # the values among those that a GELU or the like gives
    largest: int  # values in one tensor

    @classmethod
    def of(cls, graph: GraphModule) -> Workload:
        ops = queries.varying_ops(graph)
        sizes = [_values_in(op) for op in ops if not (queries.is_reshape(op) or op in Kind.TRANSPOSE)]
        weights = sum(tensor.numel() for tensor in (*graph.parameters(), *graph.buffers()))
        curved = sum(_values_in(op) for op in ops if op in Kind.CURVE)
        return cls(len(ops), weights, sum(map(_products_in, ops)), sum(sizes), curved, max(sizes, default=0))

    @property
    def rewriting_seconds(self) -> float:
        """Work-arounds take a few rounds, each with an export and a run."""
        return 3 * (_slowness() * self.ops * _SECONDS_TO_EXPORT_AN_OP + self.simulating_seconds(1))

    def quantizing_seconds(self, batches: int) -> float:
        return _slowness() * self.ops * _SECONDS_TO_QUANTIZE_AN_OP + self.simulating_seconds(batches)

    def simulating_seconds(self, calls: int) -> float:
        """Of the fake-quantized module in PyTorch."""
        one = (
            self.products * _SECONDS_TO_SIMULATE_A_PRODUCT + (self.values + self.weights) * _SECONDS_TO_SIMULATE_A_VALUE
        )
        return _slowness() * one * calls

    @property
    def lowering_seconds(self) -> float:
        return _slowness() * (self.ops * _SECONDS_TO_LOWER_AN_OP + self.weights * _SECONDS_TO_LOWER_A_WEIGHT)

    def call_seconds(self, precision: Precision) -> float:
        """Of one call on the emulator."""
        bits = precision.activation_bits
        seconds = self.products * _SECONDS_FOR_A_PRODUCT[bits] + self.values * _SECONDS_FOR_A_VALUE[bits]
        return _slowness() * (seconds + (0 if bits else self.curved * _SECONDS_FOR_A_CURVE_IN_FP16))

    def checking_seconds(self, precision: Precision) -> float:
        """Of reading the ops' results in one call, and judging them."""
        return self.call_seconds(precision) + self.simulating_seconds(_RUNS_TO_JUDGE)

    def estimate(self, precision: Precision, *, checks_ops: bool) -> Estimate:
        """To check the ops, the graph is lowered and run a second time."""
        times = 2 if checks_ops and self.ops > 1 else 1
        preparing = _slowness() * (_SECONDS_TO_START + self.ops * _SECONDS_TO_EXPORT_AN_OP)
        preparing += self.quantizing_seconds(1) + self.simulating_seconds(_RUNS_TO_JUDGE)
        weights = self.weights + (times - 1) * min(self.weights, LIMIT.weights)
        return Estimate(
            preparing + times * (self.lowering_seconds + self.call_seconds(precision)),
            _BYTES_TO_START + weights * _BYTES_FOR_A_WEIGHT + self.largest * _BYTES_FOR_A_VALUE,
        )


def _shape_of(node: object) -> list[int]:
    """A dynamic size counts as it is in the example, and one that values decide as 1."""
    found = queries.values(queries.producer(node)) if isinstance(node, Node) else []
    return [size if isinstance(size, int) else size.node.hint or 1 for size in found[0].shape] if found else []


def _values_in(op: Node) -> int:
    """The size of an op's result; for attention, that of its scores."""
    shape = _shape_of(op)
    return math.prod([*shape[:-1], _shape_of(op.args[1])[-2]] if op in Kind.ATTENTION else shape)


def _products_in(op: Node) -> int:
    if op in Kind.ATTENTION:
        return 2 * _values_in(op) * _shape_of(op)[-1]
    if op in Kind.CONVOLUTION:
        return _values_in(op) * math.prod(_shape_of(op.args[1])[1:])
    if op in Kind.WEIGHTED:
        return _values_in(op) * math.prod(_shape_of(op.args[0])[-1:])
    return _values_in(op) * math.prod(_shape_of(op.all_input_nodes[-1])[-2:][:1]) if op in Kind.PRODUCT else 0


@functools.cache
def _slowness() -> float:
    """How many times as long Python takes here as on the machine of the constants."""
    times = []
    for _ in range(3):
        started = time.process_time()
        sorted(map(str, range(100_000)))
        times.append(time.process_time() - started)
    return max(0.25, min(times) / _LOOP_SECONDS)
