"""`Pipeline.inspect`: everything that stands between a module and HTP, found without compiling."""

from __future__ import annotations

import dataclasses

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.explaining import cpu_culprits, explain
from pytest_qnn.errors import LoweringError, NotDelegated, QnnError, QuantizeError
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.faults.rewriting import rewrite
from pytest_qnn.faults.site import Scene
from pytest_qnn.graph.allowed import Allowed
from pytest_qnn.graph.repeats import without_repeats
from pytest_qnn.graph.source import culprit_at
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.records import Inspection
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.delegation import check_delegated
from pytest_qnn.toolchain.lower import CompilerConfig, LoweringInput
from pytest_qnn.toolchain.quantize import quantize


def inspect(stages: Stages, scene: Scene) -> Inspection:
    found = Inspection(tuple(match.fault for match in find_matches(scene)))
    # A fault that stops the lowering would hide all that comes after it.
    whole, trace, errors = rewrite(scene, only=[LoweringError]).scene, None, list[QnnError]()
    # A user's quantizer may treat equal layers differently.
    graph, stand_ins = (whole.captured.graph, {}) if scene.config.custom else without_repeats(whole.captured.graph)
    scene = dataclasses.replace(whole, captured=dataclasses.replace(whole.captured, graph=graph))
    try:
        with stages.progress("quantizing"):
            quantized = quantize(scene.captured, scene.config)
        trace = Trace.of(scene.captured, quantized.graph)
        try:
            widths.check_quantized(quantized.graph, stages.precision, custom=scene.config.custom, allow_float=Allowed())
        except QuantizeError as error:
            errors.append(error)
        with stages.progress("partitioning"):
            source, compiler = LoweringInput.of(quantized, {}), CompilerConfig(stages.soc, stages.precision)
            check_delegated(stages.session.survey(source, compiler, stages.settings), Allowed())
    except NotDelegated as error:
        reasons = {op.name: culprit.reason for op, culprit in cpu_culprits(error, scene, trace).items()}
        ops = [(op, reasons.get(stand_ins.get(op.name, op.name))) for op in whole.captured.graph.graph.nodes]
        cpu_ops = tuple(culprit_at(op, whole.captured.model, reason) for op, reason in ops if reason)
        found = dataclasses.replace(found, cpu_ops=cpu_ops)
        errors += [] if found.cpu_ops else [error]
    except (QuantizeError, LoweringError) as error:
        errors.append(error)
    return dataclasses.replace(found, errors=tuple(_explained(error, scene, trace) for error in errors))


def _explained(error: QnnError, scene: Scene, trace: Trace | None) -> QnnError:
    explain(error, scene, trace, None)
    error.suspect = None
    return error
