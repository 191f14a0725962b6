"""Silencing torch, torchao and ExecuTorch."""

from __future__ import annotations

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

# torch traces every tensor, at a price, once this logger has a handler; pytest gives it one.
TRACE_LOGGER = "torch.__trace"


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Drop the warnings, log lines and prints that the toolchain makes in a healthy run."""
    disabled = logging.root.manager.disable
    handlers = logging.root.handlers[:]
    level = logging.root.level
    if disabled != logging.CRITICAL:  # each change of a level takes a walk over all of torch's loggers
        logging.disable(logging.CRITICAL)
    trace = logging.getLogger(TRACE_LOGGER)
    tracers = trace.handlers[:]
    trace.handlers[:] = [handler for handler in tracers if type(handler).__module__.startswith("torch")]
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        trace.handlers[:] = dict.fromkeys(tracers + trace.handlers)
        if logging.root.manager.disable != disabled:
            logging.disable(disabled)
        logging.root.handlers[:] = handlers  # ExecuTorch calls logging.basicConfig as it is imported
        if logging.root.level != level:
            logging.root.setLevel(level)
