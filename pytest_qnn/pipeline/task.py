"""What a user asks for, checked once, whichever function they call."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pytest_qnn.accuracy.checks import Check, as_checks
from pytest_qnn.accuracy.judging import Waiver
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.errors import InputError
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.layers import LayerPrecisions
from pytest_qnn.graph.spool import Spool
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.decoding import Decoding
from pytest_qnn.precision import Precision, find_precision
from pytest_qnn.records import Soc
from pytest_qnn.settings import Settings
from pytest_qnn.toolchain.lower import CompilerConfig
from pytest_qnn.toolchain.quantize import QuantConfig


@dataclass(frozen=True, kw_only=True)
class Task:
    module: Any
    signature: Signature
    dims: tuple[Any, ...] | None
    calls: Sequence[Tensors]
    decoding: Decoding | None
    workarounds: bool
    config: QuantConfig
    compiler: CompilerConfig
    lowering_options: Mapping[str, Any]
    method: str
    checks: tuple[Check | TaskCheck, ...]
    allow_cpu: Allowed
    allow_float: Allowed
    allow_inexact: Allowed
    waiver: Waiver | None
    max_latency_ms: float | None

    @classmethod
    def parse(
        cls,
        soc: Soc,
        precision: Precision,
        settings: Settings,
        /,
        *,
        module: Any,
        inputs: Any,
        kwargs: Mapping[str, Any] | None = None,
        layer_precision: Mapping[str, str] | None = None,
        calibration: Iterable[Any] | None = None,
        check: Any = None,
        allow_cpu: object = (),
        allow_float: object = (),
        allow_inexact: object = (),
        workarounds: bool = False,
        per_channel: bool = True,
        block_size: int = 32,
        observer: Any = None,
        quantizer: Any = None,
        qat: bool = False,
        compiler_options: Mapping[str, Any] | None = None,
        lowering_options: Mapping[str, Any] | None = None,
        dynamic_shapes: Any = None,
        more_inputs: Iterable[Any] = (),
        feedback: Any = None,
        steps: int | None = None,
        max_latency_ms: float | None = None,
        method: str = "forward",
        any_shapes: bool = False,
    ) -> Task:
        """`Pipeline.export_and_verify` documents the arguments. With `any_shapes`, the program says what fits."""
        if max_latency_ms is not None and not (isinstance(max_latency_ms, int | float) and max_latency_ms > 0):
            raise InputError(f"max_latency_ms must be a positive number, not {max_latency_ms!r}.")
        signature = Signature(inputs, kwargs)
        dims = signature.dynamic_dims(module, dynamic_shapes)
        calls = signature.calls(more_inputs, same_shapes=dims is None and not any_shapes)
        decoding = Decoding.of(feedback, steps, signature, other_inputs=len(calls) > 1 or dims is not None)
        if isinstance(calibration, Iterator) and precision.weight_bits:  # work-arounds and advice need it again
            calibration = Spool(signature.calibration(calibration, signature.keywords(module), same_shapes=not dims))
        config = QuantConfig(
            soc,
            precision,
            per_channel=per_channel,
            block_size=block_size,
            observer=observer,
            quantizer=quantizer,
            qat=qat,
            calibration=calibration,
            speed_up=not settings.no_speedups,
            layers=LayerPrecisions.of(layer_precision, precision, soc),
        )
        compiler = CompilerConfig.of(soc, precision, compiler_options, shared_buffer=settings.shared_buffer)
        saver = Waiver.SAVER if compiler.options.get("saver") else None  # a second program would overwrite its record
        return cls(
            module=module,
            signature=signature,
            dims=dims,
            calls=calls,
            decoding=decoding,
            workarounds=workarounds,
            config=config.for_several_batches() if calibration is not None or calls[1:2] or decoding else config,
            compiler=compiler,
            lowering_options={**(lowering_options or {}), **({"dynamic_shapes": dims} if dims else {})},
            method=method,
            checks=as_checks(check),
            allow_cpu=Allowed.of(allow_cpu),
            allow_float=Allowed.of(allow_float, allow_cpu),
            allow_inexact=Allowed.of(allow_inexact),
            waiver=saver or (Waiver.OUTPUTS_ONLY if settings.outputs_only else None),
            max_latency_ms=max_latency_ms,
        )

    def varied(self, changes: Mapping[str, Any]) -> Task:
        """With those arguments changed that advice can name. `allow_cpu` adds to the test's own."""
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
            method="forward",
            checks=changes.get("check", self.checks),
            workarounds=changes.get("workarounds", self.workarounds),
            allow_cpu=Allowed.of(self.allow_cpu.names, changes.get("allow_cpu", ())),
            allow_float=Allowed.of(self.allow_float.names, changes.get("allow_cpu", ())),
        )

    def scene(self, captured: Captured) -> Scene:
        return Scene(captured, self.config, {**self.compiler.options, **self.lowering_options})


def arguments_in(names: Mapping[str, Any]) -> dict[str, Any]:
    """From a public function's `locals()`, so that each argument in its signature reaches the Task."""
    return {name: value for name, value in names.items() if name in _ARGUMENTS}


_ARGUMENTS = {"module", "inputs", *(Task.parse.__kwdefaults__ or ())}
