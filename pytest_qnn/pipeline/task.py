"""What a user asks for, checked once, whichever function they call."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pytest_qnn.accuracy.checks import Check, as_checks
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.accuracy.verdict import SkipOpsReason
from pytest_qnn.errors import InputError
from pytest_qnn.faults.context import MatchContext, Range
from pytest_qnn.faults.named import as_workarounds
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.layers import LayerPrecisions
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.decoding import Decoding, Forcing
from pytest_qnn.pipeline.options import DEFAULTS
from pytest_qnn.precision import Precision, find_precision
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.toolchain.lower import CompilerConfig
from pytest_qnn.toolchain.quantize import QuantConfig
from pytest_qnn.toolchain.quantized_io import as_wanted


@dataclass(frozen=True, kw_only=True, repr=False)
class Task:
    """A module with its calls, and how to quantize, lower and judge it."""

    module: Any
    signature: Signature
    dims: tuple[Any, ...] | None
    calls: Sequence[Tensors]
    decoding: Decoding | None
    workarounds: bool | frozenset[str]
    config: QuantConfig
    compiler: CompilerConfig
    lowering_options: Mapping[str, Any]
    method: str
    checks: tuple[Check | TaskCheck, ...]
    allow_cpu: Allowed
    allow_float: Allowed
    allow_inexact: Allowed
    outputs_only: bool
    max_latency_ms: float | None
    exported: Captured | None = None  # from an earlier try, so that advice need not export the module again
    ranges: dict[object, list[Range]] = field(default_factory=dict)  # which work-arounds measured, for later tries
    lowered_elsewhere: bool = False  # the program to verify is not known to come from this module
    methods: tuple[Task, ...] = ()  # of a decoder: one for each method of its program, in the order in which they run

    @classmethod
    def parse(
        cls,
        soc: Soc,
        precision: Precision,
        settings: Settings,
        /,
        module: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        *,
        method: str = "forward",
        any_shapes: bool = False,
        in_floats: Callable[[Tensors], Tensors] = tuple,
        **given: Any,
    ) -> Task:
        """Check a call's arguments. `given` has the options.

        With `any_shapes`, the program says what fits. `in_floats` dequantizes the tensors of a call.
        """
        options = types.SimpleNamespace(**DEFAULTS | given)
        budget = options.max_latency_ms
        if budget is not None and not (isinstance(budget, int | float) and budget > 0):
            raise InputError(f"max_latency_ms must be a positive number, not {budget!r}.")
        signature = Signature(inputs, kwargs, in_floats)
        dims = signature.dynamic_dims(module, options.dynamic_shapes)
        calls = signature.calls(options.more_inputs, same_shapes=dims is None and not any_shapes)
        decoding = Decoding.of(
            options.feedback, options.steps, signature, other_inputs=len(calls) > 1 or dims is not None
        )
        calibration = options.calibration
        if isinstance(calibration, Iterator) and precision.weight_bits:  # work-arounds and advice need it again
            calibration = DiskBackedCalls(
                signature.calibration(calibration, signature.keywords(module), same_shapes=not dims)
            )
        config = QuantConfig(
            soc,
            precision,
            per_channel=options.per_channel,
            block_size=options.block_size,
            observer=options.observer,
            quantizer=options.quantizer,
            qat=options.qat,
            calibration=calibration,
            speed_up=not settings.no_speedups,
            layers=LayerPrecisions.of(options.layer_precision, precision, soc),
            quantized_io=as_wanted(options.quantized_io),
        )
        if config.quantized_io and not precision.activation_bits:
            raise InputError(
                f"quantized_io needs integer activations, which {precision.name} lacks. Drop one of the two."
            )
        return cls(
            module=module,
            signature=signature,
            dims=dims,
            calls=calls,
            decoding=decoding,
            workarounds=as_workarounds(options.workarounds),
            config=config.for_several_batches() if calibration is not None or len(calls) > 1 or decoding else config,
            compiler=CompilerConfig.of(soc, precision, options.compiler_options, shared_buffer=settings.shared_buffer),
            lowering_options={**(options.lowering_options or {}), **({"dynamic_shapes": dims} if dims else {})},
            method=method,
            checks=as_checks(options.check),
            allow_cpu=Allowed.of(options.allow_cpu),
            allow_float=Allowed.of(options.allow_float, options.allow_cpu),
            allow_inexact=Allowed.of(options.allow_inexact),
            outputs_only=settings.outputs_only,
            max_latency_ms=budget,
        )

    @property
    def forcing(self) -> Forcing | None:
        return self.decoding.forcing if self.decoding else None

    @property
    def each_method(self) -> list[Task]:
        """The task of each method of the program, with this one in its place."""
        others = (dataclasses.replace(each, methods=self.methods) for each in self.methods)
        return [self if each.method == self.method else each for each in others] or [self]

    @property
    def skip_ops(self) -> SkipOpsReason | None:
        """Why the ops are not read, if they are not."""
        if self.lowered_elsewhere:
            return SkipOpsReason.LOWERED_ELSEWHERE
        if self.compiler.options.get("saver"):  # a second program would overwrite its record
            return SkipOpsReason.SAVER
        return SkipOpsReason.OUTPUTS_ONLY if self.outputs_only else None

    def after(self, earlier: Task) -> Task:
        """This stage's task, with what an earlier stage was given. What either allows is allowed."""
        options = {**earlier.compiler.options, **self.compiler.options}
        return dataclasses.replace(
            self,
            dims=earlier.dims or self.dims,
            workarounds=earlier.workarounds,
            config=earlier.config,
            compiler=dataclasses.replace(self.compiler, options=options),
            lowering_options={**earlier.lowering_options, **self.lowering_options},
            allow_cpu=Allowed(earlier.allow_cpu.names | self.allow_cpu.names),
            allow_float=Allowed(earlier.allow_float.names | self.allow_float.names),
            allow_inexact=Allowed(earlier.allow_inexact.names | self.allow_inexact.names),
        )

    def with_its_export(self, captured: Captured) -> Task:
        """The task with the module's graph as it was before any work-around."""
        graph = captured.original or captured.graph
        exported = Captured(captured.model, captured.signature, captured.dims, captured.calls, graph, captured.eager)
        return dataclasses.replace(self, exported=exported)

    def varied(self, changes: Mapping[str, Any]) -> Task:
        """The task with those arguments changed that advice can name. `allow_cpu` adds to the test's own."""
        config = self.config
        precision = find_precision(changes.get("precision", config.precision.name))
        config = dataclasses.replace(
            config,
            precision=precision,
            layers=LayerPrecisions.of(changes.get("layer_precision", config.layers.names), precision, config.soc),
            observer=changes.get("observer", config.observer),
            per_channel=changes.get("per_channel", config.per_channel),
        )
        return dataclasses.replace(
            self,
            config=config,
            compiler=dataclasses.replace(self.compiler, precision=precision),
            methods=tuple(each.varied(changes) for each in self.methods),
            lowered_elsewhere=False,
            workarounds=as_workarounds(changes.get("workarounds", self.workarounds)),
            allow_cpu=Allowed.of(self.allow_cpu.names, changes.get("allow_cpu", ())),
            allow_float=Allowed.of(self.allow_float.names, changes.get("allow_cpu", ())),
        )

    def context(self, captured: Captured) -> MatchContext:
        return MatchContext(captured, self.config, {**self.compiler.options, **self.lowering_options})
