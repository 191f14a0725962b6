"""Explaining whatever error the stages raise, within a cap on the time that this may take."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.accuracy.judging import Verdict
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis import Subject, diagnose
from pytest_qnn.diagnosis.explaining import Tools, explain
from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QnnError
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.variants import Variants
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.quantize import QuantConfig, Quantized

_TIMES_THE_TEST = 4
_AT_LEAST_SECONDS = 60


@dataclass(frozen=True)
class Inquiry:
    """`verify` is an `export_and_verify` that records nothing, and `retry` is that on the test's own arguments."""

    stages: Stages
    scene: Scene
    started: float
    verify: Callable[..., object]
    retry: Callable[..., object] | None

    @contextlib.contextmanager
    def explaining(self, trace: Trace | None = None, variants: Variants | None = None) -> Iterator[None]:
        __tracebackhide__ = True
        try:
            yield
        except QnnError as error:
            thorough = not (self.stages.settings.no_diagnosis or self.stages.expects(error))
            with self.stages.progress("looking for the culprit"):
                self.stages.attempt.attach(
                    explain(error, self.scene, trace, self._tools(variants) if thorough else None)
                )
            raise

    def search(
        self,
        quantized: Quantized,
        variants: Variants,
        allow_inexact: Allowed,
        mismatch: OutputMismatch,
        verdict: Verdict,
        outputs: Sequence[Tensors],
    ) -> None:
        read = variants.read if self.stages.settings.outputs_only else None
        with self.stages.progress("looking for the culprit"):
            diagnose(mismatch, Subject(quantized, verdict, outputs, variants.run, read, allow_inexact), self.deadline)

    @functools.cached_property
    def deadline(self) -> float:
        """The first use starts the clock. After a cache hit, the test's time says nothing of what a lowering costs."""
        now = time.monotonic()
        at_least = self.stages.settings.timeout if self.stages.session.last_was_cached else _AT_LEAST_SECONDS
        return now + max(at_least, _TIMES_THE_TEST * (now - self.started))

    def _tools(self, variants: Variants | None) -> Tools | None:
        if self.scene.options.get("saver"):  # a trial would overwrite its record
            return None

        def capped(trial: Callable[..., object]) -> Callable[..., object]:
            def call(*args: Any, **options: Any) -> object:
                if (seconds := self.deadline - time.monotonic()) <= 0:
                    raise TimeoutError("it ran out of time")
                return trial(*args, **options, timeout=min(seconds, self.stages.settings.timeout))

            return call

        def attempt(graph: GraphModule, runs: bool) -> object:
            return variants and (variants.run if runs else variants.lower)(graph, self.deadline)

        return Tools(capped(self.verify), self.retry and capped(self.retry), attempt if variants else None)


@contextlib.contextmanager
def explaining_a_lowering(stages: Stages, source: LoweringInput) -> Iterator[None]:
    """For `Pipeline.lower`, which has captured nothing unless it fails. A quantized module is captured as it is."""
    __tracebackhide__ = True
    try:
        yield
    except (LoweringError, NotDelegated) as error:
        if isinstance(source.module, torch.nn.Module):
            with contextlib.suppress(QnnError):
                graph = source.module if isinstance(source.module, GraphModule) else None
                captured = Captured.unrun(source.module, Signature(source.inputs), graph=graph)
                explain(error, Scene(captured, QuantConfig(stages.soc, stages.precision), source.options), None, None)
        raise
