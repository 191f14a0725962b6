"""A standalone test of the culprit op alone, on the inputs that it had in the model."""

from __future__ import annotations

import dataclasses
import functools
import io
import operator
import re
import runpy
import tempfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.advice.trials import Trials
from pytest_qnn.errors import QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import short_name
from pytest_qnn.graph.segment import Cutter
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
    trace: Trace, culprit: Node, config: QuantConfig, error: type[QnnError], trials: Trials
) -> dict[str, bytes]:
    """The files of the smallest test that has been seen to fail with this error, if there is one."""
    for ops in _candidates(trace, culprit):
        files = _files(trace, ops, config)
        try:
            _run(files, trials.export_and_verify)
        except QnnError as failure:
            if type(failure) is error:
                return files
    return {}


def run_alone(trace: Trace, op: Node, config: QuantConfig, trials: Trials, **options: Any) -> None:
    _run(_files(trace, [op], config), functools.partial(trials.export_and_verify, **options))


def _candidates(trace: Trace, op: Node) -> list[list[Node]]:
    """The sets of ops to try. Some faults show only after the op before, or with a parameter that is shared."""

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
    stored = io.BytesIO()
    torch.save((inputs, weights), stored)
    return {FILE: source.encode(), FILE.replace(".py", ".pt"): stored.getvalue()}


def _run(files: dict[str, bytes], verify: Callable[..., object]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, data in files.items():
            Path(folder, name).write_bytes(data)
        (test,) = [value for name, value in runpy.run_path(str(Path(folder, FILE))).items() if name.startswith("test_")]
        test(verify)


def _cut_out(trace: Trace, ops: list[Node]) -> tuple[str, tuple[object, ...], dict[str, torch.Tensor]]:
    """The source of a `forward` that computes `ops`, with its inputs and its weights."""
    ends = [op for op in ops if set(op.users).isdisjoint(ops)]
    picks = {op: [user for user in op.users if user.target is operator.getitem and user.users] for op in ops}
    results = [node for op in ends for node in picks[op] or [op]]
    # Constants are made as the model makes them, since how they are made can be the fault.
    varying = queries.input_dependent(trace.captured.graph, state=True)
    segment = Cutter(trace.captured.graph).segment(results, varying.difference(ops, *picks.values()))
    graph = segment.as_graph().graph
    placeholders = graph.find_nodes(op="placeholder")
    for unused in placeholders[: len(segment.graph_inputs)]:
        graph.erase_node(unused)
    for number, placeholder in enumerate(graph.find_nodes(op="placeholder")):
        placeholder.name = placeholder.target = f"x{number}"
    values = (trace.floats[node] for node in segment.cut_at)
    inputs = [dense_copy(value) if isinstance(value, torch.Tensor) else value for value in values]
    names: dict[int, str] = {}  # by address, so that what is shared stays so
    weights: dict[str, torch.Tensor] = {}
    for stored in graph.find_nodes(op="get_attr"):
        tensor = queries.attribute(trace.captured.graph, stored)
        stored.target = names.setdefault(tensor.data_ptr(), f"weight{len(names)}")
        weights[stored.target] = dense_copy(tensor)
    return re.sub(r";  [\w =]+ = None", "", graph.python_code("self").src.strip()), tuple(inputs), weights


def _options(config: QuantConfig, weights: dict[str, torch.Tensor]) -> str:
    precision = "fp16" if config.precision.name == "fp16a8w" and not weights else config.precision.name
    options = [f"precision={precision!r}", *([] if config.per_channel else ["per_channel=False"])]
    return ", ".join(options + ([f"block_size={config.block_size}"] if config.precision.blockwise else []))
