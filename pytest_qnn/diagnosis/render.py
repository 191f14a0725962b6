"""The one place that words a failure and a verdict's notes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from pytest_qnn.accuracy.checks import Check, Close, Cosine
from pytest_qnn.accuracy.difference import SQNR_LIMIT_DB, Difference, Mask, as_array
from pytest_qnn.accuracy.expectation import Expectation
from pytest_qnn.accuracy.outputs import EXACT, Output, WrongOutput
from pytest_qnn.accuracy.simulation import Costs
from pytest_qnn.accuracy.trace import OpTensor
from pytest_qnn.accuracy.verdict import SkipOpsReason, Verdict
from pytest_qnn.diagnosis.findings import Advice, CpuTrial, Diagnosis, Failure, Suspect
from pytest_qnn.errors import NotDelegated, OutputMismatch, summarize
from pytest_qnn.graph import queries
from pytest_qnn.graph.inputs import input_names, mask_inputs
from pytest_qnn.graph.layers import is_within
from pytest_qnn.graph.source import location, place
from pytest_qnn.graph.tensors import describe
from pytest_qnn.records import Culprit, Fault
from pytest_qnn.util.names import byte_size, plural
from pytest_qnn.util.tables import table

CONVERSIONS = (
    "the plugin converts to and from the fp16 layers with an op of its own, which your own export lacks. Ship the "
    "program from --qnn-save-programs"
)
_SHOWN = 3
_WORST_SHOWN = 4
_LAYERS_SHOWN = 4
_OPS_LISTED = 6
_ROWS_AROUND = 2
_ALIKE_DB = 3
_FLAWLESS_DB = 100


def render(failure: Failure, diagnosis: Diagnosis) -> str:
    """What failed, where in the user's code, the cause, and what to do next."""
    return "\n".join(_lines(failure, diagnosis))


def next_steps(failure: Failure, diagnosis: Diagnosis) -> Iterator[str]:
    """The part of the message that says what to do, apart from a known fault's work-around."""
    if isinstance(failure.error, NotDelegated) and diagnosis.on_cpu and failure.error.advice:
        yield failure.error.advice
    if diagnosis.cpu_trial:
        yield _cpu_trial(diagnosis.cpu_trial)
    if diagnosis.advice:
        yield from _advice(diagnosis.advice, failure)


def notes_of(verdict: Verdict) -> list[str]:
    """What a test should tell its author even if it passes."""
    expectation = verdict.expectation
    notes = list(verdict.ties)
    if verdict.run.skip_ops or (verdict.blame and verdict.unchecked):
        why = verdict.run.skip_ops.value if verdict.run.skip_ops else verdict.unchecked
        notes.insert(0, f"only the outputs were checked, and not each op: {why}")
    if verdict.simulated_calls:
        total = len(expectation.user_calls)
        notes.append(
            f"{total - verdict.simulated_calls} of {total} calls ran on the target. For the other "
            f"{verdict.simulated_calls}, the fake-quantized module stood in, in the checks too"
        )
    if expectation.added:
        source = "varied inputs" if expectation.synthetic else "calibration batches"
        why = "the given inputs leave some ops unexercised"
        if expectation.trace and expectation.trace.has_state:
            why, source = "the module has state", plural(expectation.added, "further call")
        notes.append(f"{why}, so the program was also checked on {source}")
    if trace := expectation.trace:
        accepted = [f"{place(op, trace.captured.model)}: {reason}" for op, _, reason in verdict.accepted if op]
        if len(accepted) > _SHOWN:
            accepted[_SHOWN:] = [f"and {len(accepted) - _SHOWN} more ops"]
        notes += [f"{text} (allow_inexact accepts it)" for text in accepted]
        unused = expectation.allow_inexact.unused(trace.ops)
        notes += [f"allow_inexact: {name!r} is no op or layer of this module" for name in unused]
    notes += [f"check={s.task!r} is met, with {s.task.show(s.reached)}" for s in verdict.scores if s.met]
    if verdict.scores and (seen := expectation.calibrating):
        which = (
            "the same inputs" if seen == len(expectation.user_calls) else f"inputs of which {seen} are the same ones"
        )
        notes.append(
            f"the task was scored on {which} that calibrated the quantizer, so new inputs can score lower. Pass other "
            "inputs as calibration"
        )
    return notes


def as_arguments(changes: Mapping[str, object]) -> str:
    """Keyword arguments as the user would type them."""

    def typed(value: object) -> str:
        if isinstance(value, set):
            return f"{{{', '.join(map(repr, sorted(value)))}}}"
        return getattr(value, "__name__", repr(value))

    return ", ".join(f"{name}={typed(value)}" for name, value in changes.items())


