"""Handing cases to worker processes until the cases or the time run out."""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from multiprocessing.connection import wait

from tqdm import tqdm

from pytest_qnn.errors import QnnError
from pytest_qnn.generate import opinfo
from pytest_qnn.generate.findings import Finding, Journal
from pytest_qnn.generate.worker import GRAPH, GeneratedCase, Worker
from pytest_qnn.toolchain.isolate import Child, ChildFailure

_SECONDS_FOR_A_CASE = 1800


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
