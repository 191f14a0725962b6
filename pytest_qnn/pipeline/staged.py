"""The staged calls' way into the line: a program that is lowered, or verified, apart from its other stages."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.judging import Waiver
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.errors import ExportError, InputError, LoweringError, NotDelegated, QnnError
from pytest_qnn.faults.rewriting import holds_for, rewrite
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured, check_state_is_captured
from pytest_qnn.graph.copies import copy_graph, empty_graph
from pytest_qnn.graph.inputs import Signature, inputs_to_lower
from pytest_qnn.graph.spool import Spool
from pytest_qnn.pipeline.calibration_log import CalibrationLog
from pytest_qnn.pipeline.failing import explained, explaining
from pytest_qnn.pipeline.head import can_be_traced, capture_task, run_in_float
from pytest_qnn.pipeline.masks import check_masks, masks_of
from pytest_qnn.pipeline.origin import Origin, with_origins
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.pipeline.verifying import lab_for, verify_program
from pytest_qnn.records import Program, Result
from pytest_qnn.toolchain import quantize, widths
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.quantize import Quantized, provenance_of

_ALLOW_FLOAT = "qnn_allow_float"


def prepare(task: Task, stages: Stages) -> GraphModule:
    if not task.config.qat:
        task = dataclasses.replace(task, config=task.config.for_several_batches())
    captured = stages.capture(task)
    with explaining(stages, None, task.scene(captured)):
        # The user may train it, and the float graph stays as it is.
        graph = quantize.prepare(copy_graph(captured.graph, own_tensors=True), task.config)
    CalibrationLog(graph, task.signature.example)
    return quantize.handed_out(Quantized(captured, task.config, graph))


def convert(stages: Stages, prepared: GraphModule, calibration: Iterable[Any], allow_float: Allowed) -> GraphModule:
    __tracebackhide__ = True
    if not isinstance(prepared, GraphModule):
        raise InputError(f"cannot quantize a {type(prepared).__name__}. Pass what prepare() returned.")
    provenance = provenance_of(prepared)
    if provenance is None:
        signature = Signature([torch.ones(x.shape, dtype=x.dtype) for x in queries.inputs(prepared)])
        return quantize.convert(prepared, signature.calibration(calibration, (), same_shapes=True))
    captured = provenance.captured
    keywords = captured.signature.keywords(captured.model)
    batches = Signature(captured.signature.example).calibration(calibration, keywords, same_shapes=not captured.dims)
    calls = Spool(batches)  # advice calibrates again
    config = dataclasses.replace(provenance.config, calibration=calls)
    with explaining(stages, None, Scene(captured, config)):
        if captured.original and not (config.qat or holds_for(captured, calls)):  # `prepare` saw only its example
            captured = rewrite(Scene(dataclasses.replace(captured, graph=captured.original), config))
            prepared = quantize.prepare(copy_graph(captured.graph), config)
        log = CalibrationLog.of(prepared)
        quantized = (log.calibrate if log else quantize.calibrate)(Quantized(captured, config, prepared), calls)
        widths.check_quantized(quantized.graph, config, allow_float)
    quantized.graph.meta[_ALLOW_FLOAT] = allow_float.names
    return quantize.handed_out(quantized)


def lower(stages: Stages, module: Any, inputs: Any, **arguments: Any) -> Program:
    __tracebackhide__ = True
    inputs = inputs_to_lower(module, inputs)
    modules = module if isinstance(module, Mapping) else {"forward": module}
    by_method = inputs if isinstance(module, Mapping) else {"forward": inputs}
    options = dict(arguments["lowering_options"] or {})
    dims = {
        name: provenance.captured.dims if (provenance := provenance_of(each)) else None
        for name, each in modules.items()
    }
    if any(dims.values()):
        options.setdefault("dynamic_shapes", dims)
    origins = {}
    for name, each in modules.items():
        allow_float = each.meta.get(_ALLOW_FLOAT, ()) if isinstance(each, GraphModule) else ()
        own = {"lowering_options": _of_one_method(options, name, modules), "allow_float": allow_float}
        origins[name] = Origin(each, by_method[name], provenance_of(each), arguments | own)
    try:
        source = LoweringInput(module, inputs, options)
        program = stages.lower(
            source, stages.compiler(arguments["compiler_options"]), Allowed.of(arguments["allow_cpu"])
        )
    except (LoweringError, NotDelegated) as error:
        with contextlib.suppress(Exception):  # the error then stands as it is
            _explain_a_lowering(error, stages, list(origins.values()))
        raise
    widths.check_program(program, stages.precision)
    return with_origins(program, origins)


def verify(stages: Stages, program: Program, graph: GraphModule | None, **arguments: Any) -> Result:
    """Run a program and judge it. `graph` is the fake-quantized module, if the user has given it."""
    __tracebackhide__ = True
    origin: Origin | None = program.origins.get(arguments["method"])
    provenance = provenance_of(graph)
    if graph is not None:
        widths.check_module(graph, stages.precision)
    elif origin and isinstance(origin.module, GraphModule) and (origin.quantized or stages.precision.weight_bits):
        graph = origin.module
        provenance = origin.quantized
    if origin and origin.module is (graph or arguments["module"]):
        task = _task(stages, graph, provenance, _with_those_of(origin, arguments))
    else:
        task = dataclasses.replace(_task(stages, graph, provenance, arguments), waiver=Waiver.LOWERED_ELSEWHERE)
    lab = lab_for(task, stages)
    if provenance:
        _refuse_another_order(task.signature, provenance.captured.signature)
        lab.job(program, task.method, task.calls)  # it names an input that does not fit, where the graph would crash
    if not program.masks.get(task.method):  # it may have been lowered elsewhere
        masks = masks_of(provenance.captured.model, provenance.captured) if provenance else masks_of(task.module)
        if masks:
            program = dataclasses.replace(program, masks=program.masks | {task.method: masks})
    check_masks(program.masks.get(task.method, {}), task.calls)
    quantized = _quantized(task, graph, provenance)
    if task.decoding:
        check_masks(program.masks.get(task.method, {}), quantized.captured.calls)
    stages.attempt.captured(quantized.captured)
    with explaining(stages, None, task.scene(quantized.captured)):
        expectation = stages.expect(task, quantized)
    return verify_program(task, stages, lab, program, quantized, expectation)


def _refuse_another_order(given: Signature, captured: Signature) -> None:
    """The program takes its tensors by position, so keywords in another order would swap them."""
    if given.names != captured.names and sorted(given.names) == sorted(captured.names):
        raise InputError(
            f"the inputs come in the order {', '.join(given.names)}, and the program takes them as "
            f"{', '.join(captured.names)}. Give them in that order."
        )


def _with_those_of(origin: Origin, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which the program was made, and those of this call. What either allows is allowed."""
    allowed = {
        name: Allowed.of(origin.arguments.get(name, ()), arguments[name]).names
        for name in ("allow_cpu", "allow_inexact")
    }
    return {**arguments, **origin.arguments, **allowed}


