"""Finding the catalogue's faults in a graph."""

from __future__ import annotations

from typing import NamedTuple

from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.entry import ANY_OP, Entry
from pytest_qnn.faults.site import Scene, Site
from pytest_qnn.graph import queries
from pytest_qnn.graph.source import location
from pytest_qnn.records import Fault, Program
from pytest_qnn.toolchain.sdk import versions


class Match(NamedTuple):
    entry: Entry
    site: Site  # for a fault of an option, the graph's output

    @property
    def fault(self) -> Fault:
        node = self.site.node
        if not self.entry.ops:
            return self.entry.fault(versions())
        where = queries.module_path(node), location(node, self.site.captured.model)
        return self.entry.fault(versions(), queries.replaced(node).op, *where)


def find_matches(scene: Scene) -> list[Match]:
    """The faults that the ops match, in the graph's order. For any input, only those that have a rewrite are sought."""
    config = scene.config
    found = []
    for node in scene.captured.graph.graph.nodes:
        site = Site(scene, node)
        if node.op == "output" or queries.is_op(node):
            names = {site.name, ANY_OP} if site.name else {""}
            precision = config.precision_at(node).name
            named = [entry for entry in CATALOGUE.values() if names.intersection(entry.ops.split() or [""])]
            named = [entry for entry in named if entry.applies(precision, config.soc.htp)]
            named = [entry for entry in named if not (scene.any_input and entry.no_rewrite)]
            found += [Match(entry, site) for entry in named if holds(entry, site)]
    return found


def patched_faults(program: Program) -> list[Fault]:
    """Those that this program avoids only through a patch of the plugin's, which the user's own export lacks."""
    entry = CATALOGUE["block-weights-dirty-heap"]
    return [entry.fault(versions(), "aten.linear.default", layer) for layer in program.padded_layers]


def holds(entry: Entry, site: Site) -> bool:
    """A predicate is written for the forms that were measured. An empty tensor or a symbolic size is none of them."""
    try:
        return bool(entry.when and entry.when(site))
    except (AttributeError, TypeError, RuntimeError, IndexError):
        return False
