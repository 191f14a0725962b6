"""A standalone test of the culprit op alone, on the inputs that it had in the model."""

from __future__ import annotations

import dataclasses
import io
import operator
import re
import runpy
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path

import torch
from torch.fx import Graph, Node

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import short_name
from pytest_qnn.graph.tensors import dense_copy
from pytest_qnn.toolchain.quantize import QuantConfig

# Not named test_*.py, or the next plain `pytest` would collect it.
FILE = "reproducer.py"
_SOURCE = '''"""{ops}, cut out of the model with the inputs there. Run: pytest {file} --qnn-soc={soc}"""

from math import inf, nan  # noqa: F401
from pathlib import Path

import torch
from torch import device  # noqa: F401


def test_{name}(export_and_verify):
    class Op(torch.nn.Module):
{forward}

    module, (inputs, weights) = Op(), torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    for name, tensor in weights.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    export_and_verify(module, inputs, {options})
'''


def that_fails(
    trace: Trace, culprit: Node, config: QuantConfig, error: type[QnnError], verify: Callable[..., object]
) -> dict[str, bytes]:
    """The files of the smallest test that has been seen to fail with this error, if there is one."""
    for ops in _candidates(trace, culprit):
        files = _files(trace, ops, config)
        try:
            _run(files, verify)
        except QnnError as failure:
            if type(failure) is error:
                return files
    return {}


def run_alone(trace: Trace, op: Node, config: QuantConfig, verify: Callable[..., object]) -> None:
    _run(_files(trace, [op], config), verify)


def _candidates(trace: Trace, op: Node) -> list[list[Node]]:
    """Some faults show only in the layout that the op before hands on, fused with it, or with a parameter shared."""

    def tensors(node: Node) -> set[int]:
        return {trace.floats[each].data_ptr() for each in node.all_input_nodes if _is_stored(trace, each)}

    def makers(node: Node) -> list[Node]:
        found = [each for each in node.all_input_nodes if each in trace.ops]
        return [*found, *(more for each in found if queries.is_reshape(each) for more in makers(each))]

    sharing = [other for other in trace.ops if tensors(other) & tensors(op)]
    return [list(ops) for ops in dict.fromkeys(tuple(sorted({op, *more})) for more in ([], sharing, makers(op)))]


def _is_stored(trace: Trace, node: Node) -> bool:
    return node.op == "get_attr" and isinstance(trace.floats[node], torch.Tensor)


def _files(trace: Trace, ops: list[Node], config: QuantConfig) -> dict[str, bytes]:
    forward, inputs, weights = _cut_out(trace, ops)
    source = _SOURCE.format(
        ops=" and ".join(dict.fromkeys(queries.op_name(each.target) for each in ops)),
        file=FILE,
        soc=config.soc,
        name=re.sub(r"\W", "_", short_name(ops[-1].target)),
        forward=textwrap.indent(forward, " " * 8),
        options=_options(dataclasses.replace(config, precision=config.precision_at(ops[-1])), weights),
    )
    torch.save((inputs, weights), stored := io.BytesIO())
    return {FILE: source.encode(), FILE.replace(".py", ".pt"): stored.getvalue()}


def _run(files: dict[str, bytes], verify: Callable[..., object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        (test,) = [value for name, value in runpy.run_path(str(Path(folder, FILE))).items() if name.startswith("test_")]
        test(verify)


def _cut_out(trace: Trace, ops: list[Node]) -> tuple[str, tuple[object, ...], dict[str, torch.Tensor]]:
    """The source of a `forward` that computes `ops`, with its inputs and its weights."""
    varying = queries.input_dependent(trace.captured.graph)
    graph = Graph()
    copies: dict[Node, Node] = {}
    names: dict[int, str] = {}
    inputs: list[object] = []
    weights: dict[str, torch.Tensor] = {}
    for node in dict.fromkeys(source for op in ops for source in op.all_input_nodes):
        if node in varying and node not in ops:
            copies[node] = graph.placeholder(f"x{len(inputs)}")
            value = trace.floats[node]
            inputs.append(dense_copy(value) if isinstance(value, torch.Tensor) else value)

    def copy(node: Node) -> Node:
        """Constants are made as the model makes them, since how they are made can be the fault."""
        if node.op == "get_attr" and node not in copies:
            name = names.setdefault(trace.floats[node].data_ptr(), f"weight{len(names)}")  # so what is shared stays so
            weights[name] = dense_copy(trace.floats[node])
            copies[node] = graph.get_attr(name)
        elif node not in copies:
            copies[node] = graph.node_copy(node, copy)
            copies[node].meta = {}
        return copies[node]

    ends = [op for op in ops if not set(op.users) & set(ops)]
    picks = [[user for user in op.users if user.target is operator.getitem and user.users] or [op] for op in ends]
    graph.output(tuple(copy(node) for some in picks for node in some))
    return re.sub(r";  [\w =]+ = None", "", graph.python_code("self").src.strip()), tuple(inputs), weights


def _options(config: QuantConfig, weights: dict[str, torch.Tensor]) -> str:
    precision = "fp16" if config.precision.name == "fp16a8w" and not weights else config.precision.name
    options = [f"precision={precision!r}", *([] if config.per_channel else ["per_channel=False"])]
    return ", ".join(options + ([f"block_size={config.block_size}"] if config.precision.blockwise else []))
