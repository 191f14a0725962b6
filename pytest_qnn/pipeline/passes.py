"""`Pipeline.verify_pass`: a graph pass changes the graph as stated, and leaves the numbers alone."""

from __future__ import annotations

import contextlib
import inspect
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from torch.fx import GraphModule

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.compat.internals import backend_passes
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.errors import InputError, LoweringError, OutputMismatch, summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.interpreter import run_graph
from pytest_qnn.graph.tensors import describe
from pytest_qnn.util.names import choose

# Another order of float32 operations leaves about 120 dB, and less where terms cancel.
_EQUAL_DB = 90
_MARK = "mark "
# How many more or fewer nodes there are of each op, and with each key in their `meta`.
Change = dict[str, int]


@dataclass(frozen=True)
class Statement:
    name: str
    removes: Collection[str]
    adds: Collection[str]
    marks: Collection[str]

    def check(self, changes: list[Change]) -> None:
        """Fail unless the pass did all that is stated, in one of the several runs that it may have in a lowering."""
        wanted = [(_family(op), -1) for op in self.removes] + [(_family(op), 1) for op in self.adds]
        wanted += [(_MARK + key, 1) for key in self.marks]
        if not wanted:
            raise InputError(
                "say what the pass changes, with removes=, adds= or marks=. Else doing nothing would pass."
            )
        if not any(all(change.get(key, 0) * sign > 0 for key, sign in wanted) for change in changes):
            did = " | ".join(_described(change, self.marks) for change in changes) or "it was not run"
            expected = ", ".join(f"{'more' if sign > 0 else 'fewer'} {key}" for key, sign in wanted)
            raise LoweringError(f"{self.name} does not change the graph as stated. Expected: {expected}. Found: {did}.")


def resolve(graph_pass: Any) -> tuple[str, Any, bool]:
    """Find a pass: return its name, the pass, and whether it is one of the backend's that run only in a lowering."""
    every, early = backend_passes()
    if isinstance(graph_pass, str):
        graph_pass = every[choose("pass", graph_pass, sorted(every))]
    name = getattr(graph_pass, "__name__", type(graph_pass).__name__)
    return name, graph_pass, every.get(name) is graph_pass and name not in early


def apply_alone(statement: Statement, graph_pass: Any, captured: Captured) -> None:
    graph = copy_graph(captured.graph)
    before = _count(captured.graph)
    try:
        with quiet():
            if isinstance(graph_pass, type):  # the backend's passes take this to mean that the ops are ATen's
                aten = "quantization_capture" in inspect.signature(graph_pass).parameters
                graph_pass = graph_pass(quantization_capture=True) if aten else graph_pass()
            result = graph_pass(graph)
            graph = result if isinstance(result, GraphModule) else getattr(result, "graph_module", graph)
            graph.recompile()
    except Exception as error:
        raise LoweringError(f"{statement.name} raises {summarize(error)}") from error
    statement.check([_change(before, _count(graph))])
    try:
        early = backend_passes()[1]
        if type(graph_pass) in early.values():  # some leave a number where a tensor belongs
            with quiet():
                graph = early["LiftConstantScalarOperands"]()(graph).graph_module
        (after,) = run_graph(graph, captured.calls)
    except Exception as error:
        raise OutputMismatch(f"after {statement.name}, the graph raises {summarize(error)}") from error
    (expected,) = run_graph(captured.graph, captured.calls)
    if (forms := list(map(describe, after))) != list(map(describe, expected)):
        raise OutputMismatch(f"{statement.name} changes the outputs from {list(map(describe, expected))} to {forms}.")
    for index, (got, want) in enumerate(zip(after, expected, strict=True)):
        if (db := Difference(got, want).sqnr_db) < _EQUAL_DB or not (want.is_floating_point() or got.equal(want)):
            raise OutputMismatch(
                f"{statement.name} changes the numbers: in PyTorch, output {index} is {db:.1f} dB from what it was. "
                f"A pass that only reorders the arithmetic reaches {_EQUAL_DB} dB or more."
            )


@contextlib.contextmanager
def watching(kind: type) -> Iterator[Callable[[], list[Change]]]:
    """Yields a function that gives what each run of the pass has changed. The runs are in a child process."""
    run = kind.__call__
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "changes")
        log.touch()

        def noting(self: Any, graph: GraphModule) -> Any:
            before = _count(graph)
            result = run(self, graph)
            with log.open("a") as file:
                print(json.dumps(_change(before, _count(getattr(result, "graph_module", graph)))), file=file)
            return result

        with mock.patch.object(kind, "__call__", noting):
            yield lambda: list(map(json.loads, log.read_text().splitlines()))


def _family(op: str) -> str:
    """ "view" for aten.view_copy.default."""
    parts = op.split(".")
    name = parts[1] if len(parts) > 2 or parts[0] == "aten" else parts[0]
    return name if name in ("_to_copy", "index_copy") else name.removesuffix("_copy")


def _count(graph: GraphModule) -> Counter[str]:
    nodes = list(graph.graph.nodes)
    ops = Counter(_family(queries.op_name(node.target)) for node in nodes if node.op == "call_function")
    return ops + Counter(f"{_MARK}{key}" for node in nodes for key in node.meta)


def _change(before: Counter[str], after: Counter[str]) -> Change:
    return {key: after[key] - before[key] for key in sorted(before | after) if after[key] != before[key]}


def _described(change: Change, marks: Collection[str]) -> str:
    shown = [key for key in change if not key.startswith(_MARK) or key.removeprefix(_MARK) in marks]
    return ", ".join(f"{change[key]:+d} {key}" for key in shown) or "no op was added or removed"
