"""The public ways in: `Pipeline`, whose stages run in a row or one at a time, and two functions that need none."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Unpack, cast

import torch
from torch.fx import GraphModule

from pytest_qnn.advice.search import advising
from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.errors import InputError, NothingRuns, QnnError
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.pipeline import options as types
from pytest_qnn.pipeline import passes, stepwise
from pytest_qnn.pipeline.decoder_task import decoder_task
from pytest_qnn.pipeline.external_program import ExternalProgram
from pytest_qnn.pipeline.inspection import Inspection, inspect
from pytest_qnn.pipeline.masks import check_masks, graph_with_its_masks
from pytest_qnn.pipeline.options import with_options
from pytest_qnn.pipeline.origin import Origin
from pytest_qnn.pipeline.references import capture_task
from pytest_qnn.pipeline.saved import VerifiedPrograms
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.pipeline.verify import verify_module
from pytest_qnn.precision import DEFAULT_PRECISION, PrecisionName, find_precision
from pytest_qnn.records import Program, Result
from pytest_qnn.reports.saved_files import SavedPrograms
from pytest_qnn.settings import FIELDS, Settings
from pytest_qnn.socs import find_soc
from pytest_qnn.targets.base import Execution, Job
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.encodings import IoEncodings
from pytest_qnn.toolchain.pte import read_method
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
            for line in self._saved_programs.after_a_call(self._stages.verified_programs.take()).lines:
                print(printable(line), file=sys.stderr)

    def close(self) -> None:
        """End the helper processes. They also end with this process."""
        self._stages.session.close()

    @with_options
    def export_and_verify(
        self,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        **options: Unpack[types.Options],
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
            workarounds: True rewrites the ops that have a known fault. A set of ops or layer paths also decomposes
                those. `apply_workarounds` gives that module, to ship.
            quantized_io: True, or input names and output numbers: those tensors cross the boundary as integers.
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
        settings = types.settings_among(options, self.export_and_verify)
        with (
            self._saving(),
            self._stages.call(options.get("precision"), settings, whole=True) as stages,
            advising(stages),
        ):
            return verify_module(stages.task(module, inputs, kwargs, **options), stages)

    @with_options
    def verify_decoder(
        self,
        model: torch.nn.Module,
        tokens: types.Inputs,
        *,
        context: int,
        prompt: int = 0,
        **options: Unpack[types.DecoderOptions],
    ) -> Result:
        """`export_and_verify` for a causal language model from transformers, as it comes.

        It lowers a method "decode" that takes one token, and feeds the tokens through the target's own cache.

        Args:
            model: Such as `AutoModelForCausalLM` loads. It is not changed.
            tokens: One sequence of token ids: a tensor, a list, or what a tokenizer returns.
            context: The most tokens that a text can have in the program.
            prompt: If above 0, the program also gets a method "prefill" that takes this many tokens at once.
            calibration: Other sequences of token ids, of any length. By default, `tokens`.
            check: Such as `Perplexity(0.05)` or `Agreement(0.9)`, for each method.
            workarounds: It is True here unless you give it.
            precision, layer_precision, quantized_io, allow_cpu, allow_float, allow_inexact, per_channel, block_size,
                observer, quantizer, compiler_options, lowering_options, max_latency_ms, **settings: As for
                `export_and_verify`.

        Returns:
            The result of "decode". Each call's outputs are the logits, and then each layer's new key and value.
        """
        __tracebackhide__ = True
        settings = types.settings_among(options, self.verify_decoder)
        with (
            self._saving(),
            self._stages.call(options.get("precision"), settings, whole=True) as stages,
            advising(stages),
        ):
            return verify_module(decoder_task(stages, model, tokens, context, prompt, **options), stages)

    @with_options
    def inspect(
        self,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        **options: Unpack[types.QuantizerOptions],
    ) -> Inspection:
        """Find everything that stands between `module` and HTP, without compiling or running it.

        Args:
            module, inputs, kwargs, precision, per_channel, block_size, observer, quantizer: As for `export_and_verify`.

        Returns:
            The known `faults`, the `cpu_ops` and any other `errors`, each with its line. Print it for a summary.
        """
        __tracebackhide__ = True
        with self._stages.call(options.get("precision")) as stages:
            return inspect(stages.task(module, inputs, kwargs, **options), stages)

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
                self._stages.session.pool.close()  # a child that was kept has run the passes already
                self.export_and_verify(module, inputs, precision=precision, no_cache=True, no_diagnosis=True)
                self._stages.session.pool.close()
                with self._stages.call(precision):
                    statement.check(changes())
        else:
            with self._stages.call(precision) as stages:
                passes.apply_alone(statement, graph_pass, stages.capture(stages.task(module, inputs)))
        return f"pass {name}"

    @with_options
    def prepare(
        self,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        **options: Unpack[types.PrepareOptions],
    ) -> GraphModule:
        """Capture `module`, and insert observers.

        Args:
            module, inputs, kwargs, precision, layer_precision, workarounds, quantized_io, per_channel, block_size,
                observer, quantizer, dynamic_shapes: As for `export_and_verify`. They hold for the later stages too.
            qat: Insert fake quantization instead, for training.

        Returns:
            A copy that takes the input tensors alone, and returns a flat tuple.
        """
        __tracebackhide__ = True
        with self._stages.call(options.get("precision")) as stages:
            return stepwise.prepare(stages.task(module, inputs, kwargs, **options), stages)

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
        with self._stages.call(_precision_of(prepared)):
            return stepwise.convert(prepared, calibration, Allowed.of(allow_float))

    @with_options
    def lower(
        self,
        module: types.Lowerable | Mapping[str, types.Lowerable],
        inputs: types.Inputs | None = None,
        **options: Unpack[types.LoweringOptions],
    ) -> Program:
        """Lower a module as it is, without quantizing it.

        Args:
            module: An `nn.Module` or an `ExportedProgram`. A dict of them gives a method for each key.
            inputs: Its positional inputs, or a dict of them by method.
            precision: By default what `prepare` made the module for, or else the test's.
            allow_cpu, compiler_options, lowering_options: As for `export_and_verify`.
        """
        __tracebackhide__ = True
        first = next(iter(module.values()), None) if isinstance(module, Mapping) else module
        with self._stages.call(options.get("precision") or _precision_of(first)) as stages, advising(stages):
            return stepwise.lower(stages, module, inputs, options)

    @with_options
    def lower_with(
        self,
        recipe: Callable[[list[Any]], object],
        **options: Unpack[types.CompilerOptions],
    ) -> Program:
        """Lower with your own code, in a child process.

        Args:
            recipe: It is given the compiler specs, and returns a program manager or a `.pte`'s bytes.
            precision, allow_cpu, compiler_options: As for `lower`.
        """
        __tracebackhide__ = True
        with self._stages.call(options.get("precision")) as stages:
            compiler = stages.compiler(options.get("compiler_options"))
            program = stages.lower(recipe, compiler, Allowed.of(options.get("allow_cpu", ())))
            widths.check_program(program, stages.precision)
            return program

    @with_options
    def verify(
        self,
        program: types.Runnable,
        module: types.Model,
        inputs: types.Inputs,
        kwargs: types.Keywords | None = None,
        *,
        quantized: GraphModule | None = None,
        method: str = "forward",
        **options: Unpack[types.VerifyOptions],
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
        settings = types.settings_among(options, self.verify)
        given = ExternalProgram.of(program)
        judged_at = given.precision(options.get("precision"), method, quantized=quantized is not None)
        with (
            self._saving(),
            self._stages.call(judged_at, settings, whole=True) as stages,
            given.recalling_its_check(method, options.get("check")),
            advising(stages),
        ):
            if given.saved:  # it has its record, which knows more of it than this call does
                stages = dataclasses.replace(stages, verified_programs=VerifiedPrograms())
            adopted = given.adopt(stages, options.get("allow_cpu", ()))
            widths.check_program(adopted, stages.precision, method)
            return stepwise.verify(stages, adopted, quantized, module, inputs, kwargs, method=method, **options)

    def run(
        self, program: Program, inputs: types.Inputs, *, method: str = "forward", debug_buffer_size: int = 0
    ) -> Execution:
        """Run a program once and judge nothing, for outputs that have no reference, or to see its log or tensors.

        Args:
            program: What `lower` returned, or a Result's `program`.
            inputs: The input tensors. One that the program takes quantized may be given as floats or as integers.
            method: The method to run.
            debug_buffer_size: Bytes for the tensors of a program that was lowered with `dump_intermediate_outputs`.

        Returns:
            `outputs` for each call, in the program's own types; `log`, `etdump` and `debug_buffer`.
        """
        __tracebackhide__ = True
        if not isinstance(program, Program):
            raise InputError(f"run takes a Program, not {type(program).__name__}. For a .pte, use verify().")
        with self._stages.call(program.precision, whole=True) as stages:
            calls = [Signature(inputs).example]
            stages.attempt.called(calls, method)
            ExternalProgram(program).adopt(stages)
            if stages.settings.compile_only:
                raise NothingRuns("--qnn-compile-only runs nothing, and this test needs a run")
            form = read_method(program.pte, method)
            encodings = IoEncodings.of(program.pte, form)._replace(outputs={})
            job = Job(program.pte, form, calls, stages.soc, debug_buffer_size=debug_buffer_size, encodings=encodings)
            check_masks(program.masks.get(method, {}), calls)
            execution = stages.run(job)
            stages.profile(program, job)
            return execution


def export_and_verify(
    module: types.Model,
    inputs: types.Inputs,
    kwargs: types.Keywords | None = None,
    *,
    soc: str,
    **options: Unpack[types.OptionsAndSettings],
) -> Result:
    """`Pipeline.export_and_verify` without pytest.

    Args:
        module, inputs, kwargs: As for `Pipeline.export_and_verify`.
        soc: A SoC's name, such as "SM8750".
        **options: That method's other arguments, and settings such as `device`.
    """
    rest: dict[str, Any] = dict(options)
    settings = {name: rest.pop(name) for name in FIELDS if name in rest and name != "precision"}
    with contextlib.closing(Pipeline(soc, **settings)) as pipeline:
        return pipeline.export_and_verify(module, inputs, kwargs, **rest)


@with_options
def apply_workarounds(
    module: types.Model,
    inputs: types.Inputs,
    kwargs: types.Keywords | None = None,
    *,
    soc: str,
    workarounds: bool | types.Ops = True,
    **options: Unpack[types.DataOptions],
) -> GraphModule:
    """The float module that `workarounds=True` tests, for your own export. It warns of a rewrite that it cannot make.

    Args:
        module, inputs, kwargs, precision, layer_precision, calibration, per_channel, block_size, observer, quantizer,
            dynamic_shapes, more_inputs: As in the test, since some faults depend on each.
        soc: A SoC's name, such as "SM8750".
        workarounds: The test's set of ops and layer paths, if it has one.

    Returns:
        A copy that takes the input tensors alone, and returns a flat tuple.
    """
    precision = find_precision(options.get("precision") or DEFAULT_PRECISION)
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), mkldnn_off_on_amd():
        task = Task.parse(
            find_soc(soc), precision, Settings(), module, inputs, kwargs, **options, workarounds=workarounds
        )
        captured = capture_task(task)
    for reason in captured.declined:
        warnings.warn(reason, stacklevel=2)
    return graph_with_its_masks(captured)


def _precision_of(module: object) -> str | None:
    """The precision that `prepare` made the module for, if it made it."""
    origin = Origin.of_graph(module)
    return origin.task.config.precision.name if origin else None
