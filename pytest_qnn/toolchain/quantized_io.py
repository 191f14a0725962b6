"""`quantized_io`: which inputs and outputs cross a program's boundary as integers, and which share a scale."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.compat.internals import integer_io_passes, pytree
from pytest_qnn.errors import InputError, QuantizeError
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import input_names
from pytest_qnn.graph.kinds import Kind, short_name

Range = tuple[torch.Tensor, torch.Tensor]
_WRITES = ("copy", "index_copy", "index_put", "roll", "scatter", "select_scatter", "slice_scatter")


class Boundary(NamedTuple):
    """Some of a graph's inputs and outputs, by position."""

    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()


def as_wanted(given: Any) -> bool | frozenset[str | int]:
    """Check the argument `quantized_io`."""
    if isinstance(given, bool):
        return given
    names = given if isinstance(given, Collection) and not isinstance(given, str) else [given]
    if not all(type(name) in (str, int) for name in names):
        raise InputError(
            f"quantized_io must be True, or input names and output numbers, as in {{'image', 0}}, not {given!r}."
        )
    return frozenset(names)


def asked_for(wanted: bool | Collection[str | int], captured: Captured) -> Boundary:
    """The tensors that the argument names. True names all floats."""
    if not wanted:
        return Boundary()
    names = input_names(captured.model, captured.signature)
    inputs = {names[at]: at for at, x in enumerate(captured.signature.example) if x.is_floating_point()}
    outputs = [at for at, node in enumerate(queries.outputs(captured.graph)) if queries.yields_float(node)]
    if isinstance(wanted, bool):
        return Boundary(tuple(inputs.values()), tuple(outputs))
    if unknown := [name for name in wanted if name not in (*inputs, *outputs)]:
        raise InputError(
            f"quantized_io names {unknown[0]!r}, which is no float input or output of the module. Its float inputs are "
            f"{list(inputs)}, and its float outputs are {outputs}."
        )
    return Boundary(tuple(at for name, at in inputs.items() if name in wanted), tuple(sorted({*outputs} & {*wanted})))


def caches_in(captured: Captured, boundary: Boundary) -> list[Boundary]:
    """Each group of inputs and outputs that hold the same values: the graph joins them, or one is fed back."""
    inputs = captured.graph.graph.find_nodes(op="placeholder")
    outputs = queries.outputs(captured.graph)
    fed_back = [(inputs[one], outputs[other]) for one, other in _fed_back(captured, boundary)]

    def same_values(node: Node) -> Iterator[Node]:
        near = [*(node.all_input_nodes if _only_moves(node) else ()), *filter(_only_moves, node.users)]
        yield from filter(queries.yields_float, near)
        yield from (each for pair in fed_back if node in pair for each in pair)

    groups = []
    for start in boundary.inputs:
        nodes = queries.reached([inputs[start]], same_values)
        own = (
            tuple(at for at in ats if ends[at] in nodes) for ats, ends in zip(boundary, (inputs, outputs), strict=True)
        )
        groups.append(Boundary(*own))
    return [group for group in dict.fromkeys(groups) if group.outputs]


def _only_moves(node: Node) -> bool:
    moves = queries.is_reshape(node) or node in Kind.TRANSPOSE or node in Kind.PICK or node in Kind.JOIN
    return moves or short_name(node.target) in _WRITES


def _fed_back(captured: Captured, boundary: Boundary) -> list[tuple[int, int]]:
    """The inputs of the second call that are outputs of the first, each with that output."""
    if len(captured.calls) < 2 or not captured.eager:
        return []
    call, returned = captured.calls[1], list(filter(torch.is_tensor, captured.eager[0]))
    return [(i, o) for i in boundary.inputs for o in boundary.outputs if call[i].any() and call[i].equal(returned[o])]


