"""ResNet-50 at 8a8w, beside the stock path, and what checking, inspecting and diagnosing it cost.

Run `python -m benchmarks.model`. It needs `.[models]`.
"""

import functools
import os
import sys
import threading
import time
from typing import Any

from benchmarks import harness
from pytest_qnn.util.tables import table


def resnet50() -> tuple[Any, tuple[Any, ...], list[tuple[Any, ...]]]:
    from tests.models import zoo

    model, inputs = zoo.resnet50()
    example, *calibration = [tuple(inputs(number).values()) for number in range(9)]
    return model, example, calibration


def stock() -> None:
    from benchmarks.stock import lower_and_run

    model, example, calibration = resnet50()
    lower_and_run(model, example, "SM8750", "8a8w", calibration)


def plugin(*, inspect: bool = False, **settings: Any) -> None:
    """Prints the call's seconds, the CPU seconds of the process and its children, and their joint peak in GB."""
    from pytest_qnn import Pipeline

    (model, example, calibration), pipeline, peaks = resnet50(), Pipeline("SM8750", no_cache=True, **settings), [0.0]

    watching = [0.0]  # reading the memory of large processes costs CPU time, which is not the plugin's

    def watch() -> None:
        while not time.sleep(1):
            peaks.append(harness.gigabytes(os.getpid()))
            watching[0] = time.thread_time()

    threading.Thread(target=watch, daemon=True).start()
    started, before = time.monotonic(), sum(os.times()[:4])
    pipeline.inspect(model, example) if inspect else pipeline.export_and_verify(model, example, calibration=calibration)
    seconds = time.monotonic() - started
    pipeline.close()
    time.sleep(1)  # a child's CPU time counts once it has been reaped
    print(seconds, sum(os.times()[:4]) - before - watching[0], max(peaks))


def diagnosis() -> None:
    """HTP clips a padding value that lies outside the input's range. One such op goes into the network."""
    from torch.nn.functional import pad

    from pytest_qnn import OutputMismatch, export_and_verify

    model, example, calibration = resnet50()
    model.resnet.encoder.stages[1].register_forward_hook(
        lambda module, args, out: pad(out.clamp(max=1), (2, 2, 2, 2), value=4.5)
    )

    def failure(**settings: Any) -> tuple[float, OutputMismatch]:
        started = time.monotonic()
        with harness.scratch() as folder:
            try:
                export_and_verify(
                    model,
                    example,
                    soc="SM8750",
                    calibration=calibration,
                    no_cache=True,
                    artifacts_dir=folder,
                    **settings,
                )
            except OutputMismatch as mismatch:
                return time.monotonic() - started, mismatch
        sys.exit("the planted op did not fail")

    # The run with the search goes first, so that one-time costs count against it.
    (searching, mismatch), (alone, _) = failure(), failure(no_diagnosis=True)
    if mismatch.culprit is None:
        sys.exit(str(mismatch))
    print(f"finding {mismatch.culprit.op} takes {searching / alone - 1:.1f} times the test's own {alone:.0f} s")


def main() -> None:
    with harness.scratch() as folder:
        harness.run(folder, "-c", "from tests.models import zoo; zoo.resnet50()")  # the download is not timed
        whole, calls = {}, {}
        for name in ("stock", "plugin", "outputs_only", "inspect"):
            whole[name] = harness.run(folder, "-m", "benchmarks.model", name)
            calls[name] = (folder / "log").read_text().split()[-3:]
    ratio = whole["plugin"].seconds / whole["stock"].seconds
    print(f"as a whole process, the plugin takes {ratio:.2f} times the stock path's time")
    rows = [[name, *map(float, calls[name])] for name in ("plugin", "outputs_only", "inspect")]
    print(*table(["", "seconds", "CPU seconds", "peak GB"], rows), sep="\n")
    diagnosis()


if __name__ == "__main__":
    parts = {"stock": stock, "plugin": plugin, "diagnosis": diagnosis}
    parts |= {name: functools.partial(plugin, **{name: True}) for name in ("outputs_only", "inspect")}
    parts[sys.argv[1]]() if sys.argv[1:] else main()
