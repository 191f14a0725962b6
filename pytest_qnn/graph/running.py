"""Running a graph on the CPU, and leaving its state as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from pytest_qnn.compat.internals import write_count
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.graph import queries
from pytest_qnn.graph.inputs import output_leaves
from pytest_qnn.graph.reachable import Reachable
from pytest_qnn.graph.tensors import Tensors, dense_copy


def run_graph(module: GraphModule, calls: Sequence[Tensors]) -> list[Tensors]:
    """Each call's outputs, leaving the graph's state as it was."""
    with torch.no_grad(), quiet(), restored(state_of(module)):
        weights = dequantized_weights(module) if len(calls) > 1 else {}
        interpreter = Interpreter(module)
        interpreter.extra_traceback = False

        def run(*inputs: torch.Tensor) -> Any:
            return interpreter.run(*inputs, initial_env=dict(weights)) if weights else module(*inputs)

        return [tuple(map(dense_copy, output_leaves(run(*map(dense_copy, call))))) for call in calls]


def dequantized_weights(module: GraphModule) -> dict[Node, Any]:
    """The values of the nodes that only quantize or dequantize a stored tensor.

    They are the same in each call, and can take most of its time.
    """
    changing = {*queries.input_dependent(module, state=True), *queries.overwritten(module)}
    interpreter = Interpreter(module)
    with torch.no_grad():
        for node in module.graph.nodes:
            rounds = queries.is_quantize(node) or queries.is_dequantize(node)
            ready = all(source in interpreter.env for source in node.all_input_nodes)
            if node not in changing and (node.op == "get_attr" or (rounds and ready)):
                interpreter.env[node] = interpreter.run_node(node)
    return {node: value for node, value in interpreter.env.items() if node.op != "get_attr"}


def state_of(module: GraphModule) -> list[torch.Tensor]:
    """The tensors that a run of the graph may change."""
    return [queries.attribute(module, node) for node in queries.mutated_roots(module) if node.op == "get_attr"]


@contextlib.contextmanager
def restored(tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    saved = [(tensor, write_count(tensor), tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, version, before in saved:
                if write_count(tensor) != version:
                    tensor.copy_(before)


@contextlib.contextmanager
def left_as_found(model: object) -> Iterator[Reachable]:
    """Undo whatever running `model` changes in the attributes, globals and tensors that it can reach."""
    reachable = Reachable.of(model)
    dense = [x for x in reachable.tensors if x.layout == torch.strided and x.device.type == "cpu"]
    changeable = [x for x in dense if not (isinstance(x, torch.nn.Parameter) or torch.nn.parameter.is_lazy(x))]
    try:
        with restored(changeable):
            yield reachable
    finally:
        reachable.restore()
