"""Giving any error its culprit, its known faults, tried advice and a reproducer. It can only add to the error."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis import reproducer, suspects
from pytest_qnn.diagnosis.report import culprit_lines, fault_lines
from pytest_qnn.errors import (
    ExecutionError,
    InputError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QnnError,
    QuantizeError,
    summarize,
)
from pytest_qnn.faults.matching import Match, find_matches
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph import queries
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.records import Culprit
from pytest_qnn.util.names import plural

_ALWAYS_AN_OPS_DOING = (QuantizeError, LoweringError, NotDelegated, ExecutionError, OutputMismatch)
# Up to this size, advice is tried on the whole module. Beyond it that would cost a long compile.
_OPS_TRIED_WHOLE = 60
_OPS_LISTED = 6


@dataclass(frozen=True)
class Tools:
    """The means to try things out. Each raises a QnnError if its trial fails, and TimeoutError at the cap."""

    verify: Callable[..., object]  # as export_and_verify, for another module
    retry: Callable[..., object] | None  # the test's own call with these arguments changed, if it can be made again
    attempt: Callable[[GraphModule, bool], object] | None  # lowers another graph, and runs it if asked to


def explain(error: QnnError, scene: Scene, trace: Trace | None, tools: Tools | None) -> dict[str, bytes]:
    """Without `tools`, only what needs no further lowering is done. It returns the files of a reproducer."""
    if not isinstance(error, _ALWAYS_AN_OPS_DOING) and not (isinstance(error, InputError) and error.suspect):
        return {}
    try:
        return _explain(error, scene, trace, tools)
    except Exception as problem:
        error.message += f"\nthe search for the culprit stopped: {summarize(problem, lines=1)}"
        return {}


def cpu_culprits(error: NotDelegated, scene: Scene, trace: Trace | None) -> dict[Node, Culprit]:
    """The user's ops that stay on the CPU, wholly or in part, each with the compiler's reason."""
    graph, parts = scene.captured.graph, dict[Node, dict[str, str]]()
    nodes = {node.name: node for node in (trace.graph if trace else graph).graph.nodes}
    for op, layer, source in error.nodes:
        found = suspects.users_op(nodes[source], graph, trace) if source in nodes else None
        if found := found or _by_name(op, graph) or _largest_in(layer, scene):
            parts.setdefault(found, {})[op] = error.ops[op]

    def reason(op: Node) -> str:
        return "; ".join(f"{part}: {text}" for part, text in parts[op].items())

    return {op: culprit_at(op, scene.captured.model, reason(op)) for op in sorted(parts)}


def _explain(error: QnnError, scene: Scene, trace: Trace | None, tools: Tools | None) -> dict[str, bytes]:
    matches = find_matches(scene)
    fitting = [match for match in matches if isinstance(error, match.entry.errors)]
    on_cpu = cpu_culprits(error, scene, trace) if isinstance(error, NotDelegated) else {}
    if isinstance(error, NotDelegated) and on_cpu:
        op: Node | None = next((match.site.node for match in fitting if match.site.node in on_cpu), min(on_cpu))
        error.culprit = on_cpu[op] if op else None
        error.message = _not_delegated(error, list(on_cpu.values())) + _allow_cpu(error, scene, trace, [*on_cpu], tools)
    else:
        op, reason = _suspect(error, scene, trace, fitting, tools)
        if op and (maker := _faulty_constant(op, scene, fitting)):
            before, op = error.culprit, maker
            error.culprit = culprit_at(op, scene.captured.model, "it makes a constant for the op that comes out wrong")
            error.message = (
                error.message.replace(culprit_lines(before), culprit_lines(error.culprit)) if before else error.message
            )
        if op and not error.culprit:
            error.culprit = culprit_at(op, scene.captured.model, reason)
            error.message += culprit_lines(error.culprit) if tools or not isinstance(error, OutputMismatch) else ""
    here = [
        match for match in matches if match.site.node in (op, *on_cpu) or (match in fitting and not match.entry.ops)
    ]
    here.sort(key=lambda match: (match.site.node is not op, match not in fitting, match.entry.may))
    here = [match for match in here if match in fitting or not match.entry.may]
    error.faults = tuple(match.fault for match in here)
    error.message += fault_lines(error.faults, [match.fault for match in matches if match not in here])
    if not (op and trace and tools):
        return {}
    files, trouble = reproducer.that_fails(trace, op, scene.config, type(error), tools.verify)
    error.message += f"\n{trouble}" if trouble else ""
    return files


def _suspect(
    error: QnnError, scene: Scene, trace: Trace | None, fitting: list[Match], tools: Tools | None
) -> tuple[Node | None, str]:
    graph = scene.captured.graph
    if isinstance(error.suspect, Node):
        own = error.suspect.graph is graph.graph and queries.is_op(error.suspect)
        return error.suspect if own else suspects.users_op(error.suspect, graph, trace), ""
    nodes = {node.name: node for node in (trace.graph if trace else graph).graph.nodes}
    if error.suspect in nodes and (op := suspects.users_op(nodes[error.suspect], graph, trace)):
        fed = [
            match.site.node for match in fitting if op not in scene.varying and op in match.site.node.all_input_nodes
        ]
        return (
            (fed[0], "the exception came while its constant was being lowered")
            if fed
            else (op, "the exception came while this op was being lowered")
        )
    if any(not match.entry.ops for match in fitting):  # an option is at fault
        return None, ""
    ops = [op for op in sorted(queries.input_dependent(graph)) if queries.is_op(op)]
    if len(computing := [op for op in ops if not queries.is_reshape(op)] or ops) == 1:
        return computing[0], "it is the only op"
    wrong_form = isinstance(error, OutputMismatch) and error.result is not None and error.result.accuracy is None
    if isinstance(error, OutputMismatch) and not wrong_form:
        return None, ""
    if sure := [match for match in fitting if not match.entry.may]:
        return sure[0].site.node, "it has a fault that ends in this error"
    if not (trace and tools and tools.attempt) or not isinstance(error, LoweringError | ExecutionError):
        return (fitting[0].site.node, "it may have a fault that ends in this error") if fitting else (None, "")
    attempt, runs = tools.attempt, isinstance(error, ExecutionError)
    op = suspects.by_bisection(trace, error, lambda part: attempt(part, runs))
    return op, "the graph up to the op before does not fail in this way, and with this op it does"


def _faulty_constant(op: Node, scene: Scene, fitting: list[Match]) -> Node | None:
    """A constant's own result is never read, so its error shows in the op that uses it."""
    constants = {node for each in op.all_input_nodes if each not in scene.varying for node in queries.ancestors(each)}
    return next((match.site.node for match in fitting if match.site.node in constants and not match.entry.may), None)


