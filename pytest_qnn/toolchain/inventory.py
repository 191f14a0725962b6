"""The ops that the installed backend supports."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_qnn.toolchain.loading import load_toolchain


def registered_ops() -> list[str]:
    """The ops that have a builder, less the plumbing that every quantized graph holds."""
    load_toolchain(True)
    from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict

    return sorted(op for op in _node_visitor_dict if op != "getitem" and not op.startswith("quantized_decomposed."))


def decomposed_ops() -> list[str]:
    """Every op that a decomposition pass names, less those with a builder. The passes declare no list of their own."""
    built = {op.split(".")[-2].removesuffix("_copy") for op in registered_ops()}
    from executorch.backends.qualcomm import _passes

    sources = (path.read_text() for folder in _passes.__path__ for path in Path(folder).glob("decompose_*.py"))
    named = {name.rstrip("_") for text in sources for name in re.findall(r"ops\.(?:edge\.)?aten\.(\w+)", text)}
    return sorted(f"aten.{name}" for name in named if name.removesuffix("_copy") not in built)
