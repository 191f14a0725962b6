"""Seconds per case, the plugin beside the stock path: `python -m benchmarks.speed`."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from pytest_qnn.socs import DEFAULT_SOC, FLAGSHIPS
from pytest_qnn.tables import table


def time_stock(output: str, *socs: str) -> None:
    from benchmarks import stock, workload

    seconds: dict[str, list[float]] = {soc: [] for soc in socs}
    stock.lower_and_run(*workload.make("warm_up"), socs[0], "8a8w")
    for name in workload.OPS:
        for soc in socs:
            started = time.monotonic()
            stock.lower_and_run(*workload.make(name), soc, "8a8w")
            seconds[soc].append(time.monotonic() - started)
    Path(output).write_text(json.dumps(seconds))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def plugin(*arguments: str) -> float:
            times = harness.time_tests(folder, "benchmarks/cases.py", *arguments)
            return statistics.mean(seconds for test, seconds in times.items() if test.startswith("test_op"))

        harness.run(folder, "-m", "benchmarks.speed", folder / "stock.json", *FLAGSHIPS.values())
        stock = json.loads((folder / "stock.json").read_text())
        one, six = statistics.mean(stock[DEFAULT_SOC]), statistics.mean(map(statistics.mean, stock.values()))
        rows = [
            ("cold, one SoC", one, plugin()),
            ("unchanged rerun", one, plugin()),
            ("cold, six SoCs", six, plugin("--soc=all", f"--qnn-cache-dir={folder / 'empty'}")),
        ]
    print(f"{len(stock[DEFAULT_SOC])} ops at 8a8w, seconds per case")
    print(*table(["", "stock", "plugin", "ratio"], [(*row, f"{row[1] / row[2]:.1f}x") for row in rows]), sep="\n")


if __name__ == "__main__":
    time_stock(*sys.argv[1:]) if sys.argv[1:] else main()
