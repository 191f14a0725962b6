"""Finding a finer setting, for a few layers if it can be, with which the fake-quantized module passes.

It needs only the CPU. Quantizing takes long, so a mixture is first simulated: the finer graph runs with some layers
rounded as in the coarser.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.difference import pool, sqnr_db
from pytest_qnn.accuracy.expectation import Expectation, expect
from pytest_qnn.accuracy.judging import Run, Verdict, Waiver, judge
from pytest_qnn.accuracy.trace import Trace, evaluate
from pytest_qnn.diagnosis.findings import Remedy
from pytest_qnn.errors import QnnError
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import dequantized_weights
from pytest_qnn.graph.layers import LayerPrecisions, is_within
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.lab.lab import Lab
from pytest_qnn.precision import PRECISIONS, Precision
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.quantize import QuantConfig, quantize

_LADDER = ("8a8w", "16a8w", "16a16w")
_CALLS_RANKED = 3
_REAL_TRIALS = 4


def find_remedy(scene: Scene, verdict: Verdict, trace: Trace, lab: Lab) -> Remedy:
    used = scene.config
    remedy = Remedy(last_resort="precision='fp16'" if used.soc.fp16 else "other calibration data")
    if used.custom:
        return dataclasses.replace(remedy, tried=False)
    try:
        for argument, config in _finer(used):
            lab.check_the_time()
            if fine := _if_it_passes(scene, config, verdict.expectation):
                remedy = dataclasses.replace(remedy, passes_with=argument)
                if config.precision != used.precision and used.precision.activation_bits and not used.layers:
                    mixer = _Mixer(trace, fine)
                    for found in _mix(remedy, scene, verdict.expectation, mixer, config.precision, lab):
                        remedy = found
                break
    except TimeoutError:
        return dataclasses.replace(remedy, out_of_time=True, tried=remedy.passes_with is not None)
    return remedy


def _finer(config: QuantConfig) -> Iterator[tuple[dict[str, object], QuantConfig]]:
    if config.observer is None:
        yield {"observer": config.for_several_batches().observer}, config.for_several_batches()
    if config.per_channel and not config.precision.blockwise:  # a faint channel's bias needs it
        yield {"per_channel": False}, dataclasses.replace(config, per_channel=False)
    current = config.precision
    for other in map(PRECISIONS.__getitem__, _LADDER):
        wide_enough = (other.activation_bits or 0) >= (current.activation_bits or 16)
        no_coarser = wide_enough and (other.weight_bits or 0) >= (current.weight_bits or 0)
        if other != current and no_coarser and not other.missing_on(config.soc):
            yield {"precision": other.name}, dataclasses.replace(config, precision=other)


def _if_it_passes(scene: Scene, config: QuantConfig, wanted: Expectation) -> GraphModule | None:
    """The module that is quantized in this way, if it passes the test's own checks in the target's place."""
    assert wanted.trace
    captured = wanted.trace.captured
    with contextlib.suppress(QnnError):
        graph = quantize(scene.captured, config).graph
        widths.check_layers(graph, config.layers)
        if config.layers and any(not match.entry.may for match in find_matches(Scene(scene.captured, config))):
            return None
        trial = expect(
            captured.eager,
            graph,
            captured.calls,
            config.precision,
            (*wanted.checks, *wanted.tasks),
            trace=Trace.of(captured, graph),
            **{name: getattr(wanted, name) for name in ("added", "made_up", "allow_inexact")},
        )
        if trial.quantized and judge(trial, Run(trial.quantized, waiver=Waiver.OUTPUTS_ONLY)).passed:
            return graph
    return None


def _mix(
    remedy: Remedy, scene: Scene, wanted: Expectation, mixer: _Mixer, finer: Precision, lab: Lab
) -> Iterator[Remedy]:
    """First the ranking; then a `layer_precision`, if one with at most half of the layers passes."""
    assert wanted.trace
    calls = wanted.trace.captured.calls
    named = [layer for layer in mixer.layers if layer]
    if len(named) < 2:
        return
    best = mixer.run(calls[:_CALLS_RANKED], ())
    costs = {}
    for layer in named:
        lab.check_the_time()
        costs[layer] = _worst_db(mixer.run(calls[:_CALLS_RANKED], {layer}), best)
    yield (remedy := dataclasses.replace(remedy, ranking=sorted(costs.items(), key=lambda item: item[1])))

    def covered(paths: Collection[str]) -> set[str]:
        return {layer for layer in named if any(is_within(layer, path) for path in paths)}

    def is_good_enough(outputs: Sequence[Tensors]) -> bool:
        return judge(dataclasses.replace(wanted, quantized=outputs, trace=None), Run(outputs)).blame is None

    # A layer's own ops can be raised only with all below it, so those count against it.
    order = sorted(named, key=lambda layer: costs[layer] + 10 * math.log10(len(covered([layer]))))
    choices = dict.fromkeys(frozenset(covered(order[: round(1.25**power)])) for power in range(60))
    trials = 0
    for raised in (each for each in choices if len(each) <= len(named) / 2):
        lab.check_the_time()
        if trials < _REAL_TRIALS and is_good_enough(mixer.run(calls, set(mixer.layers) - raised)):
            trials += 1
            outermost = [path for path in sorted(raised) if path not in covered(raised - {path})]
            paths = {path: finer.name for path in outermost if not mixer.computing.isdisjoint(covered([path]))}
            layers = LayerPrecisions.of(paths, scene.config.precision, scene.config.soc)
            if _if_it_passes(scene, dataclasses.replace(scene.config, layers=layers), wanted):
                yield dataclasses.replace(remedy, layer_precision=paths, layers_raised=len(raised))
                return


class _Mixer:
    def __init__(self, coarse: Trace, fine: GraphModule) -> None:
        self._fine = fine
        self._constants = coarse.values
        self.computing = {queries.module_path(op) for op in queries.varying_ops(fine) if widths.has_its_own_width(op)}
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
            scale = given["scale"]
            zero = given["zero_point"]
            codes = (unrounded[queries.producer(node)] / scale).round() + zero
            return (codes.clamp(given["quant_min"], given["quant_max"]) - zero) * scale

        final = self._fine.graph.output_node()
        return [tuple(values[final]) for values in evaluate(self._fine, calls, replace, {final}, known=self._weights)]


def _keys(node: Node) -> list[tuple[str, int]]:
    """A dequantize is known by the op that takes it, since the ops keep their names at any precision."""
    users = node.users if queries.is_dequantize(node) else ()
    return [(user.name, user.all_input_nodes.index(node)) for user in users]


def _worst_db(outputs: Sequence[Tensors], best: Sequence[Tensors]) -> float:
    columns = zip(zip(*outputs, strict=True), zip(*best, strict=True), strict=True)
    return min(sqnr_db(pool(got), pool(want)) for got, want in columns)
