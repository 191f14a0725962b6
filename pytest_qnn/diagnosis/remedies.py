"""Finding the cheapest change of the test's arguments with which it passes on its own target."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Mapping

from pytest_qnn.accuracy.forecast import forecast, with_error_times
from pytest_qnn.accuracy.judging import Waiver
from pytest_qnn.accuracy.origins import full_biases
from pytest_qnn.diagnosis.costs import Meter
from pytest_qnn.diagnosis.findings import Diagnosis, Failure, Remedy, Unsought
from pytest_qnn.errors import OutputMismatch, QnnError
from pytest_qnn.graph import queries
from pytest_qnn.graph.layers import is_within
from pytest_qnn.lab.lab import Changes, Lab
from pytest_qnn.precision import PRECISIONS, Precision
from pytest_qnn.toolchain import widths
from pytest_qnn.toolchain.quantize import QuantConfig

# By cost. Some layers at a rung come before the whole model at it.
_LADDER = (("8a8w",), ("16a8w",), ("16a16w", "fp16"))
# The target adds errors of its own, so a mixture must pass in simulation with its error multiplied by one of these.
_MARGINS = (1.1, 1.6)
_FOLLOW_UPS = 2


def find_remedy(failure: Failure, found: Diagnosis, meter: Meter | None, lab: Lab) -> Remedy | None:
    """`meter` is given if quantization is to blame. None: there is nothing to try, or to say."""
    if unsought := _why_not(failure):
        return Remedy(unsought=unsought) if meter else None
    search = _Search(failure, lab)
    try:
        for changes in search.finer(meter, found) if meter else search.around(found):
            if remedy := search.attempt(changes):
                return remedy
    except TimeoutError:
        return dataclasses.replace(search.untried, out_of_time=True)
    return max(search.missed, key=_nearness, default=Remedy() if meter else None)


def _why_not(failure: Failure) -> Unsought | None:
    assert failure.scene
    config = failure.scene.config
    calibration = failure.quantized and failure.quantized.calibration
    if config.custom or config.qat:
        return Unsought.CUSTOM if config.custom else Unsought.TRAINED
    if calibration and not calibration.batches:
        return Unsought.NO_DATA
    if expectation := failure.verdict and failure.verdict.expectation:
        floats = expectation.floats[: len(expectation.given)]
        if not all(task.measure(floats, floats) >= task.needed for task in expectation.tasks):
            return Unsought.BEYOND_FLOAT
    elsewhere = failure.verdict and failure.verdict.run.waiver is Waiver.LOWERED_ELSEWHERE
    unknown = failure.quantized and config.precision.weight_bits and not calibration
    return Unsought.FOREIGN if elsewhere or unknown else None


def _nearness(remedy: Remedy) -> float:
    accuracy = remedy.error.accuracy if isinstance(remedy.error, OutputMismatch) else None
    return accuracy.sqnr_db if accuracy and accuracy.sqnr_db is not None else -math.inf


class _Search:
    def __init__(self, failure: Failure, lab: Lab) -> None:
        assert failure.scene
        self._failure = failure
        self._lab = lab
        self._config = failure.scene.config
        captured = failure.scene.captured
        self._layers = {queries.module_path(op) for op in queries.computing_ops(captured.graph)} - {""}
        self._rewritten = captured.original is not None
        self._base: Changes = {}
        self.missed: list[Remedy] = []
        self.untried = Remedy()

    def around(self, found: Diagnosis) -> Iterator[Changes]:
        """For a fault of the backend. One with a work-around of its own needs no trial."""
        if any(fault.rewritable for fault in found.faults):
            return
        if self._needs_workarounds():
            self._base = {"workarounds": True}
            yield {}
        elif (finer := _next_for(self._config)) and found.culprit and found.culprit.module and len(self._layers) > 1:
            yield from filter(None, [self._with_wrong_layers_raised({}, self._failure.error)])
            yield self._whole(finer[0])

    def finer(self, meter: Meter, found: Diagnosis) -> Iterator[Changes]:
        config = self._config
        if self._needs_workarounds() or (not self._rewritten and any(fault.rewritable for fault in found.faults)):
            self._base = {"workarounds": True}
            meter = self._meter_for({}) or meter
            if forecast(meter.expectation).blame is None:
                yield {}
        if config.observer is None:  # the backend's own gives some ops' operands too narrow a range
            yield {"observer": config.for_several_batches().observer}
        if config.per_channel and meter.expectation.trace and list(full_biases(meter.expectation.trace)):
            yield {"per_channel": False}
        first = found.culprit.module if found.culprit else ""
        failed: Changes = {}
        for rung in _rungs(config):
            self.untried = self._remedy(self._whole(rung[0]))
            yield from self._mixed({}, meter, rung, first)
            if failed and (below := self._meter_for(failed)):
                yield from self._mixed(failed, below, rung, "")
            yield from map(self._whole, rung)
            failed = self._whole(rung[0])

    def _meter_for(self, changes: Changes) -> Meter | None:
        try:
            return Meter(*self._lab.rehearse({**changes, **self._base}), self._lab)
        except QnnError:
            return None

    def _mixed(self, changes: Changes, meter: Meter, rung: list[Precision], first: str) -> Iterator[Changes]:
        config = meter.quantized.config
        for precision in rung if config.precision.activation_bits else ():
            for layers in _mixtures(meter, precision, first, self._lab):
                yield {**changes, "layer_precision": config.layers.names | dict.fromkeys(layers, precision.name)}

    def attempt(self, changes: Changes) -> Remedy | None:
        """What the trial shows to be missing is added, and tried in turn."""
        changes = {**changes, **self._base}
        for _ in range(1 + _FOLLOW_UPS):
            if any(changes == each.changes for each in self.missed):
                break
            waiting, self.untried = self.untried, self._remedy(changes)
            try:
                return dataclasses.replace(self.untried, result=self._lab.verify_with(changes))
            except QnnError as error:
                self.missed.append(dataclasses.replace(self.untried, error=error))
                self.untried = Remedy() if waiting.changes == changes else waiting
                if not self._rewritten and "workarounds" not in changes and any(f.rewritable for f in error.faults):
                    changes = {**changes, "workarounds": True}
                else:
                    changes = self._with_wrong_layers_raised(changes, error) or changes
        return None

    def _needs_workarounds(self) -> bool:
        entries = [match.entry for match in self._failure.matches]
        return not self._rewritten and any(not (entry.may or entry.no_rewrite) for entry in entries)

    def _with_wrong_layers_raised(self, changes: Changes, error: QnnError) -> Changes | None:
        """An op that the backend gets wrong at one precision is often right at the next."""
        if not (isinstance(error, OutputMismatch) and error.blame == "backend" and error.result):
            return None
        config = dataclasses.replace(self._config, precision=PRECISIONS[error.result.precision])
        layers = dict(changes.get("layer_precision", config.layers.names) or {})
        wrong = {layer.module for layer in error.result.layers if layer.error}
        if not wrong or "" in wrong or wrong >= self._layers or not config.precision.activation_bits:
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

    def _remedy(self, changes: Changes) -> Remedy:
        paths = (changes.get("layer_precision") or {}).items() - self._config.layers.names.items()
        raised = [layer for layer in self._layers if any(is_within(layer, path) for path, _ in paths)]
        return Remedy(changes={**changes, **self._base}, layers=(len(raised), len(self._layers)))


def _rungs(config: QuantConfig) -> list[list[Precision]]:
    usable = (
        [each for each in map(PRECISIONS.__getitem__, rung) if not each.missing_on(config.soc)] for rung in _LADDER
    )
    return list(filter(None, ([each for each in rung if _is_finer(each, config.precision)] for rung in usable)))


def _next_for(config: QuantConfig) -> list[Precision]:
    return next(iter(_rungs(config)), [])


def _is_finer(one: Precision, other: Precision) -> bool:
    """Float counts as finer than any integer width."""
    pairs = [(one.activation_bits, other.activation_bits), (one.weight_bits, other.weight_bits)]
    gains = [(new or 32) - (old or 32) for new, old in pairs]
    return min(gains) >= 0 and max(gains) > 0


def _mixtures(meter: Meter, finer: Precision, first: str, lab: Lab) -> Iterator[list[str]]:
    """For each margin, the fewest of the costliest layers with which the simulation passes: at most half of all."""
    paths = {path for each in meter.simulation.tensors for path in each.layers} - {""}
    costs: Mapping[str, float] = {layer: db for layer, db in meter.ranking if layer}

    def covered(layers: Collection[str]) -> set[str]:
        return {path for path in paths if any(is_within(path, layer) for layer in layers)}

    def rank(layer: str) -> tuple[bool, float]:
        """A layer's own ops can be raised only with all below it, so those count against it."""
        below = sum(is_within(other, layer) for other in costs)
        return layer != meter.layer_of(first), costs[layer] + 10 * math.log10(below)

    def passes(layers: Collection[str], margin: float) -> bool:
        lab.check_the_time()
        raised = covered(layers)
        bits = {
            each: wanted
            for each in meter.simulation.tensors
            for wanted in [finer.weight_bits if each.is_weight else finer.activation_bits]
            if each.layers and each.layers <= raised and (wanted is None or wanted > each.bits)
        }
        outputs = meter.simulation.run(meter.expectation.calls, bits)
        return forecast(with_error_times(margin, outputs, meter.expectation)).blame is None

    order = sorted(costs, key=rank)
    sizes = sorted({min(round(1.25**power), len(order)) for power in range(30)})
    choices = [order[:size] for size in sizes if 0 < len(covered(order[:size])) <= len(paths) / 2]
    # A layer that only moves values cannot be given a width.
    ops = queries.varying_ops(meter.quantized.graph)
    computing = {queries.module_path(op) for op in ops if widths.has_its_own_width(op)}
    for margin in _MARGINS:
        if not (choices and passes(choices[-1], margin)):
            return
        layers = next(each for each in choices if passes(each, margin))
        choices = choices[choices.index(layers) + 1 :]
        outermost = [layer for layer in layers if not any(is_within(layer, x) for x in layers if x != layer)]
        yield sorted(layer for layer in outermost if not computing.isdisjoint(covered([layer])))
