"""Finding the cheapest change of the test's arguments with which it passes on its own target."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

from pytest_qnn.accuracy.precheck import precheck, with_error_times
from pytest_qnn.accuracy.simulation import SensitivityAnalysis
from pytest_qnn.accuracy.verdict import SkipOpsReason
from pytest_qnn.advice import reproducer
from pytest_qnn.advice.trials import Changes, Trials
from pytest_qnn.diagnosis.diagnose import remedies_in
from pytest_qnn.diagnosis.findings import Advice, Diagnosis, Failure, NoAdviceReason
from pytest_qnn.errors import InputError, OutputMismatch, QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import Kind
from pytest_qnn.graph.layers import is_within
from pytest_qnn.precision import PRECISIONS, Precision
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.quantize import QuantConfig
from pytest_qnn.toolchain.stored import STORED_WRONGLY

# By cost. Some layers at a rung come before the whole model at it.
_LADDER = (("8a8w",), ("16a8w",), ("16a16w", "fp16"))
# The target adds errors of its own, so a mixture must pass in simulation with its error multiplied by one of these.
_MARGINS = (1.1, 1.6)
_USUAL = ("16a8w", "fp16", "8a8w")
_FOLLOW_UPS = 3
# Up to this size, a remedy is tried on the whole module. Beyond it, the culprit must first pass by itself.
OPS_TRIED_WHOLE = 60
# Beyond this many, fp16 is tried before 16a16w. A trial is then slow, and 16-bit weights fail more often: they did
# so in MobileNetV3, DETR and wav2vec2.
_MANY_LAYERS = 50


def find_advice(
    failure: Failure, found: Diagnosis, analysis: SensitivityAnalysis | None, trials: Trials
) -> Advice | None:
    """Try settings until one passes. `analysis` is given if quantization is to blame. None: there is none to try."""
    if no_advice := _why_not(failure):
        return Advice(no_advice=no_advice) if analysis else None
    search = _Search(failure, trials)
    try:
        for changes in search.finer(analysis, found) if analysis else search.around(found):
            if advice := search.attempt(changes):
                return advice
    except TimeoutError:
        failed = max(search.missed, key=_nearness, default=None)
        return dataclasses.replace(search.untried, out_of_time=True, nearest=failed)
    return max(search.missed, key=_nearness, default=Advice() if analysis else None)


def _why_not(failure: Failure) -> NoAdviceReason | None:
    assert failure.context
    config = failure.context.config
    calibration = failure.quantized and failure.quantized.calibration
    if config.custom or config.qat:
        return NoAdviceReason.CUSTOM if config.custom else NoAdviceReason.TRAINED
    if calibration and not calibration.batches:
        return NoAdviceReason.NO_DATA
    if failure.verdict:
        expectation = failure.verdict.expectation
        floats = expectation.floats[: len(expectation.user_calls)]
        if not all(task.measure(floats, floats) >= task.needed for task in expectation.tasks):
            return NoAdviceReason.BEYOND_FLOAT
    elsewhere = failure.verdict and failure.verdict.run.skip_ops is SkipOpsReason.LOWERED_ELSEWHERE
    unknown = failure.quantized and config.precision.weight_bits and not calibration
    return NoAdviceReason.FOREIGN if elsewhere or unknown else None


def _is_no_loss(error: QnnError) -> bool:
    """Whether a remedy comes before more bits: the op does not run, or the backend gets it wrong."""
    return not (isinstance(error, OutputMismatch) and error.blame == "quantization")


def _nearness(advice: Advice) -> float:
    accuracy = advice.error.accuracy if isinstance(advice.error, OutputMismatch) else None
    return accuracy.sqnr_db if accuracy and accuracy.sqnr_db is not None else -math.inf


class _Search:
    def __init__(self, failure: Failure, trials: Trials) -> None:
        assert failure.context
        self._failure = failure
        self._trials = trials
        self._config = failure.context.config
        captured = failure.context.captured
        self._layers = {queries.module_path(op) for op in queries.computing_ops(captured.graph)} - {""}
        self._rewritten = captured.original is not None
        self._base: Changes = {}
        self.missed: list[Advice] = []
        self.untried = Advice()

    def around(self, found: Diagnosis) -> Iterator[Changes]:
        """The settings to try for a fault of the backend. None is needed if one work-around covers all."""
        is_rewritable = any(fault.rewritable for fault in found.faults) and not self._rewritten
        if is_rewritable and all(other.op == found.culprit.op for other in found.also_wrong if found.culprit):
            return
        if is_rewritable or self._needs_workarounds():
            self._base = {"workarounds": True}
            yield {}
        if self._config.per_channel and self._failure.error.statement.startswith(STORED_WRONGLY):
            yield {"per_channel": False}
        remedies = self._remedies(found)
        yield from itertools.islice(remedies, 1)
        yield from self._for_the_culprits_layer(found)
        yield from remedies
        yield from map(self._whole, self._other_precisions())

    def _remedies(self, found: Diagnosis) -> Iterator[Changes]:
        """Each way to rewrite the culprit. The other ops at fault get their first."""
        own, *others = remedies_in(self._failure, found) or [[]]
        for name in own:
            if names := self._passing_alone(found, {name}):
                yield self._also_rewriting({}, {*names, *(each[0] for each in others)})

    def _passing_alone(self, found: Diagnosis, names: set[str]) -> set[str]:
        """The names with which the culprit passes when it is cut out, going a level deeper as needed; or none."""
        trace, op = self._failure.trace, found.suspect.op
        if not (trace and op and len(trace.ops) > OPS_TRIED_WHOLE):
            return names
        for _ in range(1 + _FOLLOW_UPS):
            try:
                with self._trials.stages.progress(f"trying workarounds={names} on the culprit alone"):
                    reproducer.run_alone(trace, op, self._config, self._trials, workarounds=names)
            except InputError:  # it cannot be tested alone
                return names
            except QnnError:
                deeper = {each[0] for each in self._trials.remedies} - names
                if not deeper:
                    break
                names = names | deeper
            else:
                return names
        return set()

    def _also_rewriting(self, changes: Changes, names: Collection[str]) -> Changes:
        given = changes.get("workarounds", self._trials.task.workarounds)
        return {**changes, "workarounds": {*names, *(() if isinstance(given, bool) else given)}}

    def _other_precisions(self) -> list[Precision]:
        """The finer ones. An op that does not even run may also do so with other bits."""
        config = self._config
        finer = [each for rung in _rungs(config) for each in reversed(rung)]
        others = () if isinstance(self._failure.error, OutputMismatch) and config.precision.activation_bits else _USUAL
        usable = (each for each in map(PRECISIONS.__getitem__, others) if not each.missing_on(config.soc))
        return [each for each in dict.fromkeys([*finer[:2], *usable]) if each != config.precision]

    def _for_the_culprits_layer(self, found: Diagnosis) -> Iterator[Changes]:
        error = self._failure.error
        if self._config.precision.name == "fp16":
            for name in ("16a8w", "16a16w"):
                if not PRECISIONS[name].missing_on(self._config.soc):
                    yield from filter(None, [self._with_wrong_layers_raised({"precision": name}, error)])
        elif isinstance(error, OutputMismatch):
            yield from filter(None, [self._with_wrong_layers_raised({}, error)])
        elif (
            found.culprit and found.culprit.module and len(self._layers) > 1 and self._config.precision.activation_bits
        ):
            layers = {each.module for each in (found.culprit, *found.on_cpu) if each.module}
            for each in self._other_precisions():
                yield {"layer_precision": self._config.layers.names | dict.fromkeys(sorted(layers), each.name)}

    def finer(self, analysis: SensitivityAnalysis, found: Diagnosis) -> Iterator[Changes]:
        """The settings to try for a loss to quantization, the cheapest first."""
        config = self._config
        if self._needs_workarounds() or (not self._rewritten and any(fault.rewritable for fault in found.faults)):
            self._base = {"workarounds": True}
            analysis = self._analysis_for({}) or analysis
            if precheck(analysis.expectation).blame is None:
                yield {}
        if config.observer is None:  # the backend's own gives some ops' operands too narrow a range
            yield {"observer": config.for_several_batches().observer}
        if found.suspect.op and found.suspect.op not in Kind.SCALES_WITH_ITS_OPERANDS:  # those only round
            yield from itertools.islice(self._remedies(found), 1)
        first = found.culprit.module if found.culprit else ""
        failed: Changes = {}
        for rung in _rungs(config):
            if len(self._layers) > _MANY_LAYERS:
                rung.reverse()
            self.untried = self._advice(self._whole(rung[0]))
            yield from self._mixed({}, analysis, rung, first)
            if failed and (below := self._analysis_for(failed)):
                yield from self._mixed(failed, below, rung, "")
            yield from map(self._whole, rung)
            failed = self._whole(rung[0])

    def _analysis_for(self, changes: Changes) -> SensitivityAnalysis | None:
        try:
            return SensitivityAnalysis(
                *self._trials.quantize_with({**changes, **self._base}), self._trials.runner.check_the_time
            )
        except QnnError:
            return None

    def _mixed(
        self, changes: Changes, analysis: SensitivityAnalysis, rung: list[Precision], first: str
    ) -> Iterator[Changes]:
        config = analysis.quantized.config
        for precision in rung if config.precision.activation_bits else ():
            mixtures = _mixtures(analysis, precision, first, self._trials)
            while True:
                with self._trials.stages.progress(f"ranking the layers for {precision.name} in simulation"):
                    layers = next(mixtures, None)
                if layers is None:
                    break
                yield {**changes, "layer_precision": config.layers.names | dict.fromkeys(layers, precision.name)}

    def attempt(self, changes: Changes) -> Advice | None:
        """Try one setting on the target. What the trial shows to be missing is added, and tried in turn."""
        changes = {**changes, **self._base, **changes}
        for _ in range(1 + _FOLLOW_UPS):
            if any(changes == each.changes for each in self.missed):
                break
            waiting, self.untried = self.untried, self._advice(changes)
            try:
                return dataclasses.replace(self.untried, result=self._trials.verify_with(changes))
            except QnnError as error:
                self.missed.append(dataclasses.replace(self.untried, error=error))
                self.untried = Advice() if waiting.changes == changes else waiting
                if not self._rewritten and "workarounds" not in changes and any(f.rewritable for f in error.faults):
                    changes = {**changes, "workarounds": True}
                elif "workarounds" in changes and self._trials.remedies and _is_no_loss(error):
                    changes = self._also_rewriting(changes, [each[0] for each in self._trials.remedies])
                else:
                    changes = self._with_wrong_layers_raised(changes, error) or changes
        return None

    def _needs_workarounds(self) -> bool:
        entries = [match.entry for match in self._failure.matches]
        return not self._rewritten and any(not (entry.may or entry.no_rewrite) for entry in entries)

    def _with_wrong_layers_raised(self, changes: Changes, error: QnnError) -> Changes | None:
        """Give each wrong op's layer the next precision, at which the backend often gets it right.

        After fp16, the next is 16-bit integers, which hold large values more finely. The other layers stay in fp16.
        """
        if not (isinstance(error, OutputMismatch) and error.blame == "backend" and error.result):
            return None
        config = dataclasses.replace(self._config, precision=PRECISIONS[error.result.precision])
        layers = dict(changes.get("layer_precision", config.layers.names) or {})
        wrong = {layer.module for layer in error.result.layers if layer.error}
        if not wrong or "" in wrong or wrong >= self._layers:
            return None
        if self._config.precision.name == "fp16" and "precision" in changes:
            outermost = dict.fromkeys(sorted({path.partition(".")[0] for path in self._layers}), "fp16")
            layers = outermost | layers | dict.fromkeys(sorted(wrong), changes["precision"])
            return {**changes, "layer_precision": layers}
        if not config.precision.activation_bits:
            return None
        for path in sorted(wrong):
            own = max((each for each in layers if is_within(path, each)), key=len, default=None)
            now = PRECISIONS[layers[own]] if own else config.precision
            if not (finer := _next_for(dataclasses.replace(config, precision=now))):
                return None
            layers[path] = finer[-1].name
        return {**changes, "layer_precision": layers}

    def _whole(self, precision: Precision) -> Changes:
        layers = self._config.layers
        kept = {path: each.name for path, each in sorted(layers.by_path) if _is_finer(each, precision)}
        return {"precision": precision.name} | ({} if kept == layers.names else {"layer_precision": kept or None})

    def _advice(self, changes: Changes) -> Advice:
        paths = (changes.get("layer_precision") or {}).items() - self._config.layers.names.items()
        if self._config.precision.name == "fp16":  # only the quantized layers change
            paths = {(path, name) for path, name in paths if name != "fp16"}
        raised = [layer for layer in self._layers if any(is_within(layer, path) for path, _ in paths)]
        return Advice(changes={**changes, **self._base, **changes}, layers=(len(raised), len(self._layers)))


def _rungs(config: QuantConfig) -> list[list[Precision]]:
    usable = (
        [each for each in map(PRECISIONS.__getitem__, rung) if not each.missing_on(config.soc)] for rung in _LADDER
    )
    return list(filter(None, ([each for each in rung if _is_finer(each, config.precision)] for rung in usable)))


def _next_for(config: QuantConfig) -> list[Precision]:
    return next(iter(_rungs(config)), [])


def _is_finer(one: Precision, other: Precision) -> bool:
    """Whether no width is narrower and one is wider. Float counts as wider than any integer."""
    pairs = [(one.activation_bits, other.activation_bits), (one.weight_bits, other.weight_bits)]
    gains = [(new or 32) - (old or 32) for new, old in pairs]
    return min(gains) >= 0 and max(gains) > 0


def _mixtures(analysis: SensitivityAnalysis, finer: Precision, first: str, trials: Trials) -> Iterator[list[str]]:
    """For each margin, the fewest of the costliest layers with which the simulation passes: at most half of all."""
    paths = {path for each in analysis.simulation.tensors for path in each.layers} - {""}
    costs: Mapping[str, float] = {layer: db for layer, db in analysis.ranking if layer}

    def covered(layers: Collection[str]) -> set[str]:
        return {path for path in paths if any(is_within(path, layer) for layer in layers)}

    def rank(layer: str) -> tuple[bool, float]:
        """A layer's own ops can be raised only with all below it, so those count against it."""
        below = sum(is_within(other, layer) for other in costs)
        return layer != analysis.layer_of(first), costs[layer] + 10 * math.log10(below)

    def passes(layers: Collection[str], margin: float) -> bool:
        trials.runner.check_the_time()
        raised = covered(layers)
        bits = {
            each: wanted
            for each in analysis.simulation.tensors
            for wanted in [finer.weight_bits if each.is_weight else finer.activation_bits]
            if each.layers and each.layers <= raised and (wanted is None or wanted > each.bits)
        }
        outputs = analysis.simulation.run(analysis.expectation.calls, bits)
        return precheck(with_error_times(margin, outputs, analysis.expectation)).blame is None

    order = sorted(costs, key=rank)
    sizes = sorted({min(round(1.25**power), len(order)) for power in range(30)})
    choices = [order[:size] for size in sizes if 0 < len(covered(order[:size])) <= len(paths) / 2]
    # A layer that only moves values cannot be given a width.
    ops = queries.varying_ops(analysis.quantized.graph)
    computing = {queries.module_path(op) for op in ops if widths.has_its_own_width(op)}
    for margin in _MARGINS:
        if not (choices and passes(choices[-1], margin)):
            return
        layers = next(each for each in choices if passes(each, margin))
        choices = choices[choices.index(layers) + 1 :]
        outermost = [layer for layer in layers if not any(is_within(layer, x) for x in layers if x != layer)]
        yield sorted(layer for layer in outermost if not computing.isdisjoint(covered([layer])))
