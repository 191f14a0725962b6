"""What a set in `workarounds` names, and which names may help an op."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import Any

from pytest_qnn.errors import InputError
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.faults.context import OpView
from pytest_qnn.faults.entry import ANY, ANY_OP, Entry
from pytest_qnn.faults.remedies import can_be_decomposed, decompose
from pytest_qnn.faults.rewrite import same_op
from pytest_qnn.graph import queries
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.kinds import Kind


def as_workarounds(given: Any) -> bool | frozenset[str]:
    """Check the argument. An empty set is as True."""
    if given is None or isinstance(given, bool | int):
        return bool(given)
    names = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) or hasattr(name, "namespace") or hasattr(name, "overloads") for name in names):
        raise InputError(
            f"workarounds must be True, or ops and layer paths such as {{'aten.softplus.default'}}, not {given!r}."
        )
    return Allowed.of(names).names or True


def entry_for(name: str) -> Entry:
    """An entry that matches what is named: an op, a layer's ops, or all ops of a known fault's kind."""
    known = CATALOGUE.get(name)
    if known and callable(known.rewrite):
        return dataclasses.replace(known, when=_varies, precisions=ANY, htp=">=v68")
    named = Allowed.of(name)

    def is_named(op: OpView) -> bool:
        """A layer keeps its products with weights, for which the quantizer has its best rules."""
        op_name = queries.op_name(op.node.target)
        is_compound = not (op.only_moves or op.node in Kind.WEIGHTED)
        in_the_layer = is_compound and named.covers(op_name, queries.module_path(op.node)) and can_be_decomposed(op)
        return _varies(op) and (named.covers(op_name) or in_the_layer)

    told = ("it is named in workarounds", "write it in other ops")
    return Entry(f"decomposing {name}", ANY_OP, *told, when=is_named, rewrite=decompose)


def remedies_for(op: OpView) -> list[str]:
    """The names that would rewrite this op: its own, and those of the faults that are known for ops of its kind."""
    made = queries.replaced(op.node).faults
    own = queries.op_name(op.node.target)
    names = [own] if entry_for(own).id not in made and can_be_decomposed(op) else []
    known = [entry for entry in CATALOGUE.values() if op.name in entry.ops.split() and callable(entry.rewrite)]
    tried = [same_op, *(entry.rewrite for entry in known if entry.id in made)]
    return names + list({entry.rewrite: entry.id for entry in known if entry.rewrite not in tried}.values())


def _varies(op: OpView) -> bool:
    return op.node in op.context.varying
