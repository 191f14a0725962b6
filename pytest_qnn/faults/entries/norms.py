"""Faults of normalization layers."""

from __future__ import annotations

import math
from typing import Any

from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, MatchContext, OpView, Tensor, capture, copies, fx, nn, queries, torch
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, QUANTIZED, SIXTEEN_BITS, Entry, with_weights
from pytest_qnn.faults.rewrite import GraphRewrite, Replacement, Unsupported, constant, replace_with, same_op
from pytest_qnn.faults.symptoms import BUILD_FAILS, CANNOT_BUILD, EITHER, NOISE, OVERFLOWS

_OPS_THE_PASS_SKIPS = 3
_SCALE_AND_SHIFT = "write `x * k + c`, with `k = weight / (running_var + eps).sqrt()` and `c = bias - running_mean * k`"


def _unfolded(norm: OpView) -> bool:
    """A BatchNorm straight after a convolution is folded into it."""
    before = norm.before[0]
    return norm["running_mean"] is not None and not (before.name.startswith("conv") and len(before.after) == 1)


def _scale_and_shift(op: OpView) -> Replacement:
    weight, bias, mean, variance = (constant(op, name) for name in ("weight", "bias", "running_mean", "running_var"))
    scale = (variance + op["eps"]).rsqrt() * (1 if weight is None else weight)
    scale, shift = op.along_channels(scale), op.along_channels((0 if bias is None else bias) - mean * scale)
    return lambda input, **_: input * scale + shift


BATCH_NORM_16_BITS = Entry(
    "batch-norm-16-bits",
    "batch_norm",
    "unless it follows a convolution, at 16 bits it gives noise, about 0 dB",
    _SCALE_AND_SHIFT,
    when=_unfolded,
    precisions=tuple(name for name in SIXTEEN_BITS if name != "16a16w"),
    db=NOISE,
    rewrite=_scale_and_shift,
    example=lambda: (nn.BatchNorm2d(4), torch.randn(1, 4, 8, 8)),
)


def _has_a_positive_largest_shift(norm: OpView) -> bool:
    if not _unfolded(norm) or norm["bias"] is None:
        return False
    weight = 1 if norm["weight"] is None else norm.value("weight")
    shifts = norm.value("bias") - weight * norm.value("running_mean") / norm.value("running_var").sqrt()
    return bool(shifts.max() > -shifts.min())


BATCH_NORM_8_BITS = Entry(
    "batch-norm-8-bits",
    "batch_norm",
    "unless it follows a convolution, at 8 bits the largest shift of a channel changes its sign if it is positive",
    _SCALE_AND_SHIFT,
    when=_has_a_positive_largest_shift,
    precisions=EIGHT_BITS,
    cause="builders/op_batch_norm.py scales that shift to the end of int32, where it overflows",
    rewrite=_scale_and_shift,
    example=lambda: (with_weights(nn.BatchNorm1d(4), bias=torch.linspace(0, 3, 4)), torch.randn(2, 4, 9)),
)


def _use_a_group_norm(op: OpView) -> Replacement:
    """A group norm over the whole batch. Spelled out, the squares would overflow fp16."""
    batch, channels, *_ = op.shape()
    weight, bias = constant(op, "weight"), constant(op, "bias")
    weight = torch.ones(channels) if weight is None else weight
    bias = torch.zeros(channels) if bias is None else bias

    def normalize(input: Tensor, eps: float, **_: Any) -> Any:
        x = input.reshape(1, batch, channels, -1).transpose(1, 2)
        return F.group_norm(x, channels, weight, bias, eps).transpose(1, 2).reshape(input.shape)

    return normalize


