"""What a rewrite is, and the parts that rewrites are built from.

A rewrite is given an op. It returns a function of the op's arguments by name, which is traced in the op's place; what
it works out beforehand becomes a constant. It has to be exact for every value that the graph can give the op, or else
raise `Unsupported`. So it reads only constants, `op.bounds`, and the calibrated range of a float that is quantized.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pytest_qnn.faults.deferred import MatchContext, OpView, Tensor, capture

Replacement = Callable[..., Any]
Rewrite = Callable[["OpView"], Replacement]


class GraphRewrite(NamedTuple):
    """A rewrite that is given all its ops at once, and has to keep only the outputs as they were."""

    apply: Callable[[MatchContext, list[OpView]], capture.Captured]
    order: int  # lower ones are made first, and all before those of single ops


class Unsupported(Exception):
    """A rewrite declines an op. The text says why."""


def replace_with(function: Replacement) -> Rewrite:
    """Return a rewrite that works nothing out beforehand. `function` is given the op, and then its arguments."""
    return lambda op: functools.partial(function, op)


def constant(op: OpView, name: str) -> Any:
    """Return a copy of an argument, or decline if it varies."""
    if op.varies(name):
        raise Unsupported(f"its {name} depends on the inputs or on state")
    return None if op[name] is None else op.value(name).detach().clone()


def same_op(op: OpView, **changes: Any) -> Replacement:
    """Return a replacement that calls the same op in its plain form, with some arguments changed."""

    def call(**given: Any) -> Any:
        first, *_ = op.arguments
        arguments = given | changes
        return op.target(arguments.pop(first), **arguments)

    return call


def applied_to(op: OpView, x: Tensor, **changes: Any) -> Any:
    """Return the op's own result for another input."""
    return same_op(op, **changes)(**op.arguments | {"input": x})
