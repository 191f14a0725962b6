"""The public functions that need no Pipeline."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import torch
from torch.fx import GraphModule

from pytest_qnn.compat.mkldnn import mkldnn_off_on_amd
from pytest_qnn.pipeline import arguments as types
from pytest_qnn.pipeline.api import Pipeline
from pytest_qnn.pipeline.head import capture_task
from pytest_qnn.pipeline.masks import graph_with_its_masks
from pytest_qnn.pipeline.task import Task, arguments_in
from pytest_qnn.precision import DEFAULT_PRECISION, PrecisionName, find_precision
from pytest_qnn.records import Result
from pytest_qnn.settings import FIELDS, Settings
from pytest_qnn.socs import find_soc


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


def apply_workarounds(
    module: types.Model,
    inputs: types.Inputs,
    kwargs: types.Keywords | None = None,
    *,
    soc: str,
    precision: PrecisionName = DEFAULT_PRECISION,
    layer_precision: Mapping[str, PrecisionName] | None = None,
    calibration: Iterable[types.Inputs] | None = None,
    per_channel: bool = True,
    block_size: int = 32,
    observer: types.Observer | None = None,
    quantizer: types.QuantizerOrHook | None = None,
    dynamic_shapes: types.DynamicShapes | None = None,
    more_inputs: Iterable[types.Inputs] = (),
) -> GraphModule:
    """The float module that `workarounds=True` tests, for your own export. It warns of a rewrite that it cannot make.

    Args:
        module, inputs, kwargs, precision, layer_precision, calibration, per_channel, block_size, observer, quantizer,
            dynamic_shapes, more_inputs: As in the test, since some faults depend on each.
        soc: A SoC's name, such as "SM8750".

    Returns:
        A copy that takes the input tensors alone, and returns a flat tuple.
    """
    arguments = arguments_in(locals())
    with torch.inference_mode(False), torch.random.fork_rng(devices=[]), mkldnn_off_on_amd():
        task = Task.parse(find_soc(soc), find_precision(precision), Settings(), **arguments, workarounds=True)
        captured = capture_task(task)
    for reason in captured.declined:
        warnings.warn(reason, stacklevel=2)
    return graph_with_its_masks(captured)
