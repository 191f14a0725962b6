"""Running the fake-quantized module with some tensors at other widths, to find what each costs the outputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from pytest_qnn.accuracy.difference import Difference, with_masks_restored
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.slices import variation_of
from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import Compute, run_graph
from pytest_qnn.graph.layers import is_within
from pytest_qnn.graph.storage import column, lazy_map, paired
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.quantize import Quantized

UNROUNDED = 32  # bits: an activation is still clipped to its calibrated range
_MOST_LAYERS = 64  # each takes a pass over the graph; a model with more is ranked by its blocks
_CALLS_RANKED = 2
_ALIKE_DB = 3


class Rounded(NamedTuple):
    """One tensor, as one op takes it."""

    node: Node  # its dequantize
    bits: int
    is_weight: bool
    layers: frozenset[str]  # on both sides of it


Bits = Mapping[Rounded, int | None]  # None: float


class Simulation:
    def __init__(self, quantized: Quantized) -> None:
        self._graph = quantized.graph
        self._floats: dict[Node, torch.Tensor] = {}
        self.tensors: list[Rounded] = []
        varying = queries.input_dependent(self._graph, state=True)
        for node in filter(queries.is_dequantize, self._graph.graph.nodes):
            places = ((op.name, op.all_input_nodes.index(node)) for op in node.users)
            weight = next((x for x in map(quantized.float_weights.get, places) if x is not None), None)
            if weight is not None and node not in varying and not _is_an_activation(node):
                self._floats[node] = weight
            if node in self._floats or _is_an_activation(node):
                ops = filter(queries.is_op, (queries.producer(node), *_takers(node)))
                layers = frozenset(map(queries.module_path, ops))
                self.tensors.append(Rounded(node, queries.quantized_bits(node), node not in varying, layers))
        self.knows_the_weights = bool(quantized.float_weights) or not self._stored

    def run(self, calls: Sequence[Tensors], bits: Bits, *, clip: bool = True) -> Sequence[Tensors]:
        """Return each call's outputs with these widths. A tensor that is not in `bits` keeps its own."""

        def constant(value: torch.Tensor) -> Compute:
            return lambda *_: value

        def handed_on(node: Node) -> Compute:
            return lambda _, values: values[node.all_input_nodes[0]]

        def rounded(node: Node, width: int | None) -> Compute:
            return lambda _, values: _as_an_activation(values[node.all_input_nodes[0]], node, width, clip)

        instead = {node: constant(value) for node, value in self._stored.items()}
        for tensor in self.tensors:
            node = tensor.node
            if node not in self._floats:
                instead[node.all_input_nodes[0]] = handed_on(node.all_input_nodes[0])
                instead[node] = rounded(node, bits.get(tensor, tensor.bits))
            elif tensor in bits:
                instead[node] = constant(_as_a_weight(self._floats[node], bits[tensor]))
        return run_graph(self._graph, calls, instead)

    @functools.cached_property
    def _stored(self) -> dict[Node, Any]:
        """Each stored weight, dequantized once for all runs."""
        changing = queries.input_dependent(self._graph, state=True) | queries.overwritten(self._graph)
        values: dict[Node, Any] = {}
        for node in self._graph.graph.nodes:
            if node.op == "get_attr" and node not in changing:
                values[node] = queries.attribute(self._graph, node)
            elif queries.is_dequantize(node) and node not in changing and values.keys() >= {*node.all_input_nodes}:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = node.target(*args, **kwargs)
        return {node: value for node, value in values.items() if node.op != "get_attr"}


def _is_an_activation(dequantize: Node) -> bool:
    """Or a constant that is quantized on each run, like one."""
    return queries.is_quantize(dequantize.all_input_nodes[0]) and queries.step_of(dequantize) is not None


def _takers(node: Node) -> list[Node]:
    passing = [user for user in node.users if queries.is_quantize(user) or queries.is_dequantize(user)]
    return [*node.users, *(op for user in passing for op in _takers(user))]


def _as_an_activation(x: torch.Tensor, dequantize: Node, bits: int | None, clip: bool) -> torch.Tensor:
    if bits is None:
        return x.clone()  # an op may write to it
    given = queries.arguments(dequantize)
    low, high = ((given[end] - given["zero_point"]) * given["scale"] for end in ("quant_min", "quant_max"))
    step = given["scale"] / 2 ** (bits - queries.quantized_bits(dequantize))
    x = x.clamp(low, high) if clip else x.clone()
    return x if bits >= UNROUNDED else x.div_(step).round_().mul_(step)


