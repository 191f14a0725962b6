"""What a lowering child does with one request, and what it answers."""

from __future__ import annotations

import contextlib
import traceback
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.fx import Node

from pytest_qnn.compat.internals import root_cause
from pytest_qnn.compat.lowering import after_partitioning, compiling_verbosely, padded_block_scales
from pytest_qnn.errors import summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.toolchain import nativelog, program_info
from pytest_qnn.toolchain.lower import CompilerConfig, Recipe, compile_program


@dataclass(frozen=True)
class Request:
    """What to compile for, and when to stop before compiling.

    With `allow_cpu`, it stops if any other op stays on the CPU. With `survey`, it always does.
    """

    compiler: CompilerConfig
    allow_cpu: Allowed | None = None
    survey: bool = False


class Raised(NamedTuple):
    text: str
    source: str  # the name of the node that was being worked on, in the module that was lowered, if that is known
    of_the_setup: bool = False  # the toolchain is at fault, whatever the module


class _Stopped(BaseException):
    """Ends a lowering early. Its argument is the facts of the program, which was never compiled."""


def serve(recipe: Recipe, request: Request) -> dict[str, Any] | Raised:
    padded = []
    patch = padded_block_scales(lambda node: padded.append(program_info.cpu_node(node).layer))
    with patch as padding, compiling_verbosely():
        facts = _serve(recipe, request)
    if isinstance(facts, Raised):
        return facts
    # Of a file that a recipe returns, only the precision tells.
    block_weights = facts.pop("block_weights", bool(facts["pte"]) and request.compiler.precision.blockwise)
    if block_weights and not padding.applied:
        return Raised(padding.complaint(), "", of_the_setup=True)
    # A builder is called twice for each op, and only one of the two nodes knows its layer.
    layers = tuple(dict.fromkeys(filter(None, padded))) or tuple(padded[:1])
    return facts | {"padded_layers": layers}


def _serve(recipe: Recipe, request: Request) -> dict[str, Any] | Raised:
    allowed = request.allow_cpu

    def look(left: list[Node], partitions: int) -> None:
        nodes = tuple(dict.fromkeys(program_info.cpu_node(node) for node in left if queries.is_op(node)))
        if request.survey or (allowed and not all(allowed.covers(node.op, node.layer) for node in nodes)):
            cpu_ops = tuple(sorted({node.op for node in nodes}))
            raise _Stopped({"pte": b"", "partitions": partitions, "cpu_ops": cpu_ops, "cpu_nodes": nodes})

    def log_as_rejected(node: Node, error: Exception) -> None:
        print(nativelog.rejection(queries.op_name(node.target), f"its builder raises {summarize(error, lines=1)}"))

    watching = after_partitioning(look, log_as_rejected if request.survey else None)
    try:
        with watching if allowed or request.survey else contextlib.nullcontext():
            return compile_program(recipe, request.compiler)
    except _Stopped as stopped:
        return dict(stopped.args[0])
    except Exception as error:
        traceback.print_exc()
        text, node = root_cause(error)
        return Raised(text, program_info.cpu_node(node).source if node else "")
