"""`workarounds=True`: replacing the ops that match a fault, each after it has been checked against the original."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import QnnError, summarize
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.context import Assumptions, MatchContext, OpView
from pytest_qnn.faults.entry import ANY_OP, Entry
from pytest_qnn.faults.matching import Match, find_matches, holds
from pytest_qnn.faults.named import entry_for
from pytest_qnn.faults.rewrite import GraphRewrite, Unsupported
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured, recapture
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.inputs import is_binary
from pytest_qnn.graph.interpreter import evaluate, run_graph
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.records import Fault

# A rewrite can bring in an op with a fault of its own.
_ROUNDS = 10
# Another order of float32 operations leaves about 120 dB.
_EQUAL_DB = 90
_USES_RANGES = "qnn_uses_ranges"
_DIFFERS = "on these inputs the rewrite differs from the original"


def rewrite(
    context: MatchContext, named: bool | Collection[str] = True, only: Collection[type[QnnError]] | None = None
) -> Captured:
    """Rewrite each op that can meet a known fault on any input. With `only`, just faults with those errors.

    `named` is the argument `workarounds`. What it names is rewritten too.
    """
    original = context.captured.graph
    context = dataclasses.replace(context, any_input=True)
    entries = [entry for entry in CATALOGUE.values() if only is None or set(only) & set(entry.errors)]
    names = () if isinstance(named, bool) else sorted(named)
    entries += map(entry_for, names)
    met = {match.entry.id for match in find_matches(context, [entry_for(name) for name in names])}
    assumed = Assumptions()
    made: list[Fault] = []
    settled: dict[Fault, str] = {}  # why each is left as it is; empty if it needs no change
    for rounds_left in reversed(range(_ROUNDS + 1)):
        wanted = _next_matches(context, entries, settled)
        if not (wanted and rounds_left):
            settled |= {match.fault: f"it was still there after {_ROUNDS} rounds of rewrites" for match in wanted}
            break
        context.assumed.masks.clear()
        context.assumed.ranges = False
        captured, problems = _rewritten(context, wanted)
        if captured is context.captured:
            settled |= {match.fault: problems.get(match, "") for match in wanted}
            continue
        settled |= {match.fault: problems[match] for match in wanted if match in problems}
        made += [match.fault for match in wanted if match not in problems]
        assumed = Assumptions(assumed.masks | context.assumed.masks, assumed.ranges or context.assumed.ranges)
        context = dataclasses.replace(context, captured=captured)
    met |= {fault.id for fault in (*made, *settled)}
    unused = [name for name in names if entry_for(name).id not in met]
    declined = [f"{fault} was not rewritten: {why}" for fault, why in settled.items() if why]
    declined += [f"workarounds: {name!r} is no op or layer of this module" for name in unused]
    if made:
        context.captured.graph.meta[_USES_RANGES] = assumed.ranges
    return dataclasses.replace(
        context.captured,
        workarounds=tuple(dict.fromkeys(made)),
        declined=tuple(declined),
        original=original,
        masks=tuple(sorted(assumed.masks)),
    )


def holds_for(captured: Captured, calls: Sequence[Tensors]) -> bool:
    """Whether rewrites that were made before calibration stand if these are the batches to calibrate on."""
    if not (captured.workarounds and calls):
        return True
    masks_are_binary = all(is_binary(call[position]) for call in calls for position in captured.masks)
    return masks_are_binary and not captured.graph.meta.get(_USES_RANGES)


def as_faults(matches: Sequence[Match]) -> list[Fault]:
    """Return the matches' records. Each is `rewritable` only if its rewrite has been seen to apply at that op."""
    if not matches:
        return []
    context = dataclasses.replace(matches[0].op.context, any_input=True)
    twins = {match: Match(match.entry, OpView(context, match.op.node)) for match in matches}
    wanted = [twin for twin in twins.values() if _is_open(twin) and holds(*twin)]
    problems = _replacements([match for match in wanted if not isinstance(match.entry.rewrite, GraphRewrite)])[1]
    for whole in _graph_rewrites(match.entry for match in wanted):
        its = find_matches(context, [entry for entry in CATALOGUE.values() if entry.rewrite == whole])
        captured, its_problems = _rewritten(context, its)
        problems |= dict.fromkeys(its, "") if captured is context.captured else its_problems
    rewritable = set(wanted) - problems.keys()
    return [dataclasses.replace(match.fault, rewritable=twins[match] in rewritable) for match in matches]


def _is_open(match: Match) -> bool:
    """Whether the match has a rewrite that has not been made there yet. An op that a rewrite kept can match again."""
    ids = queries.replaced(match.op.node).faults
    made = [CATALOGUE[fault_id].rewrite for fault_id in ids if fault_id in CATALOGUE]
    if match.entry.id not in CATALOGUE:
        return match.entry.id not in ids
    return match.entry.rewrite not in (None, *made)


def _graph_rewrites(entries: Iterable[Entry]) -> list[GraphRewrite]:
    found = {entry.rewrite for entry in entries if isinstance(entry.rewrite, GraphRewrite)}
    return sorted(found, key=lambda each: each.order)


