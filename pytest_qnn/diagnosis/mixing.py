"""Ranking the layers by what their quantization costs, and finding a few to raise. This needs only the CPU.

Quantizing takes long, so a mixture is first simulated: the finer graph runs with some layers rounded as in the coarser.
"""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.difference import pool, sqnr_db
from pytest_qnn.accuracy.trace import Trace, evaluate
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import dequantized_weights
from pytest_qnn.graph.layers import LayerPrecisions, is_within
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.precision import Precision
from pytest_qnn.toolchain.quantize import QuantConfig
from pytest_qnn.util.tables import table

_CALLS_RANKED, _LAYERS_SHOWN, _REAL_TRIALS = 3, 5, 4
_OUT_OF_TIME = "the search for a few layers to raise ran out of time, so some may do instead of the whole model"


class _Mixer:
    def __init__(self, coarse: Trace, fine: GraphModule) -> None:
        self._fine, self._constants = fine, coarse.values
        varying = queries.input_dependent(coarse.graph, state=True)
        twins = {key: node for node in coarse.graph.graph.nodes for key in _keys(node)}
        # For each dequantize of the finer graph: the coarser one's, and the layers on both sides of it.
        self._sites = {
            node: (
                twin,
                twin in varying,
                {queries.module_path(x) for x in (queries.producer(node), *node.users) if queries.is_op(x)},
            )
            for node in fine.graph.nodes
            for twin in [twins.get(key) for key in _keys(node)][:1]
            if twin
        }
        self._sources = {queries.producer(node) for node, (_, varies, _) in self._sites.items() if varies}
        self._weights = dequantized_weights(fine)
        self.layers = sorted({layer for _, _, layers in self._sites.values() for layer in layers})

    def run(self, calls: Sequence[Tensors], coarse: Collection[str]) -> list[Tensors]:
        unrounded: dict[Node, Any] = {}

        def replace(_: int, node: Node, value: Any) -> Any:
            if node in self._sources:
                unrounded[node] = value
            twin, varies, layers = self._sites.get(node, (node, False, set()))
            if layers.isdisjoint(coarse):
                return value
            if not varies:
                return self._constants[twin]
            given = queries.arguments(twin)
            scale, zero = given["scale"], given["zero_point"]
            codes = (unrounded[queries.producer(node)] / scale).round() + zero
            return (codes.clamp(given["quant_min"], given["quant_max"]) - zero) * scale

        final = self._fine.graph.output_node()
        return [tuple(values[final]) for values in evaluate(self._fine, calls, replace, {final}, known=self._weights)]


def suggest(
    coarse: Trace,
    fine: GraphModule,
    config: QuantConfig,
    finer: Precision,
    good_enough: Callable[[Sequence[Tensors]], bool],
    passes: Callable[[QuantConfig], bool],
    deadline: float,
) -> list[str]:
    """The ranking, and a `layer_precision` if one with at most half of the layers has been seen to pass."""
    mixer, calls = _Mixer(coarse, fine), coarse.captured.calls
    named = [layer for layer in mixer.layers if layer]
    if len(named) < 2:
        return []
    best, costs = mixer.run(calls[:_CALLS_RANKED], ()), {}
    for layer in named:
        if time.monotonic() > deadline:
            return [_OUT_OF_TIME]
        costs[layer] = _worst_db(mixer.run(calls[:_CALLS_RANKED], {layer}), best)
    rows = [[layer, f"{costs[layer]:.1f}"] for layer in sorted(named, key=costs.__getitem__)[:_LAYERS_SHOWN]]
    lines = [f"the layers that cost most, each with the outputs' SQNR if it alone is at {config.precision.name}:"]
    lines += table(["layer", "dB"], rows, indent="  ")

    def covered(paths: Collection[str]) -> set[str]:
        return {layer for layer in named if any(is_within(layer, path) for path in paths)}

    # A layer's own ops can be raised only with all below it, so those count against it.
    order = sorted(named, key=lambda layer: costs[layer] + 10 * math.log10(len(covered([layer]))))
    counts = sorted({round(1.25**power) for power in range(60)} | {len(order)})
    trials, raised = 0, set[str]()
    for count in counts:
        before, raised = raised, covered(order[:count])
        if len(raised) > len(named) / 2 or trials == _REAL_TRIALS:
            break
        if time.monotonic() > deadline:
            return [*lines, _OUT_OF_TIME]
        if raised != before and good_enough(mixer.run(calls, set(mixer.layers) - raised)):
            trials += 1
            paths = {path: finer.name for path in sorted(raised) if path not in covered(raised - {path})}
            if passes(dataclasses.replace(config, layers=LayerPrecisions.of(paths, config.precision, config.soc))):
                share = f"which raises {len(raised)} of {len(named)} layers"
                return [
                    *lines,
                    f"try: layer_precision={paths!r}, {share}, and with which the fake-quantized module passes",
                ]
    return lines


def _keys(node: Node) -> list[tuple[str, int]]:
    """A dequantize is known by the op that takes it, since the ops keep their names at any precision."""
    users = node.users if queries.is_dequantize(node) else ()
    return [(user.name, user.all_input_nodes.index(node)) for user in users]


def _worst_db(outputs: Sequence[Tensors], best: Sequence[Tensors]) -> float:
    columns = zip(zip(*outputs, strict=True), zip(*best, strict=True), strict=True)
    return min(sqnr_db(pool(got), pool(want)) for got, want in columns)
