"""Where in the user's code a node came from."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import re
import traceback
from importlib import resources
from pathlib import Path

from torch.fx import Node

from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import describe
from pytest_qnn.records import Culprit

_FRAME = re.compile(r'File "([^"<]+)", line ([0-9]+)')
_NOT_THE_USERS = tuple(f"{resources.files(package)}{os.sep}" for package in ("torch", "pytest_qnn"))


def location(node: Node, model: object) -> str:
    """ "file.py:12", of the innermost frame that is the user's. For torch's own layers, it is the test's call."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if code := getattr(inspect.unwrap(getattr(model, "forward", model)), "__code__", None):  # type: ignore[arg-type]
        frames.insert(0, (code.co_filename, code.co_firstlineno))
    callers = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(inspect.currentframe()))
    for file, line in itertools.chain(reversed(frames), callers):
        if not file.startswith((*_NOT_THE_USERS, contextlib.__file__, "<frozen ")):
            return f"{os.path.relpath(file) if Path(file).is_relative_to(Path.cwd()) else file}:{line}"
    return ""


def culprit_at(op: Node, model: object, reason: str, quantization: str = "") -> Culprit:
    inputs = ", ".join(describe(value) for node in op.all_input_nodes for value in queries.values(node))
    shapes = f"{inputs} -> {', '.join(map(describe, queries.values(op)))}"
    users_op, faults = queries.replaced(op)
    if faults:
        added = f"the work-around for {faults[0]} did not cure it, and fails at its {queries.op_name(op.target)}"
        reason = f"{added}: {reason}" if reason else added
    return Culprit(users_op, queries.module_path(op), location(op, model), shapes, quantization, reason)


def place(op: Node, model: object) -> str:
    return culprit_at(op, model, "").place
