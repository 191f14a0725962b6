"""Telling a full disk from a fault of the program. ExecuTorch and QNN lower through temporary files."""

from __future__ import annotations

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator

from pytest_qnn.errors import ExecutionError, ExportError, LoweringError, QuantizeError, SetupError
from pytest_qnn.util.files import full_temporary_folder

_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextlib.contextmanager
def blaming_a_full_disk() -> Iterator[None]:
    __tracebackhide__ = True
    try:
        yield
    except (ExportError, QuantizeError, LoweringError, ExecutionError, OSError) as error:
        # A large file that did not fit is gone by now, so the disk may look fine again.
        said = next((text for text in _NO_ROOM if text in f"{error} {getattr(error, 'log', '')}"), None)
        if not (problem := said or full_temporary_folder()):
            raise
        path = getattr(error, "filename", None) or tempfile.tempdir or "the temporary folder"
        raise SetupError(
            f"cannot write to {path}: {problem}. Free some space there, or point TMPDIR at another disk.",
            log=getattr(error, "log", ""),
        ) from error
