"""Refusing a program whose ops did not all reach HTP."""

from __future__ import annotations

from collections.abc import Collection

from pytest_qnn.errors import NotDelegated
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.records import CpuNode, Program
from pytest_qnn.toolchain import nativelog
from pytest_qnn.util.names import plural


def is_allowed(node: CpuNode, allow_cpu: Allowed) -> bool:
    return allow_cpu.covers(node.op, node.layer)


def check_delegated(program: Program, allow_cpu: Allowed) -> None:
    nodes = program.cpu_nodes or [CpuNode(op, "", "") for op in program.cpu_ops]  # a .pte does not name layers
    if left := [node for node in nodes if not is_allowed(node, allow_cpu)]:
        raise not_delegated(left, program.log)
    if not program.partitions and not program.cpu_ops:
        raise NotDelegated(
            "nothing was left to run on HTP: the graph only hands its input back. Add an op that computes something.",
            log=program.log,
        )


def not_delegated(nodes: Collection[CpuNode], log: str, advice: str = "") -> NotDelegated:
    ops = {node.op for node in nodes}
    rejected = nativelog.rejections(log)
    unexplained = "the partitioner left it out: it is unsupported, or cut off from the inputs by a CPU op"
    reasons = {op: rejected.get(op, unexplained) for op in sorted(ops)}
    listed = "".join(f"\n  {op}: {reason}" for op, reason in reasons.items())
    message = f"{plural(len(ops), 'op')} did not reach HTP:{listed}\n{advice}".rstrip()
    return NotDelegated(message, ops=reasons, log=log, nodes=tuple(nodes), advice=advice)
