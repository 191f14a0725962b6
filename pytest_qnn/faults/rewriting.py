"""`workarounds=True`: replacing the ops that match a fault, each after it has been checked against the original."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import QnnError, summarize
from pytest_qnn.faults.matching import Match, find_matches, holds
from pytest_qnn.faults.rewrites import (
    GRAPH_REWRITES,
    REWRITES,
    Unsupported,
    arithmetic,
    attention,
    fills,
    graphs,
    indexing,
    integers,
    layers,
    recurrent,
    resampling,
    rewrite_of,
)
from pytest_qnn.faults.site import Assumptions, Scene, Site
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured, recapture
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.interpreter import evaluate, run_graph
from pytest_qnn.graph.masks import is_binary
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Fault

_REGISTERED = (arithmetic, attention, fills, graphs, indexing, integers, layers, recurrent, resampling)
# A rewrite can bring in an op with a fault of its own.
_ROUNDS = 10
# Another order of float32 operations leaves about 120 dB.
_EQUAL_DB = 90
_USES_RANGES = "qnn_uses_ranges"
_DIFFERS = "on these inputs the rewrite differs from the original"


def rewrite(scene: Scene, only: Collection[type[QnnError]] | None = None) -> Captured:
    """Rewrite each op that can meet a known fault on any input. With `only`, just faults with those errors."""
    original = scene.captured.graph
    scene = dataclasses.replace(scene, any_input=True)
    assumed = Assumptions()
    made: list[Fault] = []
    settled: dict[Fault, str] = {}  # why each is left as it is; empty if it needs no change
    for rounds_left in reversed(range(_ROUNDS + 1)):
        wanted = [match for match in find_matches(scene) if _is_open(match) and match.fault not in settled]
        wanted = [match for match in wanted if only is None or set(only) & set(match.entry.errors)]
        if not (wanted and rounds_left):
            settled |= {match.fault: f"it was still there after {_ROUNDS} rounds of rewrites" for match in wanted}
            break
        wanted = _next_among(wanted)
        scene.assumed.masks.clear()
        scene.assumed.ranges = False
        captured, problems = _rewritten(scene, wanted)
        if captured is scene.captured:
            settled |= {match.fault: problems.get(match, "") for match in wanted}
            continue
        settled |= {match.fault: problems[match] for match in wanted if match in problems}
        made += [match.fault for match in wanted if match not in problems]
        assumed = Assumptions(assumed.masks | scene.assumed.masks, assumed.ranges or scene.assumed.ranges)
        scene = dataclasses.replace(scene, captured=captured)
    if made:
        scene.captured.graph.meta[_USES_RANGES] = assumed.ranges
    return dataclasses.replace(
        scene.captured,
        workarounds=tuple(dict.fromkeys(made)),
        declined=tuple(f"{fault} was not rewritten: {why}" for fault, why in settled.items() if why),
        original=original,
        masks=tuple(sorted(assumed.masks)),
    )


def holds_for(captured: Captured, calls: Sequence[Tensors]) -> bool:
    """Whether rewrites that were made before calibration stand if these are the batches to calibrate on."""
    if not (captured.workarounds and calls):
        return True
    masks_are_binary = all(is_binary(call[position]) for call in calls for position in captured.masks)
    return masks_are_binary and not captured.graph.meta.get(_USES_RANGES)


def _same(one: GraphModule, other: GraphModule, calls: Sequence[Tensors]) -> bool:
    return all(map(_equal, run_graph(one, calls), run_graph(other, calls)))


def as_faults(matches: Sequence[Match]) -> list[Fault]:
    """Each is `rewritable` only if its rewrite has been seen to apply at that op."""
    if not matches:
        return []
    scene = dataclasses.replace(matches[0].site.scene, any_input=True)
    twins = {match: Match(match.entry, Site(scene, match.site.node)) for match in matches}
    wanted = [twin for twin in twins.values() if _is_open(twin) and holds(*twin)]
    problems = _replacements([match for match in wanted if match.entry.id in REWRITES])[1]
    for fault_id in GRAPH_REWRITES.keys() & {match.entry.id for match in wanted}:
        its = [match for match in find_matches(scene) if match.entry.id == fault_id]
        captured, its_problems = _rewritten(scene, its)
        problems |= dict.fromkeys(its, "") if captured is scene.captured else its_problems
    rewritable = set(wanted) - problems.keys()
    return [dataclasses.replace(match.fault, rewritable=twins[match] in rewritable) for match in matches]


def _is_open(match: Match) -> bool:
    """An op that a rewrite kept, such as the index with wrapped indices, can match again."""
    earlier = queries.replaced(match.site.node)
    return not match.entry.no_rewrite and rewrite_of(match.entry.id) not in map(rewrite_of, earlier.faults)


def _next_among(matches: list[Match]) -> list[Match]:
    """The matches of one rewrite of the whole graph, if there is any; or else one match for each op."""
    for whole in sorted(GRAPH_REWRITES.values(), key=lambda each: each is not graphs.with_the_constants_stored):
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
            if captured is not before and not _same(captured.graph, before.graph, before.calls):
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
    if _write_is_seen_elsewhere(site.node):
        raise Unsupported("it writes in place to a tensor that is read by another name")
    with torch.no_grad():
        replacement = REWRITES[fault_id](site)
    # A replacement can hand its operand on, which a later write to either must not reach.
    is_written = any(queries.root(x) in site.scene.written for x in (site.node, *site.node.all_input_nodes))
    copies = is_written and not queries.is_view(site.node)

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        if not site.arguments:  # a higher-order op has no schema
            return replacement(*args, **kwargs)
        result = replacement(**site.arguments | dict(zip(site.arguments, args, strict=False)) | kwargs)
        return result.clone() if copies and any(_shares_memory(result, x) for x in args) else result

    return rewritten


def _write_is_seen_elsewhere(node: Node) -> bool:
    """Whether an op writes to state, or to a tensor that a later op reads other than through this op's result."""
    if not queries.writes_to(node):
        return False
    root = queries.root(node)
    earlier = [each for each in node.graph.nodes if each < node and queries.root(each) is root]
    return root.op == "get_attr" or any(user > node for each in earlier for user in each.users)


def _shares_memory(one: Any, other: Any) -> bool:
    are_tensors = isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)
    return are_tensors and one.untyped_storage() is other.untyped_storage()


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
