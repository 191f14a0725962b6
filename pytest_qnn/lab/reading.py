"""Reading each op's result from the target: with one more program, or if that fails, with several smaller ones."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.ops import Readings
from pytest_qnn.accuracy.taps import make_returnable, plan, with_outputs
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.errors import ExecutionError, InputError, LoweringError, NotDelegated, QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.tensors import Tensors
from pytest_qnn.lab.lab import Lab
from pytest_qnn.toolchain.delegation import is_allowed
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.worker import Request

FAULTS_OF_THE_GRAPH = (LoweringError, NotDelegated, ExecutionError, InputError)
# Each costs the whole of --qnn-timeout. After these, the pieces are an eighth of the graph.
_MOST_TIMEOUTS = 3
_Results = list[dict[Node, torch.Tensor]]


@contextlib.contextmanager
def lowering_ahead(lab: Lab, trace: Trace | None) -> Iterator[None]:
    """Lower the program that returns each op's result while the body lowers the real one, or else after it."""
    if trace is None or not (nodes := _extra_nodes(trace)):
        yield
        return
    graph = with_outputs(trace.graph, nodes)
    make_returnable(graph)
    source = LoweringInput(graph, trace.captured.signature.example, lab.options)
    with lab.session.lowering(source, Request(lab.compiler), lab.settings) as finish:
        yield
        try:
            with lab.progress("lowering with each op's result as an output"):
                lab.readers[_key(graph)] = finish()
        except FAULTS_OF_THE_GRAPH as error:
            lab.readers[_key(graph)] = error


def read_ops(
    lab: Lab,
    trace: Trace,
    calls: Sequence[int],
    outputs: Sequence[Tensors],
    *,
    apart: Collection[Node] = (),
    in_pieces: bool = False,
) -> Readings:
    """`outputs` are the real program's, for all calls. They serve if nothing else needs to be read."""
    own = queries.outputs(trace.graph)
    extra = _extra_nodes(trace, apart)
    answers = [outputs[call] for call in calls]
    results: _Results = [dict(zip(own, answer, strict=True)) for answer in answers]
    if not extra:
        return Readings(calls, results, answers, apart)
    timeouts = 0
    with lab.progress("reading each op's result"):
        if not in_pieces:
            try:
                read = _run(lab, trace, with_outputs(trace.graph, extra), calls)
                results = [dict(zip([*own, *extra], answer, strict=True)) for answer in read]
                return Readings(calls, results, [answer[: len(own)] for answer in read], apart)
            except FAULTS_OF_THE_GRAPH as error:
                timeouts = error.timed_out
        _read_in_pieces(lab, trace, calls, [group.tap.node for group in plan(trace, apart)], results, timeouts)
    overwritten = queries.overwritten(trace.graph)
    answers = [
        tuple(real if node in overwritten else each[node] for node, real in zip(own, answer, strict=True))
        for each, answer in zip(results, answers, strict=True)
    ]
    return Readings(calls, results, answers, apart, in_pieces=True)


def _read_in_pieces(
    lab: Lab, trace: Trace, calls: Sequence[int], nodes: list[Node], results: _Results, timeouts: int
) -> None:
    """Each piece starts from the results that were read before it, and one that fails is halved."""
    graph = trace.graph
    # State, a write in place or a dynamic size ties the ops together. Then each piece runs from the inputs.
    can_cut = not (trace.captured.dims or queries.overwritten(graph) or queries.mutated_roots(graph))
    done: list[Node] = []
    pending = _halves(nodes)
    while pending:
        piece = pending.pop(0)
        given = _sources(piece, done) if can_cut else []
        try:
            more = [tuple(each[node] for node in given) for each in results]
            read = _run(lab, trace, with_outputs(graph, piece, instead=True, given=given), calls, more)
        except FAULTS_OF_THE_GRAPH as error:
            timeouts += error.timed_out
            if len(piece) == 1 or timeouts > _MOST_TIMEOUTS:
                raise
            pending[:0] = _halves(piece)
        else:
            for each, answer in zip(results, read, strict=True):
                each.update(zip(piece, answer, strict=True))
            done += piece


def _halves(nodes: list[Node]) -> list[list[Node]]:
    return [half for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]) if half]


def _sources(piece: list[Node], done: list[Node]) -> list[Node]:
    """The results read already that the piece is computed from."""
    known = {queries.producer(node): node for node in done}
    seen = set(piece)
    pending = list(piece)
    while pending:
        if (node := pending.pop()) not in known:
            fresh = set(node.all_input_nodes) - seen
            seen |= fresh
            pending += fresh
    return [node for source, node in known.items() if source in seen]


def _run(
    lab: Lab, trace: Trace, graph: GraphModule, calls: Sequence[int], more: Sequence[Tensors] = ()
) -> list[Tensors]:
    """`more` holds each call's further inputs."""
    more = more or [()] * len(calls)
    undo = make_returnable(graph)
    program = lab.readers.get(_key(graph)) or lab.lower(graph, (*trace.captured.signature.example, *more[0]))
    if isinstance(program, QnnError):
        raise program
    # An integer result is cast back on the CPU.
    if moved := [n.op for n in program.cpu_nodes if not is_allowed(n, lab.allow_cpu) and "_to_" not in n.op]:
        raise NotDelegated(f"reading the ops' results moves {moved[0]} to the CPU")
    inputs = [(*trace.captured.calls[call], *extra) for call, extra in zip(calls, more, strict=True)]
    answers = lab.run(graph, program, inputs)
    if any(len(answer) != len(queries.outputs(graph)) for answer in answers):
        raise ExecutionError("the program that returns each op's result has the wrong number of outputs")
    return [tuple(undo[at](x) if at in undo else x for at, x in enumerate(answer)) for answer in answers]


def _extra_nodes(trace: Trace, apart: Collection[Node] = ()) -> list[Node]:
    """The results that the program does not return already."""
    returned = set(queries.outputs(trace.graph)) - queries.overwritten(trace.graph)
    return [group.tap.node for group in plan(trace, apart) if group.tap.node not in returned]


def _key(graph: GraphModule) -> tuple[str, ...]:
    return tuple(node.name for node in (*graph.graph.find_nodes(op="placeholder"), *queries.outputs(graph)))