def _next_matches(context: MatchContext, entries: list[Entry], settled: Collection[Fault]) -> list[Match]:
    """Return the matches of the first rewrite of the whole graph that has any; or else one match for each op.

    Later entries are not tried before their turn, since some take a pass over the calibration data.
    """

    def open_matches(some: list[Entry]) -> list[Match]:
        return [match for match in find_matches(context, some) if _is_open(match) and match.fault not in settled]

    for whole in _graph_rewrites(entries):
        if matches := open_matches([entry for entry in entries if entry.rewrite == whole]):
            return matches
    matches = open_matches([entry for entry in entries if not isinstance(entry.rewrite, GraphRewrite)])
    matches.sort(key=lambda match: match.entry.ops == ANY_OP)  # an op's own rewrite comes before a general one
    return sorted({match.op.node: match for match in reversed(matches)}.values(), key=lambda match: match.op.node)


def _rewritten(context: MatchContext, matches: list[Match]) -> tuple[Captured, dict[Match, str]]:
    """Return the graph with these rewritten, and why any was not."""
    before = context.captured
    problems: dict[Match, str] = {}
    try:
        if isinstance(whole := matches[0].entry.rewrite, GraphRewrite):
            captured = whole.apply(context, [match.op for match in matches])
            outputs = (run_graph(each.graph, before.calls) for each in (captured, before))
            if captured is not before and not all(map(_equal, *outputs)):
                raise Unsupported(_DIFFERS)
            return captured, {}
        replacements, problems = _replacements(matches)
        return recapture(before, _with(before.graph, replacements)) if replacements else before, problems
    except Exception as error:
        return before, dict.fromkeys(matches, _why(error)) | problems


def _replacements(matches: list[Match]) -> tuple[dict[Match, Callable[..., Any]], dict[Match, str]]:
    """Return the replacements that keep their op's result in every call, and what is wrong with the others."""
    replacements = {}
    problems = {}
    for match in matches:
        try:
            replacements[match] = _replacement(*match)
        except Exception as error:
            problems[match] = _why(error)

    def compare(values: dict[Node, Any]) -> None:
        for match in replacements.keys() - problems.keys():
            node = match.op.node
            operands = map_arg((node.args, node.kwargs), values.__getitem__)
            args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, operands)
            try:
                if not _equal(replacements[match](*args, **kwargs), values[node]):
                    problems[match] = _DIFFERS
            except Exception as error:
                problems[match] = _why(error)

    if replacements:
        captured = matches[0].op.context.captured
        keep = {node for match in replacements for node in (match.op.node, *match.op.node.all_input_nodes)}
        evaluate(captured.graph, captured.calls, keep=keep, after=compare)
    return {match: each for match, each in replacements.items() if match not in problems}, problems


def _replacement(entry: Entry, op: OpView) -> Callable[..., Any]:
    """Return the function to trace in the op's place, which takes its arguments as the node does."""
    assert callable(entry.rewrite)
    sizes = [size for x in queries.values(op.node) for size in x.shape]
    if any(isinstance(x, torch.SymInt) for x in (*sizes, *(each.meta.get("val") for each in op.node.all_input_nodes))):
        raise Unsupported("its shape is dynamic")
    if op.write_is_seen_elsewhere:
        raise Unsupported("it writes in place to a tensor that is read by another name")
    with torch.no_grad():
        replacement = entry.rewrite(op)
    # A replacement can hand its operand on, which a later write to either must not reach.
    roots = {queries.root(each) for each in (op.node, *op.node.all_input_nodes)}
    is_written = any(queries.writes_to(each) and queries.root(each) in roots for each in op.node.graph.nodes)
    copies = is_written and not queries.is_view(op.node)

    def rewritten(*args: Any, **kwargs: Any) -> Any:
        if not op.arguments:  # a higher-order op has no schema
            return replacement(*args, **kwargs)
        result = replacement(**op.bound(args, kwargs))
        return pytree.tree_map(torch.clone, result) if copies and _memory_of(result) & _memory_of(args) else result

    return rewritten


def _memory_of(values: Any) -> set[int]:
    return {id(x.untyped_storage()) for x in pytree.tree_leaves(values) if isinstance(x, torch.Tensor)}


def _with(original: GraphModule, replacements: dict[Match, Callable[..., Any]]) -> GraphModule:
    graph = copy_graph(original)
    nodes = {node.name: node for node in graph.graph.nodes}
    for match, replacement in replacements.items():
        queries.replace(nodes[match.op.node.name], replacement, match.entry.id)
    return graph


def _why(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else summarize(error, lines=1)


def _equal(got: Any, want: Any) -> bool:
    """Whether two results agree. One that the rewrite leaves as None is one that nothing uses."""
    for one, other in zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True):
        if one is None:
            continue
        one, other = (torch.view_as_real(x) if x.is_complex() else x for x in (one, other))
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not (Difference(one, other).sqnr_db >= _EQUAL_DB if one.is_floating_point() else torch.equal(one, other)):
            return False
    return True