BATCH_NORM_BATCH_STATISTICS = Entry(
    "batch-norm-batch-statistics",
    "batch_norm",
    "without running statistics the result is wrong: 300 times too large at fp16",
    "write `x = x - x.mean(dims, keepdim=True)`; then `x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()`",
    when=lambda op: op["running_mean"] is None,
    cause="builders/op_batch_norm.py takes momentum and eps for the mean and the variance",
    rewrite=_use_a_group_norm,
    example=lambda: (nn.BatchNorm2d(4, track_running_stats=False), torch.randn(1, 4, 8, 8)),
)
BATCH_NORM_EPS = Entry(
    "batch-norm-eps",
    "batch_norm",
    "unless it follows a convolution, eps is ignored",
    _SCALE_AND_SHIFT,
    when=lambda op: _unfolded(op) and op["eps"] > 0.01 * op.value("running_var").median(),
    cause="builders/op_batch_norm.py uses 1e-9",
    rewrite=_scale_and_shift,
    example=lambda: (nn.BatchNorm2d(4, eps=0.5), torch.randn(1, 4, 8, 8)),
)
BATCH_NORM_NO_BIAS = Entry(
    "batch-norm-no-bias",
    "batch_norm",
    "without a bias the running mean is not subtracted: about 10 dB",
    _SCALE_AND_SHIFT,
    when=lambda op: _unfolded(op) and op["bias"] is None and op.value("running_mean").any(),
    rewrite=_scale_and_shift,
    example=lambda: (nn.BatchNorm2d(4, affine=False), torch.randn(1, 4, 8, 8)),
)


def _two_norms_with_one_bias() -> nn.Module:
    first, second = nn.BatchNorm2d(4), nn.BatchNorm2d(4)
    second.bias = first.bias
    return nn.Sequential(first, second)


BATCH_NORM_SHARED_BIAS = Entry(
    "batch-norm-shared-bias",
    "batch_norm",
    "two norms that share one bias give 7 dB",
    "give each its own: `second.bias = nn.Parameter(first.bias.clone())`",
    when=lambda op: _unfolded(op) and op.is_shared("bias") and op.value("running_mean").any(),
    precisions=FP16,
    rewrite=_scale_and_shift,
    example=lambda: (_two_norms_with_one_bias(), torch.randn(1, 4, 8, 8)),
)


def _reshape_to_four_dims(op: OpView) -> Replacement:
    return lambda input, **rest: same_op(op)(input=input.reshape(*input.shape[:2], -1, 1), **rest).view(input.shape)


GROUP_NORM_3D_INPUT = Entry(
    "group-norm-3d-input",
    "group_norm",
    "a batch of 2-D or 3-D inputs is normalized wrongly: 12 to 17 dB",
    "write `norm(x.unsqueeze(-1)).squeeze(-1)`",
    when=lambda op: len(op.shape()) < 4 and op.shape()[0] > 1,
    rewrite=_reshape_to_four_dims,
    example=lambda: (nn.GroupNorm(2, 40), torch.randn(2, 40)),
)
GROUP_NORM_RANK_5 = Entry(
    "group-norm-rank-5",
    "group_norm",
    f"on an input with five dims, {CANNOT_BUILD}",
    "write `norm(x.flatten(3)).view(x.shape)`",
    when=lambda op: len(op.shape()) == 5,
    precisions=QUANTIZED,
    **BUILD_FAILS,
    rewrite=_reshape_to_four_dims,
    example=lambda: (nn.GroupNorm(2, 4), torch.randn(1, 4, 4, 4, 4)),
)


def _outgrows_vtcm_before_a_convolution(op: OpView) -> bool:
    """With 8 MB of VTCM, a result of 3.3 MB can be built, and one of 6.6 MB cannot."""
    convolved = any(last.name == "conv1d" for each in op.after if each.name == "gelu" for last in each.after)
    return convolved and 2 * math.prod(op.shape_out) > (op.config.soc.vtcm_mb << 20) / 2


