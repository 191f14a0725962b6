"""Private parts of torch, torchao and ExecuTorch that have no public twin. Nothing here patches them."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import re
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from pytest_qnn.compat import internal
from pytest_qnn.compat.conversions import NAMESPACE
from pytest_qnn.errors import summarize

__all__ = ["pytree"]

_QNN = "executorch.backends.qualcomm"

TorchOp = torch._ops.OpOverload | torch._ops.OpOverloadPacket
HigherOrderOp = torch._ops.HigherOrderOperator


def schema_of(op: object) -> Any:
    """The op's FunctionSchema, or None for anything but a torch op."""
    return getattr(getattr(op, "default", None) if isinstance(op, torch._ops.OpOverloadPacket) else op, "_schema", None)


def qualified_name(op: object) -> str:
    """ "aten.add.Tensor" for a torch op or an edge op; the default overload goes unnamed."""
    return getattr(op, "_name", str(op)).replace("::", ".")


def decomposition_of(op: Any) -> Any:
    """The function that computes an ATen op from others, one level down. It raises KeyError if torch has none."""
    from torch._decomp import decomposition_table

    return op.decompose if op._can_decompose() and op not in decomposition_table else decomposition_table[op]


def traced(function: Any, examples: list[torch.Tensor]) -> torch.fx.GraphModule:
    """The ops that export would see in a function."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake", pre_dispatch=True, _allow_non_fake_inputs=True)(*examples)


def write_count(tensor: torch.Tensor) -> int:
    """Return a tensor's version counter, which grows with each write in place."""
    return tensor._version


def adopt(parent: torch.nn.Module, children: Mapping[str, torch.nn.Module]) -> None:
    """Add a submodule. Unlike `add_module`, this takes any name, even "forward" or "type"."""
    parent._modules.update(children)


def exported_from(node: Node) -> str | None:
    """For a node of an edge program: the name of the node that it came from, in the module that was lowered."""
    name = None
    sources = node.meta.get("from_node")
    while sources:
        name = sources[0].name
        sources = sources[0].from_node
    return name


def forget_source(node: Node) -> None:
    """Drop a node's history, so that `exported_from` gives its own name and not that in an earlier export."""
    node.meta.pop("from_node", None)


class _Annotations(NamedTuple):
    encoding: str
    least: str
    most: str
    bypassed: str


@functools.cache
def annotation_keys() -> _Annotations:
    """The keys under which the backend's builders look for an encoding. Under a stale one, all would read as float."""
    purpose = "tell which ops are quantized"
    names = ("QCOM_QUANT_ATTRS", "QCOM_QUANT_MIN", "QCOM_QUANT_MAX")
    encoding, least, most = (internal(f"{_QNN}.builders.node_visitor", name, purpose) for name in names)
    return _Annotations(encoding, least, most, internal(f"{_QNN}.utils.constants", "QCOM_BYPASS_NODE", purpose))


def encoding_bits(node: Node) -> int | None:
    """The width of the integers in which the backend keeps this edge node's result, or None if it is float."""
    keys = annotation_keys()
    attributes = node.meta.get(keys.encoding)
    return int(attributes[keys.most] - attributes[keys.least]).bit_length() if attributes else None


def has_block_encoding(node: Node) -> bool:
    """Whether the node is quantized in blocks.

    An encoding holds the arguments of the op that quantizes, and only those that work in blocks take a size.
    """
    return bool({"block_size", "group_size"} & set(node.meta.get(annotation_keys().encoding) or ()))


def is_bypassed(node: Node) -> bool:
    return bool(node.meta.get(annotation_keys().bypassed))


def op_builders() -> Mapping[str, Any]:
    """The backend's builder class for each op."""
    found = internal(f"{_QNN}.builders.node_visitor_manager", "_node_visitor_dict", "list the backend's ops")
    return {op: kind for op, kind in found.items() if not op.startswith(f"{NAMESPACE}.")}


def decomposition_sources() -> list[Path]:
    folders = internal(f"{_QNN}._passes", "__path__", "list the ops that the backend decomposes")
    return [path for folder in folders for path in Path(folder).glob("decompose_*.py")]


def integer_io_passes() -> tuple[Any, Any, Any]:
    """For integers at a program's boundary: the default passes, the one of them that tags, and the one that retypes."""
    wanted = [("qnn_pass_manager", "get_qnn_pass_manager_cls"), ("tag_quant_io", "TagQuantIO")]
    wanted += [("build_quant_io", "BuildQuantIo")]
    manager, tag, retype = (internal(f"{_QNN}._passes.{module}", name, "use quantized_io") for module, name in wanted)
    return manager().get_capture_program_passes(), tag, retype


def backend_passes() -> tuple[dict[str, type], dict[str, type]]:
    """The passes that HTP's lowering runs by default, by name: all, and those of them that work on a captured graph."""
    manager = internal(f"{_QNN}._passes.qnn_pass_manager", "get_qnn_pass_manager_cls", "list the backend's passes")()
    early = [*manager.get_annotation_passes(), *manager.get_export_passes()]
    late = [kind for kind, active in manager.get_default_pass_activations() if active] + manager.get_preprocess_passes()
    return {kind.__name__: kind for kind in early + late}, {kind.__name__: kind for kind in early}


def op_infos() -> list[Any]:
    """PyTorch's own descriptions of its ops, with sample inputs."""
    return list(internal("torch.testing._internal.common_methods_invocations", "op_db", "read PyTorch's samples"))


def release_models() -> None:
    """Free the modules that were quantized.

    torchao and torch each keep every module that is quantized, weights and all, as a key of an unbounded cache.
    Emptying these can change no result.
    """
    for name in (
        "torchao.utils:_assert_and_get_unique_device",
        "torch.ao.quantization.fx.utils:assert_and_get_unique_device",
    ):
        with contextlib.suppress(ImportError, AttributeError):
            pkgutil.resolve_name(name).cache_clear()


def root_cause(error: BaseException) -> tuple[str, Node | None]:
    """Find what a third-party exception is really about.

    Its text, and the node that was being worked on. ExecuTorch wraps a pass's error in a list of earlier passes.
    """
    in_pass = re.search(r"when running the '(\w+)' pass", str(error))
    while in_pass and error.__cause__:
        error = error.__cause__
    frames = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
    nodes = (node for names in reversed(frames) for name in ("node", "n") if isinstance(node := names.get(name), Node))
    return summarize(error) + (f", in the pass {in_pass[1]}" if in_pass else ""), next(nodes, None)
