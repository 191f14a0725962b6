"""The one table of kinds of op, and of their spellings. `node in Kind.CLAMP` tells whether a node is of that kind."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch.fx import Node

from pytest_qnn.compat.internals import schema_of

_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
_CLAMPS = "clamp clamp_min hardtanh relu relu6"
_CURVES = "elu gelu hardsigmoid hardswish leaky_relu sigmoid silu tanh"
# Export keeps these second names, which take the same arguments as the first.
_ALIASES = {
    "absolute": "abs",
    "clip": "clamp",
    "concat": "cat",
    "concatenate": "cat",
    "divide": "div",
    "fix": "trunc",
    "greater": "gt",
    "greater_equal": "ge",
    "less": "lt",
    "less_equal": "le",
    "linalg_matmul": "matmul",
    "moveaxis": "movedim",
    "multiply": "mul",
    "negative": "neg",
    "not_equal": "ne",
    "special_expit": "sigmoid",
    "subtract": "sub",
    "swapdims": "transpose",
    "true_divide": "div",
    **{f"arc{name}": f"a{name}" for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{f"special_{name}": name for name in ("erf", "exp2", "expm1", "log1p", "log_softmax", "round", "softmax")},
}


def spelled_name(target: object) -> str:
    """ "add_" for aten.add_.Tensor."""
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", target))


def short_name(target: object) -> str:
    """ "mul" for aten.mul.Tensor, for aten.mul_.Tensor, for the alias aten.multiply.Tensor, and for edge twins."""
    name = spelled_name(target).removesuffix("_")
    return _ALIASES.get(name, name)


@functools.cache
def plain_op(target: Any) -> Any:
    """The ATen op that an alias or an op in place stands for: aten.pow.Tensor_Scalar for aten.pow_.Scalar."""

    def argument_types(op: Any) -> list[str]:
        return [str(argument.type) for argument in schema_of(op).arguments]

    if getattr(target, "namespace", "") != "aten" or short_name(target) == spelled_name(target):
        return target
    packet = getattr(torch.ops.aten, short_name(target), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((op for op in overloads if argument_types(op) == argument_types(target)), target)


class Kind(enum.Enum):
    RESHAPE = (
        "alias alias_copy clone contiguous detach detach_copy dropout feature_dropout flatten reshape reshape_as "
        "squeeze squeeze_copy unflatten unsqueeze unsqueeze_copy view view_as view_copy _unsafe_view"
    )
    CAST = "to _to_copy type_as"
    TRANSPOSE = "mT movedim numpy_T permute permute_copy swapaxes t t_copy transpose transpose_copy"
    PICK = "flip narrow narrow_copy select select_copy slice slice_copy"
    JOIN = "cat column_stack dstack hstack stack vstack"
    # With some arguments, such an op returns its input as it is.
    COPY = "cat copy expand_copy pad repeat slice_copy"
    TAKES_A_SHAPE = "empty_like full_like new_empty new_full new_ones new_zeros ones_like zeros_like"

    CONVOLUTION = _CONVOLUTIONS
    WEIGHTED = f"{_CONVOLUTIONS} linear"
    PRODUCT = f"{_CONVOLUTIONS} addmm bmm linear matmul mm"
    SUM = (
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d add avg_pool1d avg_pool2d avg_pool3d batch_norm "
        "cumsum einsum mean rsub sub sum"
    )
    # A faint channel of its operands or weights gives a faint result, with an error that is as faint.
    SCALES_WITH_ITS_OPERANDS = f"{PRODUCT} {SUM} {JOIN} div embedding group_norm instance_norm layer_norm mul rms_norm"
    ATTENTION = "scaled_dot_product_attention"
    BATCH_NORM = (
        "batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional "
        "_native_batch_norm_legit_no_training"
    )
    # Its result looks like class scores.
    SCORING = "adaptive_avg_pool1d adaptive_avg_pool2d addmm linear log_softmax matmul mean mm softmax"

    CLAMP = _CLAMPS
    # HTP fuses such an op into a product at fp16, and takes some of them from a coarser table there.
    CURVE = _CURVES
    COARSE_CURVE = "gelu sigmoid silu tanh"
    # It makes some values far smaller than others, although its inputs were alike.
    SQUASHING = f"{_CLAMPS} {_CURVES} celu exp expm1 mish pow reciprocal rsqrt selu softmax softplus square threshold"

    COMPARISON = "eq ge gt le lt ne"
    INDICES = "argmax argmin argsort"
    VALUES_AND_INDICES = "max min sort topk"
    ORDERING = "argsort sort topk"

    def __init__(self, names: str) -> None:
        self.names = frozenset(names.split())

    def __contains__(self, node: Node) -> bool:
        return node.op == "call_function" and short_name(node.target) in self.names