def describe_path(step: int | None, steps: int) -> str:
    if step is None:
        return f"the target follows float's path through all {steps} steps"
    return f"the target's path leaves float's at step {step} of {steps}, counting from 0"


def describe_patch(fault: Fault) -> str:
    return (
        f"this program avoids {fault.id} only through a patch of the plugin's: {fault.symptom}. So {fault.workaround}"
    )


def _lines(failure: Failure, diagnosis: Diagnosis) -> Iterator[str]:
    if isinstance(failure.error, NotDelegated) and diagnosis.on_cpu:
        yield from _not_delegated(diagnosis.on_cpu)
    else:
        yield from _verdict(failure.verdict, diagnosis) if failure.verdict else [failure.error.statement]
        if failure.verdict and failure.verdict.run.skip_ops is SkipOpsReason.NOT_RUN:
            yield "The test stopped before compiling, since the fake-quantized module already fails."
        yield from _culprit(diagnosis, failure.context and failure.context.captured.model)
    if diagnosis.costs:
        yield from _costs(diagnosis.costs, diagnosis.culprit)
    yield from _faults(diagnosis.faults, diagnosis.faults_elsewhere)
    yield from next_steps(failure, diagnosis)
    if failure.verdict and diagnosis.culprit and failure.verdict.outputs_pass and not failure.verdict.wrong_form:
        ops = dict.fromkeys(each.op for each in (diagnosis.culprit, *diagnosis.also_wrong))
        errors = (
            "these errors in the model and accept them" if len(ops) > 1 else "this error in the model and accept it"
        )
        yield f"To leave {errors}, pass allow_inexact={{{', '.join(map(repr, ops))}}}."
    if diagnosis.files == {}:
        yield "There is no reproducer, since the op does not fail in this way once it is cut out of the model."
    if diagnosis.stopped_by:
        yield f"the search for the culprit and a reproducer stopped: {summarize(diagnosis.stopped_by, lines=1)}"
    if diagnosis.unrepeatable:
        yield (
            "This output does not repeat: in a fresh emulator process, the same program and inputs gave another "
            "result. An op may read memory before it is written."
        )
    yield from (f"against the emulator: {line}" for line in failure.against_emulator)
    yield from (f"note: {note}" for note in failure.notes)


def _verdict(verdict: Verdict, diagnosis: Diagnosis) -> Iterator[str]:
    blame = f"blame: {verdict.blame}"
    if verdict.wrong_form:
        yield f"{verdict.wrong_form}. {blame}"
    elif verdict.wrong_outputs:
        yield from _wrong_output(verdict, verdict.wrong_outputs[0], measured=diagnosis.costs is not None)
        if others := [_name(verdict, each.output) for each in verdict.wrong_outputs[1:]]:
            yield f"also wrong: {_listed(others, _OPS_LISTED)}"
        yield from (f"check={s.task!r} fails too, with {s.task.show(s.reached)}" for s in verdict.scores if not s.met)
    elif unmet := [score for score in verdict.scores if not score.met]:
        task, reached, rounded = unmet[0]
        calls = plural(len(verdict.expectation.user_calls), "call")
        ran = verdict.run.skip_ops is not SkipOpsReason.NOT_RUN
        beside = f" The fake-quantized module reaches {task.show(rounded)}." if ran and rounded is not None else ""
        judged = "the target" if ran else "the fake-quantized module"
        if verdict.simulated_calls:
            judged += f", with {plural(verdict.simulated_calls, 'simulated call')},"
        figures = f"{judged} reaches {task.show(reached)}, and needs {task.show(task.needed)}"
        yield f"check={task!r} fails: over {calls}, {figures}.{beside} {blame}"
        yield from (f"check={s.task!r} fails too, with {s.task.show(s.reached)}" for s in unmet[1:])
    elif culprit := diagnosis.culprit:
        what = f"{culprit.place} is wrong on the target"
        if verdict.blame == "quantization":
            what = f"the precision does not hold at {culprit.place}"
        yield f"{what}, although the outputs pass their check. {blame}"
        yield "Other inputs can show it at the outputs."
    elif verdict.causes:
        yield f"the outputs pass their check, but {verdict.causes[0].reason}. {blame}"
    else:
        yield f"the outputs pass their check, but the ops could not be checked: {verdict.unchecked}."
        yield "To judge the outputs alone, which can hide a wrong op, pass outputs_only=True."


