"""Faults of convolutions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import (
    CANNOT_BUILD,
    CRASHED,
    FP16,
    IN_FLOAT,
    NOISE,
    NOT_BUILT,
    QUANTIZED,
    SIXTEEN_BITS,
    Entry,
)

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site


def _is_depthwise(layer: Site) -> bool:
    return bool(layer["groups"] == layer.shape()[-3] > 1)


def _adds_an_edge(layer: Site) -> bool:
    sides = zip(layer.each("output_padding"), layer.each("padding"), strict=True)
    return any(added > (0 if layer.name.endswith("3d") else cut) for added, cut in sides)


ENTRIES = [
    Entry(
        "conv-fp16a8w",
        "conv1d conv2d conv3d conv_transpose2d conv_transpose3d",
        "HTP refuses all but a 1x1 conv2d; left on the CPU, the bias is declared fp16 and stored as float32",
        "use `precision='16a8w'`",
        when=lambda s: s.config.per_channel and (s.name != "conv2d" or s.shape("weight")[2:] != (1, 1)),
        precisions=("fp16a8w",),
        errors=(NotDelegated, LoweringError),
        no_rewrite="a sum of 1x1 convolutions would give up what this precision saves",
        says=r"datatypes|in\[1\].shape|fp16|float32",
    ),
    Entry(
        "conv-same-padding-even-kernel",
        "conv1d conv2d conv3d",
        "padding='same' with an even kernel makes the pad's builder raise IndexError",
        "pad first, and use `padding=0`: `nn.ZeroPad2d((1, 2, 1, 2))` for a kernel of 4",
        when=lambda s: (
            s["padding"] == "same"
            and any(d * (k - 1) % 2 for d, k in zip(s.each("dilation"), s.shape("weight")[2:], strict=True))
        ),
        errors=(LoweringError,),
        says="IndexError",
    ),
    Entry(
        "conv-transpose-depthwise",
        "conv_transpose2d",
        f"depthwise, with a stride or with more outputs than inputs, {CANNOT_BUILD}",
        "use `groups=1`, with zeros in the weight between the channels",
        when=lambda s: _is_depthwise(s) and (max(s.each("stride")) > 1 or s.shape("weight")[1] > 1),
        precisions=QUANTIZED,
        errors=(LoweringError,),
        says=NOT_BUILT,
    ),
    Entry(
        "conv-transpose-groups",
        "conv_transpose2d",
        "with groups, some channels are off by 700 steps at 16 bits: 25 to 36 dB",
        "pass `per_channel=False`, or use one layer for each group and `torch.cat` their results",
        when=lambda s: s["groups"] > 1 and s.config.per_channel,
        precisions=SIXTEEN_BITS,
        may=True,
        db=(10, 60),
    ),
    Entry(
        "conv-transpose-output-padding",
        "conv_transpose2d",
        "depthwise and with output_padding, the result is noise: -2 dB",
        "use an even kernel that needs no `output_padding`, or `groups=1`",
        when=lambda s: _is_depthwise(s) and any(s.each("output_padding")),
        precisions=FP16,
        db=NOISE,
    ),
    Entry(
        "conv-transpose3d-few-bits",
        "conv_transpose3d",
        CANNOT_BUILD,
        "use 8-bit weights: `precision='16a8w'`",
        precisions=("8a4w", "16a4w", "16a2w"),
        errors=(LoweringError,),
        no_rewrite="no form of it in 2-D ops has been worked out",
        says=NOT_BUILT,
    ),
    Entry(
        "conv-transpose-added-edge",
        "conv_transpose1d conv_transpose2d conv_transpose3d",
        "if output_padding exceeds padding, the added edge lacks the bias, or lowering fails; in 3-D any can crash it",
        "use an even kernel that needs no `output_padding`",
        when=_adds_an_edge,
        errors=(OutputMismatch, LoweringError),
        may=True,
        no_rewrite="no form of it in other ops has been worked out",
        says=f"{NOT_BUILT}|{CRASHED}",
    ),
    Entry(
        "conv-wide-dilation",
        "conv2d",
        "2048 channels of small weights at a dilation of 24 give 31 dB; undilated they pass",
        "add up 1x1 convolutions of the shifted input: `sum(conv(x[..., i:, j:]) ...)`",
        when=lambda s: min(s.each("dilation")) >= 12 and s.shape()[1] >= 1024,
        precisions=FP16,
        may=True,
        db=(20, 60),
    ),
    Entry(
        "conv1d-padding-word",
        "conv1d conv3d",
        "with padding='same' or 'valid' it stays in float",
        "give the padding as a number: `padding=1` for a kernel of 3",
        when=lambda s: s.overload == "padding",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause="the quantizer has no rule for this overload",
        says=IN_FLOAT,
    ),
    Entry(
        "conv3d-few-bits",
        "conv3d",
        CANNOT_BUILD,
        "use `precision='16a8w'`, or add up a 2-D convolution for each depth of the kernel",
        precisions=("8a4w", "16a4w", "16a2w"),
        errors=(LoweringError,),
        says=NOT_BUILT,
    ),
    Entry(
        "conv3d-padding-word",
        "conv3d",
        "with padding='valid' it is not delegated",
        "give the padding as a number: `padding=0`",
        when=lambda s: s["padding"] == "valid",
        precisions=FP16,
        errors=(NotDelegated,),
        cause="HTP is given a padding for two dims of the three",
        says="Pad Amount",
    ),
]
