"""The public functions that need no Pipeline."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from torch.fx import GraphModule

from pytest_qnn.faults.rewriting import rewrite
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.layers import LayerPrecisions
from pytest_qnn.pipeline import arguments as types
from pytest_qnn.pipeline.api import Pipeline
from pytest_qnn.precision import DEFAULT_PRECISION, PrecisionName, find_precision
from pytest_qnn.records import Result
from pytest_qnn.settings import FIELDS
from pytest_qnn.socs import find_soc
from pytest_qnn.toolchain.quantize import QuantConfig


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
    per_channel: bool = True,
    observer: types.Observer | None = None,
    dynamic_shapes: types.DynamicShapes | None = None,
    more_inputs: Iterable[types.Inputs] = (),
) -> GraphModule:
    """The float module that `workarounds=True` tests, for your own export. It warns of a rewrite that it cannot make.

    Args:
        module, inputs, kwargs, precision, layer_precision, per_channel, observer, dynamic_shapes, more_inputs:
            As in the test, since some faults depend on each.
            A test with `calibration` has `observer=MinMaxObserver`.
        soc: A SoC's name, such as "SM8750".

    Returns:
        A copy that takes the input tensors alone, and returns a flat tuple.
    """
    signature = Signature(inputs, kwargs)
    dims = signature.dynamic_dims(module, dynamic_shapes)
    calls = signature.calls(more_inputs, same_shapes=dims is None)
    captured = Captured.unrun(module, signature, calls, dims)
    layers = LayerPrecisions.of(layer_precision, find_precision(precision), find_soc(soc))
    layers.refuse_unknown_paths(captured.graph)
    config = QuantConfig(find_soc(soc), find_precision(precision), per_channel, observer=observer, layers=layers)
    rewritten = rewrite(Scene(captured, config.for_several_batches() if len(calls) > 1 else config))
    for note in rewritten.notes:
        warnings.warn(note, stacklevel=2)
    return rewritten.scene.captured.graph
