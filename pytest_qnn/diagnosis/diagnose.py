"""Finding a failure's culprit and known faults, from what is known without another lowering or run."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from pytest_qnn.accuracy.loss_source import rounding_db
from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.accuracy.verdict import Verdict
from pytest_qnn.diagnosis.findings import Diagnosis, Failure, Figures, Suspect
from pytest_qnn.errors import (
    ExecutionError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QnnError,
    QuantizeError,
)
from pytest_qnn.faults.context import MatchContext, OpView
from pytest_qnn.faults.entry import ANY_OP
from pytest_qnn.faults.matching import Match
from pytest_qnn.faults.named import remedies_for
from pytest_qnn.faults.workarounds import as_faults
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import ORIGIN
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.records import CpuNode, Culprit

_AN_OPS_DOING = (QuantizeError, LoweringError, NotDelegated, ExecutionError, OutputMismatch)


def is_an_ops_doing(error: QnnError) -> bool:
    """Whether such an error can have a culprit. Slowness has none."""
    return not error.timed_out and isinstance(error, _AN_OPS_DOING)


def diagnose(failure: Failure) -> Diagnosis:
    """Name the culprit and its known faults. If that itself fails, the diagnosis says so, and the error stands."""
    error = failure.error
    if not (is_an_ops_doing(error) or (error.suspect and not error.timed_out)):
        return Diagnosis()
    try:
        return name_culprit(failure, _suspect(failure))
    except Exception as problem:
        return Diagnosis(stopped_by=problem)


def other_kinds_of_wrong_op(failure: Failure, diagnosis: Diagnosis) -> Iterator[tuple[Failure, Diagnosis]]:
    """Each further kind of wrong op, as if it were the only one. An op in several layers is one kind."""
    verdict = failure.verdict
    if not (verdict and diagnosis.culprit):
        return
    kinds = {diagnosis.culprit.op, *(fault.id for fault in diagnosis.faults)}
    for cause in verdict.causes[1:]:
        if cause.op and queries.op_name(cause.op.target) not in kinds:
            alone = dataclasses.replace(verdict, blame=cause.blame, causes=[cause], wrong_outputs=(), scores=())
            found = name_culprit(failure, Suspect(cause.op, cause.reason))
            if kinds.isdisjoint(fault.id for fault in found.faults):
                found = dataclasses.replace(found, also_wrong=(), faults_elsewhere=())
                yield dataclasses.replace(failure, verdict=alone, notes=()), found
            kinds |= {queries.op_name(cause.op.target), *(fault.id for fault in found.faults)}


def _suspect(failure: Failure) -> Suspect:
    """The op that the verdict or the error points to."""
    error = failure.error
    verdict = failure.verdict
    context = failure.context
    if verdict and verdict.causes and verdict.causes[0].op:
        return Suspect(verdict.causes[0].op, verdict.causes[0].reason, figures_of(verdict))
    if context is None:
        return Suspect(error.suspect if isinstance(error.suspect, Node) else None)
    fitting = failure.shown
    if isinstance(error, NotDelegated) and (on_cpu := cpu_culprits(error, context, failure.trace)):
        op = next((match.op.node for match in fitting if match.op.node in on_cpu), min(on_cpu))
        return Suspect(op, on_cpu[op].reason)
    if named := users_op(error.suspect, context.captured.graph, failure.trace):
        if isinstance(error.suspect, Node):
            return Suspect(named)
        faulty = [each.op.node for each in fitting if each.entry.ops != ANY_OP]
        if named not in faulty and (fed := [op for op in faulty if named in op.all_input_nodes]):
            return Suspect(fed[0], "the exception came while its operand was being lowered")
        return Suspect(named, "the exception came while this op was being lowered")
    if any(not match.entry.ops for match in fitting):  # an option is at fault
        return Suspect(None)
    if only := queries.only_op(context.captured.graph):
        return Suspect(only, "it is the only op")
    if verdict and not verdict.wrong_form:
        return Suspect(None)
    if fitting:  # a bisection has the last word
        return Suspect(fitting[0].op.node, "it has a known fault that ends in this very error", sure=False)
    return Suspect(None, sure=False)


def name_culprit(failure: Failure, suspect: Suspect) -> Diagnosis:
    """The suspect as a culprit, with its known faults."""
    error = failure.error
    verdict = failure.verdict
    context = failure.context
    trace = failure.trace
    fitting = failure.shown
    on_cpu = cpu_culprits(error, context, trace) if context and isinstance(error, NotDelegated) else {}
    causes = {cause.op: cause.reason for cause in (verdict.causes if verdict else ()) if cause.op}
    causes.pop(suspect.op, None)  # type: ignore[arg-type]
    if context and verdict and suspect.op and (maker := _faulty_constant(suspect.op, context, fitting)):
        suspect = Suspect(maker, "it makes a constant for the op that comes out wrong", suspect.figures)
    here = [match for match in fitting if match.op.node in (suspect.op, *on_cpu) or not match.entry.ops]
    here.sort(key=lambda match: (match.op.node is not suspect.op, match.entry.ops == ANY_OP, match.entry.may))
    culprit = None
    if suspect.op and trace and verdict:
        culprit = trace.describe(suspect.op, suspect.reason)
    elif suspect.op:
        culprit = culprit_at(suspect.op, context.captured.model if context else None, suspect.reason)
    return Diagnosis(
        suspect=suspect,
        culprit=culprit,
        also_wrong=[trace.describe(op, reason) for op, reason in causes.items()] if trace else (),
        on_cpu=list(on_cpu.values()),
        faults=as_faults(here),
        faults_elsewhere=[match.fault for match in failure.matches if match not in here],
    )


def remedies_in(failure: Failure, diagnosis: Diagnosis) -> list[list[str]]:
    """For each kind of op that is at fault, the culprit's first: the names in `workarounds` that would rewrite it."""
    context = failure.context
    if context is None:
        return []
    ops = [diagnosis.suspect.op, *(cause.op for cause in (failure.verdict.causes if failure.verdict else ()))]
    if isinstance(failure.error, NotDelegated):
        ops += cpu_culprits(failure.error, context, failure.trace)
    kinds = {op.target: op for op in reversed(ops) if op and queries.is_op(op)}
    return [names for op in sorted(kinds.values(), key=ops.index) if (names := remedies_for(OpView(context, op)))]


