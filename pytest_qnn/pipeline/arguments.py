"""The types of the public arguments, for editors and type checkers."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypedDict, Unpack

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.tasks import TaskCheck
from pytest_qnn.precision import PrecisionName
from pytest_qnn.records import Program, Result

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


class Options(CallSettings, total=False):
    """The keywords of `Pipeline.export_and_verify`, which documents them."""

    precision: PrecisionName | None
    layer_precision: Mapping[str, PrecisionName] | None
    calibration: Iterable[Inputs] | None
    check: Checks | None
    allow_cpu: Ops
    allow_float: Ops
    allow_inexact: Ops
    workarounds: bool
    per_channel: bool
    block_size: int
    observer: Observer | None
    quantizer: QuantizerOrHook | None
    compiler_options: Keywords | None
    lowering_options: Keywords | None
    dynamic_shapes: DynamicShapes | None
    more_inputs: Iterable[Inputs]
    feedback: Feedback | None
    steps: int | None
    max_latency_ms: float | None


class OptionsAndSettings(Options, PipelineSettings, total=False):
    pass


class ExportAndVerify(Protocol):
    """The type of the `export_and_verify` fixture."""

    def __call__(
        self, module: Model, inputs: Inputs, kwargs: Keywords | None = None, **options: Unpack[Options]
    ) -> Result:
        """Quantize, lower and run `module`. `Pipeline.export_and_verify` documents each argument."""
