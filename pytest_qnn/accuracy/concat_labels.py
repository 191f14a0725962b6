"""Which elements of an output come from which operand of a concatenation, wherever they were moved after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.graph import queries
from pytest_qnn.graph.interpreter import GraphInterpreter
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import Tensors


def label_parts(graph: GraphModule, calls: Sequence[Tensors]) -> Sequence[Tensors]:
    """For each call and output, integers of its shape that differ by part, and are negative for a constant.

    It is empty if no output is a concatenation.
    """
    joined = _joined(graph)
    outputs = queries.outputs(graph)
    if joined.isdisjoint(outputs):
        return []
    varying = queries.input_dependent(graph)
    labels: dict[Node, Any] = {}
    found = DiskBackedCalls()

    def label(_: int, node: Node, value: Any) -> Any:
        if node.op == "output":
            found.append(tuple(labels[output] for output in outputs))
            labels.clear()
        elif not isinstance(value, torch.Tensor):  # a dynamic size
            labels[node] = value
        elif node not in joined:
            number = (len(labels) + 1) * (1 if node in varying else -1)
            labels[node] = torch.tensor(number, dtype=torch.int32).expand(value.shape)
        elif _keeps_places(node):
            labels[node] = next(labels[x] for x in node.all_input_nodes if x in joined).expand(value.shape)
        else:
            args, kwargs = map_arg((node.args, node.kwargs), labels.__getitem__)
            labels[node] = node.target(*args, **kwargs).contiguous()  # type: ignore[operator]
        return value

    GraphInterpreter(graph).run(calls, label)
    return found


def _joined(graph: GraphModule) -> set[Node]:
    """The joins, and the ops after them that only move or change each element."""
    joined: set[Node] = set()
    for node in graph.graph.nodes:
        moves = node in Kind.RESHAPE or node in Kind.TRANSPOSE or node in Kind.PICK
        sources = node.all_input_nodes[:1] if moves or node in Kind.CAST else node.all_input_nodes
        if node in Kind.JOIN or ((moves or _keeps_places(node)) and not joined.isdisjoint(sources)):
            joined.add(node)
    return joined


def _keeps_places(node: Node) -> bool:
    pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return pointwise or node in Kind.CAST or queries.is_quantize(node) or queries.is_dequantize(node)