def _use_a_layer_norm(op: OpView) -> Replacement:
    weight, bias = constant(op, "weight"), constant(op, "bias")
    size = math.prod(op.shape_out[1:]) // op["num_groups"]
    ones, zeros = torch.ones(size), torch.zeros(size)
    scale = 1 if weight is None else op.along_channels(weight)
    shift = 0 if bias is None else op.along_channels(bias)

    def normalize(input: Tensor, **_: Any) -> Tensor:
        groups = F.layer_norm(input.reshape(input.shape[0], -1, size), [size], ones, zeros, op["eps"])
        return groups.reshape(op.shape_out) * scale + shift

    return normalize


GROUP_NORM_LONG_SIGNAL = Entry(
    "group-norm-long-signal",
    "group_norm",
    "before a GELU and a conv1d, as in wav2vec2, HTP cannot build it for 3 million values, for lack of VTCM",
    "normalize each group with `F.layer_norm(x.view(n, groups, -1), ...)`, and then scale and shift it",
    when=_outgrows_vtcm_before_a_convolution,
    precisions=FP16,
    htp=">=v69",
    may=True,
    **BUILD_FAILS,
    rewrite=_use_a_layer_norm,
    example=lambda: (
        nn.Sequential(nn.GroupNorm(32, 512), nn.GELU(), nn.Conv1d(512, 8, 3, 2)),
        torch.randn(1, 512, 6399),
    ),
)
INSTANCE_NORM_RUNNING_STATISTICS = Entry(
    "instance-norm-running-statistics",
    "instance_norm",
    "it should use the running statistics, and does not: about 10 dB",
    _SCALE_AND_SHIFT,
    when=lambda op: not op["use_input_stats"],
    rewrite=_scale_and_shift,
    example=lambda: (nn.InstanceNorm2d(4, track_running_stats=True), torch.randn(1, 4, 8, 8)),
)


def _add_a_weight(op: OpView) -> Replacement:
    return same_op(op, weight=torch.ones(op["normalized_shape"]), bias=torch.zeros(op["normalized_shape"]))


LAYER_NORM_NO_WEIGHT = Entry(
    "layer-norm-no-weight",
    "layer_norm",
    "without a weight, HTP rejects the offset of the one that the builder makes up",
    "give it one: `nn.LayerNorm(width)`, with `elementwise_affine=True`",
    when=lambda op: op["weight"] is None,
    precisions=SIXTEEN_BITS,
    htp=">=v73",
    errors=(NotDelegated,),
    says="expected equal to -32768",
    rewrite=_add_a_weight,
    example=lambda: (nn.LayerNorm(16, elementwise_affine=False), torch.randn(5, 16)),
)


def _largest_bias_is_the_end_of_int32(op: OpView) -> bool:
    """A bias with a scale of its own gets one that takes its largest size to 2**31, unless that is below the least."""
    is_folded = op.name == "batch_norm" and op.before[0].name.startswith("conv") and len(op.before[0].after) == 1
    follows_the_weights = op.config.per_channel and (is_folded or "norm" not in op.name)
    if op["bias"] is None or op.varies("bias") or follows_the_weights:
        return False
    bias = op.range("bias")
    bits = op.config.precision_at(op.node).activation_bits
    least_scale = 1e-4 / (2**16 - 1 if bits == 16 else 2**8 - 1)
    return bias.high >= max(-bias.low, least_scale * 2**31) * (1 - 1e-6)


def _add_the_bias_afterwards(op: OpView) -> Replacement:
    bias = constant(op, "bias")
    unbiased = same_op(op, bias=torch.zeros_like(bias))
    added = bias if op.name in ("layer_norm", "linear") else op.along_channels(bias)
    return lambda **given: unbiased(**given) + added


LARGEST_BIAS_CHANGES_SIGN = Entry(
    "largest-bias-changes-sign",
    "layer_norm group_norm batch_norm linear conv1d conv2d",
    "a norm's largest bias changes its sign if it is positive and above 3.3, or at 8 bits above 842; so does any "
    "layer's with per_channel=False",
    "add the bias afterwards: `F.layer_norm(x, shape, weight, torch.zeros_like(bias)) + bias`",
    when=_largest_bias_is_the_end_of_int32,
    precisions=QUANTIZED,
    **OVERFLOWS,
    cause="the quantizer scales it to 2**31, which int32 stores as -2**31",
    may=True,
    rewrite=_add_the_bias_afterwards,
    example=lambda: (with_weights(nn.LayerNorm(16), bias=torch.linspace(-1, 8, 16)), torch.randn(5, 16)),
    example_at="16a8w",
)


