"""Working out what a program should return, from the float module and the fake-quantized graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.checks import Check
from pytest_qnn.accuracy.defaults import Tolerances
from pytest_qnn.accuracy.parts import label_parts
from pytest_qnn.accuracy.tasks import TaskCheck, first_unmet
from pytest_qnn.accuracy.verdict import Expectation, form_error, refuse_vacuous_checks
from pytest_qnn.errors import QuantizeError, summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.precision import Precision
from pytest_qnn.toolchain import widths


def expect(
    eager: Sequence[Sequence[Any]],
    graph: GraphModule | None,
    calls: Sequence[Tensors],
    precision: Precision,
    given: Sequence[Check | TaskCheck],
) -> Expectation:
    """`eager` holds each call's float leaves; `graph` is what was lowered, fake-quantized or not, if known."""
    checks = tuple(check for check in given if isinstance(check, Check))
    floats = [tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor)) for leaves in eager]
    if graph is not None and any(queries.is_dequantize(node) for node in _all_nodes(graph)):
        try:
            quantized = run_graph(graph, calls)
        except Exception as error:
            raise QuantizeError(f"the fake-quantized module fails on these inputs: {summarize(error)}") from error
        steps = [step_of(node) for node in queries.outputs(graph)]
        expectation = Expectation(floats, quantized, steps, tolerances_of(graph), checks, label_parts(graph, calls))
        if problem := form_error(expectation, quantized):
            raise QuantizeError(f"quantization changed the module's outputs: {problem.replace('the target', 'it')}.")
    else:
        tolerances = Tolerances(
            precision.activation_bits, precision.weight_bits, tolerances_of(graph).depth if graph else 1
        )
        expectation = Expectation(floats, None, [], tolerances, checks)
    refuse_vacuous_checks(expectation)
    tasks = tuple(task for task in given if isinstance(task, TaskCheck))
    first_unmet(tasks, floats, floats)  # a check that does not fit the outputs raises now, and not after compiling
    return dataclasses.replace(expectation, tasks=tasks)


def tolerances_of(graph: GraphModule) -> Tolerances:
    parts = [module for module in graph.modules() if isinstance(module, GraphModule)]
    activations = [bits for part in parts for bits in widths.activation_bits(part)]
    weights = [bits for part in parts for bits in widths.weight_bits(part).values() if bits]
    depth = sum(queries.is_op(node) for part in parts for node in queries.input_dependent(part))
    blockwise = any("dequantize_affine" in queries.op_name(node.target) for node in _all_nodes(graph))
    return Tolerances(min(activations, default=None), min(weights, default=None), depth, blockwise)


def step_of(node: Any) -> float | None:
    if not (isinstance(node, Node) and queries.is_dequantize(node := queries.before_reshapes(node))):
        return None
    scale = queries.arguments(node).get("scale")
    return scale if isinstance(scale, float) else None


def _all_nodes(graph: GraphModule) -> list[Node]:
    return [node for module in graph.modules() if isinstance(module, GraphModule) for node in module.graph.nodes]
