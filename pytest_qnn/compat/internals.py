"""Private parts of torch, torchao and ExecuTorch that have no public twin. Nothing here patches them."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

TorchOp = torch._ops.OpOverload | torch._ops.OpOverloadPacket
HigherOrderOp = torch._ops.HigherOrderOperator


def schema_of(op: object) -> Any:
    """The op's FunctionSchema, or None for anything but a torch op."""
    return getattr(getattr(op, "default", None) if isinstance(op, torch._ops.OpOverloadPacket) else op, "_schema", None)


def qualified_name(op: object) -> str:
    """ "aten.add.Tensor" for a torch op or an edge op; the default overload goes unnamed."""
    return getattr(op, "_name", str(op)).replace("::", ".")


def write_count(tensor: torch.Tensor) -> int:
    """It grows with each write in place."""
    return tensor._version


def adopt(parent: torch.nn.Module, children: Mapping[str, torch.nn.Module]) -> None:
    """Unlike `add_module`, this takes any name, even "forward" or "type"."""
    parent._modules.update(children)


def exported_from(node: Node) -> str | None:
    """For a node of an edge program: the name of the node that it came from, in the module that was lowered."""
    name, sources = None, node.meta.get("from_node")
    while sources:
        name, sources = sources[0].name, sources[0].from_node
    return name


def forget_source(node: Node) -> None:
    """After this, `exported_from` gives the node's own name, and not that in an earlier export."""
    node.meta.pop("from_node", None)


def encoding_bits(node: Node) -> int | None:
    """The width of the integers in which the backend keeps this edge node's result, or None if it is float."""
    attributes = node.meta.get("quant_attrs")
    return int(attributes["quant_max"] - attributes["quant_min"]).bit_length() if attributes else None


def is_bypassed(node: Node) -> bool:
    return bool(node.meta.get("bypass_node"))


def op_builders() -> Mapping[str, Any]:
    """The backend's builder class for each op."""
    from executorch.backends.qualcomm.builders.node_visitor_manager import _node_visitor_dict

    return _node_visitor_dict  # type: ignore[no-any-return]


def decomposition_sources() -> list[Path]:
    from executorch.backends.qualcomm import _passes

    return [path for folder in _passes.__path__ for path in Path(folder).glob("decompose_*.py")]


def backend_passes() -> tuple[dict[str, type], dict[str, type]]:
    """The passes that HTP's lowering runs by default, by name: all, and those of them that work on a captured graph."""
    from executorch.backends.qualcomm._passes.qnn_pass_manager import get_qnn_pass_manager_cls

    manager = get_qnn_pass_manager_cls()
    early = [*manager.get_annotation_passes(), *manager.get_export_passes()]
    late = [kind for kind, active in manager.get_default_pass_activations() if active] + manager.get_preprocess_passes()
    return {kind.__name__: kind for kind in early + late}, {kind.__name__: kind for kind in early}


def op_infos() -> list[Any]:
    """PyTorch's own descriptions of its ops, with sample inputs."""
    from torch.testing._internal.common_methods_invocations import op_db

    return op_db


def release_models() -> None:
    """torchao and torch each keep every module that is quantized, weights and all, as a key of an unbounded cache.

    Emptying these can change no result.
    """
    import torch.ao.quantization.fx.utils
    import torchao.utils

    with contextlib.suppress(AttributeError):
        torchao.utils._assert_and_get_unique_device.cache_clear()
        torch.ao.quantization.fx.utils.assert_and_get_unique_device.cache_clear()
