"""Test each architecture with `workarounds=True`, and write docs/zoo.md: `python -m benchmarks.zoo [NAME ...]`.

Each result is kept in `qnn-artifacts/zoo`, so a run that was stopped goes on. Names are always run again.
"""

import argparse
import functools
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import harness
from benchmarks.architectures import ZOO, make
from pytest_qnn import Pipeline, QnnError
from pytest_qnn.util.files import write_atomically

SOC = "SM8750"
PRECISIONS = ("16a8w", "fp16")
FOLDER = harness.ROOT / "qnn-artifacts" / "zoo"


@functools.cache
def _pipeline() -> Pipeline:
    return Pipeline(SOC)


def try_one(name: str, precision: str) -> None:
    module, inputs, calibration = make(name)
    started = time.monotonic()
    found: dict[str, Any]
    try:
        result = _pipeline().export_and_verify(
            module, inputs, calibration=calibration, precision=precision, workarounds=True
        )
        found = {"workarounds": sorted({fault.id for fault in result.workarounds}), "db": result.accuracy.sqnr_db}
        if result.partitions != 1:
            found["error"] = f"it has {result.partitions} partitions"
    except QnnError as error:
        culprit = error.culprit and f"{error.culprit.op} in {error.culprit.module or 'the model'}"
        faults = [fault.id for fault in error.faults]
        found = {"error": type(error).__name__, "culprit": culprit, "faults": faults, "message": error.message}
    write_atomically(FOLDER / f"{name}-{precision}.json", json.dumps(found).encode())
    print(f"{name} at {precision}, {time.monotonic() - started:.0f} s: {found.get('message') or found}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--precision", action="append", choices=PRECISIONS)
    options = parser.parse_args()
    cases = [(name, each) for name in options.names or ZOO for each in options.precision or PRECISIONS]
    cases = [case for case in cases if options.names or not (FOLDER / f"{'-'.join(case)}.json").exists()]
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(try_one, *case) for case in cases]:
            future.result()


if __name__ == "__main__":
    main()
