"""Faults of linear layers, weights, normalization, activations and attention."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch
from pytest_qnn.faults.entry import (
    CANNOT_BUILD,
    CRASHED,
    EIGHT_BITS,
    EITHER,
    FP16,
    NOISE,
    NOT_BUILT,
    QUANTIZED,
    SIXTEEN_BITS,
    WRONG_TYPES,
    Entry,
)

if TYPE_CHECKING:
    from torch import Tensor

    from pytest_qnn.faults.site import Site

_SCALE_AND_SHIFT = "write `x * k + c`, with `k = weight / (running_var + eps).sqrt()` and `c = bias - running_mean * k`"
_AS_A_CONVOLUTION = "write it as a 1x1 convolution: `F.conv2d(x[..., None, None], weight[..., None, None]).flatten(1)`"


def _unfolded(norm: Site) -> bool:
    """A BatchNorm straight after a convolution is folded into it."""
    before = norm.before[0]
    return norm["running_mean"] is not None and not (before.name.startswith("conv") and len(before.after) == 1)


def _has_a_positive_largest_shift(norm: Site) -> bool:
    if not _unfolded(norm) or norm["bias"] is None:
        return False
    shifts = norm.value("bias") - norm.value("weight") * norm.value("running_mean") / norm.value("running_var").sqrt()
    return bool(shifts.max() > -shifts.min())


def _is_hadamard(linear: Site) -> bool:
    rows, *columns = linear.shape("weight")
    if linear.varies("weight") or [rows] != columns or rows < 2 or rows & (rows - 1):
        return False
    weight = linear.value("weight")
    if not weight[0, 0] or (weight.abs() != weight[0, 0].abs()).any():
        return False
    signs = [[(-1) ** (row & column).bit_count() for column in range(rows)] for row in range(rows)]
    return bool((weight / weight[0, 0]).tolist() == signs)


def _bias_outgrows_int32(layer: Site) -> bool:
    if layer["bias"] is None or not layer.config.per_channel or layer.varies("weight"):
        return False
    precision = layer.config.precision_at(layer.node)
    input_step = layer.range().span / 2 ** (precision.activation_bits or 0)
    weight_steps = layer.value("weight").flatten(1).abs().amax(1) / 2 ** ((precision.weight_bits or 0) - 1)
    return bool((layer.value("bias").abs() > input_step * weight_steps * 2**31).any())


def _is_fused(site: Site) -> bool:
    return site.before[0].name in ("linear", "conv2d") and len(site.before[0].after) == 1


def _rms(site: Site) -> Tensor:
    return site.result().square().mean().sqrt()  # type: ignore[no-any-return]


def _variances(norm: Site) -> Tensor:
    return norm.value().flatten(2).var(-1)  # type: ignore[no-any-return]


def _is_rescaled(site: Site) -> bool:
    """Either op of the pair can be the culprit. The fault needs more than two rows."""
    pairs = [(site, each) for each in site.after] if site.name == "tanh" else [(each, site) for each in site.before]
    found = any(a.name == "tanh" and b.name in ("add", "mul") and len(b.before) == 1 for a, b in pairs)
    return found and math.prod(site.shape_out[:-1]) > 2


def _splits_a_weight(linear: Site) -> bool:
    return linear.is_computed("weight") and not linear.varies("weight")


def _multiplies_without_a_batch(einsum: Site) -> bool:
    operands, _, result = einsum["equation"].replace(" ", "").partition("->")
    first, second, *_ = *map(set, operands.split(",")), set[str]()
    return bool(first & second) and not first & second & set(result) and min(len(first), len(second)) > 1


ENTRIES = [
    Entry(
        "addmm-alpha-beta",
        "addmm",
        "with alpha or beta the result is noise: -7 dB",
        "write `torch.addmm(beta * c, alpha * a, b)`",
        when=lambda s: (s["alpha"], s["beta"]) != (1, 1),
        precisions=EIGHT_BITS,
    ),
    Entry(
        "batch-norm-16-bits",
        "batch_norm",
        "unless it follows a convolution, at 16 bits it gives noise, about 0 dB",
        _SCALE_AND_SHIFT,
        when=_unfolded,
        precisions=tuple(name for name in SIXTEEN_BITS if name != "16a16w"),
        db=NOISE,
    ),
    Entry(
        "batch-norm-8-bits",
        "batch_norm",
        "unless it follows a convolution, at 8 bits the largest shift of a channel changes its sign if it is positive",
        _SCALE_AND_SHIFT,
        when=_has_a_positive_largest_shift,
        precisions=EIGHT_BITS,
        cause="builders/op_batch_norm.py scales that shift to the end of int32, where it overflows",
    ),
    Entry(
        "batch-norm-batch-statistics",
        "batch_norm",
        "without running statistics the result is wrong: 300 times too large at fp16",
        "write `x = x - x.mean(dims, keepdim=True)`; then `x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()`",
        when=lambda s: s["running_mean"] is None,
        cause="builders/op_batch_norm.py takes momentum and eps for the mean and the variance",
    ),
    Entry(
        "batch-norm-eps",
        "batch_norm",
        "unless it follows a convolution, eps is ignored",
        _SCALE_AND_SHIFT,
        when=lambda s: _unfolded(s) and s["eps"] > 0.01 * s.value("running_var").median(),
        cause="builders/op_batch_norm.py uses 1e-9",
    ),
    Entry(
        "batch-norm-no-bias",
        "batch_norm",
        "without a bias the running mean is not subtracted: about 10 dB",
        _SCALE_AND_SHIFT,
        when=lambda s: _unfolded(s) and s["bias"] is None and s.value("running_mean").any(),
    ),
    Entry(
        "batch-norm-shared-bias",
        "batch_norm",
        "two norms that share one bias give 7 dB",
        "give each its own: `second.bias = nn.Parameter(first.bias.clone())`",
        when=lambda s: _unfolded(s) and s.is_shared("bias") and s.value("running_mean").any(),
        precisions=FP16,
    ),
    Entry(
        "bias-beyond-int32",
        "conv1d conv2d conv3d linear",
        "a channel with faint weights, as a BatchNorm gamma of 0.01 leaves them, is lost",
        "pass `per_channel=False`",
        when=_bias_outgrows_int32,
        precisions=QUANTIZED,
        cause="the bias is stored in int32, in steps of the input's scale times the channel's",
        may=True,
        no_rewrite="the remedy is an option of the quantizer, and no change to the module",
        blames=("quantization",),
    ),
    Entry(
        "block-weights-large-kernel",
        "conv2d",
        "a 3x3 kernel gives noise, about 0 dB, where 1x1 is right",
        "use `precision='16a4w'`, or add up 1x1 convolutions of the shifted input",
        when=lambda s: s.shape("weight")[2:] != (1, 1),
        precisions=("16a4w_block",),
        db=NOISE,
    ),
    Entry(
        "block-weights-wide-linear",
        "linear",
        f"more output features than input features give noise, 0 to 3 dB; with over 256 of them, {CANNOT_BUILD}",
        _AS_A_CONVOLUTION,
        when=lambda s: s.shape("weight")[0] > s.shape("weight")[1],
        precisions=("16a4w_block",),
        errors=(OutputMismatch, LoweringError),
        cause="the compiler looks for the largest scale among the first `in_features` channels only",
        may=True,
        says=NOT_BUILT,
    ),
    Entry(
        "block-weights-large-linear",
        "linear",
        "in a large one with more inputs than outputs, the outputs from about the 256th on are wrong: -4 to 17 dB",
        _AS_A_CONVOLUTION,
        when=lambda s: s.shape("weight")[1] > s.shape("weight")[0] > 256 and math.prod(s.shape("weight")) > 400_000,
        precisions=("16a4w_block",),
        cause="those outputs seem to get the scales of other blocks, since weights with equal scales are right",
        may=True,
        htp=">=v73",
    ),
    Entry(
        "group-norm-3d-input",
        "group_norm",
        "a batch of 2-D or 3-D inputs is normalized wrongly: 12 to 17 dB",
        "write `norm(x.unsqueeze(-1)).squeeze(-1)`",
        when=lambda s: len(s.shape()) < 4 and s.shape()[0] > 1,
    ),
    Entry(
        "group-norm-rank-5",
        "group_norm",
        f"on an input with five dims, {CANNOT_BUILD}",
        "write `norm(x.flatten(3)).view(x.shape)`",
        when=lambda s: len(s.shape()) == 5,
        precisions=QUANTIZED,
        errors=(LoweringError,),
        says=NOT_BUILT,
    ),
    Entry(
        "hadamard-8-bits",
        "linear",
        "a Hadamard weight is replaced by a transform that HTP has only at 16 bits",
        "use `precision='16a8w'`, or hide the matrix: `F.linear(x, weight.flip(0)).flip(-1)`",
        when=_is_hadamard,
        precisions=EIGHT_BITS,
        errors=(NotDelegated, LoweringError),
        says="hadamard",
    ),
    Entry(
        "instance-norm-running-statistics",
        "instance_norm",
        "it should use the running statistics, and does not: about 10 dB",
        _SCALE_AND_SHIFT,
        when=lambda s: not s["use_input_stats"],
    ),
    Entry(
        "layer-norm-no-weight",
        "layer_norm",
        "without a weight, HTP rejects the offset of the one that the builder makes up",
        "give it one: `nn.LayerNorm(width)`, with `elementwise_affine=True`",
        when=lambda s: s["weight"] is None,
        precisions=SIXTEEN_BITS,
        htp=">=v73",
        errors=(NotDelegated,),
        says="expected equal to -32768",
    ),
    Entry(
        "linear-2-bits-before-v73",
        "linear",
        "2-bit weights should be refused before v73, as in a convolution, and give noise",
        "use `precision='16a4w'`",
        precisions=("16a2w",),
        htp="<v73",
        no_rewrite="the hardware lacks 2-bit weights",
    ),
    Entry(
        "linear-computed-weight",
        "linear",
        "a weight or bias that is an input or a slice, as in cross-attention, makes a pass raise KeyError: 'scale'",
        "write `x @ weight.transpose(0, 1) + bias`, or give each slice an `nn.Linear` of its own",
        when=lambda s: s.config.per_channel and (s.varies("weight") or s.varies("bias") or _splits_a_weight(s)),
        precisions=QUANTIZED,
        errors=(LoweringError,),
        says="KeyError: 'scale'",
    ),
    Entry(
        "linear-used-twice",
        "linear",
        "per channel, a layer with a bias that is used twice gives 12 dB",
        "pass `per_channel=False`, or give the second use a `copy.deepcopy(layer)`",
        when=lambda s: s.config.per_channel and s.is_shared("bias"),
        precisions=QUANTIZED,
        cause="probably the bias gets one derived scale for both inputs, in quantizer/qconfig.py",
        may=True,
    ),
    Entry(
        "lstm-quantized",
        "lstm gru",
        "the ops that an LSTM or a GRU is unrolled into get floats where they should get integers",
        "unroll it in `forward`, with `F.linear`, `sigmoid` and `tanh` for each step",
        precisions=QUANTIZED,
        errors=(NotDelegated,),
        cause="it is unrolled only after quantization",
        says=WRONG_TYPES,
    ),
    Entry(
        "prelu-per-channel",
        "prelu",
        "with a slope per channel and no convolution beside it, negative values get the wrong slopes: under 10 dB",
        "write `x.relu() - weight.view(-1, 1, 1) * (-x).relu()`",
        when=lambda s: (
            s.shape("weight") != (1,)
            and len(s.shape()) > 2
            and not any(e.channels_last for e in (s.before[0], *s.after))
        ),
        cause="builders/op_prelu.py broadcasts on the last axis",
    ),
    Entry(
        "tanh-after-linear",
        "tanh",
        "fused into a linear, small values come out 3% too small: 30 dB",
        "keep the two apart: `-torch.tanh(-linear(x))`",
        when=lambda s: _is_fused(s) and s.measured(_rms).low < 0.25,
        precisions=FP16,
        htp=">=v73",
        may=True,
        db=(22, 45),
    ),
    Entry(
        "tanh-of-small-values",
        "tanh",
        "its result has a fixed range of -1 to 1, so values below 0.001, as in a soft cap, are a few steps",
        "write `x * (1 - x * x / 3)`",
        when=lambda s: s.varies() and s.range().magnitude < 0.001,
        precisions=SIXTEEN_BITS,
        may=True,
        limit=True,
        db=(-10, 30),
        blames=EITHER,
    ),
    Entry(
        "tanh-rescaled",
        "tanh add mul",
        "in `tanh(y) + 1` or `tanh(y) * 2`, as in GPT-2's GELU, all but the first two of 16 rows can be noise: 2 dB",
        "write `F.gelu(x, approximate='tanh')`, or for `tanh(y) + 1`, `2 * torch.sigmoid(2 * y)`",
        when=_is_rescaled,
        precisions=SIXTEEN_BITS,
        may=True,
        no_rewrite="two ops have to change together",
        db=NOISE,
    ),
    Entry(
        "einsum-without-a-batch",
        "einsum",
        "a product with no batch dim, such as 'ij,jk->ik', is noise: about 0 dB",
        "write `a @ b`",
        when=_multiplies_without_a_batch,
        precisions=FP16,
        may=True,
        db=NOISE,
    ),
    Entry(
        "instance-norm-eps",
        "instance_norm",
        "eps is ignored: 26 dB for an eps of 0.1, and worse for a faint channel",
        "write `F.group_norm(x, x.shape[1], weight, bias, eps)`",
        when=lambda s: s["use_input_stats"] and s["eps"] > 0.003 * s.measured(_variances).low,
        cause="builders/op_instance_norm.py does not pass it on",
        may=True,
        db=(3, 60),
    ),
    Entry(
        "linear-rank-5",
        "linear",
        "on an input with five dims it gives noise, or HTP cannot build it; at fp16, before a GLU, the process dies",
        "write `x @ linear.weight.T + linear.bias`",
        when=lambda s: len(s.shape()) == 5 and (s.config.precision.activation_bits or s.after[0].name == "glu"),
        errors=(OutputMismatch, LoweringError, ExecutionError),
        says=f"{NOT_BUILT}|{CRASHED}",
        db=NOISE,
    ),
    Entry(
        "rms-norm-many-rows",
        "rms_norm mul",
        "if the third dim from the end is above 8 and no multiple of it, as in Qwen3, the last rows are garbage",
        "merge the leading dims: `norm(x.flatten(0, -2)).view(x.shape)`",
        when=lambda s: s.shape_out[-3] > 8 and s.shape_out[-3] % 8 and s.is_an_rms_norm,
        precisions=FP16,
        db=NOISE,
    ),
    Entry(
        "rms-norm-of-one-value",
        "rms_norm",
        f"over a last dim of 1, {CANNOT_BUILD}",
        "write `x * (x * x + eps).rsqrt()`",
        when=lambda s: s.shape()[-1:] == (1,),
        precisions=QUANTIZED,
        errors=(LoweringError,),
        no_rewrite="no model has been seen to need it",
        says=NOT_BUILT,
    ),
]
