"""The public arguments. Each option is declared once, here, with its type and its default."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.precision import PrecisionName
from pytest_qnn.records import Program, Result

Function = TypeVar("Function", bound=Callable[..., Any])
Model: TypeAlias = torch.nn.Module | torch.export.ExportedProgram | Callable[..., object]
Inputs: TypeAlias = torch.Tensor | Sequence[object] | Mapping[str, object]
Keywords: TypeAlias = Mapping[str, object]
Checks: TypeAlias = Check | TaskCheck | Iterable[Check | TaskCheck]
Ops: TypeAlias = str | Callable[..., object] | Collection[str | Callable[..., object]]
DynamicShapes: TypeAlias = Sequence[object] | Mapping[str, object]
Observer: TypeAlias = Callable[..., torch.nn.Module]
Feedback: TypeAlias = Callable[[tuple[torch.Tensor, ...], tuple[torch.Tensor, ...]], Inputs]
Lowerable: TypeAlias = torch.nn.Module | torch.export.ExportedProgram
FilePath: TypeAlias = str | os.PathLike[str]


class Quantizer(Protocol):
    """A torchao quantizer, such as the backend's `QnnQuantizer`."""

    def annotate(self, model: GraphModule) -> object: ...


class Serialized(Protocol):
    """What `to_executorch()` returns."""

    @property
    def buffer(self) -> bytes: ...


QuantizerOrHook: TypeAlias = Quantizer | Callable[[Any], Quantizer | None]
Runnable: TypeAlias = Program | Serialized | bytes | FilePath


class CallSettings(TypedDict, total=False):
    """The settings that one test or one call may change."""

    timeout: float
    outputs_only: bool
    target_calls: int
    no_diagnosis: bool
    shared_buffer: bool
    performance_mode: str
    profile: bool
    iterations: int
    warmup: int
    profile_level: int
    max_slowdown: str
    no_cache: bool


class PipelineSettings(CallSettings, total=False):
    """The settings that mean something without pytest."""

    compile_only: bool
    artifacts_dir: FilePath
    device: str | Sequence[str]
    remote_python: str
    build_dir: FilePath
    device_soc: str
    device_target: str
    device_dir: str
    adb_server: str
    adb_timeout: float
    against_emulator: bool
    save_programs: FilePath
    cache_dir: FilePath
    cache_size: float
    no_speedups: bool


class PrecisionOption(TypedDict, total=False):
    precision: Annotated[PrecisionName | None, None]


class QuantizerOptions(PrecisionOption, total=False):
    per_channel: Annotated[bool, True]
    block_size: Annotated[int, 32]
    observer: Annotated[Observer | None, None]
    quantizer: Annotated[QuantizerOrHook | None, None]


class LayerOptions(QuantizerOptions, total=False):
    layer_precision: Annotated[Mapping[str, PrecisionName] | None, None]


class GraphOptions(LayerOptions, total=False):
    dynamic_shapes: Annotated[DynamicShapes | None, None]


class ProgramOptions(TypedDict, total=False):
    workarounds: Annotated[bool | Ops, False]
    quantized_io: Annotated[bool | Collection[str | int], False]


class PrepareOptions(GraphOptions, ProgramOptions, total=False):
    qat: Annotated[bool, False]


class MoreInputsOption(TypedDict, total=False):
    more_inputs: Annotated[Iterable[Inputs], ()]


class CalibrationOption(TypedDict, total=False):
    calibration: Annotated[Iterable[Inputs] | None, None]


class DataOptions(GraphOptions, MoreInputsOption, CalibrationOption, total=False):
    pass


class CpuOptions(PrecisionOption, total=False):
    allow_cpu: Annotated[Ops, ()]


class CompilerOptions(CpuOptions, total=False):
    compiler_options: Annotated[Keywords | None, None]


class LoweringOptions(CompilerOptions, total=False):
    lowering_options: Annotated[Keywords | None, None]


class CheckOptions(CpuOptions, CallSettings, total=False):
    check: Annotated[Checks | None, None]
    allow_inexact: Annotated[Ops, ()]
    max_latency_ms: Annotated[float | None, None]


class VerifyOptions(CheckOptions, MoreInputsOption, total=False):
    feedback: Annotated[Feedback | None, None]
    steps: Annotated[int | None, None]


class DecoderOptions(LayerOptions, CalibrationOption, ProgramOptions, LoweringOptions, CheckOptions, total=False):
    allow_float: Annotated[Ops, ()]


class Options(DecoderOptions, DataOptions, VerifyOptions, total=False):
    """The keywords of `Pipeline.export_and_verify`, which documents them."""


class OptionsAndSettings(Options, PipelineSettings, total=False):
    pass


def _parameters(options: type) -> list[inspect.Parameter]:
    """The options among the keys of one of these classes. A setting has no default here."""
    hints = get_type_hints(options, include_extras=True)
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=get_args(hint)[0], default=get_args(hint)[1])
        for name, hint in hints.items()
        if get_origin(hint) is Annotated
    ]


DEFAULTS = {each.name: each.default for options in (Options, PrepareOptions) for each in _parameters(options)}


def with_options(function: Function) -> Function:
    """Spell out the keywords of the function's `**options` in its signature, and refuse any other."""
    signature = inspect.signature(function)
    (options,) = get_args(get_type_hints(function)["options"])
    parameters = [each for each in signature.parameters.values() if each.name != "options"] + _parameters(options)
    if "timeout" in options.__annotations__:
        parameters.append(inspect.Parameter("settings", inspect.Parameter.VAR_KEYWORD, annotation=CallSettings))
    signature = signature.replace(parameters=parameters)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{function.__qualname__}() {error}") from None
        return function(*args, **kwargs)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return cast(Function, checked)


def settings_among(options: Mapping[str, Any], function: Callable[..., Any]) -> dict[str, Any]:
    """The keywords that are none of the function's own, and so must be settings."""
    own = inspect.signature(function).parameters
    return {name: value for name, value in options.items() if name not in own or name == "settings"}


class ExportAndVerify(Protocol):
    """The type of the `export_and_verify` fixture."""

    def __call__(
        self, module: Model, inputs: Inputs, kwargs: Keywords | None = None, **options: Unpack[Options]
    ) -> Result:
        """Quantize, lower and run `module`. `Pipeline.export_and_verify` documents each argument."""