def figures_of(verdict: Verdict) -> Figures:
    """Each result's SQNR against float, and that of its op alone."""
    trace = verdict.expectation.trace
    if trace and verdict.blame == "quantization" and verdict.expectation.quantized:
        return {tensor: (db, rounding_db(trace, tensor)) for tensor, db in trace.quantization_db.items()}
    results = verdict.report.results if verdict.report else ()
    own = {each.group.tensor: each.sqnr_db for each in results}
    return {tensor: (verdict.so_far.get(tensor), own.get(tensor)) for tensor in own or verdict.so_far}


def _faulty_constant(op: Node, context: MatchContext, fitting: list[Match]) -> Node | None:
    """The op with a known fault that makes a constant for `op`. Its own result is never read, so it shows there."""
    constants = {node for each in op.all_input_nodes if each not in context.varying for node in queries.ancestors(each)}
    return next((m.op.node for m in fitting if m.op.node in constants and m.entry.ops != ANY_OP), None)


def users_op(suspect: object, users_graph: GraphModule, trace: Trace | None) -> Node | None:
    """The user's op behind a node of the quantized graph, or its name. A quantize stands for the op beside it."""
    if isinstance(suspect, str):
        suspect = next(
            (node for node in (trace.graph if trace else users_graph).graph.nodes if node.name == suspect), None
        )
    if not isinstance(suspect, Node):
        return None
    by_name: dict[str, Node] = {each.name: each for each in users_graph.graph.nodes if queries.is_op(each)}
    near = [suspect]
    seen = {suspect}
    for each in near:
        if found := by_name.get(each.meta.get(ORIGIN, "")) if queries.is_op(each) else None:
            return found
        if found := next((tensor.op for tensor in (trace.tensors if trace else ()) if each in tensor.parts), None):
            return found
        fresh = [other for other in (*each.users, *each.all_input_nodes) if other not in seen]
        near += fresh
        seen.update(fresh)
    return None


def cpu_culprits(error: NotDelegated, context: MatchContext, trace: Trace | None) -> dict[Node, Culprit]:
    """The user's ops that stay on the CPU, wholly or in part, each with the compiler's reason."""
    parts: dict[Node, dict[str, str]] = {}
    for node in error.nodes:
        if found := users_op(node.source, context.captured.graph, trace) or _likeliest(node, context):
            parts.setdefault(found, {})[node.op] = error.ops[node.op]
    reasons = {op: "; ".join(f"{part}: {text}" for part, text in parts[op].items()) for op in sorted(parts)}
    return {op: culprit_at(op, context.captured.model, reason) for op, reason in reasons.items()}


def _likeliest(node: CpuNode, context: MatchContext) -> Node | None:
    """For an op that a pass made and left no trace of: one of its name, or its layer's op with the most operands."""
    name = node.op.split(".")[-2].strip("_").removesuffix("_copy")
    ops: list[Node] = [op for op in context.captured.graph.graph.nodes if queries.is_op(op)]
    if named := [op for op in ops if name in str(op.target)]:
        return named[0]
    ops = [op for op in ops if op in context.varying]
    inside = [op for op in ops if queries.module_path(op) == node.layer]
    return max(inside or ops, key=lambda op: len(op.all_input_nodes), default=None)
