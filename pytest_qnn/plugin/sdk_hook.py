"""Pointing ExecuTorch at the SDK as soon as anyone imports its QNN backend, which would otherwise download one."""

from __future__ import annotations

import contextlib
import sys

import pytest

from pytest_qnn.errors import SetupError

_BACKEND = "executorch.backends.qualcomm"


class _Hook:
    """An import finder that finds nothing."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == _BACKEND:
            from pytest_qnn.toolchain.loading import load_sdk

            with contextlib.suppress(SetupError):  # the first QNN test reports it
                load_sdk()


def install(config: pytest.Config) -> None:
    hook = _Hook()
    sys.meta_path.insert(0, hook)
    config.add_cleanup(lambda: sys.meta_path.remove(hook) if hook in sys.meta_path else None)
