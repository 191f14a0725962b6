"""The stages that need only the CPU: capturing the module, and working out what its program should return."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from pytest_qnn.accuracy.expectation import Expectation, expect
from pytest_qnn.accuracy.input_coverage import CALLS_WITH_STATE, Coverage, cover_the_ops
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.faults.workarounds import rewrite
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured, capture, check_state_is_captured
from pytest_qnn.graph.eager import refuse_training_mode, run_eagerly
from pytest_qnn.graph.interpreter import state_of
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.task import Task
from pytest_qnn.toolchain.quantize import Quantized
from pytest_qnn.toolchain.size import refuse_too_many_ops, refuse_too_many_weights


def capture_task(task: Task) -> Captured:
    """The float graph, rewritten if the task asks for work-arounds, with what the user's own module returns."""
    captured = export_task(task)
    return rewrite(task.context(captured), task.workarounds) if task.workarounds else captured


def export_task(task: Task) -> Captured:
    """The float graph as the module has it. Advice brings that of the first try, and need not export again."""
    captured = task.exported
    if captured is None:
        refuse_too_many_weights(task.module)
        config = task.config
        graph = capture(task.module, task.signature, task.dims, training=config.qat, speed_up=config.speed_up)
        refuse_too_many_ops(graph)
        captured = Captured(task.module, task.signature, task.dims, task.calls, graph, ())
        if not config.qat:
            captured = run_in_float(task, captured)
            check_state_is_captured(captured)
    task.config.layers.refuse_unknown_paths(captured.graph)
    return captured


def run_in_float(task: Task, captured: Captured, calls: Sequence[Tensors] | None = None) -> Captured:
    """Add what the task's module returns. The calls are by default the task's, or with `feedback` float's own path."""
    if calls is None and task.decoding:
        calls = DiskBackedCalls([task.signature.example])
        extend = functools.partial(task.decoding.extend, calls)
        eager = run_eagerly(task.module, task.signature, calls, extend)
    else:
        calls = calls or task.calls
        eager = run_eagerly(task.module, task.signature, calls)
    refuse_training_mode(task.module, task.signature, calls)
    return dataclasses.replace(captured, calls=calls, eager=eager)


def can_be_traced(quantized: Quantized) -> bool:
    """Whether both graphs are at hand and take the calls. For a program that was lowered elsewhere, they may not be."""
    captured = quantized.captured
    one_shape = captured.dims or len({tuple(x.shape for x in call) for call in captured.calls}) == 1
    is_float = quantized.graph is captured.graph and not any(map(queries.is_dequantize, captured.graph.graph.nodes))
    lacks_its_graph = is_float and quantized.config.precision.weight_bits
    return bool(one_shape and queries.outputs(captured.graph) and not lacks_its_graph)


def expectation_of(task: Task, quantized: Quantized, *, will_run: bool = True) -> Expectation:
    """Work out what the program should return, with further calls if the given ones leave ops unexercised."""
    captured = quantized.captured
    calibrating = quantized.calibrated_on(captured.calls)
    trace = Trace.of(captured, quantized.graph) if can_be_traced(quantized) else None
    more = cover_the_ops(trace, quantized.batches) if trace and will_run else Coverage()
    has_state = bool(state_of(captured.graph))
    if will_run and has_state and not trace:
        more = Coverage(synthetic=[captured.calls[-1]] * (CALLS_WITH_STATE - len(captured.calls)))
    added = [*more.batches, *more.synthetic]
    if added:
        calls = DiskBackedCalls(itertools.chain(captured.calls, added))
        if has_state:
            eager = run_in_float(task, captured, calls).eager
        else:
            eager = DiskBackedCalls(itertools.chain(captured.eager, run_in_float(task, captured, added).eager))
        captured = dataclasses.replace(captured, calls=calls, eager=eager)
        trace = trace and dataclasses.replace(trace, captured=captured)
    return expect(
        captured.eager,
        quantized.graph,
        captured.calls,
        task.config.precision,
        task.checks,
        added=len(more.batches) + len(more.synthetic),
        synthetic=len(more.synthetic),
        calibrating=calibrating,
        covering=more.calls,
        trace=trace,
        allow_inexact=task.allow_inexact,
        cache_inputs=task.forcing.cache_inputs if task.forcing else (),
    )
