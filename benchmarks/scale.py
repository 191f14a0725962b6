"""Two workers, a long run and a large collection: `python -m benchmarks.scale [workers|memory|collection]`."""

import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import pytest

from benchmarks import harness, workload

CASES = int(os.environ.get("BENCHMARK_CASES", "1"))
NAMES = list(workload.OPS)


def _gigabytes(pid: object) -> float:
    """A process with its children, counting the pages that they share once."""
    try:
        own = re.search(r"Pss:\s+([0-9]+)", Path(f"/proc/{pid}/smaps_rollup").read_text())
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    except OSError:  # it has just ended
        return 0
    return (int(own[1]) / 2**20 if own else 0) + sum(map(_gigabytes, children))


@pytest.mark.parametrize("number", range(CASES))
def test_case(export_and_verify: Any, record_property: Any, number: int) -> None:
    export_and_verify(*workload.make(NAMES[number % len(NAMES)]))
    record_property("memory", _gigabytes(os.getpid()))


def _pytest_on(folder: Path, cases: int, *arguments: str) -> list[object]:
    os.environ["BENCHMARK_CASES"] = str(cases)
    return harness.pytest_arguments(folder, __file__, "--qnn-no-cache", "-o", "junit_family=xunit1", *arguments)


def collection(folder: Path) -> None:
    print(f"collecting 5000 cases: {harness.run(folder, *_pytest_on(folder, 5000, '--collect-only')).seconds:.1f} s")


def workers(folder: Path) -> None:
    half, started = 2 * len(NAMES), time.monotonic()
    processes = [harness.start(folder / name, *_pytest_on(folder, half)) for name in "ab"]
    if max(process.wait() for process in processes):
        raise SystemExit((folder / "a").read_text() + (folder / "b").read_text())
    apart, together = time.monotonic() - started, harness.run(folder, *_pytest_on(folder, 2 * half, "-n2")).seconds
    print(f"{2 * half} cases: two processes {apart:.0f} s, -n 2 {together:.0f} s, {apart / together:.0%}")


def memory(folder: Path) -> None:
    samples = list(map(float, harness.properties(folder, "memory", *_pytest_on(folder, 500)[2:]).values()))
    peaks = ", ".join(f"{max(samples[start : start + 100]):.2f}" for start in range(0, 500, 100))
    print(f"peak GB of one worker with its children, per 100 of 500 cold cases: {peaks}")


if __name__ == "__main__":
    for part in (collection, workers, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with harness.scratch() as scratch:
                part(scratch)
