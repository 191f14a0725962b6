"""Results that are near zero because their terms cancel. Their error is judged by the size of those terms."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.difference import MASK
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import evaluate
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import LazySequence, column
from pytest_qnn.graph.tensors import Tensors

_NEAR_ZERO = 0.1  # of the terms' size, and of the output's usual size
_FLOAT32_ROUNDING = 2.0**-21  # a result below this share of its terms is zero by construction
_PEAK_TO_PEAK = 8  # times the RMS: what a calibrated range says of the usual size


def follow_cancelled(expectation: Expectation, outputs: Sequence[Tensors]) -> Expectation:
    """Let the references take the target's values in each call or slice that cancels, and is right for its terms."""
    trace = expectation.trace
    if trace is None:
        return expectation
    floor = 10 ** (-expectation.tolerances.output_floor_db / 20)
    terms = functools.lru_cache(1)(functools.partial(_without_cancelling, trace))
    usual = [_usual_size(expectation, index) for index in range(len(outputs[0]))]
    excused: dict[tuple[int, int], torch.Tensor] = {}
    for call, floats in enumerate(expectation.floats):
        for index, want in enumerate(floats):
            if want.is_floating_point():
                its_terms = functools.partial(lambda call, index: terms(call)[index], call, index)
                for elements in _cancelled(outputs[call][index], want, its_terms, usual[index], floor):
                    excused[call, index] = excused.get((call, index), elements) | elements
    if not excused:
        return expectation

    def followed(references: Sequence[Tensors]) -> Sequence[Tensors]:
        def in_call(call: int) -> Tensors:
            return tuple(
                outputs[call][index].where(excused[call, index], x) if (call, index) in excused else x
                for index, x in enumerate(references[call])
            )

        return LazySequence(in_call, range(len(references)))

    quantized = expectation.quantized and followed(expectation.quantized)
    return dataclasses.replace(expectation, floats=followed(expectation.floats), quantized=quantized)


def _cancelled(
    got: torch.Tensor, want: torch.Tensor, terms: Callable[[], torch.Tensor], usual: float, floor: float
) -> Iterator[torch.Tensor]:
    """Masks of the elements to excuse: the whole result, or slices along a dim. `terms` costs a run in float."""
    signal, noise = want.float().square(), (got - want).float().square()
    for kept in (None, *(dim for dim, size in enumerate(want.shape) if 1 < size < want.numel())):
        others = [dim for dim in range(want.dim()) if dim != kept]
        size, error = (x.mean(others, keepdim=True).sqrt() for x in (signal, noise))
        unusually_small = (size < _NEAR_ZERO * usual) & (floor * size < error) & (error <= floor * usual)
        if not (unusually_small | (size < error)).any():
            continue
        of_terms = terms().float().square().mean(others, keepdim=True).sqrt()
        near_zero = (unusually_small & (size < _NEAR_ZERO * of_terms)) | (size < _FLOAT32_ROUNDING * of_terms)
        excused = near_zero & (error <= floor * of_terms) & of_terms.isfinite()
        if excused.any():
            yield excused


def _usual_size(expectation: Expectation, index: int) -> float:
    """An output's RMS over all calls, or what its calibrated range suggests if that is more."""
    values = (x.float() for x in column(expectation.floats, index))
    powers = [float(x.where(x > MASK, 0).nan_to_num(0, 0, 0).square().mean()) for x in values]
    levels = 2 ** (expectation.tolerances.activation_bits or 0)
    return max(math.sqrt(sum(powers) / len(powers)), (expectation.step(index) or 0) * levels / _PEAK_TO_PEAK)


def _without_cancelling(trace: Trace, call: int) -> Tensors:
    """The float outputs if the terms of the last sums had random signs. A common offset keeps its sign."""
    graph = trace.captured.graph
    final = graph.graph.output_node()
    last = queries.from_the_last_products_on(graph)
    sums = {node for node in last if (node in Kind.SUM or node in Kind.PRODUCT) and queries.yields_float(node)}
    operands: dict[Node, Any] = {}
    generator = torch.Generator().manual_seed(0)
    calls = trace.captured.calls[0 if trace.has_state else call : call + 1]

    def with_random_signs(position: int, node: Node, value: Any) -> Any:
        if position + 1 < len(calls):
            return value
        if node in sums and not queries.writes_to(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), operands.__getitem__)
            if isinstance(args[0], torch.Tensor) and args[0].is_floating_point():
                value = node.target(_scrambled(args[0], generator), *args[1:], **kwargs)  # type: ignore[operator]
        if not sums.isdisjoint(node.users):
            operands[node] = value
        return value

    try:
        return tuple(evaluate(graph, calls, with_random_signs, {final})[-1][final])
    except (RuntimeError, IndexError):  # a later op cannot take such values, so nothing is excused
        return tuple(torch.zeros(()).expand(x.shape) for x in evaluate(graph, calls, keep={final})[-1][final])


def _scrambled(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    offset = x.mean() if x.numel() > 1 and x.mean().abs() > 3 * x.std() else 0
    return offset + (x - offset) * torch.randn(x.shape, generator=generator).sign()
