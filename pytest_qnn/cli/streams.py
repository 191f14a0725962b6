"""Output that outlives its reader, so that a command under `| head` still ends with its own status."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast


class _Stream:
    """Drops what is written once the pipe is closed."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            drop_output(self._stream)
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            drop_output(self._stream)


def drop_output(stream: TextIO) -> None:
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), stream.fileno())


@contextlib.contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    out = cast(TextIO, _Stream(sys.stdout))
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(cast(TextIO, _Stream(sys.stderr))):
        try:
            yield
        finally:
            out.flush()
