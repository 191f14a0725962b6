"""Questions about FX graphs that several stages ask."""

from __future__ import annotations

import itertools
import operator
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.compat.internals import TorchOp, pytree, schema_of
from pytest_qnn.graph.kinds import Kind, short_name

REPLACED = "qnn_replaced"
SCALES_ROUNDED = "qnn_scales_rounded"
_RMS_NORM_BACKWARDS = ("mul", "mul", "rsqrt", "add", "mean", "pow")


def op_name(target: Any) -> str:
    """ "aten.add.Tensor", for an ATen op and for its edge twin alike."""
    return str(target) if isinstance(target, TorchOp) else getattr(target, "__name__", str(target))


class Replaced(NamedTuple):
    op: str  # as the user wrote it
    faults: tuple[str, ...] = ()  # those whose work-arounds led from it to the node


def replaced(node: Node) -> Replaced:
    return Replaced(*node.meta.get(REPLACED) or [op_name(node.target)])


def replace(node: Node, function: Callable[..., Any], fault_id: str) -> None:
    """The ops that it is traced into inherit the node's layer and line. Passes match on the rest, which is dropped."""
    op, faults = replaced(node)
    node.target = function
    node.meta = {key: node.meta[key] for key in ("nn_module_stack", "stack_trace", "val") if key in node.meta}
    node.meta[REPLACED] = op, (*faults, fault_id)


def is_quantize(node: Node) -> bool:
    return node.op == "call_function" and ".quantize_" in op_name(node.target)


def is_dequantize(node: Node) -> bool:
    return node.op == "call_function" and ".dequantize_" in op_name(node.target)


def producer(node: Node) -> Node:
    """The node behind a chain of quantize and dequantize."""
    while is_quantize(node) or is_dequantize(node):
        node = node.all_input_nodes[0]
    return node


def dequantized(node: Node) -> Node:
    """Where a result can be read without changing how it is quantized."""
    return next((read for user in node.users if is_quantize(user) for read in user.users), node)


def twins(node: Node) -> list[Node]:
    """The nodes that hold the same values: each user of a quantized tensor has a dequantize of its own."""
    return list(filter(is_dequantize, node.all_input_nodes[0].users)) if is_dequantize(node) else [node]


def before_reshapes(node: Node) -> Node:
    """The node whose values this one only hands on. The quantizer puts nothing after a dropout, for one."""
    return before_reshapes(node.all_input_nodes[0]) if is_reshape(node) else node


def is_reshape(node: Node) -> bool:
    """Whether the op hands on its input's values, in their order."""
    if node in Kind.CAST:
        return [x.dtype for x in values(node)] == [x.dtype for x in values(node.all_input_nodes[0])]
    return node in Kind.RESHAPE


def folds_with_its_norm(node: Node) -> bool:
    """Whether it is a convolution that is lowered as one op with the BatchNorm after it."""
    return node in Kind.CONVOLUTION and [user in Kind.BATCH_NORM for user in node.users] == [True]


def is_folded_norm(node: Node) -> bool:
    return node in Kind.BATCH_NORM and folds_with_its_norm(node.all_input_nodes[0])


def is_op(node: Node) -> bool:
    """Whether the node computes something, as opposed to plumbing, assertions and (de)quantization."""
    if node.op != "call_function" or node.target is operator.getitem or is_quantize(node) or is_dequantize(node):
        return False
    return not re.search(r"\._assert|\.sym_|^_?operator\.", op_name(node.target)) and (
        "val" not in node.meta or bool(values(node))
    )


def values(node: Node) -> list[torch.Tensor]:
    """The fake tensors that the node yields."""
    return [value for value in pytree.tree_leaves(node.meta.get("val")) if isinstance(value, torch.Tensor)]


def yields_float(node: Node) -> bool:
    return any(value.is_floating_point() for value in values(node))


def input_dependent(module: GraphModule, *, state: bool = False) -> set[Node]:
    """The nodes whose value depends on an input, or with `state` also on a buffer that the graph changes."""
    return descendants([*module.graph.find_nodes(op="placeholder"), *(mutated_roots(module) if state else ())])


def op_names(module: GraphModule) -> tuple[str, ...]:
    return tuple(sorted({op_name(node.target) for node in module.graph.nodes if is_op(node)}))


def varying_ops(module: GraphModule) -> list[Node]:
    """The ops that a call runs, in order. Those that compute constants are folded when the graph is lowered."""
    return sorted(filter(is_op, input_dependent(module, state=True)))


def computing_ops(module: GraphModule) -> list[Node]:
    """What counts as an op of its own: no folded BatchNorm, and no reshape unless there is nothing else."""
    ops = varying_ops(module)
    return [op for op in ops if not (is_reshape(op) or is_folded_norm(op))] or ops[:1]


