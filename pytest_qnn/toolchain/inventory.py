"""The ops that the installed backend supports, and the passes that it runs."""

from __future__ import annotations

import re

from pytest_qnn.toolchain.loading import load_toolchain


def registered_ops() -> list[str]:
    """The ops that have a builder, less the plumbing that every quantized graph holds."""
    load_toolchain(True)
    from pytest_qnn.compat.internals import op_builders

    return sorted(op for op in op_builders() if op != "getitem" and not op.startswith("quantized_decomposed."))


def default_passes() -> list[str]:
    load_toolchain(True)
    from pytest_qnn.compat.internals import backend_passes

    return sorted(backend_passes()[0])


def decomposed_ops() -> list[str]:
    """Every op that a decomposition pass names, less those with a builder. The passes declare no list of their own."""
    built = {op.split(".")[-2].removesuffix("_copy") for op in registered_ops()}
    from pytest_qnn.compat.internals import decomposition_sources

    sources = (path.read_text() for path in decomposition_sources())
    named = {name.rstrip("_") for text in sources for name in re.findall(r"ops\.(?:edge\.)?aten\.(\w+)", text)}
    return sorted(f"aten.{name}" for name in named if name.removesuffix("_copy") not in built)
