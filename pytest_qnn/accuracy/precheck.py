"""What the fake-quantized module tells of a test before anything is compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import torch

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.instrument import plan
from pytest_qnn.accuracy.outputs import wrong_outputs
from pytest_qnn.accuracy.simulation import Simulation
from pytest_qnn.accuracy.verdict import Run, SkipOpsReason, Verdict, judge
from pytest_qnn.graph import queries
from pytest_qnn.graph.storage import lazy_map
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.quantize import Quantized

_BY_FAR = 0.5  # the checks are missed even with this share of the error


def precheck(expectation: Expectation) -> Verdict:
    """The verdict on a target that computes just what the fake-quantized module does."""
    return judge(expectation, Run(expectation.references, skip_ops=SkipOpsReason.NOT_RUN))


def misses_by_far(expectation: Expectation, quantized: Quantized) -> bool:
    """Whether no right backend could pass, even one that fuses ops and so rounds less. One op is always run."""
    trace = expectation.trace
    if not (trace and expectation.quantized) or trace.is_one_op or _could_pass(expectation, expectation.quantized):
        return False
    if not _could_pass(expectation, expectation.floats):  # then the check asks for more than float gives
        return False
    inputs = map(trace.lowered_as, trace.captured.graph.graph.find_nodes(op="placeholder"))
    kept = {twin for node in (*inputs, *(group.tensor.node for group in plan(trace))) for twin in queries.twins(node)}
    simulation = Simulation(quantized)
    fused = dict.fromkeys(each for each in simulation.tensors if not (each.is_weight or each.node in kept))
    return not _could_pass(expectation, simulation.run(expectation.calls, fused))


def with_error_times(factor: float, outputs: Sequence[Tensors], expectation: Expectation) -> Expectation:
    """As if the fake-quantized module gave these outputs, with their error scaled. Only outputs can then be judged."""

    def scaled(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
        if not want.is_floating_point():
            return got if factor >= 1 else want
        return want.lerp(got, factor).where(want.isfinite(), got)

    calls = lazy_map(lambda got, want: tuple(map(scaled, got, want)), outputs, expectation.floats)
    return dataclasses.replace(expectation, quantized=calls, trace=None)


def _could_pass(expectation: Expectation, outputs: Sequence[Tensors]) -> bool:
    nearer = with_error_times(_BY_FAR, outputs, expectation)
    count = len(expectation.user_calls)
    met = (task.measure(nearer.references[:count], nearer.floats[:count]) >= task.needed for task in nearer.tasks)
    return not wrong_outputs(nearer, nearer.references) and all(met)
