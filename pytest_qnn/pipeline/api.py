"""`Pipeline`: the stages in a row, and one at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Unpack, cast

from torch.fx import GraphModule

from pytest_qnn.errors import InputError, NothingRuns, QnnError
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.pipeline import arguments as types
from pytest_qnn.pipeline import passes, staged
from pytest_qnn.pipeline.given import GivenProgram
from pytest_qnn.pipeline.inspection import Inspection, inspect
from pytest_qnn.pipeline.masks import check_masks
from pytest_qnn.pipeline.saved import Shelf
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import arguments_in
from pytest_qnn.pipeline.verifying import verify_module
from pytest_qnn.precision import PrecisionName
from pytest_qnn.records import Program, Result
from pytest_qnn.reports.saved_files import SavedPrograms
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import provenance_of
from pytest_qnn.util.tables import printable


class Pipeline:
    """`export_and_verify`, and its stages one at a time, for one SoC. Under pytest, use the `qnn_pipeline` fixture.

    Args:
        soc: A SoC's name, such as "SM8750", or an HTP version, such as "v79".
        **settings: The flags' names as keywords, such as `device="..."`.
    """

    def __init__(self, soc: str, *, _stages: Stages | None = None, **settings: Unpack[types.PipelineSettings]) -> None:
        self._stages = _stages or Stages.standalone(soc, settings)
        self._saved_programs = None if _stages else SavedPrograms.of(self._stages.settings)

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Update a script's saved programs when a call has ended. Under pytest, that waits for the test's end."""
        __tracebackhide__ = True
        try:
            yield
        except QnnError:
            self._save()
            raise
        self._save()

    def _save(self) -> None:
        if self._saved_programs:
            for line in self._saved_programs.after_a_call(self._stages.shelf.take()).lines:
                print(printable(line), file=sys.stderr)

    def close(self) -> None:
        """End the helper processes. They also end with this process."""
        self._stages.session.close()

    def export_and_verify(
        self,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        *,
        precision: PrecisionName | None = None,
        layer_precision: Mapping[str, PrecisionName] | None = None,
        calibration: Iterable[types.Inputs] | None = None,
        check: types.Checks | None = None,
        allow_cpu: types.Ops = (),
        allow_float: types.Ops = (),
        allow_inexact: types.Ops = (),
        workarounds: bool = False,
        per_channel: bool = True,
        block_size: int = 32,
        observer: types.Observer | None = None,
        quantizer: types.QuantizerOrHook | None = None,
        compiler_options: types.Keywords | None = None,
        lowering_options: types.Keywords | None = None,
        dynamic_shapes: types.DynamicShapes | None = None,
        more_inputs: Iterable[types.Inputs] = (),
        feedback: types.Feedback | None = None,
        steps: int | None = None,
        max_latency_ms: float | None = None,
        **settings: Unpack[types.CallSettings],
    ) -> Result:
        """Quantize, lower and run `module`, and fail unless each op and the outputs are right.

        Args:
            module: An `nn.Module` in eval mode, or any function. It is not changed.
            inputs: A tensor, a tuple of arguments or a mapping of keywords. Values other than tensors are compiled in.
            kwargs: Keyword arguments beside positional `inputs`.
            precision: By default the test's `qnn_precision`, or else "8a8w".
            layer_precision: Another precision for a layer and all below it, such as `{"embeddings": "16a8w"}`.
            calibration: Batches, each laid out like `inputs`. By default, `inputs` and `more_inputs`.
            check: Explicit checks, such as `Sqnr(40)` or `Agreement(0.98)`, for the floors of the outputs they read.
            allow_cpu: Ops or layer paths that may stay on the CPU, such as `{"aten.embedding.default"}`.
            allow_float: Ops or layer paths that the quantizer may leave in float.
            allow_inexact: Ops or layer paths whose own error is a note, and no failure.
            workarounds: Rewrite the ops that have a known fault. `apply_workarounds` gives that module, to ship.
            per_channel: Whether weights are quantized per channel, or else per tensor.
            block_size: Input channels per block, for "16a4w_block".
            observer: A torchao observer class for activations.
            quantizer: A quantizer in place of the backend's, or a function that adjusts the backend's.
            compiler_options: Keywords of ExecuTorch's two `generate_*_compiler_spec` functions, and `more_socs`.
            lowering_options: Keywords of ExecuTorch's `to_edge_transform_and_lower_to_qnn`.
            dynamic_shapes: As for `torch.export`.
            more_inputs: Further calls to the same loaded program, whose state carries over.
            feedback: For decoding: `feedback(inputs, outputs)` takes a call's flat tuples, and gives the next inputs.
            steps: The number of calls in all, with `feedback`.
            max_latency_ms: A budget for the median latency. It applies on devices only.
            **settings: Per-test settings, such as `timeout=60`.

        Returns:
            The outputs, the figures and the program.

        Raises:
            QnnError: Its subclass names the stage that failed.

        Example:
            export_and_verify(nn.Conv2d(3, 4, 3), torch.randn(1, 3, 8, 8), precision="16a8w")
        """
        __tracebackhide__ = True
        with self._saving(), self._stages.call(precision, settings, whole=True) as stages:
            return verify_module(stages.task(**arguments_in(locals())), stages)

    def inspect(
        self,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        *,
        precision: PrecisionName | None = None,
        per_channel: bool = True,
        block_size: int = 32,
        observer: types.Observer | None = None,
        quantizer: types.QuantizerOrHook | None = None,
    ) -> Inspection:
        """Find everything that stands between `module` and HTP, without compiling or running it.

        Args:
            module, inputs, kwargs, precision, per_channel, block_size, observer, quantizer: As for `export_and_verify`.

        Returns:
            The known `faults`, the `cpu_ops` and any other `errors`, each with its line. Print it for a summary.
        """
        __tracebackhide__ = True
        with self._stages.call(precision) as stages:
            return inspect(stages.task(**arguments_in(locals())), stages)

    def verify_pass(
        self,
        graph_pass: str | Callable[..., object],
        module: types.Model,
        inputs: types.Inputs,
        *,
        removes: Collection[str] = (),
        adds: Collection[str] = (),
        marks: Collection[str] = (),
        precision: PrecisionName | None = None,
    ) -> str:
        """Fail unless a graph pass changes the graph as stated, and leaves the numbers alone.

        A pass is applied to the captured graph, whose outputs in PyTorch must stay the same. A backend's pass that
        works on the edge program is instead watched within a whole lowering, which must then pass on the target.

        Args:
            graph_pass: The name of one of the backend's default passes; or a class or a function of a GraphModule.
            module, inputs, precision: As for `export_and_verify`.
            removes: Ops of which there must be fewer afterwards, such as `["silu"]`.
            adds: Ops of which there must be more.
            marks: Keys of `node.meta` that more nodes must have.

        Returns:
            A line for `qnn_golden`, by which `pytest-qnn coverage` counts the pass.

        Raises:
            LoweringError: The pass raises, or does not change the graph as stated.
            OutputMismatch: The numbers have changed.
        """
        __tracebackhide__ = True
        name, graph_pass, within_a_lowering = passes.resolve(graph_pass)
        stated = ([names] if isinstance(names, str) else names for names in (removes, adds, marks))
        statement = passes.Statement(name, *stated)
        if within_a_lowering:
            with passes.watching(cast(type, graph_pass)) as changes:
                self._stages.session.lowerer.close()  # a child that was kept has run the passes already
                self.export_and_verify(module, inputs, precision=precision, no_cache=True, no_diagnosis=True)
                self._stages.session.lowerer.close()
                with self._stages.call(precision):
                    statement.check(changes())
        else:
            with self._stages.call(precision) as stages:
                passes.apply_alone(statement, graph_pass, stages.capture(stages.task(module=module, inputs=inputs)))
        return f"pass {name}"

    def prepare(
        self,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        *,
        precision: PrecisionName | None = None,
        layer_precision: Mapping[str, PrecisionName] | None = None,
        workarounds: bool = False,
        per_channel: bool = True,
        block_size: int = 32,
        observer: types.Observer | None = None,
        quantizer: types.QuantizerOrHook | None = None,
        dynamic_shapes: types.DynamicShapes | None = None,
        qat: bool = False,
    ) -> GraphModule:
        """Capture `module`, and insert observers.

        Args:
            module, inputs, kwargs, precision, layer_precision, workarounds, per_channel, block_size, observer,
                quantizer, dynamic_shapes: As for `export_and_verify`. They hold for the later stages too.
            qat: Insert fake quantization instead, for training.

        Returns:
            A copy that takes the input tensors alone, and returns a flat tuple.
        """
        __tracebackhide__ = True
        with self._stages.call(precision) as stages:
            return staged.prepare(stages.task(**arguments_in(locals())), stages)

    def quantize(
        self, prepared: GraphModule, calibration: Iterable[types.Inputs] = (), *, allow_float: types.Ops = ()
    ) -> GraphModule:
        """Calibrate a prepared module and convert it. It fails if ops stay in float.

        Args:
            prepared: What `prepare` returned.
            calibration: Batches of flat tensors. None are needed if the module has seen data already.
            allow_float: Ops or layer paths that may stay in float.

        Returns:
            The fake-quantized module.
        """
        __tracebackhide__ = True
        provenance = provenance_of(prepared)
        with self._stages.call(provenance.config.precision.name if provenance else None) as stages:
            return staged.convert(stages, prepared, calibration, Allowed.of(allow_float))

    def lower(
        self,
        module: types.Lowerable | Mapping[str, types.Lowerable],
        inputs: types.Inputs | None = None,
        *,
        precision: PrecisionName | None = None,
        allow_cpu: types.Ops = (),
        compiler_options: types.Keywords | None = None,
        lowering_options: types.Keywords | None = None,
    ) -> Program:
        """Lower a module as it is, without quantizing it.

        Args:
            module: An `nn.Module` or an `ExportedProgram`. A dict of them gives a method for each key.
            inputs: Its positional inputs, or a dict of them by method.
            precision: By default what `prepare` made the module for, or else the test's.
            allow_cpu, compiler_options, lowering_options: As for `export_and_verify`.
        """
        __tracebackhide__ = True
        first = provenance_of(next(iter(module.values()), None) if isinstance(module, Mapping) else module)
        with self._stages.call(precision or (first.config.precision.name if first else None)) as stages:
            return staged.lower(stages, **arguments_in(locals()))

    def lower_with(
        self,
        recipe: Callable[[list[Any]], object],
        *,
        precision: PrecisionName | None = None,
        allow_cpu: types.Ops = (),
        compiler_options: types.Keywords | None = None,
    ) -> Program:
        """Lower with your own code, in a child process.

        Args:
            recipe: It is given the compiler specs, and returns a program manager or a `.pte`'s bytes.
            precision, allow_cpu, compiler_options: As for `lower`.
        """
        __tracebackhide__ = True
        with self._stages.call(precision) as stages:
            program = stages.lower(recipe, stages.compiler(compiler_options), Allowed.of(allow_cpu))
            widths.check_program(program, stages.precision)
            return program

    def verify(
        self,
        program: types.Runnable,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        *,
        quantized: GraphModule | None = None,
        method: str = "forward",
        precision: PrecisionName | None = None,
        check: types.Checks | None = None,
        allow_cpu: types.Ops = (),
        allow_inexact: types.Ops = (),
        more_inputs: Iterable[types.Inputs] = (),
        feedback: types.Feedback | None = None,
        steps: int | None = None,
        max_latency_ms: float | None = None,
        **settings: Unpack[types.CallSettings],
    ) -> Result:
        """Run a program, and fail unless its outputs are right; and each op too, if this process has made it.

        Args:
            program: A `Program`, a program manager, or a `.pte` by path or as bytes. What `lower` returned, or a
                Result's `program`, brings its quantized graph, its work-arounds and what was allowed for it.
            module: The float module.
            quantized: What `quantize` returned. Any other program needs it, or else only the lower floor against
                float applies.
            method: The method to run.
            precision: By default a `Program`'s own, or that in a saved program's record. A bare `.pte` names none.
            inputs, kwargs, check, allow_cpu, allow_inexact, more_inputs, feedback, steps, max_latency_ms, **settings:
                As for `export_and_verify`.
        """
        __tracebackhide__ = True
        arguments = arguments_in(locals())
        given = GivenProgram.of(program)
        judged_at = given.precision(precision, method, quantized=quantized is not None)
        with self._saving(), self._stages.call(judged_at, settings, whole=True) as stages:
            if given.saved:  # it has its record, which knows more of it than this call does
                stages = dataclasses.replace(stages, shelf=Shelf())
            adopted = given.adopt(stages, allow_cpu)
            widths.check_program(adopted, stages.precision, method)
            return staged.verify(stages, adopted, quantized, **arguments)

    def run(
        self, program: Program, inputs: types.Inputs, *, method: str = "forward", debug_buffer_size: int = 0
    ) -> Execution:
        """Run a program once and judge nothing, for outputs that have no reference, or to see its log or tensors.

        Args:
            program: What `lower` returned, or a Result's `program`.
            inputs: The input tensors.
            method: The method to run.
            debug_buffer_size: Bytes for the tensors of a program that was lowered with `dump_intermediate_outputs`.

        Returns:
            `outputs` for each call, `log`, `etdump` and `debug_buffer`.
        """
        __tracebackhide__ = True
        if not isinstance(program, Program):
            raise InputError(f"run takes a Program, not {type(program).__name__}. For a .pte, use verify().")
        with self._stages.call(program.precision, whole=True) as stages:
            calls = [Signature(inputs).example]
            stages.attempt.called(calls, method)
            GivenProgram(program).adopt(stages)
            if stages.settings.compile_only:
                raise NothingRuns("--qnn-compile-only runs nothing, and this test needs a run")
            job = Job(
                program.pte, read_method(program.pte, method), calls, stages.soc, debug_buffer_size=debug_buffer_size
            )
            check_masks(program.masks.get(method, {}), calls)
            execution = stages.run(job)
            stages.profile(program, job)
            return execution
