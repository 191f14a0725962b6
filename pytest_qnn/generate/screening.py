"""Lowering many independent cases as one graph, since most of a small case's cost is the same for any graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from torch.fx import Graph, GraphModule, Node

from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.verdict import Run, SkipOpsReason, judge
from pytest_qnn.cases.values import Call
from pytest_qnn.errors import ExecutionError, LoweringError, QnnError
from pytest_qnn.faults.entry import Entry
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.graph import queries
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.targets.base import Job
from pytest_qnn.toolchain import nativelog
from pytest_qnn.toolchain.compile_worker import RAISES, Request
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.pte import read_method
from pytest_qnn.toolchain.quantize import Quantized


class Screened(NamedTuple):
    """A case that is in neither has to be run alone."""

    passed: list[str]
    on_the_cpu: dict[str, str]  # with the reason


class _Member(NamedTuple):
    quantized: Quantized
    expectation: Expectation


def screen(stages: Stages, calls: Mapping[str, Call], *, catalogue: bool = True) -> Screened:
    """Each case is captured, quantized and judged by itself. Only its outputs are judged, by the floor of one op."""
    members = {}
    screened = Screened([], {})
    for name, (module, args, kwargs) in calls.items():
        try:
            task = stages.task(module=module, inputs=args, kwargs=kwargs)
            captured = stages.capture(task)
            if catalogue and any(_spoils_a_batch(match.entry) for match in find_matches(task.scene(captured))):
                continue
            quantized = stages.quantize(task, captured)
            expectation = stages.expect(task, quantized)
        except QnnError:
            continue
        if not (expectation.added or all(map(queries.is_reshape, queries.varying_ops(captured.graph)))):
            strict = dataclasses.replace(expectation, tolerances=expectation.tolerances.of_one_op())
            members[name] = _Member(quantized, strict)
    _run_together(stages, members, screened)
    return screened


def _spoils_a_batch(entry: Entry) -> bool:
    return not entry.may or LoweringError in entry.errors or ExecutionError in entry.errors


def _run_together(stages: Stages, members: dict[str, _Member], screened: Screened) -> None:
    if len(members) < 2:
        return
    graph, owners = _merged(members)
    inputs = tuple(x for member in members.values() for x in member.quantized.captured.calls[0])
    request = Request(stages.compiler(), prune=True)
    suspects = set[str]()
    try:
        with stages.session.lowering(LoweringInput(graph, inputs), request, stages.settings) as finish:
            program = finish()
        reasons = {op: why for op, why in nativelog.rejections(program.log).items() if not why.startswith(RAISES)}
        # Only the partitioner's own refusals count: the other ops on the CPU merely follow from those.
        refused = {owners[n.source]: n.op for n in program.cpu_nodes if n.source in owners and n.op in reasons}
        screened.on_the_cpu.update({name: f"{op}: {reasons[op]}" for name, op in refused.items()})
        suspects = {owners[node.source] for node in program.cpu_nodes if node.source in owners}
        if not program.partitions or any(node.source not in owners for node in program.cpu_nodes):
            return _go_on(stages, members, suspects, screened)
        outputs = iter(
            stages.run(Job(program.pte, read_method(program.pte, "forward"), [inputs], stages.soc)).outputs[0]
        )
    except QnnError as error:
        blamed = owners.get(error.suspect) if isinstance(error.suspect, str) else None
        suspects |= {name for name in members if blamed and _ops(members[name]) == _ops(members[blamed])}
        return _go_on(stages, members, suspects, screened)
    for name, (_, expectation) in members.items():
        own = tuple(tensor for _, tensor in zip(expectation.floats[0], outputs, strict=False))
        if name not in suspects and judge(expectation, Run([own], skip_ops=SkipOpsReason.OUTPUTS_ONLY)).passed:
            screened.passed.append(name)
    return None


def _go_on(stages: Stages, members: dict[str, _Member], suspects: set[str], screened: Screened) -> None:
    """Without the suspects; or if there are none, in two halves."""
    names = [name for name in members if name not in suspects]
    halves = [names[: len(names) // 2], names[len(names) // 2 :]] if len(names) > 4 else []
    for some in [names] if suspects else halves:
        _run_together(stages, {name: members[name] for name in some}, screened)


def _ops(member: _Member) -> tuple[str, ...]:
    return queries.op_names(member.quantized.captured.graph)


def _merged(members: Mapping[str, _Member]) -> tuple[GraphModule, dict[str, str]]:
    """One graph with all inputs and all outputs, and the case that each of its nodes belongs to."""
    graph = Graph()
    attributes = dict[str, object]()
    owners = dict[str, str]()
    copies: dict[Node, Node] = {}
    graphs = {name: member.quantized.graph for name, member in members.items()}
    for placeholders in (True, False):
        for name, module in graphs.items():
            for node in (n for n in module.graph.nodes if (n.op == "placeholder") == placeholders and n.op != "output"):
                copy = copies[node] = graph.node_copy(node, copies.__getitem__)
                if node.op == "get_attr":
                    copy.target = f"constant{len(attributes)}"
                    attributes[copy.target] = queries.attribute(module, node)
                elif placeholders:
                    copy.target = copy.name
                owners[copy.name] = name
    graph.output(tuple(copies[node] for module in graphs.values() for node in queries.outputs(module)))
    return GraphModule(attributes, graph), owners