def _name(verdict: Verdict, output: Output) -> str:
    call = output.calls[0]
    if call not in verdict.expectation.user_calls:
        return f"output {output.index} of an added call"
    return f"output {output.index}" + (f" of call {call}" if len(verdict.expectation.user_calls) > 1 else "")


def _wrong_output(verdict: Verdict, wrong: WrongOutput, *, measured: bool) -> Iterator[str]:
    """Single elements say little once the cause is `measured`."""
    output, _, check, difference, whole, variation_db = wrong
    expectation = verdict.expectation
    offenders = check.offenders(difference)
    if not offenders.any():
        offenders = difference.error > 0
    ran = verdict.run.skip_ops is not SkipOpsReason.NOT_RUN
    if verdict.blame == "quantization" and (difference is output.quantization or not ran):
        meaning = "the fake-quantized module is already this far from float"
    elif verdict.blame == "quantization":
        meaning = "the values need a finer precision"
    elif output.quantized is None and verdict.expectation.tolerances.quantized:
        meaning = "or else quantization: there is no fake-quantized module, such as verify() takes as quantized="
    else:
        meaning = f"the target differs from the {'float' if output.quantized is None else 'fake-quantized'} module"
    yield f"{_name(verdict, output)} ({describe(output.floats[0])}) is wrong. blame: {verdict.blame} ({meaning})"
    if ran and not measured:
        where = f", all within {_bounding_box(offenders)}" if offenders.ndim else ""
        yield f"It is off in {offenders.sum()} of {plural(offenders.size, 'element')}{where}. These are the worst:"
        yield from _worst_elements(output, difference, offenders)
    if check is EXACT:
        yield "needed: equality, as for all integers and booleans"
    else:
        over = f" over all {len(whole.calls)} calls" if whole else ""
        yield f"measured{over}: {_reached(expectation.checks, output)}{_measured(whole or output, ran)}"
        needed = repr(check)
        if variation_db is not None:
            yield f"  An offset carries no signal. What varies around the output's offsets keeps {variation_db:.1f} dB."
            needed += " of what varies"
        is_the_floor = output.calls[0] in expectation.user_calls and not (expectation.checks or expectation.tasks)
        if verdict.blame == "quantization" and is_the_floor and expectation.tolerances.depth > 1:
            needed += ", at any depth. A model that is further from float needs a task check, such as Agreement(0.98)."
        yield f"needed: {needed}"
    if verdict.blame == "quantization" and output.calls[0] not in expectation.user_calls:
        yield _added_call(expectation, output.calls[0])


def _added_call(expectation: Expectation, call: int) -> str:
    """Why the plugin added this call, and what the calibration lacks."""
    if call in expectation.real_calls:
        return (
            "That call is one of the calibration's batches. It was added since the given inputs leave ops unexercised."
        )
    if not expectation.trace:
        return "That call was added to vary the inputs, or to read the module's state back."
    captured = expectation.trace.captured
    pairs = zip(expectation.calls[call], expectation.calls[expectation.user_calls[-1]], strict=True)
    changed = [position for position, (made, given) in enumerate(pairs) if not made.equal(given)]
    if not changed:
        lacks = " The calibration lacks the state's later values: give it a run of calls as long as the real ones."
        return f"That is call {call + 1} in a row, added to read the module's state back." + lacks * bool(
            expectation.quantized
        )
    names = input_names(captured.model, captured.signature)
    masks = mask_inputs(captured.model, captured.signature)
    change = " and ".join(f"{names[at]} {'has padding' if at in masks else 'varies'}" for at in changed)
    lacks = f" The calibration lacks a batch in which {change}: add one to calibration=."
    return f"In that call {change}, as in none that you gave." + lacks * bool(expectation.quantized)


def _bounding_box(mask: Mask) -> str:
    spans = [(axis.min(), axis.max()) for axis in np.nonzero(mask)] if mask.ndim and mask.any() else []
    return "[" + ", ".join(str(low) if low == high else f"{low}:{high + 1}" for low, high in spans) + "]"


def _worst_elements(output: Output, difference: Difference, offenders: Mask) -> list[str]:
    named = {"target": output.targets, "quantized": output.quantized, "float": output.floats}
    columns = {name: as_array(values[0]).ravel() for name, values in named.items() if values is not None}
    order = np.argsort(-np.where(offenders, difference.error, -1).ravel(), kind="stable")
    digits = 5 if output.is_float else 12
    rows = []
    for at in order[: min(_WORST_SHOWN, int(offenders.sum()))]:
        index = [int(each) for each in np.unravel_index(at, offenders.shape)]
        rows.append([str(index), *(f"{values[at]:.{digits}g}" for values in columns.values())])
    return table(["index", *columns], rows, indent="  ")