def _by_name(edge_op: str, graph: GraphModule) -> Node | None:
    name = edge_op.split(".")[-2].strip("_").removesuffix("_copy")
    return next((node for node in graph.graph.nodes if queries.is_op(node) and name in str(node.target)), None)


def _largest_in(layer: str, scene: Scene) -> Node | None:
    """For an op that a pass made and left no trace of: the layer's op with the most operands, such as an LSTM."""
    ops = [op for op in sorted(scene.varying) if queries.is_op(op)]
    inside = [op for op in ops if queries.module_path(op) in (layer, queries.users_path(layer))]
    return max(inside or ops, key=lambda op: len(op.all_input_nodes), default=None)


def _not_delegated(error: NotDelegated, culprits: list[Culprit]) -> str:
    listed = [f"\n  {each.place}\n    {each.reason}" for each in culprits[:_OPS_LISTED]]
    more = f"\n  and {len(culprits) - _OPS_LISTED} more; qnn_pipeline.inspect lists all" * (len(culprits) > _OPS_LISTED)
    return f"{plural(len(culprits), 'op')} did not reach HTP:{''.join(listed)}{more}" + (
        f"\n{error.advice}" if error.advice else ""
    )


def _allow_cpu(error: NotDelegated, scene: Scene, trace: Trace | None, ops: list[Node], tools: Tools | None) -> str:
    """The CPU may have no kernel for an op, and the backend keeps some ops whole that it then cannot place."""
    if not (tools and trace) or error.advice:
        return ""
    names, whole = set(error.ops), tools.retry if len(trace.ops) <= _OPS_TRIED_WHOLE else None
    try:
        if whole:
            whole(allow_cpu=names)
        for op in [] if whole else {str(op.target): op for op in ops}.values():
            reproducer.run_alone(trace, op, scene.config, lambda *a, **k: tools.verify(*a, **k, allow_cpu=names))
    except (QnnError, TimeoutError) as failure:
        first_line = str(failure).partition("\n")[0][:160]
        return f"\nRewrite the op. Leaving it on the CPU with allow_cpu was tried, and failed: {first_line}"
    tried = "with which the test passes" if whole else "with which each of these ops passes by itself"
    return (
        f"\nRewrite the op, or accept the fallback with allow_cpu={{{', '.join(map(repr, sorted(names)))}}}, {tried}."
    )
