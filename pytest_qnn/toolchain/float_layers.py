"""Layers that `layer_precision` leaves in fp16 inside a quantized graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.fx import GraphModule, Node

from pytest_qnn.compat.conversions import convert_op
from pytest_qnn.graph import queries
from pytest_qnn.graph.copies import copy_graph

_MARK = "qnn_fp16"


def mark(op: Node) -> None:
    """Mark an op as one to leave in fp16, in a part of its `meta` that copies of the graph keep."""
    op.meta["custom"] = {**op.meta.get("custom", {}), _MARK: True}


def with_conversions(module: Any) -> Any:
    """What is lowered in the module's place. Nearly always, that is the module itself."""
    if isinstance(module, Mapping):
        return {name: with_conversions(each) for name, each in module.items()}
    if not (isinstance(module, GraphModule) and any(map(_is_marked, module.graph.nodes))):
        return module
    module = copy_graph(module)
    varying = queries.input_dependent(module, state=True)
    in_float: set[Node] = set()
    for node in list(module.graph.nodes):
        if queries.is_quantize(node) or node.op == "output":
            continue
        # The quantizer has no rule for some ops, and these hand a float result on.
        if _is_marked(node) or any(source in in_float and _is_float(source) for source in node.all_input_nodes):
            in_float.add(node)
    held_in_float = in_float | {x for op in in_float for x in op.all_input_nodes if x.op != "call_function"}
    for node in list(module.graph.nodes):
        for source in (x for x in node.all_input_nodes if x in varying and _is_float(x)):
            enters = node in in_float and source not in in_float and source.op == "call_function"
            if enters or (queries.is_quantize(node) and source in held_in_float):
                with module.graph.inserting_before(node):
                    converted = module.graph.call_function(convert_op(), (source,))
                converted.meta = {key: source.meta[key] for key in ("val", "nn_module_stack") if key in source.meta}
                node.replace_input_with(source, converted)
    module.recompile()
    return module


def _is_marked(node: Node) -> bool:
    return bool(node.meta.get("custom", {}).get(_MARK))


def _is_float(node: Node) -> bool:
    return queries.is_dequantize(node) or queries.yields_float(node)
