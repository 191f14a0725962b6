"""`workarounds=True`: replacing the ops that match a fault, each after it has been checked against the original."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.trace import evaluate
from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import QnnError, summarize
from pytest_qnn.faults.matching import Match, find_matches
from pytest_qnn.faults.rewrites import (
    GRAPH_REWRITES,
    REWRITES,
    Unsupported,
    arithmetic,
    attention,
    graphs,
    indexing,
    integers,
    layers,
    recurrent,
    resampling,
    rewrite_of,
)
from pytest_qnn.faults.site import Scene, Site
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured, recapture
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.running import run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Fault

_REGISTERED = (arithmetic, attention, graphs, indexing, integers, layers, recurrent, resampling)
# A rewrite can bring in an op with a fault of its own.
_ROUNDS = 10
# Another order of float32 operations leaves about 120 dB.
_EQUAL_DB = 90
_DIFFERS = "on these inputs the rewrite differs from the original"


def rewrite(scene: Scene, only: Collection[type[QnnError]] | None = None) -> Captured:
    """With `only`, just the faults that end in one of those errors are avoided."""
    original = scene.captured.graph
    made: list[Fault] = []
    declined: dict[Fault, str] = {}
    for _ in range(_ROUNDS):
        wanted = [match for match in find_matches(scene) if _is_open(match) and match.fault not in declined]
        wanted = [match for match in wanted if only is None or set(only) & set(match.entry.errors)]
        if not (wanted := _next_among(wanted)):
            break
        captured, problems = _rewritten(scene, wanted)
        declined |= {match.fault: problems[match] for match in wanted if match in problems}
        made += [match.fault for match in wanted if match not in problems]
        scene = scene if captured is scene.captured else dataclasses.replace(scene, captured=captured)
    notes = tuple(f"{fault} was not rewritten: {why}" for fault, why in declined.items())
    workarounds = tuple(dict.fromkeys(made))
    return dataclasses.replace(scene.captured, workarounds=workarounds, declined=notes, original=original)


def holds_for(captured: Captured, calls: Sequence[Tensors]) -> bool:
    """Whether the rewritten graph keeps the float result on these calls too. A rewrite can rest on the values seen."""
    return not captured.workarounds or _same(captured.graph, captured.original or captured.graph, calls)


def _same(one: GraphModule, other: GraphModule, calls: Sequence[Tensors]) -> bool:
    runs = [calls] if queries.mutated_roots(other) else ([call] for call in calls)
    return all(_equal(run_graph(one, run), run_graph(other, run)) for run in runs)


def as_faults(matches: Sequence[Match]) -> list[Fault]:
    """Each is `rewritable` only if its rewrite has been seen to apply at that op."""
    matches_open = [match for match in matches if _is_open(match)]
    problems = _replacements([match for match in matches_open if match.entry.id in REWRITES])[1]
    for fault_id in GRAPH_REWRITES.keys() & {match.entry.id for match in matches_open}:
        scene = matches[0].site.scene
        problems |= _rewritten(scene, [match for match in find_matches(scene) if match.entry.id == fault_id])[1]
    return [dataclasses.replace(m.fault, rewritable=m in matches_open and m not in problems) for m in matches]


def _is_open(match: Match) -> bool:
    """An op that a rewrite kept, such as the index with wrapped indices, can match again."""
    earlier = queries.replaced(match.site.node)
    return not match.entry.no_rewrite and rewrite_of(match.entry.id) not in map(rewrite_of, earlier.faults)


def _next_among(matches: list[Match]) -> list[Match]:
    """The matches of one rewrite of the whole graph, if there is any; or else one match for each op."""
    for whole in GRAPH_REWRITES.values():
        if its := [match for match in matches if rewrite_of(match.entry.id) is whole]:
            return its
    return sorted({match.site.node: match for match in reversed(matches)}.values(), key=lambda match: match.site.node)


def _rewritten(scene: Scene, matches: list[Match]) -> tuple[Captured, dict[Match, str]]:
    """The graph with these rewritten, and why any was not."""
    before = scene.captured
    problems: dict[Match, str] = {}
    try:
        if whole := GRAPH_REWRITES.get(matches[0].entry.id):
            captured = whole(scene, [match.site for match in matches])
            if not _same(captured.graph, before.graph, before.calls):
                raise Unsupported(_DIFFERS)
            return captured, {}
        replacements, problems = _replacements(matches)
        return recapture(before, _with(before.graph, replacements)) if replacements else before, problems
    except Exception as error:
        return before, dict.fromkeys(matches, _why(error)) | problems


def _replacements(matches: list[Match]) -> tuple[dict[Match, Callable[..., Any]], dict[Match, str]]:
    """Those that keep the op's result in every call; and what is wrong with the others."""
    replacements = {}
    problems = {}
    for match in matches:
        try:
            replacements[match] = _replacement(match.site, match.entry.id)
        except Exception as error:
            problems[match] = _why(error)

    def compare(values: dict[Node, Any]) -> None:
        for match in replacements.keys() - problems.keys():
            node = match.site.node
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, torch.clone, map_arg((node.args, node.kwargs), values.__getitem__)
            )
            try:
                if not _equal(replacements[match](*args, **kwargs), values[node]):
                    problems[match] = _DIFFERS
            except Exception as error:
                problems[match] = _why(error)

    if replacements:
        captured = matches[0].site.captured
        keep = {node for match in replacements for node in (match.site.node, *match.site.node.all_input_nodes)}
        evaluate(captured.graph, captured.calls, keep=keep, after=compare)
    return {match: each for match, each in replacements.items() if match not in problems}, problems


def _replacement(site: Site, fault_id: str) -> Callable[..., Any]:
    """It takes its arguments as the node does."""
    if any(isinstance(size, torch.SymInt) for x in queries.values(site.node) for size in x.shape):
        raise Unsupported("its shape is dynamic")
    if site.writes_to_a_slice:
        raise Unsupported("it writes to a slice")
    with torch.no_grad():
        replacement = REWRITES[fault_id](site)

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        if not site.arguments:  # a higher-order op has no schema
            return replacement(*args, **kwargs)
        return replacement(**site.arguments | dict(zip(site.arguments, args, strict=False)) | kwargs)

    return rewritten


def _with(original: GraphModule, replacements: dict[Match, Callable[..., Any]]) -> GraphModule:
    graph = copy_graph(original)
    nodes = {node.name: node for node in graph.graph.nodes}
    for match, replacement in replacements.items():
        queries.replace(nodes[match.site.node.name], replacement, match.entry.id)
    return graph


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else summarize(error, lines=1)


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