def _of_one_method(options: Mapping[str, Any], method: str, methods: Mapping[str, Any]) -> dict[str, Any]:
    """ExecuTorch takes an option as one value for all methods, or as a dict by method."""
    by_method = {name for name, value in options.items() if isinstance(value, dict) and value.keys() == methods.keys()}
    own = {name: value[method] if name in by_method else value for name, value in options.items()}
    return {name: value for name, value in own.items() if value is not None}


def _task(stages: Stages, graph: object, provenance: Quantized | None, arguments: Mapping[str, Any]) -> Task:
    """The Task of a later stage, for which the arguments of the earlier ones still hold."""
    shapes = None if graph else (arguments.get("lowering_options") or {}).get("dynamic_shapes")
    task = stages.task(**arguments, dynamic_shapes=shapes, any_shapes=True)
    if not provenance:
        return task
    captured = provenance.captured
    return dataclasses.replace(
        task, config=provenance.config, dims=captured.dims, workarounds=captured.original is not None
    )


def _quantized(task: Task, graph: GraphModule | None, provenance: Quantized | None) -> Quantized:
    if provenance:
        dims = provenance.captured.dims or task.lowering_options.get("dynamic_shapes")
        captured = provenance.captured
        if provenance.config.qat:  # training has changed the weights since then
            captured = capture_task(task)
        captured = run_in_float(task, dataclasses.replace(captured, model=task.module, dims=dims))
        quantized = dataclasses.replace(provenance, captured=captured)
    else:
        try:
            captured = capture_task(dataclasses.replace(task, calls=task.calls[:1], decoding=None))
        except ExportError:  # a reference need not be exportable
            captured = Captured.unrun(task.module, task.signature, graph=empty_graph())
        quantized = Quantized(run_in_float(task, captured), task.config, graph or captured.graph)
    # The reference may be another module than the one that was prepared.
    if can_be_traced(quantized) and not (provenance and provenance.captured.model is not task.module):
        captured = quantized.captured  # a work-around holds only within the calibrated ranges, so it is left out here
        check_state_is_captured(dataclasses.replace(captured, graph=captured.original or captured.graph))
    return quantized


def _explain_a_lowering(error: QnnError, stages: Stages, methods: list[Origin]) -> None:
    """Of several methods, the first that fails in the same way by itself is the one to explain."""
    for method in (each for each in methods if isinstance(each.module, torch.nn.Module)):
        provenance = method.quantized
        with stages.for_trials().call(None) as other:
            task = _task(
                other,
                method.module if provenance else None,
                provenance,
                {"module": method.module, "inputs": method.inputs, **method.arguments},
            )
            if methods[1:] and not error.timed_out and not _fails_by_itself(other, task, error):
                continue
        graph = method.module if isinstance(method.module, GraphModule) else None
        captured = provenance.captured if provenance else Captured.unrun(method.module, task.signature, graph=graph)
        trace = Trace.of(captured, graph or captured.graph)
        failure = Failure(error=error, scene=task.scene(captured), quantized=provenance, trace=trace)
        task = dataclasses.replace(task, module=captured.model, signature=captured.signature)
        explained(failure, stages, lab_for(task, stages) if provenance or not stages.precision.weight_bits else None)
        return


def _fails_by_itself(stages: Stages, task: Task, error: QnnError) -> bool:
    try:
        stages.lower(
            LoweringInput(task.module, task.signature.example, task.lowering_options), task.compiler, task.allow_cpu
        )
    except QnnError as other:
        return type(other) is type(error)
    return False
