"""An RMS norm that is spelled out in ops, as most language models have it. Lowering makes one op of it."""

from __future__ import annotations

import itertools

from torch.fx import Node

from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import short_name

_BACKWARDS = ("mul", "mul", "rsqrt", "add", "mean", "pow")


def parts_before(last: Node) -> list[Node]:
    """If `last` multiplies such a norm by its weight: the ops that lead to it, from the square on."""
    chain = [last]
    for name, before in itertools.pairwise(_BACKWARDS):
        sources = map(queries.before_reshapes, chain[-1].all_input_nodes)
        found = next((node for node in sources if short_name(node.target) == before), None)
        if found is None or short_name(chain[-1].target) != name:
            return []
        chain.append(found)
    casts = [node for part in chain[:-1] for node in part.all_input_nodes if queries.before_reshapes(node) in chain]
    return sorted({*chain[1:], *casts})
