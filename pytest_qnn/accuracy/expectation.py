"""What a program should return, from the float module and the fake-quantized graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.floors import Tolerances
from pytest_qnn.accuracy.slices import label_parts
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import InputError, QuantizeError, summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.interpreter import run_graph
from pytest_qnn.graph.storage import DiskBackedCalls, picked
from pytest_qnn.graph.tensors import Tensors, describe
from pytest_qnn.precision import Precision
from pytest_qnn.toolchain import widths


@dataclass(frozen=True, repr=False)
class Expectation:
    """What each call should return, and how closely."""

    floats: Sequence[Tensors]
    quantized: Sequence[Tensors] | None
    steps: Sequence[float | None]  # each output's quantization step
    tolerances: Tolerances
    checks: tuple[Check, ...] = ()
    parts: Sequence[Tensors] = ()  # if an output is a concatenation: for each element, the number of its part
    tasks: tuple[TaskCheck, ...] = ()
    # The last calls may have been added to exercise the ops: calibration batches, and then made-up inputs.
    added: int = 0
    synthetic: int = 0
    calibrating: int = 0  # how many of the given calls also calibrated the quantizer
    covering: Sequence[int] = ()  # the calls in which some op is exercised as in none before
    trace: Trace | None = None  # None: the graphs are not at hand
    allow_inexact: Allowed = field(default_factory=Allowed)
    calls: Sequence[Tensors] = ()  # each call's inputs
    leaves: Sequence[Sequence[Any]] = ()  # `floats`, with the Python values that the module returns among them
    cache_inputs: Sequence[int] = ()  # of a decoder, whose outputs after the logits go into them

    @property
    def user_calls(self) -> range:
        """The calls that the user gave."""
        return range(len(self.floats) - self.added)

    @property
    def real_calls(self) -> range:
        """The user's calls and the added calibration batches, without those that the plugin made up."""
        return range(len(self.floats) - self.synthetic)

    @property
    def references(self) -> Sequence[Tensors]:
        """What a backend without error would return."""
        return self.quantized or self.floats

    def step(self, index: int) -> float | None:
        return self.steps[index] if self.quantized else None

    def only(self, calls: Sequence[int]) -> Expectation:
        """The expectation for just these calls, as if the user had given them all."""

        def some(each: Sequence[Tensors]) -> Sequence[Tensors]:
            return each and picked(each, calls)

        quantized = self.quantized and some(self.quantized)
        return dataclasses.replace(
            self, floats=some(self.floats), quantized=quantized, parts=some(self.parts), added=0, synthetic=0
        )


def expect(
    eager: Sequence[Tensors],
    graph: GraphModule | None,
    calls: Sequence[Tensors],
    precision: Precision,
    given: Sequence[Check | TaskCheck],
    **more: Any,
) -> Expectation:
    """Run the fake-quantized module, and return what the program should give.

    `eager` holds what the float module returned in each call, `graph` is what was lowered if that is known, and `more`
    has further fields of the Expectation.
    """
    floats = eager
    if not all(map(torch.is_tensor, eager[0])):
        floats = DiskBackedCalls(list(filter(torch.is_tensor, leaves)) for leaves in eager)
    found = _tolerances_of(graph) if graph else Tolerances(None, None, 1)
    expectation = Expectation(
        floats,
        quantized=None,
        steps=[],
        tolerances=Tolerances(precision.activation_bits, precision.weight_bits, found.depth),
        checks=tuple(check for check in given if isinstance(check, Check)),
        tasks=tuple(check for check in given if isinstance(check, TaskCheck)),
        calls=calls,
        leaves=eager,
        **more,
    )
    if graph and any(queries.is_dequantize(node) for part in _graphs_in(graph) for node in part.graph.nodes):
        try:
            quantized = run_graph(graph, calls)
        except Exception as error:
            raise QuantizeError(f"the fake-quantized module fails on these inputs: {summarize(error)}") from error
        if problem := form_error(floats, quantized, "the fake-quantized module"):
            raise QuantizeError(f"quantization changed the module's outputs: {problem}.")
        steps = [queries.step_of(node) for node in queries.outputs(graph)]
        expectation = dataclasses.replace(
            expectation, quantized=quantized, steps=steps, tolerances=found, parts=label_parts(graph, calls)
        )
    refuse_vacuous_checks(expectation)
    own = floats[: len(expectation.user_calls)]
    for task in expectation.tasks:  # a check that does not fit the outputs raises now, and not after compiling
        task.measure(own, own)
    return expectation


def form_error(floats: Sequence[Tensors], outputs: Sequence[Tensors], whose: str = "the target") -> str:
    """What is wrong with the outputs' count, shapes or types, if anything."""
    if len(outputs) != len(floats):
        return f"{whose} answered {len(outputs)} calls, and {len(floats)} were made"
    for got, want in zip(outputs, floats, strict=True):
        if len(got) != len(want):
            return f"{whose} returned {len(got)} outputs, and the module returns {len(want)}"
        for index, (one, other) in enumerate(zip(got, want, strict=True)):
            if describe(one) != describe(other):
                return f"output {index} is {describe(one)} on {whose}, and {describe(other)} in PyTorch"
    return ""


def refuse_vacuous_checks(expectation: Expectation) -> None:
    """Refuse checks that zeros would pass, since they cannot tell a working op from a dead one."""
    references = {"float": expectation.floats, "quantized": expectation.references}
    for call in expectation.user_calls if expectation.checks else ():
        for index, exact in enumerate(expectation.floats[call]):
            if not (exact.is_floating_point() and exact.nan_to_num(0, 0, 0).any()):
                continue
            zeros = torch.zeros_like(exact)
            step = expectation.step(index)
            if all(c.passes(Difference(zeros, references[c.against][call][index], step)) for c in expectation.checks):
                raise InputError(
                    f"check={', '.join(map(repr, expectation.checks))} is so loose that zeros would pass for "
                    f"output {index}, whose largest value is {exact.abs().max():.3g}. Tighten it, or use the default."
                )


def _tolerances_of(graph: GraphModule) -> Tolerances:
    parts = _graphs_in(graph)
    activations = [bits for part in parts for bits in widths.activation_bits(part)]
    weights = [bits for part in parts for bits in widths.weight_bits(part).values() if bits]
    depth = sum(queries.is_op(node) for part in parts for node in queries.input_dependent(part))
    blockwise = any(queries.has_exact_block_scales(node) for part in parts for node in part.graph.nodes)
    return Tolerances(min(activations, default=None), min(weights, default=None), depth, blockwise)


def _graphs_in(graph: GraphModule) -> list[GraphModule]:
    return [module for module in graph.modules() if isinstance(module, GraphModule)]