def _variances(norm: OpView) -> Any:
    return norm.value().flatten(2).var(-1)


def _use_a_group_for_each_channel(op: OpView, input: Tensor, **given: Any) -> Tensor:
    rows = input.reshape(*input.shape[:2], -1, input.shape[-1])
    return F.group_norm(rows, input.shape[1], given["weight"], given["bias"], op["eps"]).reshape(op.shape_out)


INSTANCE_NORM_EPS = Entry(
    "instance-norm-eps",
    "instance_norm",
    "eps is ignored: 26 dB for an eps of 0.1, and worse for a faint channel",
    "write `F.group_norm(x, x.shape[1], weight, bias, eps)`",
    when=lambda op: op["use_input_stats"] and op["eps"] > 0.003 * op.measured(_variances).low,
    cause="builders/op_instance_norm.py does not pass it on",
    may=True,
    db=(3, 60),
    rewrite=replace_with(_use_a_group_for_each_channel),
    example=lambda: (nn.InstanceNorm2d(4, eps=0.1), torch.randn(1, 4, 8, 8)),
)
INSTANCE_NORM_OTHER_RANKS = Entry(
    "instance-norm-other-ranks",
    "instance_norm",
    "in 3-D, or in 1-D with a batch above 1, it is not delegated",
    "write `F.group_norm(x.view(n, c, -1, x.shape[-1]), c, weight, bias, eps).view(x.shape)`",
    when=lambda op: op["use_input_stats"] and (len(op.shape()) == 5 or (len(op.shape()) == 3 and op.shape()[0] > 1)),
    errors=(NotDelegated,),
    says="incorrect (Rank 5|Value)",
    rewrite=INSTANCE_NORM_EPS.rewrite,
    example=lambda: (nn.InstanceNorm1d(4, affine=True), torch.randn(2, 4, 9)),
)


def _is_a_norm_of_many_rows(op: OpView) -> bool:
    has_many_rows = any(size > 8 for size in op.shape_out[-3:-2])
    return has_many_rows and (op.name == "rms_norm" or bool(queries.rms_norm_parts(op.node)))


def _spelled_out_norm(op: OpView) -> tuple[fx.Node, fx.Node, float]:
    """The input, the weight and the eps of `weight * (x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt())`."""
    parts = queries.rms_norm_parts(op.node)
    square, mean, add, _, scaled = (OpView(op.context, part) for part in parts if not queries.is_reshape(part))
    (weight,) = set(op.node.all_input_nodes) - set(parts)
    x = square["input"]
    is_of_x = queries.before_reshapes(x) in map(queries.before_reshapes, scaled.node.all_input_nodes)
    keeps_shapes = mean.shape_out == (*op.shape_out[:-1], 1) and square.shape() == scaled.shape_out == op.shape_out
    has_an_eps = isinstance(add["other"], float | int) and add["alpha"] == 1
    if not (square["exponent"] == 2 and is_of_x and keeps_shapes and has_an_eps):
        raise Unsupported("its ops only resemble an RMS norm")
    return x, weight, add["other"]


