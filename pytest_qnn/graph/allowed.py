"""What `allow_cpu`, `allow_float` and `allow_inexact` name: ops, and layers with everything below them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from torch.fx import Node

from pytest_qnn.compat.internals import qualified_name
from pytest_qnn.graph import queries


@dataclass(frozen=True)
class Allowed:
    names: frozenset[str] = frozenset()

    @classmethod
    def of(cls, *given: object) -> Allowed:
        """Each is a name or a torch op, or a collection of them."""
        groups = (each if isinstance(each, Collection) and not isinstance(each, str) else [each] for each in given)
        return cls(frozenset(op if isinstance(op, str) else qualified_name(op) for group in groups for op in group))

    def covers(self, op: str, layer: str = "") -> bool:
        """An op may be named without its overload."""
        if op in self.names or op.rpartition(".")[0] in self.names:
            return True
        return any(name and f"{layer}.".startswith(f"{name}.") for name in self.names)

    def covers_node(self, node: Node) -> bool:
        """What a work-around made of an op goes by that op's name too."""
        names = (queries.op_name(node.target), queries.replaced(node).op)
        return any(self.covers(name, queries.module_path(node)) for name in names)

    def unused(self, nodes: Collection[Node]) -> list[str]:
        return [name for name in sorted(self.names) if not any(map(Allowed.of(name).covers_node, nodes))]
