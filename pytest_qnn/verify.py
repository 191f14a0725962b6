"""The pipeline, which knows no pytest: capture, quantize, lower, run, judge, record."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.checks import as_checks
from pytest_qnn.accuracy.explain import compare
from pytest_qnn.accuracy.references import expect
from pytest_qnn.attempt import Caller
from pytest_qnn.diagnosis import Subject, diagnose
from pytest_qnn.errors import InputError, NothingRuns, OutputMismatch, QnnError
from pytest_qnn.evidence import Evidence
from pytest_qnn.files import read_bytes
from pytest_qnn.measure import record_latency
from pytest_qnn.precision import Precision, find_precision
from pytest_qnn.profiling.baseline import group_of
from pytest_qnn.pte import read_method
from pytest_qnn.records import Program, Result
from pytest_qnn.request import Request
from pytest_qnn.session import Session
from pytest_qnn.settings import FIELDS, Settings, override, resolve_arguments
from pytest_qnn.socs import Soc, find_soc
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.toolchain import graphs, lowered, quantize, widths
from pytest_qnn.toolchain.capture import capture, check_state_is_captured, run_eagerly
from pytest_qnn.toolchain.inputs import Signature, inputs_to_lower
from pytest_qnn.toolchain.lower import Compilation, Source


class Pipeline:
    """`export_and_verify`, and its stages one at a time, for one SoC.

    Under pytest, use the `qnn_pipeline` fixture. Elsewhere, `settings` are the flags' names: `device="..."`.
    """

    def __init__(self, soc: str, **settings: Any) -> None:
        resolved = resolve_arguments({"soc": find_soc(soc), **settings})
        if resolved.baseline or resolved.save_baseline:
            raise InputError("baselines are keyed by test, so they need pytest. Compare `result.profile` yourself.")
        self._session, self._settings, self._soc = Session(resolved), resolved, resolved.soc[0]
        keeps_files = "artifacts_dir" in settings
        self._caller = Caller(folder=resolved.artifacts_dir / self._soc if keeps_files else None)

    @classmethod
    def _within(cls, session: Session, settings: Settings, soc: Soc, caller: Caller) -> Pipeline:
        pipeline = cls.__new__(cls)
        pipeline._session, pipeline._settings, pipeline._soc, pipeline._caller = session, settings, soc, caller
        return pipeline

    def close(self) -> None:
        """End the helper processes. They also end with this process."""
        self._session.close()

    def export_and_verify(
        self,
        module: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        precision: str | None = None,
        calibration: Iterable[Any] | None = None,
        check: Any = None,
        allow_cpu: Any = (),
        allow_float: Any = (),
        per_channel: bool = True,
        block_size: int = 32,
        observer: Any = None,
        quantizer: Any = None,
        compiler_options: Mapping[str, Any] | None = None,
        lowering_options: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        more_inputs: Iterable[Any] = (),
        max_latency_ms: float | None = None,
        **settings: Any,
    ) -> Result:
        """Quantize, lower and run `module`, and raise a QnnError unless its output is right."""
        __tracebackhide__ = True
        this, wanted = self._using(settings), self._precision(precision)
        with this._attempt(wanted) as evidence:
            started, checks, on_cpu = time.monotonic(), as_checks(check), lowered.named_ops(allow_cpu)
            signature = Signature(inputs, kwargs)
            dims = signature.dynamic_dims(module, dynamic_shapes)
            evidence.calls = calls = signature.calls(more_inputs, same_shapes=dims is None)
            speedups = not self._settings.no_speedups
            request = Request(module, signature, dims, calls, calibration, lowering_options or {}, self._soc, speedups)
            scheme = quantize.Scheme(wanted, per_channel, block_size, observer, quantizer)
            if calibration is not None or len(calls) > 1:
                scheme = scheme.for_several_batches()
            with self._caller.progress("exporting"):
                graph, shared = request.capture()
                eager = run_eagerly(module, signature, calls, shared)
            if len(calls) > 1:
                check_state_is_captured(graph, calls, eager)
            evidence.record.ops = graphs.op_names(graph)
            if wanted.weight_bits is not None:
                with self._caller.progress("quantizing"):
                    graph = request.quantize(graph, scheme)
                exempt = lowered.covered(graphs.op_names(graph), on_cpu | lowered.named_ops(allow_float))
                quantize.check_quantized(graph, wanted, custom=quantizer is not None, exempt=exempt)
            elif quantizer is not None:
                raise InputError("a quantizer was given with precision fp16. Pass the precision that it produces.")
            else:
                widths.check_module(graph, wanted)
            evidence.expectation = expect(eager, graph, calls, wanted, checks)
            compilation = Compilation(self._soc, wanted, compiler_options or {})
            this._lower(evidence, request.source(graph), compilation, on_cpu)
            try:
                return this._run_and_judge(evidence, eager[0], max_latency_ms)
            except OutputMismatch as mismatch:
                if not (this._settings.no_diagnosis or self._caller.expects(mismatch, wanted.name)):
                    subject = Subject(request, scheme, graph, compilation, evidence, self._session, this._settings)
                    with self._caller.progress("looking for the culprit"):
                        diagnose(mismatch, subject, time.monotonic() - started)
                raise

    def prepare(
        self,
        module: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        precision: str | None = None,
        per_channel: bool = True,
        block_size: int = 32,
        observer: Any = None,
        quantizer: Any = None,
        qat: bool = False,
    ) -> GraphModule:
        """A copy of `module` with observers, or with fake quantization to train. It takes and returns flat tensors."""
        __tracebackhide__ = True
        wanted = self._precision(precision)
        with self._attempt(wanted, keep_on_pass=False):
            graph, _ = capture(module, Signature(inputs, kwargs), training=qat, speedups=not self._settings.no_speedups)
            scheme = quantize.Scheme(wanted, per_channel, block_size, observer, quantizer, qat)
            return quantize.prepare(graph, self._soc, scheme if qat else scheme.for_several_batches())

    def quantize(self, prepared: GraphModule, calibration: Iterable[Any] = ()) -> GraphModule:
        """Calibrate a prepared module, unless it has seen data already, and convert it."""
        __tracebackhide__ = True
        with self._attempt(self._precision(None), keep_on_pass=False):
            if not isinstance(prepared, GraphModule):
                raise InputError(f"cannot quantize a {type(prepared).__name__}. Pass what prepare() returned.")
            example = [torch.ones(x.shape, dtype=x.dtype) for x in graphs.inputs(prepared)]
            return quantize.convert(prepared, Signature(example).calibration(calibration, same_shapes=True))

    def lower(
        self,
        module: Any,
        inputs: Any = None,
        *,
        precision: str | None = None,
        allow_cpu: Any = (),
        compiler_options: Mapping[str, Any] | None = None,
        lowering_options: Mapping[str, Any] | None = None,
    ) -> Program:
        """Lower a module or an ExportedProgram as it is. Dicts of modules and inputs give several methods."""
        __tracebackhide__ = True
        wanted = self._precision(precision)
        with self._attempt(wanted, keep_on_pass=False) as evidence:
            source = Source(module, inputs_to_lower(module, inputs), lowering_options or {})
            compilation = Compilation(self._soc, wanted, compiler_options or {})
            program = self._lower(evidence, source, compilation, lowered.named_ops(allow_cpu))
            widths.check_program(program, wanted)
            return program

    def lower_with(
        self,
        recipe: Callable[[Any], Any],
        *,
        precision: str | None = None,
        allow_cpu: Any = (),
        compiler_options: Mapping[str, Any] | None = None,
    ) -> Program:
        """Call `recipe(compiler_specs)` in a child process. It returns a program manager or a `.pte`'s bytes."""
        __tracebackhide__ = True
        wanted = self._precision(precision)
        with self._attempt(wanted, keep_on_pass=False) as evidence:
            compilation = Compilation(self._soc, wanted, compiler_options or {})
            compilation.check()
            with self._caller.progress("lowering"):
                program = self._session.lowerer.lower_with(recipe, compilation, self._settings.timeout)
            widths.check_program(program, wanted)
            return _accept(evidence, program, lowered.named_ops(allow_cpu))

    def verify(
        self,
        program: Any,
        module: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        quantized: GraphModule | None = None,
        method: str = "forward",
        precision: str | None = None,
        check: Any = None,
        allow_cpu: Any = (),
        more_inputs: Iterable[Any] = (),
        max_latency_ms: float | None = None,
        **settings: Any,
    ) -> Result:
        """Run a Program, a program manager, or a `.pte` by path or as bytes, and compare it with `module`."""
        __tracebackhide__ = True
        this = self._using(settings)
        if not isinstance(program, Program):
            program = _pte_of(program)
            # A .pte does not name its precision, and an fp16 one must not be judged by a quantized one's floor.
            precision = precision or ("fp16" if quantized is None and read_method(program, method).fp16 else None)
        wanted = self._precision(precision or getattr(program, "precision", None))
        with this._attempt(wanted) as evidence:
            signature = Signature(inputs, kwargs)
            evidence.method = method
            evidence.calls = calls = signature.calls(more_inputs, same_shapes=False)
            this._adopt(evidence, program, wanted, allow_cpu)
            if isinstance(program, Program):
                widths.check_program(program, wanted, method)
            if quantized is not None:
                widths.check_module(quantized, wanted)
            eager = run_eagerly(module, signature, calls)
            graph = quantized
            with contextlib.suppress(QnnError):  # the graph only gives the op names and the depth
                captured, _ = capture(module, signature)
                graph, evidence.record.ops = quantized or captured, graphs.op_names(captured)
            evidence.expectation = expect(eager, graph, calls, wanted, as_checks(check))
            return this._run_and_judge(evidence, eager[0], max_latency_ms)

    def run(self, program: Program, inputs: Any, *, method: str = "forward", debug_buffer_size: int = 0) -> Execution:
        """Run a Program once and judge nothing, for outputs that have no reference, or to see its log or tensors."""
        __tracebackhide__ = True
        if not isinstance(program, Program):
            raise InputError(f"run takes a Program, not {type(program).__name__}. For a .pte, use verify().")
        wanted = self._precision(program.precision)
        with self._attempt(wanted) as evidence:
            evidence.method, evidence.calls = method, [Signature(inputs).example]
            self._adopt(evidence, program, wanted, ())
            if self._settings.compile_only:
                raise NothingRuns("--qnn-compile-only runs nothing, and this test needs a run")
            job = dataclasses.replace(self._job(evidence), debug_buffer_size=debug_buffer_size)
            execution = self._execute(evidence, job)
            self._profile(evidence, None)
            return execution

    def _using(self, settings: Mapping[str, Any]) -> Pipeline:
        other = copy.copy(self)
        other._settings = override(self._settings, settings)
        return other

    def _precision(self, name: str | None) -> Precision:
        return find_precision(self._caller.precision if name is None else name)

    def _attempt(self, precision: Precision, *, keep_on_pass: bool = True) -> Any:
        return self._caller.attempt(self._soc, precision, self._settings.target, keep_on_pass=keep_on_pass)

    def _lower(self, evidence: Evidence, source: Source, compilation: Compilation, on_cpu: frozenset[str]) -> Program:
        with self._caller.progress("lowering"):
            return _accept(evidence, self._session.lower(source, compilation, self._settings), on_cpu)

    def _adopt(self, evidence: Evidence, program: Any, precision: Precision, allow_cpu: Any) -> None:
        if isinstance(program, Program):
            lowered.describe_pte(program.pte, self._soc, precision.name)  # refuses another SoC's program
            _accept(evidence, program, frozenset(program.cpu_ops))
        else:
            _accept(evidence, lowered.describe_pte(program, self._soc, precision.name), lowered.named_ops(allow_cpu))

    def _job(self, evidence: Evidence) -> Job:
        assert evidence.program is not None
        pte, expectation = evidence.program.pte, evidence.expectation
        shapes = [[tensor.shape for tensor in call] for call in expectation.floats] if expectation else None
        return Job(pte, read_method(pte, evidence.method), evidence.calls, self._soc, shapes)

    def _execute(self, evidence: Evidence, job: Job) -> Execution:
        with self._caller.progress(f"running on the {self._settings.target}"):
            evidence.execution = execution = self._session.target.run(job, self._settings)
        evidence.record.device = execution.device
        return execution

    def _profile(self, evidence: Evidence, max_latency_ms: float | None) -> None:
        record = evidence.record
        before = self._caller.baseline.get(group_of(record.soc, record.target), {}).get(record.name)
        with self._caller.progress("profiling"):
            record_latency(record, self._session.target, self._job(evidence), self._settings, before, max_latency_ms)

    def _run_and_judge(self, evidence: Evidence, leaves: Sequence[Any], max_latency_ms: float | None) -> Result:
        __tracebackhide__ = True
        record, expectation = evidence.record, evidence.expectation
        assert expectation is not None
        record.check = "; ".join(f"{c!r}{c.reason and ': '}{c.reason}" for c in expectation.checks) or None
        if self._settings.compile_only:
            return _result(evidence, ())
        outputs = self._execute(evidence, self._job(evidence)).outputs
        record.accuracy, mismatch = compare(expectation, outputs)
        if mismatch:
            mismatch.result = _result(evidence, outputs[0])
            raise mismatch
        self._profile(evidence, max_latency_ms)
        # Python scalars and None are constants of the program, and keep their places among the tensors.
        tensors = iter(outputs[0])
        return _result(evidence, tuple(next(tensors) if isinstance(x, torch.Tensor) else x for x in leaves))


