"""Faults of convolutions."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, OpView, Tensor, nn, torch
from pytest_qnn.faults.entry import FP16, QUANTIZED, SIXTEEN_BITS, Entry
from pytest_qnn.faults.rewrite import Replacement, Unsupported, constant, same_op
from pytest_qnn.faults.symptoms import BUILD_FAILS, CANNOT_BUILD, CRASHED, IN_FLOAT, NOISE, NOT_BUILT

CONV_FP16A8W = Entry(
    "conv-fp16a8w",
    "conv1d conv2d conv3d conv_transpose2d conv_transpose3d",
    "HTP refuses all but a 1x1 conv2d; left on the CPU, the bias is declared fp16 and stored as float32",
    "use `precision='16a8w'`",
    when=lambda op: op.config.per_channel and (op.name != "conv2d" or op.shape("weight")[2:] != (1, 1)),
    precisions=("fp16a8w",),
    errors=(NotDelegated, LoweringError),
    no_rewrite="a sum of 1x1 convolutions would give up what this precision saves",
    says=r"datatypes|in\[1\].shape|fp16|float32",
    example=lambda: (nn.Conv1d(4, 6, 3), torch.randn(1, 4, 11)),
)


def _pad_first(op: OpView) -> Replacement:
    totals = [d * (k - 1) for d, k in zip(op.each("dilation"), op.shape("weight")[2:], strict=True)]
    pad = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    convolve = getattr(F, op.name)
    if op["padding"] == "valid" or not any(total % 2 for total in totals):
        numbers = [total // 2 * (op["padding"] == "same") for total in totals]
        return lambda padding, **rest: convolve(padding=numbers, **rest)
    return lambda input, padding, **rest: convolve(F.pad(input, pad), **rest)


CONV_SAME_PADDING_EVEN_KERNEL = Entry(
    "conv-same-padding-even-kernel",
    "conv1d conv2d conv3d",
    "padding='same' with an even kernel makes the pad's builder raise IndexError",
    "pad first, and use `padding=0`: `nn.ZeroPad2d((1, 2, 1, 2))` for a kernel of 4",
    when=lambda op: (
        op["padding"] == "same"
        and any(d * (k - 1) % 2 for d, k in zip(op.each("dilation"), op.shape("weight")[2:], strict=True))
    ),
    errors=(LoweringError,),
    says="IndexError",
    rewrite=_pad_first,
    example=lambda: (nn.Conv2d(4, 6, 2, padding="same"), torch.randn(1, 4, 8, 8)),
    example_at="fp16",
)


def _is_depthwise(layer: OpView) -> bool:
    return bool(layer["groups"] == layer.shape()[1 - len(layer.shape("weight"))] > 1)


def _is_a_padded_5x5_with_a_stride(op: OpView) -> bool:
    """HTP folds a pad into the convolution after it."""
    if isinstance(op["padding"], str) or not _is_depthwise(op):
        return False
    is_padded = any(op.each("padding")) or op.before[0].name == "pad"
    return is_padded and op.shape("weight")[2:] == (5, 5) and op.each("stride") == [2, 2] and op.range().low < 0


def _keep_the_pad_apart(op: OpView) -> Replacement:
    rows, columns = op.each("padding")

    def convolve(input: Tensor, **rest: Any) -> Any:
        padded = F.pad(input, (columns, columns, rows, rows)) if rows or columns else input
        return same_op(op, padding=[0, 0])(input=padded * 1, **rest)

    return convolve


def _a_depthwise_layer_after_silu() -> tuple[Any, ...]:
    """As after a folded BatchNorm, one channel's weights are larger than the rest."""
    layer = nn.Conv2d(32, 32, 5, 2, 2, groups=32)
    layer.weight.data[0] = 2 * torch.linspace(1, -1, 5)
    return layer, F.silu(torch.randn(1, 32, 8, 8) * 3).clamp(max=10)


CONV_DEPTHWISE_5X5_STRIDED = Entry(
    "conv-depthwise-5x5-strided",
    "conv2d",
    "depthwise, 5x5, padded and with a stride of 2, as in EfficientNet, the first column of every second row is off by "
    "20 to 110 steps if the input can be negative",
    "pad first, and put an op between: `conv(F.pad(x, (2, 2, 2, 2)) * 1)`, with `padding=0`",
    when=_is_a_padded_5x5_with_a_stride,
    precisions=tuple(name for name in SIXTEEN_BITS if name != "16a16w"),
    may=True,
    db=(20, 90),
    rewrite=_keep_the_pad_apart,
    example=_a_depthwise_layer_after_silu,
)


