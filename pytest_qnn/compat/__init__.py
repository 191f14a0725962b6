"""Every reach into the internals of torch, torchao and ExecuTorch, and the one version check.

`internals`, `mkldnn` and `quiet` hold what any release needs, and `internal` says what one lacks.
`speedups`, `retracing` and `lowering` hold the patches. One that saves time applies only if `digests.is_on` says so.
This module, `mkldnn`, `digests` and `quiet` do not import torch.
"""

from __future__ import annotations

import functools
import importlib.metadata
import pkgutil
import re
from typing import Any

from packaging.version import InvalidVersion, Version

from pytest_qnn.errors import SetupError, summarize

CHECKED = {"executorch": "1.6.0", "torch": "2.15.0", "torchao": "0.18.0"}
_OLDEST_EXECUTORCH = (1, 6)
_FLAVOUR = re.compile(r"cpu|cu[0-9]+|rocm[0-9.]+|xpu")


def is_checked(package: str) -> bool:
    """Whether it is the release on which the patches were shown to change nothing."""
    return without_flavour(package_version(package)) == CHECKED[package]


def without_flavour(version: str) -> str:
    """Strip a flavour from a version.

    A source build is "1.6.0+<commit>" and may hold any edit; "+cpu" and "+cu130" are only flavours.
    """
    parsed = _parsed(version)
    return parsed.public if parsed and _FLAVOUR.fullmatch(parsed.local or "") else version


def refuse_an_old_executorch() -> None:
    """Raise if ExecuTorch is too old. A checkout that is merely on the path has no version, and is tried."""
    version = package_version("executorch")
    if (parsed := _parsed(version)) and parsed.release < _OLDEST_EXECUTORCH:
        raise SetupError(
            f"executorch {version} is installed, and pytest-qnn needs 1.6 or later. Install pytest-qnn with its "
            "[tested] extra or, if you built ExecuTorch yourself, update your checkout and build it again."
        )


def internal(module: str, name: str, purpose: str) -> Any:
    """Import a name that any release may move, or say that `purpose` cannot do without it."""
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError) as error:
        package = module.partition(".")[0]
        raise SetupError(
            f"{package} {package_version(package)} lacks {module}.{name} ({summarize(error, lines=1)}), and "
            f"pytest-qnn needs it to {purpose}. Install {package} {CHECKED[package]}, or upgrade pytest-qnn."
        ) from error


def _parsed(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None


@functools.cache
def package_version(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "missing"