def _reached(checks: Sequence[Check], output: Output) -> str:
    """The figures that the user's checks ask for, apart from the SQNR and the steps."""
    figures = ""
    for check in checks:
        if isinstance(check, Cosine):
            figures += f"a cosine similarity of {output.against(check).cosine:.9g}; "
        elif isinstance(check, Close):
            figures += f"a largest error of {output.against(check).max_error:.3g}; "
    return figures


def _measured(output: Output, ran: bool) -> str:
    if not ran:
        return f"the fake-quantized module against float: {output.overall.sqnr_db:.1f} dB"
    parts = [f"the target against float: {output.overall.sqnr_db:.1f} dB"]
    if output.quantization:
        steps = (
            ""
            if output.backend.steps is None
            else f" ({output.backend.steps:.0f} steps)".replace("(1 steps", "(1 step")
        )
        parts.append(f"against the fake-quantized module: {output.backend.sqnr_db:.1f} dB{steps}")
        parts.append(f"that module against float: {output.quantization.sqnr_db:.1f} dB")
    if abs(output.backend.gain - 1) > 0.02:
        parts.append(f"the target's values are {output.backend.gain:.2f} times as large")
    return "; ".join(parts)


def _culprit(diagnosis: Diagnosis, model: object) -> Iterator[str]:
    if culprit := diagnosis.culprit:
        yield f"culprit: {culprit.place}"
        yield from (f"  {text}" for text in (culprit.shapes, culprit.quantization, culprit.reason) if text)
    elif diagnosis.suspect.reason:
        yield f"culprit: {diagnosis.suspect.reason}"
    yield from _figures(diagnosis.suspect, model)
    if diagnosis.also_wrong:
        yield f"also wrong: {_listed([each.place for each in diagnosis.also_wrong], _SHOWN)}"