def _remove_the_groups(op: OpView) -> Replacement:
    groups = constant(op, "weight").chunk(op["groups"])
    count = len(groups)
    width = groups[0].shape[1]
    kernel = [0, 0] * (groups[0].dim() - 2)
    dense = torch.cat([F.pad(part, (*kernel, i * width, (count - 1 - i) * width)) for i, part in enumerate(groups)])
    return same_op(op, weight=dense, groups=1)


CONV_TRANSPOSE_DEPTHWISE = Entry(
    "conv-transpose-depthwise",
    "conv_transpose2d",
    f"depthwise, with a stride or with more outputs than inputs, {CANNOT_BUILD}",
    "use `groups=1`, with zeros in the weight between the channels",
    when=lambda op: _is_depthwise(op) and (max(op.each("stride")) > 1 or op.shape("weight")[1] > 1),
    precisions=QUANTIZED,
    **BUILD_FAILS,
    rewrite=_remove_the_groups,
    example=lambda: (nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=4), torch.randn(1, 4, 8, 8)),
)
CONV_TRANSPOSE_GROUPS = Entry(
    "conv-transpose-groups",
    "conv_transpose2d",
    "with groups, some channels are off by 700 steps at 16 bits: 25 to 36 dB",
    "pass `per_channel=False`, or use one layer for each group and `torch.cat` their results",
    when=lambda op: op["groups"] > 1 and op.config.per_channel,
    precisions=SIXTEEN_BITS,
    may=True,
    db=(10, 60),
    rewrite=_remove_the_groups,
    example=lambda: (nn.ConvTranspose2d(4, 6, 3, groups=2), torch.randn(1, 4, 8, 8)),
)
CONV_TRANSPOSE_OUTPUT_PADDING = Entry(
    "conv-transpose-output-padding",
    "conv_transpose1d conv_transpose2d",
    "depthwise and with output_padding, the result is noise: -2 dB",
    "use an even kernel that needs no `output_padding`, or `groups=1`",
    when=lambda op: _is_depthwise(op) and any(op.each("output_padding")),
    precisions=FP16,
    db=NOISE,
    rewrite=_remove_the_groups,
    example=lambda: (nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, groups=4), torch.randn(1, 4, 8, 8)),
)
CONV_TRANSPOSE3D_FEW_BITS = Entry(
    "conv-transpose3d-few-bits",
    "conv_transpose3d",
    CANNOT_BUILD,
    "use 8-bit weights: `precision='16a8w'`",
    precisions=("8a4w", "16a4w", "16a2w"),
    **BUILD_FAILS,
    no_rewrite="no exact form of it in 2-D ops is known",
    example=lambda: (nn.ConvTranspose3d(2, 4, 3), torch.randn(1, 2, 6, 6, 6)),
)


def _adds_an_edge(layer: OpView) -> bool:
    sides = zip(layer.each("output_padding"), layer.each("padding"), strict=True)
    return any(added > (0 if layer.name.endswith("3d") else cut) for added, cut in sides)


CONV_TRANSPOSE_ADDED_EDGE = Entry(
    "conv-transpose-added-edge",
    "conv_transpose1d conv_transpose2d conv_transpose3d",
    "if output_padding exceeds padding, the added edge lacks the bias, or lowering fails; in 3-D any can crash it",
    "use an even kernel that needs no `output_padding`",
    when=_adds_an_edge,
    errors=(OutputMismatch, LoweringError),
    may=True,
    no_rewrite="no exact form of it in other ops is known",
    says=f"{NOT_BUILT}|{CRASHED}",
    example=lambda: (nn.ConvTranspose1d(2, 4, 4, 3, 1, output_padding=2, groups=2, dilation=4), torch.randn(1, 2, 4)),
)


def _add_up_pointwise_convolutions(op: OpView) -> Replacement:
    if isinstance(op["padding"], str):
        raise Unsupported("its padding is a word")
    weight = constant(op, "weight")
    bias = constant(op, "bias")

    def window(axis: int, tap: int) -> tuple[slice, tuple[int, int]] | None:
        """The part of the input that one tap of the kernel meets, and the zeros around its result."""
        stride = op.each("stride")[axis]
        size = op.shape_out[2 + axis]
        first = tap * op.each("dilation")[axis] - op.each("padding")[axis]
        met = [out for out in range(size) if 0 <= first + out * stride < op.shape()[2 + axis]]
        if not met:
            return None
        return slice(first + met[0] * stride, first + met[-1] * stride + 1, stride), (met[0], size - 1 - met[-1])

    taps = [
        (rows, columns, weight[..., i : i + 1, j : j + 1].clone())
        for i, j in itertools.product(*map(range, weight.shape[2:]))
        if (rows := window(0, i)) and (columns := window(1, j))
    ]
    shift = None if bias is None else op.along_channels(bias)

    def convolve(input: Tensor, groups: int, **_: Any) -> Any:
        parts = ((F.conv2d(input[..., r[0], c[0]], w, groups=groups), [*c[1], *r[1]]) for r, c, w in taps)
        total = functools.reduce(operator.add, (F.pad(part, pad) if any(pad) else part for part, pad in parts))
        return total if shift is None else total + shift

    return convolve


