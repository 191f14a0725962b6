"""Two workers, a long run and a large collection: `python -m benchmarks.scale [workers|memory|collection]`."""

import os
import sys
import time
from pathlib import Path
from typing import Any

import pytest

from benchmarks import harness, workload

CASES = int(os.environ.get("BENCHMARK_CASES", "1"))
NAMES = list(workload.OPS)
ROUNDS = 4


@pytest.mark.parametrize("number", range(CASES))
def test_case(export_and_verify: Any, record_property: Any, number: int) -> None:
    export_and_verify(*workload.make(NAMES[number % len(NAMES)]))
    record_property("memory", f"{harness.proc_field('/proc/self/status', 'RssAnon')} {harness.gigabytes(os.getpid())}")


def _pytest_on(folder: Path, cases: int, *arguments: str) -> list[object]:
    os.environ["BENCHMARK_CASES"] = str(cases)
    return harness.pytest_arguments(folder, __file__, "--qnn-no-cache", "-o", "junit_family=xunit1", *arguments)


def collection(folder: Path) -> None:
    print(f"collecting 5000 cases: {harness.run(folder, *_pytest_on(folder, 5000, '--collect-only')).seconds:.1f} s")


def _two_processes(folder: Path, cases: int) -> float:
    started = time.monotonic()
    processes = [harness.start(folder / name, *_pytest_on(folder, cases // 2)) for name in "ab"]
    if any([process.wait() for process in processes]):  # noqa: C419 - both are waited for
        raise SystemExit((folder / "a").read_text() + (folder / "b").read_text())
    return time.monotonic() - started


def _two_workers(folder: Path, cases: int) -> float:
    return harness.run(folder, *_pytest_on(folder, cases, "-n2")).seconds


def workers(folder: Path) -> None:
    """The two take turns at going first, so that a machine whose speed drifts slows both alike."""
    cases, ways = 4 * len(NAMES), [_two_processes, _two_workers]
    unfused = together = 0.0
    for _ in range(ROUNDS):
        seconds = {way: way(folder, cases) for way in ways}
        print(f"{cases} cases: two processes {seconds[_two_processes]:.0f} s, -n 2 {seconds[_two_workers]:.0f} s")
        unfused, together = unfused + seconds[_two_processes], together + seconds[_two_workers]
        ways.reverse()
    print(f"-n 2 has {unfused / together:.0%} of the throughput of two processes")


def memory(folder: Path) -> None:
    samples = harness.properties(folder, "memory", *_pytest_on(folder, 500)[2:]).values()
    print("peak GB in each 100 of 500 cold cases")
    for column, title in enumerate(["the worker's heap", "the worker with its children (PSS)"]):
        sizes = [float(sample.split()[column]) for sample in samples]
        print(f"  {title}:", ", ".join(f"{max(sizes[start : start + 100]):.3f}" for start in range(0, 500, 100)))


if __name__ == "__main__":
    for part in (collection, workers, memory):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with harness.scratch() as scratch:
                part(scratch)
