"""Questions about FX graphs that several stages ask."""

from __future__ import annotations

import operator
import re
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.compat.internals import TorchOp, pytree, schema_of

WEIGHTED = ("aten.conv", "aten.linear")
_TRANSPOSES = re.compile(r"aten\.(mT|movedim|numpy_T|permute|swapaxes|swapdims|t|transpose)(_copy)?\.")
_RESHAPES = re.compile(
    r"aten\.(alias|clone|contiguous|detach|(feature_)?dropout|(un)?flatten|reshape|(un)?squeeze|(_unsafe_)?view)"
    r"(_|_as|_copy)?\."
)


def op_name(target: Any) -> str:
    """ "aten.add.Tensor", for an ATen op and for its edge twin alike."""
    return str(target) if isinstance(target, TorchOp) else getattr(target, "__name__", str(target))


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


def before_reshapes(node: Node) -> Node:
    """The node whose values this one only hands on. The quantizer puts nothing after a dropout, for one."""
    return before_reshapes(node.all_input_nodes[0]) if is_reshape(node) else node


def is_reshape(node: Node) -> bool:
    """Whether the op hands on its input's values, in their order."""
    name = op_name(node.target)
    if name.startswith(("aten.to.", "aten._to_copy.", "aten.type_as.")):
        return [x.dtype for x in values(node)] == [x.dtype for x in values(node.all_input_nodes[0])]
    return bool(_RESHAPES.match(name))


def is_transpose(node: Node) -> bool:
    return bool(_TRANSPOSES.match(op_name(node.target)))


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
    found = mutated_roots(module) if state else set()
    for node in module.graph.nodes:
        if node.op == "placeholder" or any(source in found for source in node.all_input_nodes):
            found.add(node)
    return found


def op_names(module: GraphModule) -> tuple[str, ...]:
    return tuple(sorted({op_name(node.target) for node in module.graph.nodes if is_op(node)}))


def single_op(module: GraphModule) -> str:
    """The name of the graph's only op, apart from reshapes. It is empty if there are several."""
    ops = list(filter(is_op, input_dependent(module)))
    computing = [op for op in ops if not is_reshape(op)] or ops
    return op_name(computing[0].target) if len(computing) == 1 else ""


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
    roots = {_root(node) for node in module.graph.nodes if writes_to(node)}
    return {node for node in roots if node.op in ("placeholder", "get_attr")}


def overwritten(module: GraphModule) -> set[Node]:
    """The nodes whose memory a later op writes to."""
    last = {_root(node): node for node in module.graph.nodes if writes_to(node)}
    return {node for node in module.graph.nodes if (write := last.get(_root(node))) and node < write} if last else set()


def ancestors(node: Node) -> list[Node]:
    """The node and all that it is computed from, in the graph's order."""
    found, pending = {node}, [node]
    while pending:
        fresh = set(pending.pop().all_input_nodes) - found
        found |= fresh
        pending += fresh
    return sorted(found)


def _root(node: Node) -> Node:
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


def module_path(node: Node) -> str:
    """The submodule that the node came from, as the user's model names it; empty for the model itself."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return users_path(stack[-1][0]) if stack else ""


def users_path(path: str) -> str:
    """A submodule's path without the wrapper that capturing puts around the model."""
    return re.sub(r"^(L\['self'\]\.?)?(model\b\.?)?", "", path)


def outputs(module: GraphModule) -> list[Node]:
    return [leaf for leaf in pytree.tree_leaves(module.graph.output_node().args[0]) if isinstance(leaf, Node)]


def inputs(module: GraphModule) -> list[torch.Tensor]:
    return [value for node in module.graph.find_nodes(op="placeholder") for value in values(node)]
