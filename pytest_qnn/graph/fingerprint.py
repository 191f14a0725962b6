"""Content hashes of graphs, tensors and plain values. No path, time or address goes into one."""

from __future__ import annotations

import enum
import hashlib
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.compat.internals import HigherOrderOp, TorchOp
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import dense_copy, describe

# What an op from any other namespace decomposes into is user code, which no hash here would see.
_KNOWN_NAMESPACES = ("aten", "prims", "quantized_decomposed", "torchao", "qnn_custom", "pytest_qnn")
# Passes match on these.
_META = ("torch_fn", "source_fn_stack", "custom")
# In a graph's meta: nobody reads its nodes' names, so they do not count. A change to one layer renumbers all after it.
UNNAMED = "qnn_unnamed"


class Opaque(Exception):
    """The value's content cannot be hashed, so nothing made from it may be reused."""


def fingerprint(value: Any) -> str | None:
    """None if the value holds something opaque, such as a function."""
    digest = hashlib.sha256()
    try:
        _feed(digest, value)
    except Opaque:
        return None
    return digest.hexdigest()


def layout(value: Any) -> Any:
    """Example inputs reduced to what the compiler sees of them: their types and shapes."""
    if isinstance(value, Mapping):
        return {key: layout(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [layout(item) for item in value]
    return (describe(value), value.stride()) if isinstance(value, torch.Tensor) else value


def _feed(digest: Any, value: Any) -> None:
    def put(text: str) -> None:
        digest.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    if isinstance(value, torch.Tensor):
        put(f"tensor {describe(value)} {value.stride()} {isinstance(value, torch.nn.Parameter)}")
        digest.update(dense_copy(value).reshape(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, GraphModule):
        places = {node: place for place, node in enumerate(value.graph.nodes)}
        _feed(digest, [_node_content(value, node, places) for node in value.graph.nodes])
    elif isinstance(value, Node):
        put(f"node {value.name}")
    elif isinstance(value, Mapping):
        put("mapping")
        _feed(digest, list(value.items()))
    elif isinstance(value, tuple | list):
        put(f"sequence {len(value)}")
        for item in value:
            _feed(digest, item)
    elif isinstance(value, set | frozenset):
        put("set")
        _feed(digest, sorted(value, key=str))
    elif isinstance(value, TorchOp) and str(value).partition(".")[0] in _KNOWN_NAMESPACES:
        put(f"op {value}")
    elif value is None or isinstance(value, bool | int | float | str | bytes | slice | enum.Enum | torch.dtype):
        put(f"{type(value).__name__} {value!r}")
    elif isinstance(value, torch.device | torch.layout | torch.memory_format):
        put(repr(value))
    elif isinstance(value, HigherOrderOp) or getattr(value, "__module__", "") == "_operator":
        put(f"function {value.__name__}")
    else:
        raise Opaque


def _node_content(module: GraphModule, node: Node, places: Mapping[Node, int]) -> list[Any]:
    if node.op in ("call_module", "call_method"):
        raise Opaque
    held = queries.attribute(module, node) if node.op == "get_attr" else None
    meta = [re.sub(r" at 0x[0-9a-f]+", "", str(node.meta.get(key))) for key in _META]
    # A Program names each op's layer, and its node if that has a line.
    shown = [queries.module_path(node), bool(node.meta.get("nn_module_stack")), bool(node.meta.get("stack_trace"))]
    if module.meta.get(UNNAMED):
        operands = map_arg((node.args, node.kwargs), lambda operand: ("node", places[operand]))
        return [node.op, node.target if node.op == "call_function" else "", operands, held, meta, shown]
    return [node.op, node.name, node.target, node.args, node.kwargs, held, meta, shown]