def _merge_the_rows(context: MatchContext, ops: list[OpView]) -> capture.Captured:
    def normalize(x: Tensor, dims: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        return F.rms_norm(x.reshape(-1, *dims), dims, weight, eps).view(x.shape)

    graph = copies.copy_graph(context.captured.graph)
    nodes = {node.name: node for node in graph.graph.nodes}
    for op in ops:
        node = nodes[op.node.name]
        if op.name != "rms_norm":
            x, weight, eps = _spelled_out_norm(op)
            node.args = nodes[x.name], [op.shape_out[-1]], nodes[weight.name], eps
        queries.replace(node, normalize, "rms-norm-many-rows")
    return capture.recapture(context.captured, graph)


RMS_NORM_MANY_ROWS = Entry(
    "rms-norm-many-rows",
    "rms_norm mul",
    "if the third dim from the end is above 8, as in Qwen3, the rows from the ninth on are garbage: 5 dB or less",
    "merge the leading dims: `norm(x.flatten(0, -2)).view(x.shape)`",
    when=_is_a_norm_of_many_rows,
    precisions=FP16 + EIGHT_BITS,
    may=True,
    db=NOISE,
    rewrite=GraphRewrite(_merge_the_rows, order=4),
    example=lambda: (nn.RMSNorm(8, eps=1e-5), torch.randn(1, 12, 4, 8)),
)


def _is_normalized(op: OpView) -> bool:
    """Whether it is the product `x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt()`."""
    steps = [op]
    for name in ("rsqrt", "add", "mean"):
        steps = [each for step in steps for each in step.before if each.name == name]
    return op.name == "mul" and bool(steps)


def _norm_before_the_weight(op: OpView) -> tuple[OpView, bool] | None:
    """The RMS norm that the pass would fuse with this product, and whether more than reshapes lie between the two."""
    is_weighed = any(each.node.op == "get_attr" and each.shape_out == op.shape_out[-1:] for each in op.before)
    earlier = [(each, False) for each in op.before if is_weighed and len(op.shape_out) > 1]
    for _ in range(_OPS_THE_PASS_SKIPS + 1):
        for each, skips in earlier:
            if _is_normalized(each) and each.shape_out[-1] == op.shape_out[-1]:
                return each, skips
        earlier = [(x, skips or not queries.is_reshape(each.node)) for each, skips in earlier for x in each.before]
    return None


def _weighs_more_than_a_norm(op: OpView) -> bool:
    norm, skips = _norm_before_the_weight(op) or (op, False)
    return skips or norm.shape_out != op.shape_out


def _keep_what_lies_between(op: OpView) -> Replacement:
    """After a reshape, the norm is still fused, in its own shape. After other ops, a second dim prevents that."""
    norm, skips = _norm_before_the_weight(op) or (op, True)
    values, name = ("input", "other") if op.varies("input") else ("other", "input")
    weight = constant(op, name)
    if skips:
        return lambda **given: given[values] * weight[None]
    return lambda **given: (given[values].reshape(norm.shape_out) * weight).reshape(op.shape_out)


def _a_gate_before_the_weight() -> tuple[Any, ...]:
    weight = torch.rand(16) + 0.5
    return lambda x: weight * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()).relu(), torch.randn(4, 16)


RMS_NORM_SKIPS_OPS = Entry(
    "rms-norm-skips-ops",
    "mul",
    "up to three ops between a spelled-out RMS norm and its weight are dropped, such as the reshape in Mamba-2's",
    "give the weight a second dim: `weight[None] * x`",
    when=_weighs_more_than_a_norm,
    errors=(OutputMismatch, QuantizeError, LoweringError),
    says="size|shape",
    blames=EITHER,
    cause="_passes/recompose_rms_norm.py takes whatever lies there for casts",
    may=True,
    rewrite=_keep_what_lies_between,
    example=_a_gate_before_the_weight,
    example_at="16a8w",
)
RMS_NORM_OF_ONE_VALUE = Entry(
    "rms-norm-of-one-value",
    "rms_norm",
    f"over a last dim of 1, {CANNOT_BUILD}",
    "write `x * (x * x + eps).rsqrt()`",
    when=lambda op: op.shape()[-1:] == (1,),
    precisions=QUANTIZED,
    **BUILD_FAILS,
    no_rewrite="such a norm gives only the sign of its input",
    example=lambda: (nn.RMSNorm(1, eps=1e-5), torch.randn(4, 1)),
)
