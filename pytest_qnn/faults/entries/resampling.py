"""Faults of pooling, padding and resizing."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import (
    CRASHED,
    EITHER,
    FP16,
    IN_FLOAT,
    MISPLACED,
    NO_RULE,
    NOISE,
    NOT_BUILT,
    QUANTIZED,
    SIXTEEN_BITS,
    WRONG_TYPES,
    Entry,
    stays_in_float,
)

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site


def _uneven(larger: tuple[int, ...], smaller: tuple[int, ...]) -> bool:
    return any(one % other for one, other in zip(larger[-2:], smaller[-2:], strict=True))


def _rounds_up(pool: Site) -> bool:
    dims = len(pool.each("stride"))
    sizes = zip(pool.shape()[-dims:], pool.each("kernel_size"), pool.each("stride"), pool.each("padding"), strict=True)
    return (
        tuple((size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in sizes) != pool.shape_out[-dims:]
    )


def _fractional(resize: Site) -> bool:
    factors = resize["scale_factors"] or ()
    return not resize["align_corners"] and any(n * f % 1 for n, f in zip(resize.shape()[2:], factors, strict=False))


def _pads_outside(pad: Site) -> bool:
    value = pad["value"] or 0
    return pad["mode"] in (None, "constant") and bool(value) and not pad.range().low <= value <= pad.range().high


def _pads_right_and_below(pad: Site) -> bool:
    left, right, _, below = pad["pad"][:4] if len(pad["pad"]) > 2 else (0, 0, 0, 0)
    constant = pad["mode"] in (None, "constant")
    return bool(constant and len(pad.shape()) < 5 and not left and right > 0 and below > 0)


ENTRIES = [
    Entry(
        "adaptive-avg-pool1d-layer",
        "adaptive_avg_pool1d",
        "as nn.AdaptiveAvgPool1d, the reshapes around it are left in float, and HTP rejects the mixed types",
        "call the function: `F.adaptive_avg_pool1d(x, size)`",
        when=lambda s: s.varies() and s.layer_class == "AdaptiveAvgPool1d",
        precisions=QUANTIZED,
        errors=(NotDelegated,),
        cause="_passes/annotate_avg_pool1d.py knows the function, and not the layer",
        says=WRONG_TYPES,
    ),
    Entry(
        "adaptive-max-pool-uneven",
        "adaptive_max_pool2d",
        "unless the size divides evenly, it pools over other windows than PyTorch: a third of the maxima are wrong",
        "choose a size that divides the input's, or take `x[..., a:b].amax(-1)` for each window",
        when=lambda s: _uneven(s.shape(), s.shape_out),
        db=MISPLACED,
    ),
    Entry(
        "avg-pool-ceil-mode",
        "avg_pool1d avg_pool2d",
        "with ceil_mode, the last row and column are wrong, and vary from run to run",
        "use `ceil_mode=False`, after `F.pad(x, (0, 1, 0, 1))` if you need the size; that averages in the zeros",
        when=_rounds_up,
        cause="it may read uninitialised memory",
    ),
    Entry(
        "avg-pool3d-padding",
        "avg_pool3d",
        "with padding, two thirds of the averages are wrong, and the whole is 1.3 times too large",
        "pad first: `F.avg_pool3d(F.pad(x, [1] * 6), 3, 2)`",
        when=lambda s: any(s.each("padding")),
    ),
    Entry(
        "bicubic-16-bits",
        "upsample_bicubic2d",
        "at 16 bits and without align_corners, every value can come out halved if the input has negative values",
        "use `mode='bilinear'`, or multiply by the two interpolation matrices with `F.linear`",
        when=lambda s: not s["align_corners"] and s.range().low < 0,
        precisions=SIXTEEN_BITS,
        may=True,
        db=NOISE,
    ),
    Entry(
        "bilinear-fractional-scale",
        "upsample_bilinear2d upsample_bicubic2d",
        "a scale_factor that gives no whole size, such as 1.7, samples at other positions than PyTorch: 7 dB",
        "pass `size=` or `recompute_scale_factor=True`, in training too",
        when=_fractional,
        db=MISPLACED,
    ),
    Entry(
        "max-pool3d-fp16",
        "max_pool3d adaptive_max_pool3d",
        "a batch dimension of 1 is dropped from the result, and with a batch of 2 the process dies",
        "pool in 2-D, and then over depth: `F.max_pool2d(x.flatten(1, 2), k, k)`, a view, and `.amax(3)`",
        precisions=FP16,
        errors=(OutputMismatch, LoweringError, ExecutionError),
        cause="probably _passes/decompose_maxpool3d.py",
        says=f"{NOT_BUILT}|{CRASHED}",
    ),
    Entry(
        "nearest-uneven",
        "upsample_nearest2d",
        "unless it enlarges by a whole number, it picks other source pixels than PyTorch",
        "pick them yourself, for each dim: `x.index_select(-1, torch.arange(new) * old // new)`",
        when=lambda s: _uneven(s.shape_out, s.shape()),
        db=MISPLACED,
    ),
    Entry(
        "pad-before-global-pool",
        "adaptive_avg_pool2d",
        "straight after a pad with zeros, the average is wrong, 9 to 18 dB, and at fp16 it is garbage or a crash",
        "pool before the pad, and scale: `F.adaptive_avg_pool2d(x, 1) * (h * w) / (padded_h * padded_w)`",
        when=lambda s: (
            s.shape_out[-2:] == (1, 1)
            and (pad := s.before[0]).name == "pad"
            and pad["mode"] == "constant"
            and not pad["value"]
            and min(pad["pad"]) >= 0
        ),
        errors=(OutputMismatch, ExecutionError),
        may=True,
        no_rewrite="it spans two ops, and a rewrite replaces one",
        says=CRASHED,
    ),
    Entry(
        "pad-negative",
        "pad constant_pad_nd",
        "a negative pad should crop; it gives zeros, and at fp16 HTP cannot build it",
        "crop with a slice: `x[..., 1:]`",
        when=lambda s: min(s["pad"]) < 0,
        errors=(OutputMismatch, LoweringError),
        says=NOT_BUILT,
    ),
    Entry(
        "pad-value-outside-range",
        "pad constant_pad_nd",
        "a pad value outside the input's range is clipped to it: 1 for 4.5",
        "pad with zeros, and add a buffer that holds the value on the border: `F.pad(x, pad) + self.border`",
        when=_pads_outside,
        precisions=QUANTIZED,
        may=True,
        db=MISPLACED,
        blames=EITHER,
    ),
    Entry(
        "pool-without-stride",
        "max_pool2d avg_pool3d",
        "without a stride, which should default to the kernel size, the builder raises IndexError",
        "pass the stride: `F.max_pool2d(x, 2, stride=2)`",
        when=lambda s: not s["stride"],
        errors=(LoweringError,),
        says="IndexError",
    ),
    Entry(
        "upsample-bilinear-plain-overload",
        "upsample_bilinear2d",
        "the default overload stays in float, and at fp16 it is decomposed into CPU ops",
        "write `F.interpolate(x, size, mode='bilinear')`, which gives the vec overload",
        when=lambda s: s.overload == "default",
        errors=(QuantizeError, NotDelegated),
        says=f"left it out|{IN_FLOAT}",
    ),
    Entry(
        "upsample-nearest-plain-overload",
        "upsample_nearest2d",
        "the default overload stays in float",
        "write `F.interpolate(x, size)`, which gives the vec overload",
        when=lambda s: s.overload == "default" and stays_in_float(s),
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        may=True,
        says=IN_FLOAT,
    ),
    Entry(
        "avg-pool-padding-without-overlap",
        "avg_pool1d avg_pool2d",
        "with padding, and a stride as large as the kernel, the result is noise: about 0 dB",
        "pool with a stride of 1, and slice: `F.avg_pool2d(x, 3, 1, 1)[..., ::3, ::3]`",
        when=lambda s: any(s.each("padding")) and s["count_include_pad"] and s.each("stride") == s.each("kernel_size"),
        precisions=QUANTIZED,
        db=NOISE,
    ),
    Entry(
        "avg-pool-padding-one-row",
        "avg_pool1d avg_pool2d",
        "with padding, a stride of 1 and a kernel of one row, as in 1-D, the result is noise: -3 dB",
        "pad first: `F.avg_pool1d(F.pad(x, (1, 1)), 3, 1)`",
        when=lambda s: (
            any(s.each("padding"))
            and s["count_include_pad"]
            and max(*s.each("stride"), *s.each("kernel_size")[:-1], 1) == 1
        ),
        precisions=FP16,
        may=True,
        db=NOISE,
    ),
    Entry(
        "avg-pool3d-divisor",
        "avg_pool3d",
        "divisor_override is ignored",
        "scale the average yourself: `F.avg_pool3d(x, 2, 2) * (8 / divisor)`",
        when=lambda s: s["divisor_override"],
    ),
    Entry(
        "interpolate-linear",
        "upsample_linear1d",
        "mode='linear' stays in float, and at fp16 it is wrong: 5 dB",
        "write `F.interpolate(x[:, :, None], (1, size), mode='bilinear')[:, :, 0]`",
        errors=(OutputMismatch, QuantizeError),
        says=IN_FLOAT,
    ),
    Entry(
        "max-pool-padding-even-kernel",
        "max_pool2d",
        "with padding, an even kernel and a stride of 2, negative maxima at the border are wrong: 13 dB",
        "pool with a stride of 1, and slice: `F.max_pool2d(x, 2, 1, 1)[..., ::2, ::2]`",
        when=lambda s: (
            any(s.each("padding"))
            and 2 in s.each("stride")
            and not all(size % 2 for size in s.each("kernel_size"))
            and s.range().low < 0
        ),
        precisions=FP16,
        may=True,
    ),
    Entry(
        "one-dim-stays-float",
        "max_pool1d upsample_nearest1d",
        "the 1-D op stays in float",
        "use the 2-D op on `x[:, :, None]`",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        when=stays_in_float,
        says=IN_FLOAT,
    ),
    Entry(
        "pad-replicate",
        "pad",
        "mode='replicate' in two or three dims, also as a convolution's padding_mode, makes a builder raise",
        "repeat the edges yourself, for each dim: `torch.cat([x[..., :1], x, x[..., -1:]], -1)`",
        when=lambda s: s["mode"] == "replicate" and len(s["pad"]) > 2,
        errors=(LoweringError,),
        says="has no attribute 'op'",
    ),
    Entry(
        "pad-right-and-below",
        "pad constant_pad_nd",
        "padded right and below but not left, as by (0, 1, 0, 1), the right border is left unwritten",
        "add the right border with `torch.cat([x, x[..., :1] * 0], -1)`, after the other pads",
        when=_pads_right_and_below,
        may=True,
    ),
    Entry(
        "pad-without-a-value",
        "constant_pad_nd",
        "with the default value, the builder raises IndexError; with any, the quantizer leaves this op in float",
        "write `F.pad(x, pad, value=value)`",
        when=lambda s: len(s.node.args) < 3 or s.config.precision_at(s.node).activation_bits,
        errors=(LoweringError, QuantizeError),
        may=True,
        says=f"IndexError|{IN_FLOAT}",
    ),
    Entry(
        "stft-real-output",
        "stft",
        "with return_complex=False the result is noise: -3 dB",
        "write `torch.view_as_real(torch.stft(x, n_fft, return_complex=True))`",
        when=lambda s: s["return_complex"] is False,
        precisions=FP16,
        no_rewrite="PyTorch has deprecated that form",
        db=NOISE,
    ),
    Entry(
        "grid-sampler-2d",
        "grid_sampler_2d",
        "torch.grid_sampler_2d stays in float",
        "write `F.grid_sample(x, grid)`",
        when=stays_in_float,
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        says=IN_FLOAT,
    ),
]
