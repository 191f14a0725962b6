"""What a test costs on the rig beyond the runner, once the libraries are there: `python -m benchmarks.device`."""

import contextlib
import os
import statistics
import time
from pathlib import Path

from benchmarks import harness, workload
from pytest_qnn import Pipeline
from tests.rig import Rig

RUNS = 30


def _time_the_runner(rig: Rig) -> Path:
    """Put a script in the runner's place that starts the real one, and notes the nanoseconds that it took."""
    (runner,) = rig.build.glob("build-android/**/qnn_executor_runner")
    real, times = runner.rename(rig.root / "real-runner"), rig.root / "runner-times"
    runner.write_text(f'#!/bin/sh\ns=$(date +%s%N)\n"{real}" "$@" && echo $(($(date +%s%N) - s)) >> "{times}"\n')
    runner.chmod(0o755)
    return times


def main() -> None:
    with harness.scratch() as folder, contextlib.closing(Rig(folder)) as rig:
        times = _time_the_runner(rig)
        os.environ.update(rig.environment)
        device = rig.add()
        pipeline = Pipeline("SM8750", device=device.serial)
        model, inputs = workload.make("conv2d_relu")
        program = pipeline.export_and_verify(model, inputs).program
        server, totals = pipeline._stages.session.target.pool._devices[0]._link.server, []
        calls, pushes = server.calls, len(device.lines("pushed"))
        for _ in range(RUNS):
            started = time.monotonic()
            pipeline.run(program, inputs)
            totals.append(time.monotonic() - started)
        runner = [int(line) / 1e9 for line in times.read_text().split()[1:]]
        overhead = statistics.median(total - inside for total, inside in zip(totals, runner, strict=True))
        print(f"adb round trips per test: {(server.calls - calls) / RUNS:g}")
        print(f"files pushed per test: {(len(device.lines('pushed')) - pushes) / RUNS:g}")
        print(f"median of {RUNS}: the runner {statistics.median(runner):.2f} s, all else {overhead:.2f} s")


if __name__ == "__main__":
    main()