def _as_a_weight(weight: torch.Tensor, bits: int | None) -> torch.Tensor:
    """With a scale for each output channel."""
    if bits is None or bits >= 16 or weight.dim() < 2:
        return weight
    step = weight.abs().amax(tuple(range(1, weight.dim())), keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return weight.div(step).round_().mul_(step)


@dataclass(frozen=True, kw_only=True)
class Costs:
    """The outputs' SQNR in simulation, with only a part of the quantization applied."""

    activations: float | None  # None: the weights are not known in float
    weights: float | None
    clipping: float | None
    unrounded: float  # with none of it
    layers: Sequence[tuple[str, float]] = ()  # the costliest first


class SensitivityAnalysis:
    """Measures in simulation how far each rounding takes the outputs from float."""

    def __init__(
        self,
        quantized: Quantized,
        expectation: Expectation,
        check_the_time: Callable[[], None],
        *,
        centred: bool = False,
    ) -> None:
        """With `centred`, each figure is that of what varies in the outputs."""
        self._centred = centred
        assert expectation.trace
        self.quantized = quantized
        self.simulation = Simulation(quantized)
        self.expectation = expectation
        self._check_the_time = check_the_time
        self._in_float = dict.fromkeys(self.simulation.tensors)
        first = [call for call in expectation.user_calls[:_CALLS_RANKED] if call != expectation.trace.call]
        others = [] if expectation.trace.has_state else first[: _CALLS_RANKED - 1]
        self._calls = [*expectation.trace.calls, *(expectation.calls[call] for call in others)]

    def costs(self) -> Costs:
        """Measure each kind of error by itself, over all calls."""
        expectation = self.expectation
        calls = expectation.calls

        def reached(bits: dict[Rounded, int | None], *, clip: bool = True) -> float:
            self._check_the_time()
            return self._worst_db(self.simulation.run(calls, bits, clip=clip), expectation.floats)

        weights = dict.fromkeys(each for each in self.simulation.tensors if each.is_weight)
        activations = [each for each in self.simulation.tensors if not each.is_weight]
        known = self.simulation.knows_the_weights
        return Costs(
            activations=reached(weights, clip=False) if known and activations else None,
            weights=reached(dict.fromkeys(activations)) if weights or not known else None,
            clipping=reached(weights | dict.fromkeys(activations, UNROUNDED)) if known and activations else None,
            unrounded=reached(self._in_float),
            layers=[(layer, db) for layer, db in self.ranking if layer],
        )

    @functools.cached_property
    def ranking(self) -> list[tuple[str, float]]:
        """Each layer with the outputs' SQNR if it alone is quantized, worst first. The name "" is the module itself."""
        return sorted(((layer, self.alone(its)) for layer, its in self._by_layer.items()), key=lambda item: item[1])

    def costliest_tensor(self) -> tuple[Rounded, float]:
        """In the costliest layer. Of two that cost alike, the later is likely to repeat the earlier one's rounding."""
        layer, db = self.ranking[0]
        tensors = self._by_layer[layer]
        while len(tensors) > 1:
            earlier, later = ((half, self.alone(half)) for half in _halves(tensors))
            tensors, db = earlier if earlier[1] <= later[1] + _ALIKE_DB else later
        return tensors[0], db

    def alone(self, tensors: Collection[Rounded]) -> float:
        """The outputs' SQNR if only these tensors are quantized."""
        self._check_the_time()
        others = dict.fromkeys(self._in_float.keys() - tensors)
        return self._worst_db(self.simulation.run(self._calls, others), self._best)

    def layer_of(self, path: str) -> str:
        """The name under which it is ranked."""
        return max((layer for layer in self._by_layer if is_within(path, layer)), key=len, default="")

    def _worst_db(self, outputs: Sequence[Tensors], best: Sequence[Tensors]) -> float:
        """The SQNR of the worst float output, or of the worst of all if none is float."""
        floats = [index for index, want in enumerate(best[0]) if want.is_floating_point()]
        figures = []
        for index in floats or range(len(best[0])):
            want = column(best, index)
            pairs = paired(lazy_map(with_masks_restored, column(outputs, index), want), want)
            figures.append(variation_of(pairs).db if self._centred else Difference.pooled(pairs).sqnr_db)
        return min(figures)

    @functools.cached_property
    def _best(self) -> Sequence[Tensors]:
        return self.simulation.run(self._calls, self._in_float)

    @functools.cached_property
    def _by_layer(self) -> dict[str, list[Rounded]]:
        paths = {path for each in self.simulation.tensors for path in each.layers}
        depth = max((path.count(".") + 1 for path in paths), default=1)
        while depth > 1 and len({_cut(path, depth) for path in paths}) > _MOST_LAYERS:
            depth -= 1
        found: dict[str, list[Rounded]] = {}
        for each in self.simulation.tensors:
            for layer in sorted({_cut(path, depth) for path in each.layers} or {""}):
                found.setdefault(layer, []).append(each)
        return found


def _cut(path: str, depth: int) -> str:
    return ".".join(path.split(".")[:depth])


def _halves(tensors: list[Rounded]) -> list[list[Rounded]]:
    return [tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]]
