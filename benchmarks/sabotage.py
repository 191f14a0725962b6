"""Having the real backend lower one op wrongly."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch.fx import GraphModule, Node

from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import short_name
from pytest_qnn.toolchain.lower import LoweringInput


@contextlib.contextmanager
def sabotaged(op: str, change: Callable[[Node, GraphModule], object], layer: str = "") -> Iterator[None]:
    """`change` is given the first such op in the layer, in each graph that is lowered. Turn the cache off."""
    lower = LoweringInput.lower

    def spoiled(source: LoweringInput, specs: Any) -> Any:
        graph = source.module  # this runs in a forked child
        nodes = [
            n for n in graph.graph.nodes if short_name(n.target) == op and queries.module_path(n).startswith(layer)
        ]
        for node in nodes[:1]:
            change(node, graph)
        graph.recompile()
        assert graph.code  # a speed-up defers making it until it is asked for
        return lower(source, specs)

    with mock.patch.object(LoweringInput, "lower", spoiled):
        yield
