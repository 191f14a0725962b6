"""What a search's worker does with one case: verify it, and shrink it if it fails in a new way."""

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


class GeneratedCase(NamedTuple):
    name: str  # "graph:12", or an OpInfo's name and its sample's number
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

    def serve(self, case: GeneratedCase) -> Finding | QnnError:
        """Return what became of the case, or an error of the host or the device, which ends the search."""
        try:
            return self._examine(case.name, case.precision)
        except (errors.SetupError, errors.DeviceError) as error:
            return errors.SetupError(error.message)

    def _examine(self, name: str, precision: Any) -> Finding:
        graph = graphs.generate(self._seed, int(name.removeprefix(GRAPH))) if name.startswith(GRAPH) else None
        call = _call(graph) if graph else opinfo.samples()[name]
        finding = self._verify(name, call, precision)
        if not finding.is_new(self._catalogue):
            return finding
        return self._shrunk(finding, graph) if graph else _with_its_source(finding, call)

    def _verify(self, name: str, call: Call, precision: Any) -> Finding:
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
                unquantized = self._verify(name, call, "fp16")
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
                other = self._verify(finding.name, _call(smaller), finding.precision)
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
