"""ResNet-50 at 8a8w, beside the stock path, and what finding a fault in it costs: `python -m benchmarks.model`.

It needs `.[models]`.
"""

import sys
import time
from typing import Any

from benchmarks import harness


def resnet50() -> tuple[Any, tuple[Any, ...], list[tuple[Any, ...]]]:
    from tests.models import zoo

    model, inputs = zoo.resnet50()
    example, *calibration = [tuple(inputs(number).values()) for number in range(9)]
    return model, example, calibration


def stock() -> None:
    from benchmarks.stock import lower_and_run

    model, example, calibration = resnet50()
    lower_and_run(model, example, "SM8750", "8a8w", calibration)


def plugin() -> None:
    from pytest_qnn import export_and_verify

    model, example, calibration = resnet50()
    export_and_verify(model, example, soc="SM8750", calibration=calibration, no_cache=True)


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
        runs = {path: harness.run(folder, "-m", "benchmarks.model", path) for path in ("stock", "plugin")}
    for name, finished in runs.items():
        print(f"{name}: {finished.seconds:.0f} s, largest process {finished.peak_gb:.1f} GB")
    print(f"the plugin takes {runs['plugin'].seconds / runs['stock'].seconds:.2f} times the stock path's time")
    diagnosis()


if __name__ == "__main__":
    {"stock": stock, "plugin": plugin, "diagnosis": diagnosis}[sys.argv[1]]() if sys.argv[1:] else main()