def only_op(module: GraphModule) -> Node | None:
    ops = computing_ops(module)
    return ops[0] if len(ops) == 1 else None


def attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by the names in its schema."""
    schema = schema_of(node.target)
    names = [argument.name for argument in schema.arguments] if schema else []
    return dict(zip(names, node.args, strict=False)) | dict(node.kwargs)


def writes_to(node: Node) -> Node | None:
    """The tensor that an op changes in place."""
    return node.all_input_nodes[0] if getattr(schema_of(node.target), "is_mutable", False) else None


def is_view(node: Node) -> bool:
    return _aliases_its_input(node) and not writes_to(node)


def mutated_roots(module: GraphModule) -> set[Node]:
    """The inputs and attributes that the graph writes to, directly or through a view."""
    roots = {root(node) for node in module.graph.nodes if writes_to(node)}
    return {node for node in roots if node.op in ("placeholder", "get_attr")}


def overwritten(module: GraphModule) -> set[Node]:
    """The nodes whose memory a later op writes to."""
    last = {root(node): node for node in module.graph.nodes if writes_to(node)}
    last |= {each.all_input_nodes[0]: write for each, write in last.items() if each.target is operator.getitem}
    return {node for node in module.graph.nodes if node < last.get(root(node), node)} if last else set()


def reached(start: Collection[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """These nodes, their neighbours, the neighbours of those, and so on."""
    found = set(start)
    pending = list(start)
    while pending:
        fresh = set(neighbours(pending.pop())) - found
        found |= fresh
        pending += fresh
    return found


def ancestors(node: Node) -> list[Node]:
    """The node and all that it is computed from, in the graph's order."""
    return sorted(reached([node], lambda each: each.all_input_nodes))


def descendants(nodes: Collection[Node]) -> set[Node]:
    """The nodes and all that is computed from them."""
    return reached(nodes, lambda node: node.users)


def from_the_last_products_on(module: GraphModule) -> set[Node]:
    """The nodes from which an output is reached without passing through a further convolution or matrix product."""
    return reached([module.graph.output_node()], lambda node: () if node in Kind.PRODUCT else node.all_input_nodes)


def root(node: Node) -> Node:
    """The tensor whose memory the node shares."""
    while node.all_input_nodes and _aliases_its_input(node):
        node = node.all_input_nodes[0]
    return node


def _aliases_its_input(node: Node) -> bool:
    if node.target is operator.getitem:
        return _aliases_its_input(node.all_input_nodes[0])
    schema = schema_of(node.target)
    return bool(schema and schema.arguments and schema.arguments[0].alias_info)


def quantized_bits(node: Node) -> int:
    """The width of the integers that a quantize or dequantize node works on."""
    given = arguments(node)
    return int(given["quant_max"] - given["quant_min"]).bit_length()


def step_of(node: Any) -> float | None:
    """The quantization scale of a result that has just one."""
    source = before_reshapes(node) if isinstance(node, Node) else None
    scale = arguments(source).get("scale") if source and is_dequantize(source) else None
    return scale if isinstance(scale, float) else None


def has_exact_block_scales(node: Node) -> bool:
    """Lowering will round them, as the plugin has done already in a graph that it quantized."""
    return "dequantize_affine" in op_name(node.target) and SCALES_ROUNDED not in node.meta


def module_path(node: Node) -> str:
    """The submodule that the node came from, as the user's model names it; empty for the model itself."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    paths = [path for path, _ in stack if "__import_" not in path]  # a library's global is no layer of the model
    path = re.sub(r"^L\['self'\]\.?", "", paths[-1]) if paths else ""
    # Capturing makes the model an attribute of a wrapper. A module that is lowered as it is has no such prefix.
    wrapped = any("_TensorsOnly" in str(kind) for _, kind in stack)
    return f"{path}.".removeprefix("model.")[:-1] if wrapped else path


def outputs(module: GraphModule) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(module.graph.output_node().args[0]) if isinstance(leaf, Node)]


def inputs(module: GraphModule) -> list[torch.Tensor]:
    return [value for node in module.graph.find_nodes(op="placeholder") for value in values(node)]


def rms_norm_parts(last: Node) -> list[Node]:
    """The ops of a spelled-out RMS norm from its square on, if `last` is its product with the weight."""
    chain = [last]
    for name, before in itertools.pairwise(_RMS_NORM_BACKWARDS):
        sources = map(before_reshapes, chain[-1].all_input_nodes)
        found = next((node for node in sources if short_name(node.target) == before), None)
        if found is None or short_name(chain[-1].target) != name:
            return []
        chain.append(found)
    casts = [node for part in chain[:-1] for node in part.all_input_nodes if before_reshapes(node) in chain]
    return sorted({*chain[1:], *casts})
