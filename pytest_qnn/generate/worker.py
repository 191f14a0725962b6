"""What a search's worker does with one batch: screen it, confirm each failure alone, and shrink the new ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from pytest_qnn import errors
from pytest_qnn.api import Pipeline
from pytest_qnn.cases.values import Call
from pytest_qnn.errors import OutputMismatch, QnnError
from pytest_qnn.generate import graphs, opinfo, sources
from pytest_qnn.generate.findings import Finding, Outcome
from pytest_qnn.generate.screening import screen
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.socs import find_soc

GRAPH = "graph:"
_SHRINKING_TRIALS = 6
_OUTCOMES: Mapping[type[QnnError], Outcome] = {
    errors.InputError: "refused as input",
    errors.ExportError: "refused as input",
    errors.NotDelegated: "not delegated",
    errors.QuantizeError: "left in float",
    errors.LoweringError: "failed to lower",
    errors.ExecutionError: "failed to run",
    errors.OutputMismatch: "wrong",
    QnnError: "failed to run",  # its ops could not be read
}


class Batch(NamedTuple):
    names: tuple[str, ...]  # "graph:12", or an OpInfo's name and its sample's number
    precision: Any


class Worker:
    def __init__(self, soc: str, settings: Mapping[str, object], seed: int, *, catalogue: bool) -> None:
        self._soc = soc
        self._settings = settings
        self._seed = seed
        self._catalogue = catalogue
        self._shrunk_causes: set[tuple[str, str, str]] = set()

    @functools.cached_property
    def _stages(self) -> Stages:
        return Stages.standalone(self._soc, {**self._settings, "no_cache": True, "no_diagnosis": True})

    def serve(self, batch: Batch) -> list[Finding] | QnnError:
        """An error of the host or the device ends the search."""
        try:
            return self._findings(batch)
        except (errors.SetupError, errors.DeviceError) as error:
            return errors.SetupError(error.message)

    def _findings(self, batch: Batch) -> list[Finding]:
        precision = batch.precision
        made = {n: graphs.generate(self._seed, int(n.removeprefix(GRAPH))) for n in batch.names if n.startswith(GRAPH)}
        calls = {name: _call(made[name]) if name in made else opinfo.samples()[name] for name in batch.names}
        with self._stages.call(precision) as stages:
            passed, on_the_cpu = screen(stages, calls if len(calls) > 1 else {}, catalogue=self._catalogue)
        found = [Finding(name, precision, "passed") for name in passed]
        found += [Finding(name, precision, "not delegated", message=why) for name, why in on_the_cpu.items()]
        for name in (name for name in calls if name not in passed and name not in on_the_cpu):
            finding = self._alone(name, calls[name], precision)
            if finding.is_new(self._catalogue):
                finding = self._shrunk(finding, made[name]) if name in made else _with_its_source(finding, calls[name])
            found.append(finding)
        return found

    def _alone(self, name: str, call: Call, precision: Any) -> Finding:
        try:
            Pipeline(self._soc, _stages=self._stages.for_trials()).export_and_verify(*call, precision=precision)
        except (errors.SetupError, errors.DeviceError):
            raise
        except QnnError as error:
            outcome = next(outcome for kind, outcome in _OUTCOMES.items() if isinstance(error, kind))
            faults = tuple(dict.fromkeys(fault.id for fault in error.faults))
            if isinstance(error, OutputMismatch) and error.blame == "quantization":
                outcome = "precision"
            elif outcome == "left in float" and not faults and find_soc(self._soc).fp16 and precision != "fp16":
                # The quantizer needs no rule for an op that the backend does not have.
                unquantized = self._alone(name, call, "fp16")
                if unquantized.outcome == "not delegated":
                    return unquantized._replace(precision=precision)
            return Finding(
                name, precision, outcome, error.culprit.op if error.culprit else "", error.message[:1500], faults
            )
        return Finding(name, precision, "passed")

    def _shrunk(self, finding: Finding, graph: graphs.Graph) -> Finding:
        """One small case is enough for each cause."""
        trials = 0
        candidates = iter(()) if finding.cause in self._shrunk_causes else graph.smaller()
        while trials < _SHRINKING_TRIALS and (smaller := next(candidates, None)):
            if graphs.write(smaller):
                trials += 1
                other = self._alone(finding.name, _call(smaller), finding.precision)
                if other.outcome == finding.outcome and finding.op in ("", other.op):
                    finding = other
                    graph = smaller
                    candidates = smaller.smaller()
                    if not finding.is_new(self._catalogue):
                        break
        if finding.op and finding.is_new(self._catalogue):
            self._shrunk_causes.add(finding.cause)
        written = graphs.write(graph)
        assert written
        source = sources.as_test(written.module("Found"), written.arguments, finding.precision)
        return _with_its_source(finding, _call(graph))._replace(source=source)


def _call(graph: graphs.Graph) -> Call:
    written = graphs.write(graph)
    assert written
    return written.call(graph.seed)


def _with_its_source(finding: Finding, call: Call) -> Finding:
    with contextlib.suppress(QnnError):
        captured = Captured.unrun(call.module, Signature(call.args, call.kwargs))
        ops = finding.op or " ".join(queries.op_names(captured.graph))
        return finding._replace(op=ops, source=sources.captured_as_test(captured, finding.precision))
    return finding
