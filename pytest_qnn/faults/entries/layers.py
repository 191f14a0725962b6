"""Faults of linear layers with the activations that are fused into them, recurrent layers, and normalization."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch
from pytest_qnn.faults.deferred import F, MatchContext, OpView, Tensor, capture, copies, fx, nn, queries, torch
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, QUANTIZED, SIXTEEN_BITS, Entry, with_weights
from pytest_qnn.faults.rewrite import GraphRewrite, Replacement, Unsupported, constant, replace_with, same_op
from pytest_qnn.faults.symptoms import BUILD_FAILS, CANNOT_BUILD, CRASHED, EITHER, NOISE, NOT_BUILT, TYPES_REFUSED

_SCALE_AND_SHIFT = "write `x * k + c`, with `k = weight / (running_var + eps).sqrt()` and `c = bias - running_mean * k`"
_AS_A_CONVOLUTION = "write it as a 1x1 convolution: `F.conv2d(x[..., None, None], weight[..., None, None]).flatten(1)`"
# The hidden state, and for an LSTM the cell's. It is empty at the start if it starts from zeros.
_State = Sequence["Tensor"]
ADDMM_ALPHA_BETA = Entry(
    "addmm-alpha-beta",
    "addmm",
    "with alpha or beta the result is noise: -7 dB",
    "write `torch.addmm(beta * c, alpha * a, b)`",
    when=lambda op: (op["alpha"], op["beta"]) != (1, 1),
    precisions=EIGHT_BITS,
    rewrite=replace_with(lambda op, input, mat1, mat2, beta, alpha: torch.addmm(input * beta, mat1 * alpha, mat2)),
    example=lambda: (partial(torch.addmm, alpha=0.5, beta=-2), torch.randn(4, 6), torch.randn(4, 8), torch.randn(8, 6)),
)


def _bias_outgrows_int32(layer: OpView) -> bool:
    if (
        layer["bias"] is None
        or not layer.config.per_channel
        or layer.varies("weight")
        or len(layer.shape("weight")) < 2
    ):
        return False
    precision = layer.config.precision_at(layer.node)
    input_step = layer.range().span / 2 ** (precision.activation_bits or 0)
    weight_steps = layer.value("weight").flatten(1).abs().amax(1) / 2 ** ((precision.weight_bits or 0) - 1)
    return bool((layer.value("bias").abs() > input_step * weight_steps * 2**31).any())


BIAS_BEYOND_INT32 = Entry(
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
    example=lambda: (with_weights(nn.Conv2d(4, 2, 3), weight=torch.randn(2, 4, 3, 3) * 1e-5), torch.randn(1, 4, 8, 8)),
    example_at="16a8w",
)


def _use_a_convolution(op: OpView) -> Replacement:
    weight = constant(op, "weight")[..., None, None].clone()
    bias = constant(op, "bias")

    def convolve(input: Tensor, **_: Any) -> Tensor:
        image = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
        return F.conv2d(image, weight, bias).permute(0, 2, 3, 1).reshape(op.shape_out)

    return convolve


BLOCK_WEIGHTS_WIDE_LINEAR = Entry(
    "block-weights-wide-linear",
    "linear",
    f"more output features than input features give noise, 0 to 3 dB; with over 256 of them, {CANNOT_BUILD}",
    _AS_A_CONVOLUTION,
    when=lambda op: op.shape("weight")[0] > op.shape("weight")[-1],
    precisions=("16a4w_block",),
    errors=(OutputMismatch, LoweringError),
    cause="the compiler looks for the largest scale among the first `in_features` channels only",
    may=True,
    says=NOT_BUILT,
    rewrite=_use_a_convolution,
    example=lambda: (nn.Linear(64, 256), torch.randn(4, 64)),
)
BLOCK_WEIGHTS_LARGE_LINEAR = Entry(
    "block-weights-large-linear",
    "linear",
    "in a large one with more inputs than outputs, the outputs from about the 256th on are wrong: -4 to 17 dB",
    _AS_A_CONVOLUTION,
    when=lambda op: op.shape("weight")[-1] > op.shape("weight")[0] > 256 and math.prod(op.shape("weight")) > 400_000,
    precisions=("16a4w_block",),
    cause="those outputs seem to get the scales of other blocks, since weights with equal scales are right",
    may=True,
    htp=">=v73",
    rewrite=_use_a_convolution,
    example=lambda: (with_weights(nn.Linear(1536, 576), weight=torch.randn(576, 1536) * 0.05), torch.randn(4, 1536)),
)


def _hadamard(size: int) -> Tensor:
    return torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)])


def _is_hadamard(linear: OpView) -> bool:
    rows, *columns = linear.shape("weight")
    if linear.varies("weight") or [rows] != columns or rows < 2 or rows & (rows - 1):
        return False
    weight = linear.value("weight")
    if not weight[0, 0] or (weight.abs() != weight[0, 0].abs()).any():
        return False
    return torch.equal(weight / weight[0, 0], _hadamard(rows).to(weight.dtype))


def _reverse_the_rows(op: OpView) -> Replacement:
    weight = constant(op, "weight").flip(0)
    bias = constant(op, "bias")
    bias = None if bias is None else bias.flip(0)
    return lambda input, **_: F.linear(input, weight, bias).flip(-1)


HADAMARD_8_BITS = Entry(
    "hadamard-8-bits",
    "linear",
    "a Hadamard weight is replaced by a transform that HTP has only at 16 bits",
    "use `precision='16a8w'`, or hide the matrix: `F.linear(x, weight.flip(0)).flip(-1)`",
    when=_is_hadamard,
    precisions=EIGHT_BITS,
    errors=(NotDelegated, LoweringError),
    says="hadamard",
    rewrite=_reverse_the_rows,
    example=lambda: (with_weights(nn.Linear(16, 16, bias=False), weight=_hadamard(16) / 4), torch.randn(4, 16)),
)
LINEAR_2_BITS_BEFORE_V73 = Entry(
    "linear-2-bits-before-v73",
    "linear",
    "2-bit weights should be refused before v73, as in a convolution, and give noise",
    "use `precision='16a4w'`",
    precisions=("16a2w",),
    htp="<v73",
    no_rewrite="the hardware lacks 2-bit weights",
    example=lambda: (nn.Linear(32, 16), torch.randn(4, 32)),
)


def _copy_the_weight(op: OpView) -> Replacement:
    if not (op.varies("weight") or op.varies("bias")):
        return same_op(op, weight=constant(op, "weight"), bias=constant(op, "bias"))
    if op["bias"] is None:
        return lambda input, weight, **_: input @ weight.transpose(0, 1)
    return lambda input, weight, bias: input @ weight.transpose(0, 1) + bias


LINEAR_COMPUTED_WEIGHT = Entry(
    "linear-computed-weight",
    "linear",
    "a weight or bias that is an input or a slice, as in cross-attention, makes a pass raise KeyError: 'scale'",
    "write `x @ weight.transpose(0, 1) + bias`, or give each slice an `nn.Linear` of its own",
    when=lambda op: op.config.per_channel and (op.varies("weight") or op.varies("bias") or op.is_computed("weight")),
    precisions=QUANTIZED,
    errors=(LoweringError,),
    says="KeyError: 'scale'",
    rewrite=_copy_the_weight,
    example=lambda: (F.linear, torch.randn(4, 8), torch.randn(6, 8), torch.randn(6)),
)
LINEAR_USED_TWICE = Entry(
    "linear-used-twice",
    "linear",
    "per channel, a layer with a bias that is used twice gives 12 dB",
    "pass `per_channel=False`, or give the second use a `copy.deepcopy(layer)`",
    when=lambda op: op.config.per_channel and op.is_shared("bias"),
    precisions=QUANTIZED,
    cause="probably the bias gets one derived scale for both inputs, in quantizer/qconfig.py",
    may=True,
    rewrite=_copy_the_weight,
    example=lambda: (nn.Sequential(*[nn.Linear(8, 8)] * 2), torch.randn(4, 8)),
)


def _lstm_step(projected: Tensor, state: _State, weight: Tensor, bias: Tensor) -> _State:
    enter, forget, new, leave = (projected + (F.linear(state[0], weight, bias) if state else bias)).chunk(4, -1)
    cell = enter.sigmoid() * new.tanh()
    cell = forget.sigmoid() * state[1] + cell if state else cell
    return leave.sigmoid() * cell.tanh(), cell


def _gru_step(projected: Tensor, state: _State, weight: Tensor, bias: Tensor) -> _State:
    reset, keep, new = projected.chunk(3, -1)
    old_reset, old_keep, old_new = (F.linear(state[0], weight, bias) if state else bias).chunk(3, -1)
    fresh = (new + (reset + old_reset).sigmoid() * old_new).tanh()
    return [fresh + (keep + old_keep).sigmoid() * (state[0] - fresh if state else -fresh)]


def _unroll(op: OpView) -> Replacement:
    directions = 2 if op["bidirectional"] else 1
    if op.overload != "input" or len(op["params"]) != 4 * directions * op["num_layers"]:
        raise Unsupported("it has a packed sequence, a projection or no biases")
    if not op.context.varying.isdisjoint(op["params"]):
        raise Unsupported("its weights depend on the inputs or on state")
    weights = [x.detach().clone() for x in op.value("params")]
    step = _lstm_step if op.name == "lstm" else _gru_step
    time = int(op["batch_first"])
    starts = op["hx"] if op.name == "lstm" else [op["hx"]]
    from_zero = not any(node in op.context.varying or op.context.value_of(node).any() for node in starts)

    def one_way(x: Tensor, number: int, state: _State) -> tuple[Tensor, _State]:
        from_input, from_state, input_bias, state_bias = weights[4 * number : 4 * number + 4]
        projected = F.linear(x, from_input, input_bias)
        order = -1 if number % directions else 1
        results = []
        for position in range(x.shape[time])[::order]:
            state = step(projected.select(time, position), state, from_state, state_bias)
            results.append(state[0].unsqueeze(time))
        return torch.cat(results[::order], time), state

    def run(input: Tensor, hx: Any, **_: Any) -> Any:
        given = [] if from_zero else hx if op.name == "lstm" else [hx]
        ends = []
        for first in range(0, len(weights) // 4, directions):
            ways = [one_way(input, n, [each[n] for each in given]) for n in range(first, first + directions)]
            input = torch.cat([result for result, _ in ways], -1) if ways[1:] else ways[0][0]
            ends += [state for _, state in ways]
        return input, *(torch.cat([each.unsqueeze(0) for each in states]) for states in zip(*ends, strict=True))

    return run


LSTM_QUANTIZED = Entry(
    "lstm-quantized",
    "lstm gru",
    "the ops that an LSTM or a GRU is unrolled into get floats where they should get integers",
    "unroll it in `forward`, with `F.linear`, `sigmoid` and `tanh` for each step",
    precisions=QUANTIZED,
    **TYPES_REFUSED,
    cause="it is unrolled only after quantization",
    rewrite=_unroll,
    example=lambda: (nn.LSTM(8, 4), torch.randn(3, 1, 8)),
)


def _use_two_relus(op: OpView) -> Replacement:
    slopes = op.along_channels(constant(op, "weight"))
    return lambda input, **_: input.relu() - slopes * (-input).relu()


PRELU_PER_CHANNEL = Entry(
    "prelu-per-channel",
    "prelu",
    "with a slope per channel and no convolution beside it, negative values get the wrong slopes: under 10 dB",
    "write `x.relu() - weight.view(-1, 1, 1) * (-x).relu()`",
    when=lambda op: (
        op.shape("weight") != (1,)
        and len(op.shape()) > 2
        and not any(e.channels_last for e in (op.before[0], *op.after))
    ),
    cause="builders/op_prelu.py broadcasts on the last axis",
    rewrite=_use_two_relus,
    example=lambda: (nn.PReLU(4), torch.randn(1, 4, 8, 8)),
)


def _is_fused_and_small(op: OpView) -> bool:
    is_fused = op.before[0].name in ("linear", "conv2d") and len(op.before[0].after) == 1
    return is_fused and op.measured(lambda each: each.result().square().mean().sqrt()).low < 0.25


TANH_AFTER_LINEAR = Entry(
    "tanh-after-linear",
    "tanh",
    "fused into a linear, small values come out 3% too small: 30 dB",
    "keep the two apart: `-torch.tanh(-linear(x))`",
    when=_is_fused_and_small,
    precisions=FP16,
    htp=">=v73",
    may=True,
    db=(22, 45),
    rewrite=replace_with(lambda op, input: -(-input).tanh()),
    example=lambda: (nn.Sequential(nn.Linear(384, 384), nn.Tanh()), torch.randn(1, 384) * 0.1),
)
TANH_OF_SMALL_VALUES = Entry(
    "tanh-of-small-values",
    "tanh",
    "its result has a fixed range of -1 to 1, so values below 0.001, as in a soft cap, are a few steps",
    "write `x * (1 - x * x / 3)`",
    when=lambda op: op.varies() and op.range().magnitude < 0.001,
    precisions=SIXTEEN_BITS,
    may=True,
    limit=True,
    db=(-10, 30),
    blames=EITHER,
    # The series is exact up to 0.1, which is a hundred times the operand's calibrated range.
    rewrite=replace_with(lambda op, input: (x := input.clamp(-0.1, 0.1)) * (1 - x * x / 3)),
    example=lambda: (torch.tanh, torch.randn(4, 64) * 4e-5),
)


def _is_rescaled(op: OpView) -> bool:
    """Either op of the pair can be the culprit. The fault needs more than two rows."""
    pairs = [(op, each) for each in op.after] if op.name == "tanh" else [(each, op) for each in op.before]
    found = any(a.name == "tanh" and b.name in ("add", "mul") and len(b.before) == 1 for a, b in pairs)
    return found and math.prod(op.shape_out[:-1]) > 2


TANH_RESCALED = Entry(
    "tanh-rescaled",
    "tanh add mul",
    "in `tanh(y) + 1` or `tanh(y) * 2`, as in GPT-2's GELU, all but the first two of 16 rows can be noise: 2 dB",
    "write `F.gelu(x, approximate='tanh')`, or for `tanh(y) + 1`, `2 * torch.sigmoid(2 * y)`",
    when=_is_rescaled,
    precisions=SIXTEEN_BITS,
    may=True,
    no_rewrite="two ops have to change together",
    db=NOISE,
    example=lambda: (lambda x: torch.tanh(x * 0.8) + 1, torch.randn(1, 16, 3072)),
)


def _multiplies_without_a_batch(einsum: OpView) -> bool:
    operands, _, result = einsum["equation"].replace(" ", "").partition("->")
    first, second, *_ = *map(set, operands.split(",")), set[str]()
    return bool(first & second) and not first & second & set(result) and min(len(first), len(second)) > 1


def _use_matmul(op: OpView, tensors: list[Tensor], **_: Any) -> Tensor:
    if not (found := re.fullmatch(r"(\w\w),(\w\w)->(\w)(\w)", op["equation"].replace(" ", ""))):
        raise Unsupported("it is no product of two matrices")
    first, second, row, column = found.groups()
    inner = {*first, *second} - {row, column}
    if len(inner) != 1 or sorted(first + second) != sorted([row, column, *inner, *inner]) or first[0] == first[1]:
        raise Unsupported("it is no product of two matrices")
    (left, a), (right, b) = sorted(zip((first, second), tensors, strict=True), key=lambda each: row not in each[0])
    return (a if left[0] == row else a.transpose(0, 1)) @ (b if right[1] == column else b.transpose(0, 1))


EINSUM_WITHOUT_A_BATCH = Entry(
    "einsum-without-a-batch",
    "einsum",
    "a product with no batch dim, such as 'ij,jk->ik', is noise: about 0 dB",
    "write `a @ b`",
    when=_multiplies_without_a_batch,
    precisions=FP16,
    may=True,
    db=NOISE,
    rewrite=replace_with(_use_matmul),
    example=lambda: (torch.einsum, "ij,kj->ik", torch.randn(2, 3), torch.randn(4, 3)),
)


def _flatten_to_a_matrix(op: OpView) -> Replacement:
    """Without an op between, HTP would merge the linear with the reshape after it."""
    negated: Any = [None if x is None else -x for x in (constant(op, "weight"), constant(op, "bias"))]
    return lambda input, **_: (-F.linear(input.flatten(0, -2), *negated)).view(op.shape_out)


LINEAR_RANK_5 = Entry(
    "linear-rank-5",
    "linear",
    "on an input with five dims it gives noise, or HTP cannot build it; at fp16, before a GLU, the process dies",
    "write `x @ linear.weight.T + linear.bias`",
    when=lambda op: len(op.shape()) == 5 and (op.config.precision.activation_bits or op.after[0].name == "glu"),
    errors=(OutputMismatch, LoweringError, ExecutionError),
    says=f"{NOT_BUILT}|{CRASHED}",
    db=NOISE,
    rewrite=_flatten_to_a_matrix,
    example=lambda: (nn.Linear(6, 6), torch.randn(1, 2, 4, 6, 6)),
)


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
    blames=EITHER,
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


def _is_a_norm_of_many_rows(op: OpView) -> bool:
    has_many_rows = any(size > 8 and size % 8 for size in op.shape_out[-3:-2])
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
    "if the third dim from the end is above 8 and no multiple of it, as in Qwen3, the last rows are garbage",
    "merge the leading dims: `norm(x.flatten(0, -2)).view(x.shape)`",
    when=_is_a_norm_of_many_rows,
    precisions=FP16,
    db=NOISE,
    rewrite=GraphRewrite(_merge_the_rows, order=4),
    example=lambda: (nn.RMSNorm(8, eps=1e-5), torch.randn(1, 12, 4, 8)),
)
RMS_NORM_OF_ONE_VALUE = Entry(
    "rms-norm-of-one-value",
    "rms_norm",
    f"over a last dim of 1, {CANNOT_BUILD}",
    "write `x * (x * x + eps).rsqrt()`",
    when=lambda op: op.shape()[-1:] == (1,),
    precisions=QUANTIZED,
    **BUILD_FAILS,
    no_rewrite="no model has been seen to need it",
    example=lambda: (nn.RMSNorm(1, eps=1e-5), torch.randn(4, 1)),
)
