"""Refusing a program whose ops did not all reach HTP."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from pytest_qnn.compat.internals import qualified_name
from pytest_qnn.errors import NotDelegated
from pytest_qnn.records import Program
from pytest_qnn.toolchain import nativelog
from pytest_qnn.util.names import plural


def named_ops(ops: Any) -> frozenset[str]:
    """Ops given as names or as torch ops, alone or in a collection."""
    if not isinstance(ops, Collection) or isinstance(ops, str):
        ops = [ops]
    return frozenset(op if isinstance(op, str) else qualified_name(op) for op in ops)


def covered(ops: Iterable[str], allowed: Collection[str]) -> set[str]:
    """The ops that `allowed` names, with or without their overload."""
    return {op for op in ops if op in allowed or op.rpartition(".")[0] in allowed}


def check_delegated(program: Program, allow_cpu: Collection[str]) -> None:
    if left := set(program.cpu_ops) - covered(program.cpu_ops, allow_cpu):
        advice = f"Rewrite the model, or accept the fallback with allow_cpu={{{', '.join(map(repr, sorted(left)))}}}."
        raise not_delegated(left, program.log, advice)
    if not program.partitions and not program.cpu_ops:
        raise NotDelegated(
            "nothing was left to run on HTP: the graph only hands its input back. Add an op that computes something.",
            log=program.log,
        )


def not_delegated(ops: Collection[str], log: str, advice: str) -> NotDelegated:
    rejected = nativelog.rejections(log)
    unexplained = "the partitioner left it out: it is unsupported, or cut off from the inputs by a CPU op"
    reasons = {op: rejected.get(op, unexplained) for op in sorted(ops)}
    listed = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
    return NotDelegated(f"{plural(len(ops), 'op')} did not reach HTP:{listed}\n{advice}", ops=reasons, log=log)
