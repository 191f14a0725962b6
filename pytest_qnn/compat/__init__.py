"""Every reach into the internals of torch, torchao and ExecuTorch, and the one version check.

`internals` and `quiet` hold what is needed on any release. `speedups` holds the patches, which apply only if
`is_checked()`. This module and `quiet` do not import torch.
"""

from __future__ import annotations

import enum
import functools
import importlib.metadata
import re

CHECKED = {"executorch": "1.6.0", "torch": "2.15.0", "torchao": "0.18.0"}


class Speedup(enum.StrEnum):
    BATCH_NORM = "BatchNorm folding"
    CODE = "deferred code"
    CPU_VENDOR = "CPU vendor"
    EARLY_STOP = "early stop"
    EXPORT = "non-strict export"
    OPTIONS = "decoded options"
    REGISTRY = "op registry"
    SHARED_PASSES = "passes shared by SoCs"


def is_on(speedup: Speedup) -> bool:
    return is_checked()


def is_checked() -> bool:
    """Whether the installed releases are those on which the patches were shown to change nothing."""
    # A source build is "1.6.0+<commit>" and may hold any edit; "+cpu" and "+cu130" are only flavours.
    return all(
        re.sub(r"\+(cpu|cu[0-9]+|rocm[0-9.]+|xpu)$", "", package_version(name)) == CHECKED[name] for name in CHECKED
    )


@functools.cache
def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
