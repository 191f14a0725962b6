"""`Pipeline.inspect`: everything that stands between a module and HTP, found without compiling."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.diagnose import cpu_culprits
from pytest_qnn.diagnosis.findings import Failure
from pytest_qnn.errors import LoweringError, NotDelegated, QnnError, QuantizeError
from pytest_qnn.execution.estimate import Estimate, Workload
from pytest_qnn.faults.matching import find_matches, patched_faults
from pytest_qnn.faults.workarounds import as_faults, rewrite
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.repeats import without_repeats
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.pipeline.explain import explain
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.pipeline.task import Task
from pytest_qnn.records import Culprit, Fault
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.lower import LoweringInput
from pytest_qnn.toolchain.program_info import check_delegated
from pytest_qnn.toolchain.quantize import quantize


@dataclass(frozen=True)
class Inspection:
    """What stands between a module and HTP. `errors` holds any other obstacle, such as an op that stays in float."""

    faults: tuple[Fault, ...] = ()
    cpu_ops: tuple[Culprit, ...] = ()
    errors: tuple[QnnError, ...] = ()
    estimate: Estimate | None = None

    def __str__(self) -> str:
        lines = [f"stays on the CPU: {op.place}\n  {op.reason}" for op in self.cpu_ops]
        lines += [f"{type(error).__name__}: {error.message}" for error in self.errors]
        for name, fault in {fault.id: fault for fault in self.faults}.items():
            lines.append(f"may meet {name} ({fault.standing}): {fault.symptom}")
            lines += [f"  {each.place}" for each in self.faults if each.id == name and each.op]
            lines.append(f"  work-around: {fault.workaround}")
        lines = lines or ["every op reaches HTP, and none matches the catalogue; nothing was compiled or run"]
        return "\n".join([*lines, str(self.estimate)] if self.estimate else lines)


def inspect(task: Task, stages: Stages) -> Inspection:
    captured = stages.capture(task)
    faults = as_faults(find_matches(task.context(captured)))
    # A fault that stops the lowering would hide all that comes after it.
    whole = rewrite(task.context(captured), only=[LoweringError])
    # A user's quantizer may treat equal layers differently.
    graph, stand_ins = (whole.graph, {}) if task.config.custom else without_repeats(whole.graph)
    context = task.context(dataclasses.replace(whole, graph=graph))
    trace = None
    errors: list[QnnError] = []
    cpu_ops: tuple[Culprit, ...] = ()
    try:
        with stages.progress("quantizing"):
            quantized = quantize(context.captured, task.config)
        trace = Trace.of(context.captured, quantized.graph)
        try:
            widths.check_quantized(quantized.graph, task.config, Allowed())
        except QuantizeError as error:
            errors.append(error)
        with stages.progress("partitioning"):
            source = LoweringInput(quantized.graph, task.signature.example)
            program = stages.session.survey(source, task.compiler, stages.settings)
        faults += patched_faults(program)
        check_delegated(program, Allowed())
    except NotDelegated as error:
        reasons = {op.name: culprit.reason for op, culprit in cpu_culprits(error, context, trace).items()}
        ops = [(op, reasons.get(stand_ins.get(op.name, op.name))) for op in whole.graph.graph.nodes]
        cpu_ops = tuple(culprit_at(op, whole.model, reason) for op, reason in ops if reason)
        if not cpu_ops:
            errors.append(error)
    except (QuantizeError, LoweringError) as error:
        errors.append(error)
    failures = (Failure(error=error, context=context, trace=trace) for error in errors)
    estimate = Workload.of(whole.graph).estimate(task.config.precision, checks_ops=not task.skip_ops)
    return Inspection(tuple(faults), cpu_ops, tuple(explain(failure, None) for failure in failures), estimate)
