"""For each fault that has one, a way to compute the same from ops that HTP gets right.

A rewrite is given the op's site. It returns a function of the op's arguments by name, to be traced in its place;
what it works out beforehand becomes a constant. It raises `Unsupported` for a form of the op that it does not cover.

It has to be exact for every value that the graph can give it. So it reads only constants, `site.bounds`, and the
calibrated range of a float that is quantized.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pytest_qnn.faults.site import Scene, Site
from pytest_qnn.graph.capture import Captured

Replacement = Callable[..., Any]
Rewrite = Callable[[Site], Replacement]
GraphRewrite = Callable[[Scene, list[Site]], Captured]
REWRITES: dict[str, Rewrite] = {}
GRAPH_REWRITES: dict[str, GraphRewrite] = {}


class Unsupported(Exception):
    """The text names the form."""


def rewrites(*ids: str) -> Callable[[Rewrite], Rewrite]:
    def register(rewrite: Rewrite) -> Rewrite:
        REWRITES.update(dict.fromkeys(ids, rewrite))
        return rewrite

    return register


def rewrites_the_graph(*ids: str) -> Callable[[GraphRewrite], GraphRewrite]:
    """For a rewrite that is given all its sites at once. It has to keep only the outputs as they were."""

    def register(rewrite: GraphRewrite) -> GraphRewrite:
        GRAPH_REWRITES.update(dict.fromkeys(ids, rewrite))
        return rewrite

    return register


def rewrite_of(fault_id: str) -> Rewrite | GraphRewrite | None:
    """One rewrite can serve several faults."""
    return REWRITES.get(fault_id) or GRAPH_REWRITES.get(fault_id)


def constant(site: Site, name: str) -> Any:
    """A copy of an argument that depends on neither the inputs nor state."""
    if site.varies(name):
        raise Unsupported(f"its {name} depends on the inputs or on state")
    return None if site[name] is None else site.value(name).detach().clone()


def again(site: Site, **changes: Any) -> Replacement:
    """The same op, with some arguments changed."""

    def call(**given: Any) -> Any:
        first, *_ = site.arguments
        arguments = given | changes
        return site.node.target(arguments.pop(first), **arguments)  # type: ignore[operator]

    return call
