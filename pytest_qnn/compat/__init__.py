"""Every reach into the internals of torch, torchao and ExecuTorch, and the one version check.

`block_scales`, `internals` and `quiet` hold what is needed on any release. `speedups` and `partition` hold the patches,
each of which applies only if `probes.is_on` says so. This module, `probes` and `quiet` do not import torch.
"""

from __future__ import annotations

import functools
import importlib.metadata
import re

from pytest_qnn.errors import SetupError

CHECKED = {"executorch": "1.6.0", "torch": "2.15.0", "torchao": "0.18.0"}
_OLDEST_EXECUTORCH = (1, 6)


def is_checked(package: str) -> bool:
    """Whether it is the release on which the patches were shown to change nothing."""
    return without_flavour(package_version(package)) == CHECKED[package]


def without_flavour(version: str) -> str:
    """A source build is "1.6.0+<commit>" and may hold any edit; "+cpu" and "+cu130" are only flavours."""
    return re.sub(r"\+(cpu|cu[0-9]+|rocm[0-9.]+|xpu)$", "", version)


def refuse_an_old_executorch() -> None:
    """A checkout that is merely on the path has no version, and is tried."""
    version = package_version("executorch")
    if (found := re.match(r"([0-9]+)\.([0-9]+)", version)) and (int(found[1]), int(found[2])) < _OLDEST_EXECUTORCH:
        raise SetupError(
            f"executorch {version} is installed, and pytest-qnn needs 1.6 or later. Install pytest-qnn with its "
            "[tested] extra or, if you built ExecuTorch yourself, update your checkout and build it again."
        )


@functools.cache
def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
