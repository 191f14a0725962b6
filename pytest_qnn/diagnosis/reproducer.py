"""A standalone test of the culprit op alone, on the inputs that it had in the model."""

from __future__ import annotations

import io
import re
import textwrap

import torch
from torch.fx import Graph, Node

from pytest_qnn.diagnosis.trace import Tap, Trace
from pytest_qnn.tensors import dense_copy
from pytest_qnn.toolchain import graphs

# Not named test_*.py, or the next plain `pytest` would collect it.
FILE = "reproducer.py"
_TEMPLATE = '''"""{op} alone, on the inputs that it had in the model. Run: pytest {file} --qnn-soc={soc}"""

from math import inf, nan  # noqa: F401
from pathlib import Path

import torch
from torch import device  # noqa: F401

DATA = torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)


class Op(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, tensor in DATA["weights"].items():
            self.register_buffer(name, tensor)

{forward}


def test_{name}(export_and_verify):
    export_and_verify(Op(), DATA["inputs"], {options})
'''


def files(trace: Trace, tap: Tap) -> dict[str, bytes]:
    varying = graphs.input_dependent(trace.float_graph)
    graph, copies = Graph(), dict[Node, Node]()
    inputs, weights = list[object](), dict[str, torch.Tensor]()
    for node in tap.op.all_input_nodes:
        if node in varying:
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

    graph.output(copy(tap.op))
    forward = re.sub(r";  [\w =]+ = None", "", graph.python_code("self").src.strip())
    scheme, op = trace.subject.scheme, graphs.op_name(tap.op.target)
    precision = "fp16" if scheme.precision.name == "fp16a8w" and not weights else scheme.precision.name
    options = [f"precision={precision!r}", *([] if scheme.per_channel else ["per_channel=False"])]
    options += [f"block_size={scheme.block_size}"] if scheme.precision.blockwise else []
    source = _TEMPLATE.format(
        op=op,
        file=FILE,
        soc=trace.subject.request.soc,
        forward=textwrap.indent(forward, "    "),
        name=re.sub(r"\W", "_", op.split(".")[-2:][0]),
        options=", ".join(options),
    )
    torch.save({"inputs": tuple(inputs), "weights": weights}, data := io.BytesIO())
    return {FILE: source.encode(), FILE.replace(".py", ".pt"): data.getvalue()}
