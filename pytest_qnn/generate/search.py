"""Handing batches to worker processes until the cases or the time run out."""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from multiprocessing.connection import wait

from tqdm import tqdm

from pytest_qnn.errors import QnnError
from pytest_qnn.generate import opinfo
from pytest_qnn.generate.findings import Finding, Journal
from pytest_qnn.generate.worker import GRAPH, Batch, Worker
from pytest_qnn.toolchain.isolate import Child, ChildFailure

_SECONDS_FOR_A_BATCH = 1800


def batches(
    sources: Collection[str], precisions: Sequence[str], size: int, journal: Journal, seed: int = 0
) -> Iterator[Batch]:
    """Those that the journal lacks, the sources and the precisions taking turns. Graphs never run out."""
    done = {(each.name, each.precision) for each in journal.findings}

    def of(names: Iterable[str], precision: str) -> Iterator[Batch]:
        left = (name for name in names if (name, precision) not in done)
        while some := tuple(itertools.islice(left, size)):
            yield Batch(some, precision)

    streams = [
        of(opinfo.in_turns(opinfo.samples(), seed + at), precision)
        for at, precision in enumerate(precisions if "opinfo" in sources else ())
    ]
    if "graphs" in sources:  # each precision has graphs of its own
        streams += [of((f"{GRAPH}{n}" for n in itertools.count(10**6 * len(p) * ord(p[0]))), p) for p in precisions]
    return (batch for turn in itertools.zip_longest(*streams) for batch in turn if batch)


def search(worker: Worker, work: Iterator[Batch], journal: Journal, workers: int, seconds: float) -> None:
    """A batch that has begun is finished. One that kills its worker is run again, a case at a time."""
    deadline = time.monotonic() + seconds
    again = deque[Batch]()
    busy: dict[Child, tuple[Batch, float]] = {}
    idle: list[Child] = []
    try:
        with tqdm(unit=" cases", initial=len(journal.findings), mininterval=5, smoothing=0) as bar:
            while True:
                while len(busy) < workers and time.monotonic() < deadline:
                    if not (batch := again.popleft() if again else next(work, None)):
                        break
                    (child := idle.pop() if idle else Child(worker.serve)).send(batch)
                    busy[child] = batch, time.monotonic() + _SECONDS_FOR_A_BATCH
                if not busy:
                    return
                ready = wait([child.fileno() for child in busy], timeout=10)
                for child in [
                    each for each, (_, due) in busy.items() if each.fileno() in ready or time.monotonic() > due
                ]:
                    found = _answer(child, busy.pop(child)[0], again)
                    if child.alive:
                        idle.append(child)
                    journal.add(found)
                    bar.update(len(found))
    finally:
        for child in (*busy, *idle):
            child.close()


def _answer(child: Child, batch: Batch, again: deque[Batch]) -> list[Finding]:
    try:
        answer, _ = child.receive(0)
    except ChildFailure as failure:
        if len(batch.names) == 1:
            message = f"the worker failed: {failure}\n{failure.log[-1000:]}"
            return [Finding(batch.names[0], batch.precision, "failed to run", "pytest-qnn", message)]
        again.extend(Batch((name,), batch.precision) for name in batch.names)
        return []
    if isinstance(answer, QnnError):
        raise answer
    return list(answer)