def _figures(suspect: Suspect, model: object) -> list[str]:
    """Those around the culprit, or a sample of all if there is none."""
    tensors = list(suspect.figures)
    if len(tensors) < 2:
        return []
    marked = next((tensor for tensor in tensors if tensor.op is suspect.op), None)
    if marked is None:
        shown = [*tensors[: -1 : max(1, len(tensors) // 4)], tensors[-1]]
    else:
        shown = tensors[max(0, tensors.index(marked) - _ROWS_AROUND) : tensors.index(marked) + _ROWS_AROUND + 1]

    def name(tensor: OpTensor) -> str:
        """An op outside any layer goes by its line."""
        line = "" if queries.module_path(tensor.op) else location(tensor.op, model).rpartition("/")[2]
        return (">" if tensor is marked else " ") + (f"{line} ({tensor.label})" if line else tensor.label)

    def figure(db: float | None) -> str | None:
        return None if db is None else "exact" if db >= SQNR_LIMIT_DB else f"{db:.1f}"

    rows = [[name(tensor), *map(figure, suspect.figures[tensor])] for tensor in shown]
    return table([" SQNR in dB", "so far", "this op alone"], rows, indent="  ")


def _not_delegated(culprits: Sequence[Culprit]) -> Iterator[str]:
    yield f"{plural(len(culprits), 'op')} did not reach HTP:"
    for culprit in culprits[:_OPS_LISTED]:
        yield f"  {culprit.place}\n    {culprit.reason}"
    if len(culprits) > _OPS_LISTED:
        yield f"  and {len(culprits) - _OPS_LISTED} more; qnn_pipeline.inspect lists all"


def _cpu_trial(trial: CpuTrial) -> str:
    if trial.error:
        first_line = str(trial.error).partition("\n")[0].removesuffix(":")
        return f"Rewrite the op. Leaving it on the CPU with allow_cpu was tried, and failed: {first_line}"
    tried = "with which the test passes" if trial.whole else "with which each of these ops passes by itself"
    return f"Rewrite the op, or accept the fallback with allow_cpu={{{', '.join(map(repr, trial.ops))}}}, {tried}."


def _costs(costs: Costs, culprit: Culprit | None) -> Iterator[str]:
    kinds = {
        "rounding the activations": costs.activations,
        "rounding the weights": costs.weights,
        "clipping to the calibration's range": costs.clipping,
    }
    measured = sorted((db, kind) for kind, db in kinds.items() if db is not None)
    if costs.activations is None and costs.clipping is None:
        yield from (f"{kind} alone leaves the outputs at {db:.1f} dB" for db, kind in measured)
    elif costs.unrounded <= measured[0][0] + _ALIKE_DB:
        yield f"cause: not rounding. With nothing rounded, the quantizer's graph reaches only {costs.unrounded:.1f} dB."
    else:
        blamed = " and ".join(kind for db, kind in measured if db <= measured[0][0] + _ALIKE_DB)
        figures = [
            f"{kind} leaves {db:.1f} dB" if db < _FLAWLESS_DB else f"{kind} costs nothing" for db, kind in measured
        ]
        yield f"cause: {blamed}"
        yield f"  Each was simulated alone. At the outputs, {', '.join(figures[:-1])}, and {figures[-1]}."
    if len(costs.layers) > 1:
        rows = [[name, f"{db:.1f}"] for name, db in costs.layers[:_LAYERS_SHOWN] if db < _FLAWLESS_DB]
        yield from table(
            ["the layers that cost most", "outputs' dB if only that layer is quantized"], rows, indent="  "
        )
    if len(costs.layers) > 1 and culprit:
        own = [(len(name), db) for name, db in costs.layers if is_within(culprit.module, name)]
        if not own:
            yield "The culprit is in no layer, so this ranking leaves it out."
        elif (db := max(own)[1]) > costs.layers[0][1] + _ALIKE_DB:
            yield f"Quantizing only the culprit's layer leaves {db:.1f} dB. It is named for the loss above."


def _advice(advice: Advice, failure: Failure) -> Iterator[str]:
    line = as_arguments(advice.changes)
    if advice.no_advice:
        yield f"No other setting was tried, since {advice.no_advice.value}."
    elif result := advice.result:
        yield f"try: {line}"
        checked = "with every op checked" if any(each.checked for each in result.layers) else "on its outputs alone"
        if result.target == "compile-only":
            yield f"  With that, the module has compiled for {result.soc}. Nothing was run."
        else:
            yield f"  With that, the test has passed on the {result.target} for {result.soc}, {checked}."
        before = f", against {byte_size(len(failure.program.pte))} now" if failure.program else ""
        is_for_all = "precision" in advice.changes and failure.error.precision != "fp16"  # else the rest stay in fp16
        changed = ["the precision of all layers"] if is_for_all else []
        if advice.layers[0]:
            changed.append(("raises {} of the {} further" if changed else "{} of {} layers").format(*advice.layers))
        start = f"It changes {', '.join(changed)}, and its" if changed else "Its"
        yield f"  {start} file has {byte_size(len(result.program.pte))}{before}."
        if "workarounds" in advice.changes and result.workarounds:
            yield f"  The work-arounds are for {', '.join(sorted({fault.id for fault in result.workarounds}))}."
        if "observer" in advice.changes:
            yield "  Import it from torchao.quantization.pt2e."
    elif advice.out_of_time:
        yield f"untried: {line}" if line else "No other setting has passed yet."
        yield "  The time for diagnosis ran out. A larger --qnn-timeout gives it more."
        if advice.nearest:
            yield from _advice(advice.nearest, failure)
    elif error := advice.error:
        accuracy = error.accuracy if isinstance(error, OutputMismatch) else None
        reached = f", at {accuracy.sqnr_db:.1f} dB" if accuracy and accuracy.sqnr_db is not None else ""
        reached += " in simulation" if reached and isinstance(error, OutputMismatch) and not error.result else ""
        yield f"No setting that was tried passes. The nearest is {line}{reached}, which fails with:"
        yield "  " + error.message.partition("\n")[0].removesuffix(":")
    else:
        yield "This SoC has no finer precision to try."


def _faults(faults: Sequence[Fault], elsewhere: Sequence[Fault]) -> Iterator[str]:
    shown = {fault.id: fault for fault in faults}
    for fault in list(shown.values())[:_SHOWN]:
        yield f"{fault.standing}: {fault.id}: {fault.symptom}"
        yield f"  work-around: {fault.workaround}" + ("; or pass workarounds=True" if fault.rewritable else "")
    first_of_each = {fault.id: fault for fault in reversed(elsewhere) if not (fault.may or fault.id in shown)}
    if others := [str(fault) for fault in reversed(first_of_each.values())]:
        yield f"Other ops may meet known faults or limits: {_listed(others, _SHOWN)}. See `pytest-qnn faults ID`."


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
