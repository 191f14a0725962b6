"""The edit-and-test loop, as whole processes: `python -m benchmarks.loop [CHECKOUT]`.

With the path of an earlier release's checkout, a cached test is also timed with that release's plugin.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import harness
from tests.watching.session import Watch

TEST = """import torch
def test_block(export_and_verify):
    export_and_verify(torch.nn.Conv2d(8, {}, 3), torch.randn(1, 8, 16, 16))
"""
ROUNDS = 3


def new_pytest(folder: Path, arguments: list[str], plugin: Path | str = harness.ROOT) -> float:
    started, environment = time.monotonic(), os.environ | {"PYTHONPATH": str(plugin)}
    subprocess.run(
        [sys.executable, "-m", "pytest", *arguments], cwd=folder, env=environment, check=True, capture_output=True
    )
    return time.monotonic() - started


def main() -> None:
    with harness.scratch() as folder:
        test, arguments = folder / "test_it.py", ["--soc=SM8750", f"--qnn-cache-dir={folder / 'cache'}"]
        test.write_text(TEST.format(1))
        watched = []
        with contextlib.closing(Watch(folder, *arguments)) as watch:
            for number in range(ROUNDS):
                watch.until()
                started = time.monotonic()
                test.write_text(TEST.format(2 + number))
                watch.until("1 passed in")
                watched.append(time.monotonic() - started)
        fresh, cached, earlier = [], [], []
        for number in range(ROUNDS):
            test.write_text(TEST.format(10 + number))
            fresh.append(new_pytest(folder, arguments))
        for round_ in range(ROUNDS + 1 if sys.argv[1:] else 0):
            seconds = new_pytest(folder, arguments, sys.argv[1])
            if round_:  # the first fills its cache
                earlier.append(seconds)
                cached.append(new_pytest(folder, arguments))
    new, saved = map(statistics.median, (fresh, watched))
    print(f"an edited test: a new pytest {new:.1f} s, watch {saved:.2f} s, {new / saved:.1f} times as fast")
    if earlier:
        now, then = map(statistics.median, (cached, earlier))
        print(f"a cached test: {now:.1f} s, and {then:.1f} s with the earlier release; a ratio of {now / then:.2f}")


if __name__ == "__main__":
    main()
