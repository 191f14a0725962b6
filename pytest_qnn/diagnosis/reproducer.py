"""A standalone test of the culprit op alone, on the inputs that it had in the model."""

from __future__ import annotations

import io
import re
import textwrap

import torch
from torch.fx import Graph, Node

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import dense_copy
from pytest_qnn.toolchain.quantize import QuantConfig

# Not named test_*.py, or the next plain `pytest` would collect it.
FILE = "reproducer.py"
_HEADER = '''"""{op} alone, on the inputs that it had in the model. Run: pytest {file} --qnn-soc={soc}"""

from math import inf, nan  # noqa: F401
from pathlib import Path

import torch
from torch import device  # noqa: F401

DATA = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
'''
_TEST = """

def test_{name}(export_and_verify):
    class Op(torch.nn.Module):
{forward}

    module, (inputs, weights) = Op(), DATA["{name}"]
    for name, tensor in weights.items():
        module.register_buffer(name, tensor)
    export_and_verify(module, inputs, {options})
"""


def files(trace: Trace, culprit: Node, config: QuantConfig) -> dict[str, bytes]:
    op = queries.op_name(culprit.target)
    name = re.sub(r"\W", "_", op.split(".")[-2:][0])
    tests = {name: [culprit]}
    # Some faults show only in the channels-last layout that a convolution hands on, or fused into a linear.
    if before := [
        node for node in culprit.all_input_nodes if queries.op_name(node.target).startswith(queries.WEIGHTED)
    ]:
        tests[f"{name}_after_the_op_before"] = [*before, culprit]
    source, data = _HEADER.format(op=op, file=FILE, soc=config.soc), {}
    for test, ops in tests.items():
        forward, inputs, weights = _cut_out(trace, ops)
        data[test] = (inputs, weights)
        source += _TEST.format(name=test, forward=textwrap.indent(forward, " " * 8), options=_options(config, weights))
    torch.save(data, stored := io.BytesIO())
    return {FILE: source.encode(), FILE.replace(".py", ".pt"): stored.getvalue()}


def _cut_out(trace: Trace, ops: list[Node]) -> tuple[str, tuple[object, ...], dict[str, torch.Tensor]]:
    """The source of a `forward` that computes the last of `ops`, with its inputs and its weights."""
    varying = queries.input_dependent(trace.captured.graph)
    graph, copies = Graph(), dict[Node, Node]()
    inputs, weights = list[object](), dict[str, torch.Tensor]()
    for node in dict.fromkeys(source for op in ops for source in op.all_input_nodes):
        if node in varying and node not in ops:
            copies[node] = graph.placeholder(f"x{len(inputs)}")
            value = trace.floats[node]
            inputs.append(dense_copy(value) if isinstance(value, torch.Tensor) else value)

    def copy(node: Node) -> Node:
        """Constants are made as the model makes them, since how they are made can be the fault."""
        if node.op == "get_attr" and node not in copies:
            weights[name := f"weight{len(weights)}"] = dense_copy(trace.floats[node])
            copies[node] = graph.get_attr(name)
        elif node not in copies:
            copies[node] = graph.node_copy(node, copy)
            copies[node].meta = {}
        return copies[node]

    graph.output(copy(ops[-1]))
    return re.sub(r";  [\w =]+ = None", "", graph.python_code("self").src.strip()), tuple(inputs), weights


def _options(config: QuantConfig, weights: dict[str, torch.Tensor]) -> str:
    precision = "fp16" if config.precision.name == "fp16a8w" and not weights else config.precision.name
    options = [f"precision={precision!r}", *([] if config.per_channel else ["per_channel=False"])]
    return ", ".join(options + ([f"block_size={config.block_size}"] if config.precision.blockwise else []))