def export_and_verify(module: Any, inputs: Any, kwargs: Any = None, *, soc: str, **options: Any) -> Result:
    """`Pipeline.export_and_verify` without pytest. `options` may also hold settings, such as `device`."""
    settings = {name: options.pop(name) for name in FIELDS if name in options and name != "precision"}
    with contextlib.closing(Pipeline(soc, **settings)) as pipeline:
        return pipeline.export_and_verify(module, inputs, kwargs, **options)


def _pte_of(program: Any) -> bytes:
    pte = read_bytes(Path(program), "program") if isinstance(program, str | os.PathLike) else program
    if not isinstance(pte := getattr(pte, "buffer", pte), bytes):
        raise InputError(f"cannot run a {type(program).__name__}. Pass a Program, or call to_executorch() first.")
    return pte


def _accept(evidence: Evidence, program: Program, on_cpu: frozenset[str]) -> Program:
    record, evidence.program = evidence.record, program
    record.partitions, record.cpu_ops, record.cached = program.partitions, program.cpu_ops, program.cached
    lowered.check_delegated(program, on_cpu)
    return program


def _result(evidence: Evidence, outputs: tuple[Any, ...]) -> Result:
    record, program = evidence.record, evidence.program
    assert program is not None
    return Result(
        outputs=outputs,
        soc=find_soc(record.soc),
        precision=record.precision,
        target=record.target,
        partitions=program.partitions,
        cpu_ops=program.cpu_ops,
        accuracy=record.accuracy,
        profile=record.profile,
        program=program,
        ops=record.ops,
        device=record.device,
    )
