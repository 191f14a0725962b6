"""A sign of life during long stages. Short ones print nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

FIRST_AFTER_SECONDS = 10.0
_EVERY_SECONDS = 30.0
_FEWEST_WITH_A_BAR = 10
_ALWAYS_WITH_A_BAR = 100


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(doing: str, write: Callable[[str], None] = _to_stderr) -> Iterator[None]:
    started = time.monotonic()
    done = threading.Event()

    def report() -> None:
        pause = FIRST_AFTER_SECONDS
        while not done.wait(pause):
            write(f"qnn: still {doing} ({time.monotonic() - started:.0f} s)")
            pause = _EVERY_SECONDS

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextlib.contextmanager
def bar(doing: str, total: int, terminal: int = 2) -> Iterator[Callable[[int], object]]:
    """Yields a function that is told of finished calls. A few quick ones show nothing."""
    if total < _FEWEST_WITH_A_BAR:
        yield lambda _: None
        return
    from tqdm import tqdm

    with open(terminal, "w", errors="replace", closefd=False) as stream:
        pause = 0.2 if stream.isatty() else _EVERY_SECONDS
        delay = 0 if total >= _ALWAYS_WITH_A_BAR else FIRST_AFTER_SECONDS
        with tqdm(desc=f"qnn: {doing}", total=total, unit="call", file=stream, mininterval=pause, delay=delay) as shown:
            yield shown.update
