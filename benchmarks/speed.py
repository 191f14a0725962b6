"""Seconds per case, the plugin beside the stock path: `python -m benchmarks.speed`.

The two take turns op by op, so that a machine whose speed drifts slows both alike.
"""

import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import pytest

from benchmarks import harness, stock, workload
from pytest_qnn.util.tables import table


def _on_the_stock_path(name: str, soc: str) -> None:
    stock.lower_and_run(*workload.make(name), soc, "8a8w")


@pytest.fixture(scope="session")
def stock_process() -> Iterator[Executor]:
    """A plain Python process: under pytest, torch's trace logging would slow the stock path down."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize("path", ["stock", "plugin"])
@pytest.mark.parametrize("name", ["warm_up", *workload.OPS])
def test_case(export_and_verify: Any, qnn_soc: str, stock_process: Executor, name: str, path: str) -> None:
    if path == "stock":
        stock_process.submit(_on_the_stock_path, name, qnn_soc).result()
    else:
        export_and_verify(*workload.make(name))


def main() -> None:
    rows = []
    with harness.scratch() as folder:
        runs = {
            "cold, one SoC": [],
            "unchanged rerun": [],
            "cold, six SoCs": ["--soc=all", f"--qnn-cache-dir={folder / 'empty'}"],
        }
        for title, arguments in runs.items():
            times = harness.time_tests(folder, __file__, *arguments)
            stock_s, plugin_s = (
                statistics.mean(s for test, s in times.items() if path in test and "warm_up" not in test)
                for path in ("stock", "plugin")
            )
            rows.append((title, stock_s, plugin_s, f"{stock_s / plugin_s:.1f}x"))
    print(
        f"{len(workload.OPS)} ops at 8a8w, seconds per case", *table(["", "stock", "plugin", "ratio"], rows), sep="\n"
    )


if __name__ == "__main__":
    main()
