"""Makes QNN's compiler log at INFO level, where it counts a graph's DDR traffic.

The option `debug` would do that too, but it is stored in the program, whose runs it makes verbose.
"""

from __future__ import annotations

import contextlib
import struct
from typing import Any
from unittest import mock

from pytest_qnn.util.flatbuffer import Buffer

# Fields of QnnExecuTorchOptions.
_LOG_LEVEL = 3
_DUMPS = 5  # the backend crashes as it logs that this one is set

_ERROR = 1
_INFO = 3


def compiling_verbosely() -> contextlib.AbstractContextManager[object]:
    """Only the compiler's own copy of the options changes. On a release that is laid out otherwise, nothing does."""
    from executorch.backends.qualcomm.utils import qnn_manager_lifecycle

    registry = getattr(qnn_manager_lifecycle, "QnnManagerRegistry", None)
    create = getattr(registry, "get_or_create_qnn_manager", None)
    if create is None:
        return contextlib.nullcontext()

    def verbosely(*args: Any, **kwargs: Any) -> Any:
        return create(*(_at_info_level(each) if isinstance(each, bytes) else each for each in args), **kwargs)

    return mock.patch.object(registry, "get_or_create_qnn_manager", verbosely)


def _at_info_level(options: bytes) -> bytes:
    table = Buffer(options).root()
    if table.number(_LOG_LEVEL, "i") != _ERROR or table.number(_DUMPS, "?"):
        return options
    changed = bytearray(options)
    struct.pack_into("<i", changed, table.locate(_LOG_LEVEL), _INFO)
    return bytes(changed)
