"""Finding calls in which every tensor varies. Constant inputs hide faults: a wrong resize of a blank image is right."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.difference import sqnr_db
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import InputError
from pytest_qnn.graph import queries
from pytest_qnn.graph.inputs import mask_inputs
from pytest_qnn.graph.interpreter import GraphInterpreter, evaluate
from pytest_qnn.graph.storage import picked
from pytest_qnn.graph.tensors import Tensors

_CALLS_SCANNED = 8
_TRIES = 3
CALLS_WITH_STATE = 3  # the first writes it, the second reads that, and the third reads what a read led to
_CLIPPED_DB = 6
_NONZERO = -1
# A tensor with one of its dims, along which it varies; or with _NONZERO.
_Feature = tuple[object, int]


class Coverage(NamedTuple):
    calls: Sequence[int] = ()  # those that exercise the ops, numbered on through the added ones
    batches: Sequence[Tensors] = ()  # from the calibration data, to run after the given calls
    synthetic: Sequence[Tensors] = ()  # to run after those


def cover_the_ops(trace: Trace, batches: Iterable[Tensors]) -> Coverage:
    """Choose and add the calls in which some tensor varies as in none before. With state, there are at least three."""
    graph = trace.captured.graph
    given = trace.captured.calls
    watched = {node for node in queries.input_dependent(graph, state=True) if node.users and node.op != "get_attr"}
    covered = _features((node, trace.floats[node]) for node in watched)
    possible = _features(((node, trace.floats.like(node)) for node in watched), wanted=True)
    stateful = trace.has_state
    if covered == possible and not stateful:
        return Coverage()

    def take(call: Tensors, before: Sequence[Tensors], *, anyway: bool = False) -> bool:
        """Whether to add the call: it covers something new, and the float module neither fails nor gives a new NaN."""
        with contextlib.suppress(RuntimeError, IndexError):
            *_, found = _scan(graph, [*before, call] if stateful else [call], watched)
            if (anyway or found.features - covered) and (found.finite or not all_finite):
                covered.update(found.features)
                return True
        return False

    chosen = []
    scanned = _worth_scanning(given)
    if stateful:  # an input may reach the ops only some calls later
        scanned = list(range(min(len(given), max(scanned) + 1 + _CALLS_SCANNED)))
    scans = _scan(graph, picked(given, scanned), watched)
    all_finite = all(found.finite for found in scans)
    for number, found in zip(scanned, scans, strict=True):
        if found.features - covered:
            covered |= found.features
            chosen.append(number)
    added: list[Tensors] = []
    history = given if stateful else ()

    def lacks_calls() -> bool:
        return stateful and len(given) + len(added) < CALLS_WITH_STATE

    for batch in batches:
        if take(batch, [*history, *added], anyway=lacks_calls()):
            added.append(batch)
    real_calls = len(added)

    inputs = graph.graph.find_nodes(op="placeholder")
    plain = [at for at, node in enumerate(inputs) if node in watched and _is_plain(node, given[-1][at], covered)]
    masks = mask_inputs(trace.captured.model, trace.captured.signature)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_TRIES if plain else 0):
        call = _varied(given[-1], plain, masks, generator)
        if take(call, [*history, *added]):
            _refuse_ranges_of_zero(trace, call, [at for at in plain if at not in masks or not given[-1][at].any()])
            added.append(call)
            break
    _refuse_constant_inputs(trace, [at for at in plain if not any(node is inputs[at] for node, _ in covered)], covered)
    for _ in range(CALLS_WITH_STATE - 1 if stateful else 0):  # what reads the state may have seen only its first value
        if take(given[-1], [*history, *added], anyway=lacks_calls()):
            added.append(given[-1])
    return Coverage([*chosen, *range(len(given), len(given) + len(added))], added[:real_calls], added[real_calls:])


class _Scan(NamedTuple):
    features: set[_Feature]
    finite: bool  # whether the outputs are


def _scan(graph: GraphModule, calls: Sequence[Tensors], watched: set[Node]) -> list[_Scan]:
    features = [set[_Feature]() for _ in calls]
    scans = []

    def note(position: int, node: Node, value: Any) -> Any:
        if node in watched:
            features[position] |= _features([(node, value)])
        elif node.op == "output":
            scans.append(_Scan(features[position], all(x.isfinite().all() for x in value)))
        return value

    GraphInterpreter(graph).run(calls, note)
    return scans


def _features(tensors: Iterable[tuple[object, Any]], *, wanted: bool = False) -> set[_Feature]:
    """Those that the tensors have; or with `wanted`, all that tensors of their shapes can have."""
    found: set[_Feature] = set()
    for key, x in tensors:
        if isinstance(x, torch.Tensor) and x.numel():
            dims = [dim for dim, size in enumerate(x.shape) if size > 1]
            found.update((key, dim) for dim in dims if wanted or (x != x.narrow(dim, 0, 1)).any())
            if x.is_floating_point() and (wanted or x.any()):
                found.add((key, _NONZERO))
    return found


def _worth_scanning(calls: Sequence[Tensors]) -> list[int]:
    """The first few, and any later one in which an input varies in a new way."""
    wanted = _features(enumerate(calls[0]), wanted=True)
    numbers = []
    for number, call in enumerate(calls):
        if number >= _CALLS_SCANNED and not wanted:
            break
        if (new := _features(enumerate(call)) & wanted) or number < _CALLS_SCANNED:
            numbers.append(number)
            wanted -= new
    return numbers


def _is_plain(node: Node, x: torch.Tensor, covered: set[_Feature]) -> bool:
    """Whether an input must be varied. Integers only if they never vary, since others may be no valid indices."""
    wanted = _features([(node, x)], wanted=True)
    return bool(wanted - covered) and (x.is_floating_point() or wanted.isdisjoint(covered))


def _varied(call: Tensors, plain: Sequence[int], masks: Sequence[int], generator: torch.Generator) -> Tensors:
    """The call with these inputs varied: a constant towards zero, which every range holds; zeros like the others."""
    floats = [x.nan_to_num(0, 0, 0) for x in call if x.is_floating_point()]
    largest = min((float(x.abs().max()) for x in floats if x.any()), default=0)

    def vary(x: torch.Tensor) -> torch.Tensor:
        share = torch.rand(x.shape, generator=generator)
        if x.min() != x.max():
            return x.flatten()[share.flatten().argsort()].view_as(x)
        if x.is_floating_point():
            return ((x if x.any() else x + largest) * (1 - share / 2)).half().to(x.dtype).where(x.abs() < 6e4, x)
        return (x.double() * (share + 0.25).clamp(max=1)).round().to(x.dtype)

    varied = list(call)
    for position in plain:
        x = call[position]
        is_a_switch = x.dtype == torch.bool or x.any() or not x.is_floating_point()  # float zeros are added to scores
        varied[position] = _padded(x, generator) if position in masks and is_a_switch else vary(x)
    return tuple(varied)


def _padded(mask: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """The mask with the end of each row inverted, as padding does."""
    rows = torch.atleast_1d(mask.squeeze())
    size = rows.shape[-1]
    kept = torch.randint(size // 3 or 1, max(2, 2 * size // 3 + 1), (*rows.shape[:-1], 1), generator=generator)
    return torch.where(torch.arange(size) < kept, rows, rows.logical_not().to(rows.dtype)).view_as(mask)


def _refuse_constant_inputs(trace: Trace, constant: Sequence[int], covered: set[_Feature]) -> None:
    """Refuse an input that could not be varied, except integers beside other inputs, such as token types of zero."""
    inputs = trace.captured.graph.graph.find_nodes(op="placeholder")
    nothing_varies = not any(node in inputs for node, _ in covered)
    for position in constant:
        if nothing_varies or trace.floats[inputs[position]].is_floating_point():
            raise InputError(
                f"{trace.captured.signature.names[position]} holds one value in every call, so a wrong op after it "
                "could pass, and no other values could be made for it safely. Pass values like the real ones, or "
                "give calibration."
            )


def _refuse_ranges_of_zero(trace: Trace, call: Tensors, plain: Sequence[int]) -> None:
    """Refuse a tensor that was calibrated on zeros. It clips every other value, so the ops after it see only zeros."""
    if trace.graph is trace.captured.graph:
        return
    inputs = trace.captured.graph.graph.find_nodes(op="placeholder")
    varied = queries.descendants([inputs[at] for at in plain if call[at].is_floating_point()])
    nodes = [node for node in (*inputs, *(tensor.origin for tensor in trace.tensors)) if node in varied]
    zeros = [node for node in nodes if trace.floats[node].is_floating_point() and trace.floats[node].abs().max() < 1e-5]
    (floats,) = evaluate(trace.captured.graph, [call], keep=set(zeros))
    (values,) = evaluate(trace.graph, [call], keep=set(map(trace.lowered_as, zeros)))
    for node in zeros:
        if floats[node].abs().max() > 1e-3 and sqnr_db(values[trace.lowered_as(node)], floats[node]) < _CLIPPED_DB:
            names = dict(zip(inputs, trace.captured.signature.names, strict=True))
            what = (
                names.get(node)
                or f"the result of {next(tensor.label for tensor in trace.tensors if tensor.origin is node)}"
            )
            raise InputError(
                f"{what} is zero on these inputs and was calibrated on zeros, so the program clips any other value "
                "of it, and a wrong op after it could pass. Pass inputs like the real ones, or give calibration."
            )
