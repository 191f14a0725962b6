"""Running the fake-quantized module with some of its tensors at other widths, without quantizing it again."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node, map_arg

from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import Compute, run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.toolchain.quantize import Quantized

UNROUNDED = 32  # bits: an activation is still clipped to its calibrated range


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
