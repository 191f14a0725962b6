"""The stages called one by one. Each hands its Task on to the next, in the Origin of what it returns."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.errors import ExportError, InputError, LoweringError, NotDelegated, QnnError
from pytest_qnn.execution.intermediates import IntermediatesReader
from pytest_qnn.faults.workarounds import holds_for, rewrite
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured, check_state_is_captured
from pytest_qnn.graph.copies import copy_graph, empty_graph
from pytest_qnn.graph.inputs import Signature, inputs_to_lower
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.pipeline.calibration_log import CalibrationLog
from pytest_qnn.pipeline.explain import explain
from pytest_qnn.pipeline.masks import check_masks, masks_of
from pytest_qnn.pipeline.origin import Origin, with_origins
from pytest_qnn.pipeline.references import can_be_traced, capture_task, run_in_float
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.pipeline.verify import verify_program
from pytest_qnn.records import Program, Result
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain import quantize, widths
from pytest_qnn.toolchain.encodings import IoEncodings, dequantized
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import Quantized
from pytest_qnn.toolchain.stored import check_stored


def prepare(task: Task, stages: Stages) -> GraphModule:
    if not task.config.qat:
        task = dataclasses.replace(task, config=task.config.for_several_batches())
    captured = stages.capture(task)
    with _explaining(task, captured):
        # The user may train it, and the float graph stays as it is.
        graph = quantize.prepare(copy_graph(captured.graph, own_tensors=True), task.config)
    CalibrationLog(graph, task.signature.example)
    return Origin(task, graph, Quantized(captured, task.config, graph)).in_its_graph()


def convert(prepared: GraphModule, calibration: Iterable[Any], allow_float: Allowed) -> GraphModule:
    __tracebackhide__ = True
    if not isinstance(prepared, GraphModule):
        raise InputError(f"cannot quantize a {type(prepared).__name__}. Pass what prepare() returned.")
    origin = Origin.of_graph(prepared)
    if not (origin and origin.quantized):
        signature = Signature([torch.ones(x.shape, dtype=x.dtype) for x in queries.inputs(prepared)])
        quantize.observe(prepared, signature.calibration(calibration, (), same_shapes=True))
        return quantize.convert(prepared)
    captured = origin.quantized.captured
    keywords = captured.signature.keywords(captured.model)
    batches = Signature(captured.signature.example).calibration(calibration, keywords, same_shapes=not captured.dims)
    calls = DiskBackedCalls(batches)  # advice calibrates again
    config = dataclasses.replace(origin.task.config, calibration=calls)
    task = dataclasses.replace(origin.task, config=config, allow_float=allow_float)
    with _explaining(task, captured):
        if captured.original and not (config.qat or holds_for(captured, calls)):  # `prepare` saw only its example
            captured = rewrite(task.context(dataclasses.replace(captured, graph=captured.original)), task.workarounds)
            prepared = quantize.prepare(copy_graph(captured.graph), config)
        log = CalibrationLog.of(prepared)
        quantized = (log.calibrate if log else quantize.calibrate)(Quantized(captured, config, prepared), calls)
        widths.check_quantized(quantized.graph, config, allow_float)
    return Origin(task, quantized.graph, quantized).in_its_graph()


def lower(stages: Stages, module: Any, inputs: Any, options: Mapping[str, Any]) -> Program:
    __tracebackhide__ = True
    inputs = inputs_to_lower(module, inputs)
    modules = module if isinstance(module, Mapping) else {"forward": module}
    by_method = inputs if isinstance(module, Mapping) else {"forward": inputs}
    lowering_options = dict(options.get("lowering_options") or {})
    earlier = {name: Origin.of_graph(each) for name, each in modules.items()}
    dims = {name: origin and origin.task.dims for name, origin in earlier.items()}
    if any(dims.values()):
        lowering_options.setdefault("dynamic_shapes", dims)
    origins = {}
    for name, each in modules.items():
        example = by_method[name] or (getattr(each, "example_inputs", None) or [()])[0]
        own = {**options, "lowering_options": _of_one_method(lowering_options, name, modules)}
        with contextlib.suppress(InputError):  # an ExportedProgram need not have inputs; its ops are then not read
            task = Task.parse(stages.soc, stages.precision, stages.settings, each, example, **own)
            origin = earlier[name]
            origins[name] = Origin(task.after(origin.task), each, origin.quantized) if origin else Origin(task, each)
    try:
        compiler = stages.compiler(options.get("compiler_options"))
        allow_cpu = Allowed.of(options.get("allow_cpu", ()))
        boundaries = {name: each.quantized.boundary for name, each in earlier.items() if each and each.quantized}
        program = stages.lower(LoweringInput(module, inputs, lowering_options, boundaries), compiler, allow_cpu)
    except (LoweringError, NotDelegated) as error:
        with contextlib.suppress(Exception):  # the error then stands as it is
            _explain_a_lowering(error, stages, list(origins.values()))
        raise
    widths.check_program(program, stages.precision)
    return with_origins(program, origins)


def verify(stages: Stages, program: Program, graph: GraphModule | None, /, *call: Any, **options: Any) -> Result:
    """Run a program and judge it. `graph` is the fake-quantized module, if the user has given it."""
    __tracebackhide__ = True
    origin: Origin | None = program.origins.get(options["method"])
    if graph is not None:
        widths.check_module(graph, stages.precision)
    elif origin and isinstance(origin.module, GraphModule) and (origin.quantized or stages.precision.weight_bits):
        graph = origin.module
    is_its_own = origin is not None and origin.module is (graph or call[0])
    origin = origin if is_its_own else Origin.of_graph(graph)
    shapes = origin.task.lowering_options.get("dynamic_shapes") if origin and not graph else None
    encodings = IoEncodings.of(program.pte, read_method(program.pte, options["method"]))
    in_floats = functools.partial(dequantized, encodings=encodings.inputs)
    task = stages.task(*call, **options, dynamic_shapes=shapes, any_shapes=True, in_floats=in_floats)
    earlier = origin.quantized if origin else None
    if origin:  # a module that was lowered as it is has no quantizer's settings, and this call names its precision
        task = task.after(origin.task if earlier else dataclasses.replace(origin.task, config=task.config))
    task = dataclasses.replace(task, lowered_elsewhere=not is_its_own)
    runner = stages.runner(task)
    if earlier:
        _refuse_another_order(task.signature, earlier.captured.signature)
        # This names an input that does not fit, where the graph would crash.
        Job(program.pte, read_method(program.pte, task.method), task.calls, stages.soc, encodings=encodings)
    masks = program.masks.get(task.method) or (origin.masks if origin and earlier else masks_of(task.module))
    if masks != program.masks.get(task.method, {}):  # it was lowered elsewhere
        program = dataclasses.replace(program, masks=program.masks | {task.method: masks})
    check_masks(masks, task.calls)
    quantized = _with_references(task, graph, earlier)
    if task.decoding:
        check_masks(masks, quantized.captured.calls)
    stages.attempt.captured(quantized.captured)
    with _explaining(task, quantized.captured):
        check_stored(quantized, task.allow_inexact)
        expectation = stages.expect(task, quantized)
    with contextlib.closing(IntermediatesReader(runner)) as reader:
        return verify_program(task, stages, reader, program, quantized, expectation)


@contextlib.contextmanager
def _explaining(task: Task, captured: Captured) -> Iterator[None]:
    """Explain what the body raises. No advice is tried for it, since the later stages are not known yet."""
    __tracebackhide__ = True
    try:
        yield
    except QnnError as error:
        explain(Failure(error=error, context=task.context(captured)), None)
        raise


def _refuse_another_order(given: Signature, captured: Signature) -> None:
    """The program takes its tensors by position, so keywords in another order would swap them."""
    if given.names != captured.names and sorted(given.names) == sorted(captured.names):
        raise InputError(
            f"the inputs come in the order {', '.join(given.names)}, and the program takes them as "
            f"{', '.join(captured.names)}. Give them in that order."
        )


def _of_one_method(options: Mapping[str, Any], method: str, methods: Mapping[str, Any]) -> dict[str, Any]:
    """One method's lowering options. ExecuTorch takes each as one value for all methods, or as a dict by method."""
    by_method = {name for name, value in options.items() if isinstance(value, dict) and value.keys() == methods.keys()}
    own = {name: value[method] if name in by_method else value for name, value in options.items()}
    return {name: value for name, value in own.items() if value is not None}


