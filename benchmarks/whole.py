"""Whole models, cold, beside the stock path: `python -m benchmarks.whole [model ...]`.

Each figure is of a whole process with its children, imports included. Two run at a time, so that both cores are busy
throughout, for either path.
"""

import contextlib
import itertools
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import harness, whole_models
from pytest_qnn.util.tables import table

PATHS = ("stock", "each op", "outputs_only")
# The chains show how the cost grows, and these would double the benchmark's time.
_LEFT_OUT = {("chain_1000", "stock"), *((f"chain_{ops}", "outputs_only") for ops in (100, 300, 1000))}


def one(name: str, path: str) -> None:
    module, inputs, precision = whole_models.make(name)
    if path == "stock":
        from benchmarks.stock import lower_and_run

        lower_and_run(module, inputs, "SM8750", precision)
        return
    from pytest_qnn import Pipeline

    with contextlib.closing(Pipeline("SM8750", no_cache=True, outputs_only=path == "outputs_only")) as pipeline:
        pipeline.export_and_verify(module, inputs, precision=precision)
    with contextlib.suppress(ChildProcessError):  # a child's CPU time counts once it has been reaped
        while os.wait():
            pass


def measure(name: str, path: str) -> tuple[float, float]:
    """CPU seconds, and the peak in GB."""
    with harness.scratch() as folder:
        process = harness.start(folder / "log", "-m", "benchmarks.whole", "--one", name, path)
        peak = 0.0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, harness.gigabytes(process.pid))
            time.sleep(0.5)
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{(folder / 'log').read_text()[-4000:]}\n{name} failed on the path {path!r}")
    print(f"{name}, {path}: {usage.ru_utime + usage.ru_stime:.0f} s, {peak:.2f} GB", file=sys.stderr, flush=True)
    return usage.ru_utime + usage.ru_stime, peak


def main(names: list[str]) -> None:
    jobs = [job for job in itertools.product(names, PATHS) if job not in _LEFT_OUT]
    with ThreadPoolExecutor(2) as pool:
        futures = {job: pool.submit(measure, *job) for job in reversed(jobs)}  # the longest first
    found = {job: future.result() for job, future in futures.items()}
    rows = []
    for name, path in jobs:
        seconds, peak = found[name, path]
        stock = found.get((name, "stock"))
        rows.append([name, path, seconds, stock and stock[0] / seconds, peak, stock and peak / stock[1]])
    print(*table(["model", "path", "CPU seconds", "times as fast", "peak GB", "times the memory"], rows), sep="\n")


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # torch's idle threads spin, which would count as CPU time
    one(*sys.argv[2:]) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:] or list(whole_models.MAKERS))
