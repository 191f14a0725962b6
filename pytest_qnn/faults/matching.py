"""Finding the catalogue's faults in a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import NamedTuple

from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.context import GraphFails, MatchContext, OpView, Postponed
from pytest_qnn.faults.entry import ANY_OP, Entry
from pytest_qnn.graph import queries
from pytest_qnn.graph.source import location
from pytest_qnn.records import Fault, Program
from pytest_qnn.toolchain.sdk import versions


class Match(NamedTuple):
    """A fault that an op can meet."""

    entry: Entry
    op: OpView  # for a fault of an option, the graph's output

    @property
    def fault(self) -> Fault:
        node = self.op.node
        if not self.entry.ops:
            return self.entry.fault(versions())
        where = queries.module_path(node), location(node, self.op.context.captured.model)
        return self.entry.fault(versions(), queries.replaced(node).op, *where)


def find_matches(context: MatchContext, entries: Collection[Entry] = CATALOGUE.values()) -> list[Match]:
    """The faults that the ops match, in the graph's order. For any input, only those that have a rewrite are sought."""
    config = context.config
    candidates = []
    for node in context.captured.graph.graph.nodes:
        op = OpView(context, node)
        if node.op == "output" or queries.is_op(node):
            names = {op.name, ANY_OP} if op.name else {""}
            precision = config.precision_at(node).name
            named = [entry for entry in entries if names.intersection(entry.ops.split() or [""])]
            named = [entry for entry in named if entry.applies(precision, config.soc.htp)]
            named = [entry for entry in named if not (context.any_input and entry.no_rewrite)]
            candidates += [Match(entry, op) for entry in named]
    answers: dict[Match, bool] = {}
    # After an error, each predicate meets it by itself, below, where it can be told whose it is.
    with contextlib.suppress(Exception):
        while len(answers) < len(candidates):
            with context.postponing():
                for match in (each for each in candidates if each not in answers):
                    with contextlib.suppress(Postponed):
                        answers[match] = holds(*match)
            context.measure_the_wanted()
    return [match for match in candidates if (answers[match] if match in answers else holds(*match))]


def patched_faults(program: Program) -> list[Fault]:
    """Return the faults that a program avoids only through the plugin's patch, which the user's own export lacks."""
    entry = CATALOGUE["block-weights-dirty-heap"]
    return [entry.fault(versions(), "aten.linear.default", layer) for layer in program.padded_layers]


def holds(entry: Entry, op: OpView) -> bool:
    """Whether an entry's predicate holds. No fault was measured on a tensor whose values decide its shape."""
    if not entry.when or any(size is None for shape in op.shapes for size in shape):
        return False
    try:
        return bool(entry.when(op))
    except GraphFails:
        return False
    except Postponed:
        raise
    except Exception as error:
        error.add_note(f"This is a bug in pytest-qnn's match for {entry.id}, at {op.node.format_node()}.")
        raise
