"""Keeps MKLDNN out of the plugin's own work on AMD hosts, where an eager convolution can crash in it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path


@functools.cache
def host_is_amd() -> bool:
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:  # it is not Linux, so nothing is lowered here
        return False


@contextlib.contextmanager
def mkldnn_off_on_amd() -> Iterator[None]:
    """Turn MKLDNN off for a while, and then restore the user's setting, which ExecuTorch too changes for good."""
    import torch

    # The public switch raises if the user has frozen torch's flags, and its context manager resets other flags.
    enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(enabled and not host_is_amd())
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(enabled)
