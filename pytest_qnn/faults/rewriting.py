"""`workarounds=True`: replacing the ops that match a fault, each after it has been checked against the original."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import Node, map_arg

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.trace import evaluate
from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import QnnError, summarize
from pytest_qnn.faults.matching import Match, find_matches
from pytest_qnn.faults.rewrites import REWRITES, Unsupported, arithmetic, indexing, layers, resampling
from pytest_qnn.faults.site import Scene, Site
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured, recapture, run_graph
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.records import Fault

_REGISTERED = (arithmetic, indexing, layers, resampling)
# A rewrite can bring in an op with a fault of its own.
_ROUNDS = 3
# Another order of float32 operations leaves about 120 dB.
_EQUAL_DB = 90
_CALLS_CHECKED = 4


def rewrite(scene: Scene, only: Collection[type[QnnError]] | None = None) -> Captured:
    """With `only`, just the faults that end in one of those errors are avoided."""
    made: list[Fault] = []
    notes: dict[str, None] = {}
    for _ in range(_ROUNDS):
        graph = copy_graph(scene.captured.graph)
        done = dict[Node, Fault]()
        nodes = {node.name: node for node in graph.graph.nodes}
        # An op that a rewrite kept, such as the index with wrapped indices, can match again.
        wanted = [m for m in find_matches(scene) if not m.entry.no_rewrite and not _is_among(m.fault, made)]
        wanted = [m for m in wanted if only is None or set(only) & set(m.entry.errors)]
        calls = scene.captured.calls[:_CALLS_CHECKED] or [scene.captured.signature.example]
        keep = {node for match in wanted for node in (match.site.node, *match.site.node.all_input_nodes)}
        values = evaluate(scene.captured.graph, calls, keep=keep) if wanted else []
        for match in (each for each in wanted if each.site.node not in done):
            try:
                if match.entry.id != "slice-assignment":
                    _replace(nodes[match.site.node.name], _checked(match, values))
                done[match.site.node] = match.fault
            except Exception as error:
                why = str(error) if isinstance(error, Unsupported) else summarize(error, lines=1)
                notes[f"{match.fault} was not rewritten: {why}"] = None
        if not done:
            break
        graph.graph.eliminate_dead_code()
        graph.recompile()
        functional = any(fault.id == "slice-assignment" for fault in done.values())
        captured = recapture(scene.captured, graph, functional=functional)
        if functional and not _equal(run_graph(captured.graph, calls), run_graph(scene.captured.graph, calls)):
            notes["the assignments to slices were not rewritten: the result differs"] = None
            break
        scene = dataclasses.replace(scene, captured=captured)
        made += done.values()
    return dataclasses.replace(scene.captured, workarounds=tuple(made), declined=tuple(notes))


def _is_among(fault: Fault, made: list[Fault]) -> bool:
    return any((fault.id, fault.module, fault.location) == (each.id, each.module, each.location) for each in made)


def _checked(match: Match, values: list[dict[Node, Any]]) -> Callable[..., Any]:
    """The replacement, taking its arguments as the node does."""
    site = match.site
    if site.captured.dims is not None and any(
        isinstance(n, torch.SymInt) for x in queries.values(site.node) for n in x.shape
    ):
        raise Unsupported("its shape is dynamic")
    if site.writes_to_a_slice:
        raise Unsupported("it writes to a slice")
    with torch.no_grad():
        replacement = _as_the_node_takes(site, REWRITES[match.entry.id](site))
        for call in values:
            args, kwargs = map_arg((site.node.args, site.node.kwargs), call.__getitem__)
            if not _equal(replacement(*args, **kwargs), call[site.node]):
                raise Unsupported("on these inputs the rewrite differs from the original")
    return replacement


def _as_the_node_takes(site: Site, replacement: Callable[..., Any]) -> Callable[..., Any]:
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        if not site.arguments:  # a higher-order op has no schema
            return replacement(*args, **kwargs)
        return replacement(**site.arguments | dict(zip(site.arguments, args, strict=False)) | kwargs)

    return rewritten


def _equal(got: Any, want: Any) -> bool:
    """A result that the rewrite leaves as None is one that nothing uses."""
    for one, other in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if one is None:
            continue
        one, other = (torch.view_as_real(x) if x.is_complex() else x for x in (one, other))
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not (Difference(one, other).sqnr_db >= _EQUAL_DB if one.is_floating_point() else torch.equal(one, other)):
            return False
    return True


def _replace(node: Node, replacement: Callable[..., Any]) -> None:
    """The new ops inherit the node's layer and line. Passes match on the rest of its history, which is dropped."""
    node.target = replacement
    node.meta = {key: node.meta[key] for key in ("nn_module_stack", "stack_trace", "val") if key in node.meta}
