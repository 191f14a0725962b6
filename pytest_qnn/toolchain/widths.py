"""The widths that a graph or a program really has. Neither may carry another precision's name, or get its floor."""

from __future__ import annotations

import operator
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.errors import InputError, QuantizeError
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.layers import LayerPrecisions, is_within
from pytest_qnn.precision import Precision
from pytest_qnn.records import Program, Widths
from pytest_qnn.toolchain.quantize import QuantConfig


def weight_bits(module: GraphModule) -> dict[Node, int | None]:
    """For each convolution and linear with a constant weight: the weight's bits, or None if it is float."""
    varying = queries.input_dependent(module)
    weighted = [node for node in module.graph.nodes if node in Kind.WEIGHTED]
    return {
        node: queries.quantized_bits(node.args[1]) if queries.is_dequantize(node.args[1]) else None
        for node in weighted
        if node.args[1] not in varying
    }


def activation_bits(module: GraphModule) -> set[int]:
    varying = queries.input_dependent(module)
    return {queries.quantized_bits(node) for node in varying if queries.is_quantize(node) and _is_activation(node)}


def check_quantized(module: GraphModule, config: QuantConfig, allow_float: Allowed) -> None:
    """Refuse a graph that is not quantized as asked.

    HTP runs whatever the quantizer passed over in fp16, and the test would be green for the wrong reason.
    """
    precision = config.precision
    custom = config.custom
    layers = config.layers
    if precision.weight_bits is None:
        return check_module(module, precision)
    check_layers(module, layers)
    weights = weight_bits(module)
    activations = activation_bits(module)
    problems = []
    suspects = list[Node]()
    if precision.activation_bits is None:
        if not any(weights.values()):
            problems.append("it has no convolution or linear weight to quantize; use fp16")
    elif activations and precision.activation_bits not in activations and not layers:
        problems.append(f"its activations have {min(activations)} bits; pass the precision that the quantizer gives")
    elif (left := _float_ops(module, allow_float, config)) and not (custom and activations):
        suspects += left
        names = ", ".join(sorted({queries.op_name(node.target) for node in left}))
        problems.append(f"{names} stayed in float; test it at fp16, or name it in allow_float")
    if custom and (widths := set(filter(None, weights.values()))) and precision.weight_bits not in widths:
        problems.append(f"its weights have {min(widths)} bits; pass the precision that the quantizer gives")
    for node, bits in weights.items():
        if not custom and bits != (layers.at(node) or precision).weight_bits and not allow_float.covers_node(node):
            suspects.append(node)
            got = f"has {bits} bits" if bits else "stayed in float"
            problems.append(
                f"the weight of {queries.op_name(node.target)} {got}; name the op in allow_float to accept it"
            )
    if problems:
        error = QuantizeError(f"the module was not quantized to {precision.name}: {'. Also, '.join(problems[:4])}.")
        raise error.blaming(next(iter(suspects), None))


def has_its_own_width(op: Node) -> bool:
    """False for an op that only moves values, and so hands on its input's encoding."""
    given = {_encoding(node) for node in op.all_input_nodes if queries.is_dequantize(node)}
    own = {_encoding(node) for node in _result_quantizers(op)}
    moves = queries.is_reshape(op) or op in Kind.TRANSPOSE or op in Kind.PICK
    return op in Kind.WEIGHTED or (bool(own) and not moves and own.isdisjoint(given))


def check_layers(module: GraphModule, layers: LayerPrecisions) -> None:
    """Check that each layer in `layer_precision` has its widths, whatever made the quantizer."""
    ops = queries.varying_ops(module) if layers else []
    weights = weight_bits(module) if layers else {}
    applied = set()
    for op in ops:
        if not (asked := layers.at(op)):
            continue
        if asked.weight_bits is None:  # the next layer may quantize its result
            applied.add(queries.module_path(op))
            continue
        found = {queries.quantized_bits(node) for node in _result_quantizers(op)}
        problem = None
        if found and asked.activation_bits not in found and has_its_own_width(op):
            problem = f"left its result in {min(found)} bits. Give that precision to the layers beside it too"
        elif op in weights and weights[op] not in (None, asked.weight_bits):
            problem = f"left its weight in {weights[op]} bits. A function in `quantizer` must not undo layer_precision"
        if problem:
            message = f"layer_precision gives {asked.name} to {queries.module_path(op)}, but the quantizer {problem}."
            raise QuantizeError(message).blaming(op)
        if asked.activation_bits in found or op in weights:
            applied.add(queries.module_path(op))
    for path, asked in layers.by_path:
        if not any(is_within(each, path) for each in applied):
            raise QuantizeError(
                f"layer_precision gives {asked.name} to {path}, but no result of that layer has it: the layer is "
                "folded or fused into the one before it, or only moves values. Give that one the precision."
            )


def _result_quantizers(op: Node) -> list[Node]:
    """Find the nodes that quantize an op's results. An op with several results is quantized through each of them."""
    results = [op, *(user for user in op.users if user.target is operator.getitem)]
    return [user for result in results for user in result.users if queries.is_quantize(user)]


def _encoding(node: Node) -> tuple[object, ...]:
    return node.args[1:5]


def _is_activation(quantize: Node) -> bool:
    return not any(
        op in Kind.WEIGHTED and dequantize in op.args[1:] for dequantize in quantize.users for op in dequantize.users
    )


def _float_ops(module: GraphModule, allowed: Allowed, config: QuantConfig) -> list[Node]:
    """The ops that compute floats from the input and touch no quantized tensor."""

    def quantized_after(node: Node) -> bool:
        return any(
            queries.is_quantize(user) or (not queries.is_op(user) and quantized_after(user)) for user in node.users
        )

    return [
        node
        for node in sorted(queries.input_dependent(module))
        if queries.is_op(node)
        and queries.yields_float(node)
        and not any(map(queries.is_dequantize, node.all_input_nodes))
        and not quantized_after(node)
        and not allowed.covers_node(node)
        and config.precision_at(node).activation_bits
    ]


def check_program(program: Program, precision: Precision, method: str | None = None) -> None:
    """Check that the program has the precision. With no method named, it is enough that one of them has it."""
    _check([widths for name, widths in program.widths.items() if method in (None, name)], precision)


def check_module(module: Any, precision: Precision) -> None:
    """Check a module's widths. One with nothing quantized in it says nothing about the program."""
    if not isinstance(module, GraphModule):
        raise InputError(f"quantized must be what quantize() returned, not {type(module).__name__}.")
    weights = set(filter(None, weight_bits(module).values()))
    activations = activation_bits(module)
    widths = Widths(tuple(sorted(activations)), tuple(sorted(weights)), fp16=not activations)
    _check([widths] if widths.quantized else [], precision)


def _check(achieved: list[Widths], precision: Precision) -> None:
    if not achieved or any(precision.admits(each) for each in achieved):
        return
    if not any(each.quantized for each in achieved):
        raise QuantizeError(
            f"nothing in the program is quantized, so it is not {precision.name}. Pass precision='fp16'."
        )
    found = " and ".join(dict.fromkeys(map(str, achieved)))
    raise QuantizeError(f"the program is quantized to {found}, not {precision.name}. Pass its precision.")