CONV_WIDE_DILATION = Entry(
    "conv-wide-dilation",
    "conv2d",
    "2048 channels of small weights at a dilation of 24 give 31 dB; undilated they pass",
    "add up 1x1 convolutions of the shifted input: `sum(conv(x[..., i:, j:]) ...)`",
    when=lambda op: min(op.each("dilation")) >= 12 and op.shape()[1] >= 1024,
    precisions=FP16,
    may=True,
    db=(20, 60),
    rewrite=_add_up_pointwise_convolutions,
    example=lambda: (nn.Conv2d(2048, 6, 3, dilation=24, padding=24), torch.randn(1, 2048, 2, 2)),
)
CONV1D_PADDING_WORD = Entry(
    "conv1d-padding-word",
    "conv1d conv3d",
    "with padding='same' or 'valid' it stays in float",
    "give the padding as a number: `padding=1` for a kernel of 3",
    when=lambda op: op.overload == "padding",
    precisions=QUANTIZED,
    errors=(QuantizeError,),
    cause="the quantizer has no rule for this overload",
    says=IN_FLOAT,
    rewrite=_pad_first,
    example=lambda: (nn.Conv1d(4, 6, 3, padding="same"), torch.randn(1, 4, 11)),
)


def _fold_depth_into_channels(op: OpView) -> Replacement:
    if op["groups"] != 1 or isinstance(op["padding"], str) or len(op.shape()) != 5:
        raise Unsupported("it has groups, no batch, or a word as its padding")
    weight = constant(op, "weight")
    (batch, _, _, *plane) = op.shape()
    depth = op.shape_out[2]
    (stride, *strides), (pad, *pads), (gap, *gaps) = map(op.each, ("stride", "padding", "dilation"))
    flat = weight.transpose(1, 2).flatten(1, 2).clone()

    def convolve(input: Tensor, bias: Tensor | None, **_: Any) -> Any:
        x = (F.pad(input, (0, 0, 0, 0, pad, pad)) if pad else input).transpose(1, 2)
        taps = [x[:, k * gap : k * gap + (depth - 1) * stride + 1 : stride] for k in range(weight.shape[2])]
        stacked = torch.cat([tap.reshape(batch * depth, -1, *plane) for tap in taps], 1)
        return F.conv2d(stacked, flat, bias, strides, pads, gaps).unflatten(0, (batch, depth)).transpose(1, 2)

    return convolve


CONV3D_FEW_BITS = Entry(
    "conv3d-few-bits",
    "conv3d",
    CANNOT_BUILD,
    "use `precision='16a8w'`, or add up a 2-D convolution for each depth of the kernel",
    precisions=("8a4w", "16a4w", "16a2w"),
    **BUILD_FAILS,
    rewrite=_fold_depth_into_channels,
    example=lambda: (nn.Conv3d(2, 4, 3), torch.randn(1, 2, 6, 6, 6)),
)
CONV3D_PADDING_WORD = Entry(
    "conv3d-padding-word",
    "conv3d",
    "with padding='valid' it is not delegated",
    "give the padding as a number: `padding=0`",
    when=lambda op: op["padding"] == "valid",
    precisions=FP16,
    errors=(NotDelegated,),
    cause="HTP is given a padding for two dims of the three",
    says="Pad Amount",
    rewrite=_pad_first,
    example=lambda: (nn.Conv3d(2, 4, 3, padding="valid"), torch.randn(1, 2, 6, 6, 6)),
)
BLOCK_WEIGHTS_LARGE_KERNEL = Entry(
    "block-weights-large-kernel",
    "conv2d",
    "a 3x3 kernel gives noise, about 0 dB, where 1x1 is right",
    "use `precision='16a4w'`, or add up 1x1 convolutions of the shifted input",
    when=lambda op: op.shape("weight")[2:] != (1, 1),
    precisions=("16a4w_block",),
    db=NOISE,
    rewrite=_add_up_pointwise_convolutions,
    example=lambda: (nn.Conv2d(64, 32, 3), torch.randn(1, 64, 4, 4)),
)
