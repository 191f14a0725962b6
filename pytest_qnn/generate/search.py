"""The search: worker processes verify cases and shrink the new failures, until the cases or the time run out."""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from tqdm import tqdm

from pytest_qnn import errors
from pytest_qnn.api import Pipeline
from pytest_qnn.cases.values import Call
from pytest_qnn.errors import OutputMismatch, QnnError
from pytest_qnn.generate import graphs, opinfo, sources
from pytest_qnn.generate.journal import Finding, Journal, Outcome
from pytest_qnn.graph import queries
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.socs import find_soc
from pytest_qnn.toolchain.isolate import Child, ChildFailure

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
_SECONDS_FOR_A_CASE = 1800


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
        """Shrink a failing graph while it fails in the same way. One small case is enough for each cause."""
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


def cases_left(
    sources: Collection[str], precisions: Sequence[str], journal: Journal, seed: int = 0
) -> Iterator[GeneratedCase]:
    """Yield the cases that the journal lacks, the sources and the precisions taking turns. Graphs never run out."""
    done = {(each.name, each.precision) for each in journal.findings}

    def of(names: Iterable[str], precision: str) -> Iterator[GeneratedCase]:
        return (GeneratedCase(name, precision) for name in names if (name, precision) not in done)

    streams = [
        of(opinfo.in_turns(opinfo.samples(), seed + at), precision)
        for at, precision in enumerate(precisions if "opinfo" in sources else ())
    ]
    if "graphs" in sources:  # each precision has graphs of its own
        streams += [of((f"{GRAPH}{n}" for n in itertools.count(10**6 * len(p) * ord(p[0]))), p) for p in precisions]
    return (case for turn in itertools.zip_longest(*streams) for case in turn if case)


def search(worker: Worker, cases: Iterator[GeneratedCase], journal: Journal, workers: int, seconds: float) -> None:
    """Run cases in `workers` processes, and add each to the journal. A case that has begun in time is finished."""
    deadline = time.monotonic() + seconds
    busy: dict[Child, tuple[GeneratedCase, float]] = {}
    idle: list[Child] = []
    try:
        with tqdm(unit=" cases", initial=len(journal.findings), mininterval=5, smoothing=0) as bar:
            while True:
                while len(busy) < workers and time.monotonic() < deadline and (case := next(cases, None)):
                    child = idle.pop() if idle else Child(worker.serve)
                    child.send(case)
                    busy[child] = case, time.monotonic() + _SECONDS_FOR_A_CASE
                if not busy:
                    return
                ready = wait([child.fileno() for child in busy], timeout=10)
                for child, (case, due) in list(busy.items()):
                    if child.fileno() in ready or time.monotonic() > due:
                        journal.add([_receive_finding(child, case)])
                        bar.update()
                        del busy[child]
                        if child.alive:
                            idle.append(child)
    finally:
        for child in (*busy, *idle):
            child.close()


def _receive_finding(child: Child, case: GeneratedCase) -> Finding:
    try:
        answer, _ = child.receive(0)
    except ChildFailure as failure:
        message = f"the worker failed: {failure}\n{failure.log[-1000:]}"
        return Finding(case.name, case.precision, "failed to run", "pytest-qnn", message)
    if isinstance(answer, QnnError):
        raise answer
    assert isinstance(answer, Finding)
    return answer
