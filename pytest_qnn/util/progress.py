"""A sign of life during long stages. Short ones print nothing."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

FIRST_AFTER_SECONDS = 10.0
_EVERY_SECONDS = 30.0


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress(doing: str, write: Callable[[str], None] = _to_stderr) -> Iterator[None]:
    started, done = time.monotonic(), threading.Event()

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
