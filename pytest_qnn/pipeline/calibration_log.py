"""Noting the inputs with which a user calibrates or trains a prepared module by calling it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import GraphModule

from pytest_qnn.graph.inputs import in_the_examples_size
from pytest_qnn.graph.tensors import Tensors, dense_copy
from pytest_qnn.toolchain.quantize import Quantized, calibrate, hash_of

_LOG = "qnn_calibration_log"


class CalibrationLog:
    """A hash of each call. A copy of the module shares its log."""

    def __init__(self, prepared: GraphModule, example: Tensors) -> None:
        self._example = example
        self._seen: set[int] = set()
        self._in_a_call = False
        self._is_paused = False
        self._is_complete = True
        prepared.register_forward_pre_hook(self._start_a_call, with_kwargs=True)
        prepared.register_forward_hook(self._end_a_call, always_call=True)
        for node in prepared.graph.find_nodes(op="call_module", sort=False):
            prepared.get_submodule(node.target).register_forward_pre_hook(self._note_an_observation)
        prepared.meta[_LOG] = self

    @staticmethod
    def of(prepared: GraphModule) -> CalibrationLog | None:
        log: CalibrationLog | None = prepared.meta.get(_LOG)
        return log

    def calibrate(self, prepared: Quantized, batches: Iterable[Tensors]) -> Quantized:
        """Calibrate and convert. The logged calls are calibration data too; if some were missed, that is unknown."""
        was_loaded = not self._seen and any(map(_has_a_range, prepared.graph.modules()))
        self._is_paused = True  # a copy of the module has other batches
        try:
            quantized = calibrate(prepared, batches)
        finally:
            self._is_paused = False
        if was_loaded or not self._is_complete:
            return dataclasses.replace(quantized, calibration=None)
        return dataclasses.replace(quantized, seen={*quantized.seen, *self._seen})

    def _start_a_call(self, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        tensors = tuple(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        if len(tensors) == len(self._example) and not (self._is_paused or torch.compiler.is_compiling()):
            batch = tuple(dense_copy(x.detach().cpu()) for x in tensors)
            self._seen.update(map(hash_of, [batch, *in_the_examples_size(batch, self._example)]))
            self._in_a_call = True

    def _end_a_call(self, *_: object) -> None:
        self._in_a_call = False

    def _note_an_observation(self, *_: object) -> None:
        """Note that an observer was called.

        `forward`, and a copy of the module, pass by the module's own hooks, but not by those of its observers.
        """
        self._is_complete &= self._in_a_call or self._is_paused

    def __deepcopy__(self, memo: object) -> CalibrationLog:
        return self


def _has_a_range(observer: torch.nn.Module) -> bool:
    low = getattr(observer, "min_val", None)
    return isinstance(low, torch.Tensor) and bool(low.isfinite().any())