def share_ranges(
    prepared: GraphModule, caches: Sequence[Boundary], given: Mapping[Boundary, Range]
) -> dict[Any, Range]:
    """Give the observers of each cache one range: the given one, or else one that covers theirs. Return the ranges."""
    ranges = {}
    for cache in caches:
        nodes = _at_the_boundary(prepared, cache)
        observers: list[Any] = [prepared.get_submodule(str(node.target)) for node in nodes if node.op == "call_module"]
        if fixed := [each for each in observers if not hasattr(each, "min_val")]:  # as after a tanh
            for observer in observers:
                vars(observer)["calculate_qparams"] = fixed[0].calculate_qparams
        elif observers:
            ends = torch.stack([end.flatten()[0] for each in observers for end in (each.min_val, each.max_val)])
            ranges[cache] = low, high = given.get(cache) or (ends.min(), ends.max())
            for observer in observers:
                observer.min_val, observer.max_val = low.clone(), high.clone()
    return ranges


def quantized_among(
    graph: GraphModule, captured: Captured, boundary: Boundary, caches: Sequence[Boundary], *, all_of_them: bool
) -> Boundary:
    """Those of the tensors that have a scale in the converted graph. A cache's must all have the same."""
    names = input_names(captured.model, captured.signature)

    def encodings(some: Boundary) -> set[Any]:
        nodes = _at_the_boundary(graph, some)
        is_known = nodes and all(queries.is_quantize(node) or queries.is_dequantize(node) for node in nodes)
        return {node.args[1:] for node in nodes} if is_known else {None}

    inputs = tuple(at for at in boundary.inputs if None not in encodings(Boundary((at,), ())))
    outputs = tuple(at for at in boundary.outputs if None not in encodings(Boundary((), (at,))))
    missing = [names[at] for at in boundary.inputs if at not in inputs]
    missing += [f"output {at}" for at in boundary.outputs if at not in outputs]
    if missing and (all_of_them or not (inputs or outputs)):
        raise QuantizeError(
            f"{missing[0]} cannot cross the boundary as integers, since the op beside it works in float. Leave it "
            "out of quantized_io."
        )
    for cache in caches:
        if len(encodings(cache)) > 1:
            raise QuantizeError(
                f"{names[cache.inputs[0]]} and output {cache.outputs[0]} hold one cache, and the quantizer gives them "
                "different scales or types. Give their layers one precision and a MinMaxObserver, or leave them out of "
                "quantized_io."
            )
    return Boundary(inputs, outputs)


def _at_the_boundary(graph: GraphModule, some: Boundary) -> list[Node]:
    """The nodes that read these inputs, and those that give these outputs: observers, or quantizes and dequantizes."""
    inputs = graph.graph.find_nodes(op="placeholder")
    outputs = queries.outputs(graph)
    readers = [user for at in some.inputs for user in inputs[at].users if "_assert" not in str(user.target)]
    return [*readers, *(queries.before_reshapes(outputs[at]) for at in some.outputs)]


def tagging_passes(boundary: Boundary, graph: GraphModule) -> Any:
    """The backend's passes, with the one that leaves these tensors quantized."""
    from executorch.backends.qualcomm.utils import constants

    inputs, outputs = len(graph.graph.find_nodes(op="placeholder")), len(queries.outputs(graph))

    def integer_type(node: Node) -> torch.dtype | None:
        """By now, weights stand before the inputs, and the new state before the outputs."""
        attributes = node.meta.get(constants.QCOM_QUANT_ATTRS)
        if not attributes:
            return None
        given = node.graph.find_nodes(op="placeholder")[-inputs:]
        returned = pytree.tree_leaves(node.graph.output_node().args)[-outputs:]
        if node not in (*(given[at] for at in boundary.inputs), *(returned[at] for at in boundary.outputs)):
            return None
        return torch.uint16 if attributes["quant_max"] - attributes["quant_min"] > 255 else torch.uint8

    passes, tagging, _ = integer_io_passes()
    passes[tagging][constants.QCOM_PASS_ACTIVATE_KEY] = True
    passes[tagging][constants.QCOM_PASS_ARGS_KWARGS_DEFAULTS_KEY]["get_quant_io_dtype_fn"] = integer_type
    return passes