def _with_references(task: Task, graph: GraphModule | None, earlier: Quantized | None) -> Quantized:
    """The graph that was lowered, with what the float module returns in the task's calls."""
    if earlier:
        dims = earlier.captured.dims or task.lowering_options.get("dynamic_shapes")
        captured = capture_task(task) if earlier.config.qat else earlier.captured  # training changes the weights
        captured = run_in_float(task, dataclasses.replace(captured, model=task.module, dims=dims))
        quantized = dataclasses.replace(earlier, captured=captured)
    else:
        try:
            captured = capture_task(dataclasses.replace(task, calls=task.calls[:1], decoding=None))
        except ExportError:  # a reference need not be exportable
            captured = Captured.unrun(task.module, task.signature, graph=empty_graph())
        quantized = Quantized(run_in_float(task, captured), task.config, graph or captured.graph)
    # The reference may be another module than the one that was prepared.
    if can_be_traced(quantized) and not (earlier and earlier.captured.model is not task.module):
        captured = quantized.captured  # a work-around holds only within the calibrated ranges, so it is left out here
        check_state_is_captured(dataclasses.replace(captured, graph=captured.original or captured.graph))
    return quantized


def _explain_a_lowering(error: QnnError, stages: Stages, methods: list[Origin]) -> None:
    """Explain the error by the first method that fails in the same way by itself."""
    for method in (each for each in methods if isinstance(each.module, torch.nn.Module)):
        task = method.task
        if len(methods) > 1 and not error.timed_out and not _fails_by_itself(stages, task, error):
            continue
        quantized = method.quantized
        graph = method.module if isinstance(method.module, GraphModule) else None
        captured = quantized.captured if quantized else Captured.unrun(method.module, task.signature, graph=graph)
        trace = Trace.of(captured, graph or captured.graph)
        failure = Failure(error=error, context=task.context(captured), quantized=quantized, trace=trace)
        task = dataclasses.replace(task, module=captured.model, signature=captured.signature)
        explain(failure, task if quantized or not stages.precision.weight_bits else None)
        return


def _fails_by_itself(stages: Stages, task: Task, error: QnnError) -> bool:
    source = LoweringInput(task.module, task.signature.example, task.lowering_options)
    try:
        with stages.for_trials().call(None) as other:
            other.lower(source, task.compiler, task.allow_cpu)
    except QnnError as its_own:
        return type(its_own) is type(error)
    return False
