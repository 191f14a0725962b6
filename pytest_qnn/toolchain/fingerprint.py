"""Content hashes of everything that decides what is compiled. No path, time or address goes into one."""

from __future__ import annotations

import enum
import functools
import hashlib
import importlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule, Node

from pytest_qnn.tensors import dense_copy, describe
from pytest_qnn.toolchain import graphs
from pytest_qnn.toolchain.sdk import find_sdk, versions

# What an op from any other namespace decomposes into is user code, which no hash here would see.
_KNOWN_NAMESPACES = ("aten", "prims", "quantized_decomposed", "torchao", "qnn_custom")
# Passes match on these.
_META = ("torch_fn", "source_fn_stack", "custom")
_SOURCE_PACKAGES = ("executorch.exir", "executorch.backends.qualcomm", "executorch.backends.transforms")


class Opaque(Exception):
    """The value's content cannot be hashed, so nothing made from it may be reused."""


def fingerprint(value: Any) -> str | None:
    """None if the value holds something opaque, such as a function."""
    digest = hashlib.sha256()
    try:
        _feed(digest, value)
    except Opaque:
        return None
    return digest.hexdigest()


def layout(value: Any) -> Any:
    """Example inputs reduced to what the compiler sees of them: their types and shapes."""
    if isinstance(value, Mapping):
        return {key: layout(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [layout(item) for item in value]
    return (describe(value), value.stride()) if isinstance(value, torch.Tensor) else value


@functools.cache
def toolchain_fingerprint() -> str:
    """Covers the files of ExecuTorch's lowering, so an edit in a source checkout is a new toolchain."""
    folders = [Path(path) for name in _SOURCE_PACKAGES for path in importlib.import_module(name).__path__]
    native = Path(importlib.import_module("executorch.runtime").__path__[0]).parent / "lib"
    ours = [Path(__file__).with_name(name) for name in ("lower.py", "lowered.py", "shortcuts.py")]
    parts = [hash_tree(folder) for folder in folders]
    parts += [hash_files([find_sdk().libraries / "libQnnHtp.so", *sorted(native.glob("*qnn*.so")), *ours])]
    return hashlib.sha256(repr((versions(), parts)).encode()).hexdigest()


def builders_are_stock() -> bool:
    """False once an op builder is registered or patched from outside the backend, where no hash would see it."""
    from executorch.backends.qualcomm import builders
    from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict

    files = (
        getattr(getattr(kind.define_node, "__code__", None), "co_filename", "") for kind in _node_visitor_dict.values()
    )
    return all(file.startswith(tuple(builders.__path__)) for file in files)


def hash_tree(folder: Path) -> str:
    files = sorted(
        path
        for path in folder.rglob("*")
        if path.suffix in (".py", ".so", ".fbs", ".yaml")
        and not {"test", "tests"} & set(path.relative_to(folder).parts)
    )
    names = [path.relative_to(folder).as_posix() for path in files]
    return hashlib.sha256(repr((names, hash_files(files))).encode()).hexdigest()


def hash_files(files: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _feed(digest: Any, value: Any) -> None:
    def put(text: str) -> None:
        digest.update(f"{len(text)}:{text}".encode(errors="backslashreplace"))

    if isinstance(value, torch.Tensor):
        put(f"tensor {describe(value)} {value.stride()} {isinstance(value, torch.nn.Parameter)}")
        digest.update(dense_copy(value).reshape(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, GraphModule):
        _feed(digest, [_node_content(value, node) for node in value.graph.nodes])
    elif isinstance(value, Node):
        put(f"node {value.name}")
    elif isinstance(value, Mapping):
        put("mapping")
        _feed(digest, list(value.items()))
    elif isinstance(value, tuple | list):
        put(f"sequence {len(value)}")
        for item in value:
            _feed(digest, item)
    elif isinstance(value, set | frozenset):
        put("set")
        _feed(digest, sorted(value, key=str))
    elif isinstance(value, graphs.TorchOp) and str(value).partition(".")[0] in _KNOWN_NAMESPACES:
        put(f"op {value}")
    elif value is None or isinstance(value, bool | int | float | str | bytes | slice | enum.Enum | torch.dtype):
        put(f"{type(value).__name__} {value!r}")
    elif isinstance(value, torch.device | torch.layout | torch.memory_format):
        put(repr(value))
    elif isinstance(value, torch._ops.HigherOrderOperator) or getattr(value, "__module__", "") == "_operator":
        put(f"function {value.__name__}")
    else:
        raise Opaque


def _node_content(module: GraphModule, node: Node) -> list[Any]:
    if node.op in ("call_module", "call_method"):
        raise Opaque
    held = graphs.attribute(module, node) if node.op == "get_attr" else None
    meta = [re.sub(r" at 0x[0-9a-f]+", "", str(node.meta.get(key))) for key in _META]
    return [node.op, node.name, node.target, node.args, node.kwargs, held, meta]
