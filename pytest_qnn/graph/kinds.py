"""The one table of kinds of op. `node in Kind.CLAMP` tells whether a node is of that kind."""

from __future__ import annotations

import enum

from torch.fx import Node

_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution"
_CLAMPS = "clamp clamp_min hardtanh relu relu6"
_CURVES = "elu gelu hardsigmoid hardswish leaky_relu sigmoid silu tanh"


def short_name(target: object) -> str:
    """ "add" for aten.add.Tensor, for aten.add_.Tensor, and for their edge twins."""
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", target)).removesuffix("_")


class Kind(enum.Enum):
    RESHAPE = (
        "alias alias_copy clone contiguous detach detach_copy dropout feature_dropout flatten reshape reshape_as "
        "squeeze squeeze_copy unflatten unsqueeze unsqueeze_copy view view_as view_copy _unsafe_view"
    )
    CAST = "to _to_copy type_as"
    TRANSPOSE = "mT movedim numpy_T permute permute_copy swapaxes swapdims t t_copy transpose transpose_copy"
    PICK = "flip narrow narrow_copy select select_copy slice slice_copy"
    JOIN = "cat column_stack concat concatenate dstack hstack stack vstack"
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

    COMPARISON = "eq ge greater greater_equal gt le less less_equal lt ne not_equal"
    INDICES = "argmax argmin argsort"
    VALUES_AND_INDICES = "max min sort topk"
    ORDERING = "argsort sort topk"

    def __init__(self, names: str) -> None:
        self.names = frozenset(names.split())

    def __contains__(self, node: Node) -> bool:
        return node.op == "call_function" and short_name(node.target) in self.names
