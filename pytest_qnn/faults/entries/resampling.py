"""Faults of pooling, padding and resizing."""

from __future__ import annotations

from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, OpView, Tensor, nn, torch
from pytest_qnn.faults.entry import FP16, QUANTIZED, SIXTEEN_BITS, Entry, without_a_rule
from pytest_qnn.faults.remedies import decompose
from pytest_qnn.faults.rewrite import Replacement, Unsupported, applied_to, replace_with, same_op
from pytest_qnn.faults.symptoms import CRASHED, EITHER, IN_FLOAT, MISPLACED, NOISE, NOT_BUILT, TYPES_REFUSED


def _layer_class(op: OpView) -> str:
    _, innermost = next(reversed(op.node.meta.get("nn_module_stack", {}).values()), ("", ""))
    return str(innermost)


def _as_one_row(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-2], 1, x.shape[-1])


ADAPTIVE_AVG_POOL1D_LAYER = Entry(
    "adaptive-avg-pool1d-layer",
    "adaptive_avg_pool1d",
    "as nn.AdaptiveAvgPool1d, the reshapes around it are left in float, and HTP rejects the mixed types",
    "call the function: `F.adaptive_avg_pool1d(x, size)`",
    when=lambda op: op.varies() and _layer_class(op).endswith(".AdaptiveAvgPool1d"),
    precisions=QUANTIZED,
    **TYPES_REFUSED,
    cause="_passes/annotate_avg_pool1d.py knows the function, and not the layer",
    rewrite=decompose,
    example=lambda: (nn.AdaptiveAvgPool1d(1), torch.randn(1, 4, 12)),
)


def _uneven(larger: tuple[int, ...], smaller: tuple[int, ...]) -> bool:
    return any(one % other for one, other in zip(larger[-2:], smaller[-2:], strict=True))


def _pool_window_by_window(op: OpView) -> Replacement:
    if op.uses_result(1):
        raise Unsupported("its indices are used")

    def pool(x: Tensor, dim: int) -> Tensor:
        old = op.shape()[dim]
        new = op.shape_out[dim]
        bounds = [(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
        return torch.cat([x.narrow(dim, start, end - start).amax(dim, keepdim=True) for start, end in bounds], dim)

    return lambda input, **_: (pool(input, -1) if op.name.endswith("1d") else pool(pool(input, -1), -2), None)


ADAPTIVE_MAX_POOL_UNEVEN = Entry(
    "adaptive-max-pool-uneven",
    "adaptive_max_pool1d adaptive_max_pool2d",
    "unless the size divides evenly, it pools over other windows than PyTorch: a third of the maxima are wrong",
    "choose a size that divides the input's, or take `x[..., a:b].amax(-1)` for each window",
    when=lambda op: _uneven(op.shape(), op.shape_out),
    db=MISPLACED,
    rewrite=_pool_window_by_window,
    example=lambda: (F.adaptive_max_pool2d, torch.randn(1, 4, 8, 8), 3),
)


def _rounds_up(pool: OpView) -> bool:
    dims = len(pool.each("stride"))
    sizes = zip(pool.shape()[-dims:], pool.each("kernel_size"), pool.each("stride"), pool.each("padding"), strict=True)
    rounded_down = tuple((size + 2 * pad - kernel) // stride + 1 for size, kernel, stride, pad in sizes)
    return rounded_down != pool.shape_out[-dims:]


def _pad_first(op: OpView) -> Replacement:
    kernel, stride, padding = map(op.each, ("kernel_size", "stride", "padding"))
    sizes = zip(op.shape()[-len(kernel) :], op.shape_out[-len(kernel) :], kernel, stride, padding, strict=True)
    pad = [side for old, new, k, s, p in reversed([*sizes]) for side in (p, max(0, (new - 1) * s + k - old - p))]

    def pool(x: Tensor) -> Any:
        return getattr(F, op.name)(F.pad(x, pad) if any(pad) else x, kernel, stride)

    # PyTorch divides a window at the edge by another count than the whole kernel's.
    ones = torch.ones(1, 1, *op.shape()[-len(kernel) :])
    factors = (applied_to(op, ones) / pool(ones))[0]
    if torch.allclose(factors, torch.ones(())):
        return lambda input, **_: pool(input)
    return lambda input, **_: pool(input) * factors


AVG_POOL_CEIL_MODE = Entry(
    "avg-pool-ceil-mode",
    "avg_pool1d avg_pool2d",
    "with ceil_mode, the last row and column are wrong, and vary from run to run",
    "use `ceil_mode=False`, after `F.pad(x, (0, 1, 0, 1))` if you need the size; that averages in the zeros",
    when=_rounds_up,
    cause="it may read uninitialised memory",
    rewrite=_pad_first,
    example=lambda: (nn.AvgPool2d(3, 2, ceil_mode=True), torch.randn(1, 4, 8, 8)),
)
AVG_POOL3D_PADDING = Entry(
    "avg-pool3d-padding",
    "avg_pool3d",
    "with padding, two thirds of the averages are wrong, and the whole is 1.3 times too large",
    "pad first: `F.avg_pool3d(F.pad(x, [1] * 6), 3, 2)`",
    when=lambda op: any(op.each("padding")),
    rewrite=_pad_first,
    example=lambda: (F.avg_pool3d, torch.randn(1, 2, 6, 6, 6), 3, 2, 1),
)


def _multiply_by_two_matrices(op: OpView) -> Replacement:
    """Both modes are linear and separable, so the op's answers to single rows and columns are its matrices."""
    height, width = op.shape()[-2:]
    rows = applied_to(op, torch.eye(height)[:, None, :, None].expand(-1, -1, -1, width))[:, 0, :, 0].t().contiguous()
    columns = applied_to(op, torch.eye(width)[:, None, None, :].expand(-1, -1, height, -1))[:, 0, 0, :].t().contiguous()
    return lambda input, **_: F.linear(F.linear(input, columns).transpose(-1, -2), rows).transpose(-1, -2)


BICUBIC_16_BITS = Entry(
    "bicubic-16-bits",
    "upsample_bicubic2d",
    "at 16 bits and without align_corners, every value can come out halved if the input has negative values",
    "use `mode='bilinear'`, or multiply by the two interpolation matrices with `F.linear`",
    when=lambda op: not op["align_corners"] and op.range().low < 0,
    precisions=SIXTEEN_BITS,
    may=True,
    db=NOISE,
    rewrite=_multiply_by_two_matrices,
    example=lambda: (nn.Upsample(scale_factor=2, mode="bicubic"), torch.randn(1, 4, 4, 4)),
)


def _fractional(resize: OpView) -> bool:
    factors = resize["scale_factors"] or ()
    return not resize["align_corners"] and any(n * f % 1 for n, f in zip(resize.shape()[2:], factors, strict=False))


BILINEAR_FRACTIONAL_SCALE = Entry(
    "bilinear-fractional-scale",
    "upsample_bilinear2d upsample_bicubic2d",
    "a scale_factor that gives no whole size, such as 1.7, samples at other positions than PyTorch: 7 dB",
    "pass `size=` or `recompute_scale_factor=True`, in training too",
    when=_fractional,
    db=MISPLACED,
    rewrite=_multiply_by_two_matrices,
    example=lambda: (nn.Upsample(scale_factor=1.7, mode="bilinear"), torch.randn(1, 4, 8, 8)),
)


def _pool_planes_and_then_depth(op: OpView, input: Tensor, **_: Any) -> Tensor:
    if op.name != "max_pool3d":
        raise Unsupported("it is adaptive")
    (kernel, *kernels), (stride, *strides), (pad, *pads) = map(op.each, ("kernel_size", "stride", "padding"))
    if op["ceil_mode"] or max(op.each("dilation")) > 1 or len(op.shape()) != 5:
        raise Unsupported("it has ceil_mode, a dilation or no batch")
    batch, channels, depth = op.shape()[:3]
    height, width = op.shape_out[-2:]
    planes = F.max_pool2d(input.flatten(1, 2), kernels, strides, pads).reshape(batch, channels, depth, height * width)
    return F.max_pool2d(planes, (kernel, 1), (stride, 1), (pad, 0)).reshape(op.shape_out)


MAX_POOL3D_FP16 = Entry(
    "max-pool3d-fp16",
    "max_pool3d adaptive_max_pool3d",
    "a batch dimension of 1 is dropped from the result, and with a batch of 2 the process dies",
    "pool in 2-D, and then over depth: `F.max_pool2d(x.flatten(1, 2), k, k)`, a view, and `.amax(3)`",
    precisions=FP16,
    errors=(OutputMismatch, LoweringError, ExecutionError),
    cause="probably _passes/decompose_maxpool3d.py",
    says=f"{NOT_BUILT}|{CRASHED}",
    rewrite=replace_with(_pool_planes_and_then_depth),
    example=lambda: (F.max_pool3d, torch.randn(1, 2, 6, 6, 6), 2),
)


def _pick_by_index(op: OpView) -> Replacement:
    height, width = op.shape()[-2:]
    sources = applied_to(op, torch.arange(float(height * width)).view(1, 1, height, width)).long()[0, 0]
    rows = sources[:, 0] // width
    columns = sources[0] % width
    return lambda input, **_: input.index_select(2, rows).index_select(3, columns)


NEAREST_UNEVEN = Entry(
    "nearest-uneven",
    "upsample_nearest2d",
    "unless it enlarges by a whole number, it picks other source pixels than PyTorch",
    "pick them yourself, for each dim: `x.index_select(-1, torch.arange(new) * old // new)`",
    when=lambda op: _uneven(op.shape_out, op.shape()),
    db=MISPLACED,
    rewrite=_pick_by_index,
    example=lambda: (F.interpolate, torch.randn(1, 4, 8, 8), (4, 2)),
)
PAD_BEFORE_GLOBAL_POOL = Entry(
    "pad-before-global-pool",
    "adaptive_avg_pool2d",
    "straight after a pad with zeros, the average is wrong, 9 to 18 dB, and at fp16 it is garbage or a crash",
    "pool before the pad, and scale: `F.adaptive_avg_pool2d(x, 1) * (h * w) / (padded_h * padded_w)`",
    when=lambda op: (
        op.shape_out[-2:] == (1, 1)
        and (pad := op.before[0]).name == "pad"
        and pad["mode"] == "constant"
        and not pad["value"]
        and min(pad["pad"], default=0) >= 0
    ),
    errors=(OutputMismatch, ExecutionError),
    may=True,
    no_rewrite="it spans two ops, and a rewrite replaces one",
    says=CRASHED,
    example=lambda: (nn.Sequential(nn.ZeroPad2d(1), nn.AdaptiveAvgPool2d(1)), torch.rand(1, 8, 8, 8) * 2),
)


def _crop_first(op: OpView, input: Tensor, pad: list[int], **_: Any) -> Any:
    for dim, before, after in zip(reversed(range(input.dim())), pad[::2], pad[1::2], strict=False):
        start, end = max(0, -before), max(0, -after)
        input = input.narrow(dim - input.dim(), start, input.shape[dim] - start - end) if start or end else input
    rest = [max(0, side) for side in pad]
    return applied_to(op, input, pad=rest) if any(rest) else input


PAD_NEGATIVE = Entry(
    "pad-negative",
    "pad constant_pad_nd",
    "a negative pad should crop; it gives zeros, and at fp16 HTP cannot build it",
    "crop with a slice: `x[..., 1:]`",
    when=lambda op: min(op["pad"], default=0) < 0,
    errors=(OutputMismatch, LoweringError),
    says=NOT_BUILT,
    rewrite=replace_with(_crop_first),
    example=lambda: (F.pad, torch.randn(1, 4, 8, 8), (-1, 1)),
)


def _pads_outside(pad: OpView) -> bool:
    value = pad["value"] or 0
    return pad["mode"] in (None, "constant") and bool(value) and not pad.range().low <= value <= pad.range().high


def _pad_zeros_and_add_a_border(op: OpView) -> Replacement:
    border = applied_to(op, torch.zeros(op.shape()[-(len(op["pad"]) // 2) :]))
    return lambda input, pad, **_: F.pad(input, pad) + border


PAD_VALUE_OUTSIDE_RANGE = Entry(
    "pad-value-outside-range",
    "pad constant_pad_nd",
    "a pad value outside the input's range is clipped to it: 1 for 4.5",
    "pad with zeros, and add a buffer that holds the value on the border: `F.pad(x, pad) + self.border`",
    when=_pads_outside,
    precisions=QUANTIZED,
    may=True,
    db=MISPLACED,
    blames=EITHER,
    rewrite=_pad_zeros_and_add_a_border,
    example=lambda: (nn.ConstantPad2d(1, 4.5), torch.rand(1, 2, 4, 4)),
)
POOL_WITHOUT_STRIDE = Entry(
    "pool-without-stride",
    "max_pool2d avg_pool3d",
    "without a stride, which should default to the kernel size, the builder raises IndexError",
    "pass the stride: `F.max_pool2d(x, 2, stride=2)`",
    when=lambda op: not op["stride"],
    errors=(LoweringError,),
    says="IndexError",
    rewrite=lambda op: same_op(op, stride=op.each("kernel_size")),
    example=lambda: (F.max_pool2d, torch.randn(1, 4, 8, 8), 2),
)


def _use_interpolate(op: OpView) -> Replacement:
    mode = {"mode": "bilinear", "align_corners": op["align_corners"]} if "bilinear" in op.name else {}
    return lambda input, output_size, **_: F.interpolate(input, output_size, **mode)


UPSAMPLE_BILINEAR_PLAIN_OVERLOAD = Entry(
    "upsample-bilinear-plain-overload",
    "upsample_bilinear2d",
    "the default overload stays in float, and at fp16 it is decomposed into CPU ops",
    "write `F.interpolate(x, size, mode='bilinear')`, which gives the vec overload",
    when=lambda op: op.overload == "default",
    errors=(QuantizeError, NotDelegated),
    says=f"left it out|{IN_FLOAT}",
    rewrite=_use_interpolate,
    example=lambda: (torch.ops.aten.upsample_bilinear2d.default, torch.randn(1, 4, 8, 8), [16, 16], False),
)
UPSAMPLE_NEAREST_PLAIN_OVERLOAD = Entry(
    "upsample-nearest-plain-overload",
    "upsample_nearest2d",
    "the default overload stays in float",
    "write `F.interpolate(x, size)`, which gives the vec overload",
    **without_a_rule(overload="default"),
    rewrite=_use_interpolate,
    example=lambda: (torch.ops.aten.upsample_nearest2d.default, torch.randn(1, 4, 8, 8), [16, 16]),
)


def _pool_and_then_slice(op: OpView) -> Replacement:
    picks = [slice(None, None, stride) for stride in op.each("stride")]
    return lambda input, **_: applied_to(op, input, stride=[1] * len(picks))[..., *picks]


AVG_POOL_PADDING_WITHOUT_OVERLAP = Entry(
    "avg-pool-padding-without-overlap",
    "avg_pool1d avg_pool2d",
    "with padding, and a stride as large as the kernel, the result is noise: about 0 dB",
    "pool with a stride of 1, and slice: `F.avg_pool2d(x, 3, 1, 1)[..., ::3, ::3]`",
    when=lambda op: any(op.each("padding")) and op["count_include_pad"] and op.each("stride") == op.each("kernel_size"),
    precisions=QUANTIZED,
    db=NOISE,
    rewrite=_pool_and_then_slice,
    example=lambda: (F.avg_pool2d, torch.randn(1, 4, 8, 8), 3, 3, 1),
)
AVG_POOL_PADDING_ONE_ROW = Entry(
    "avg-pool-padding-one-row",
    "avg_pool1d avg_pool2d",
    "with padding, a stride of 1 and a kernel of one row, as in 1-D, the result is noise: -3 dB",
    "pad first: `F.avg_pool1d(F.pad(x, (1, 1)), 3, 1)`",
    when=lambda op: (
        any(op.each("padding"))
        and op["count_include_pad"]
        and max(*op.each("stride"), *op.each("kernel_size")[:-1], 1) == 1
    ),
    precisions=FP16,
    may=True,
    db=NOISE,
    rewrite=_pad_first,
    example=lambda: (F.avg_pool1d, torch.randn(1, 4, 12), 3, 1, 1),
)
AVG_POOL3D_DIVISOR = Entry(
    "avg-pool3d-divisor",
    "avg_pool3d",
    "divisor_override is ignored",
    "scale the average yourself: `F.avg_pool3d(x, 2, 2) * (8 / divisor)`",
    when=lambda op: op["divisor_override"],
    rewrite=_pad_first,
    example=lambda: (nn.AvgPool3d(2, 2, divisor_override=3), torch.randn(1, 2, 6, 6, 6)),
)


def _multiply_by_a_matrix(op: OpView) -> Replacement:
    matrix = applied_to(op, torch.eye(op.shape()[-1])[:, None])[:, 0].t().contiguous()
    return lambda input, **_: F.linear(input, matrix)


INTERPOLATE_LINEAR = Entry(
    "interpolate-linear",
    "upsample_linear1d",
    "mode='linear' stays in float, and at fp16 it is wrong: 5 dB",
    "write `F.interpolate(x[:, :, None], (1, size), mode='bilinear')[:, :, 0]`",
    errors=(OutputMismatch, QuantizeError),
    says=IN_FLOAT,
    rewrite=_multiply_by_a_matrix,
    example=lambda: (nn.Upsample(scale_factor=2, mode="linear"), torch.randn(2, 3, 6)),
)
MAX_POOL_PADDING_EVEN_KERNEL = Entry(
    "max-pool-padding-even-kernel",
    "max_pool2d",
    "with padding, an even kernel and a stride of 2, negative maxima at the border are wrong: 13 dB",
    "pool with a stride of 1, and slice: `F.max_pool2d(x, 2, 1, 1)[..., ::2, ::2]`",
    when=lambda op: (
        any(op.each("padding"))
        and 2 in op.each("stride")
        and not all(size % 2 for size in op.each("kernel_size"))
        and op.range().low < 0
    ),
    precisions=FP16,
    may=True,
    rewrite=_pool_and_then_slice,
    example=lambda: (F.max_pool2d, torch.randn(1, 4, 8, 8), 2, 2, 1),
)


def _use_two_dims(op: OpView) -> Replacement:
    if op.name == "adaptive_max_pool1d":
        return _pool_window_by_window(op)
    if op.name == "upsample_nearest1d":
        sources = applied_to(op, torch.arange(float(op.shape()[-1]))[None, None]).long()[0, 0]
        return lambda input, **_: input.index_select(2, sources)
    kernel, stride, padding, dilation = (op.each(n)[0] for n in ("kernel_size", "stride", "padding", "dilation"))
    in_two_dims = (1, kernel), (1, stride), (0, padding), (1, dilation)
    return lambda input, ceil_mode, **_: F.max_pool2d(_as_one_row(input), *in_two_dims, ceil_mode).reshape(op.shape_out)


ONE_DIM_STAYS_FLOAT = Entry(
    "one-dim-stays-float",
    "adaptive_max_pool1d max_pool1d upsample_nearest1d",
    "the 1-D op stays in float",
    "use the 2-D op on `x[:, :, None]`",
    rewrite=_use_two_dims,
    example=lambda: (F.max_pool1d, torch.randn(1, 4, 12), 2, 2),
    **without_a_rule(),
)


def _repeat_the_edges(op: OpView, input: Tensor, pad: list[int], **_: Any) -> Tensor:
    for dim, before, after in zip(reversed(range(input.dim())), pad[::2], pad[1::2], strict=False):
        edges = [input.narrow(dim, 0, 1)] * before, [input.narrow(dim, input.shape[dim] - 1, 1)] * after
        input = torch.cat([*edges[0], input, *edges[1]], dim) if before or after else input
    return input


PAD_REPLICATE = Entry(
    "pad-replicate",
    "pad",
    "mode='replicate' in two or three dims, also as a convolution's padding_mode, makes a builder raise",
    "repeat the edges yourself, for each dim: `torch.cat([x[..., :1], x, x[..., -1:]], -1)`",
    when=lambda op: op["mode"] == "replicate" and len(op["pad"]) > 2,
    errors=(LoweringError,),
    says="has no attribute 'op'",
    rewrite=replace_with(_repeat_the_edges),
    example=lambda: (F.pad, torch.randn(1, 4, 8, 8), (1, 1, 1, 1), "replicate"),
)


def _wrap_around(op: OpView, input: Tensor, pad: list[int], **_: Any) -> Tensor:
    if min(pad) < 0:
        raise Unsupported("it also crops")
    for dim, before, after in zip(reversed(range(input.dim())), pad[::2], pad[1::2], strict=False):
        size = input.shape[dim]
        parts = input.narrow(dim, size - before, before), input, input.narrow(dim, 0, after)
        input = torch.cat([part for part in parts if part.shape[dim]], dim) if before or after else input
    return input


PAD_CIRCULAR = Entry(
    "pad-circular",
    "pad",
    "mode='circular' is taken apart into ops that are not delegated",
    "join the far edges yourself, for each dim: `torch.cat([x[..., -1:], x, x[..., :1]], -1)`",
    when=lambda op: op["mode"] == "circular" and op.varies(),
    errors=(NotDelegated,),
    says="empty",
    rewrite=replace_with(_wrap_around),
    example=lambda: (F.pad, torch.randn(1, 4, 8, 8), (1, 2, 1, 0), "circular"),
)


def _pads_right_and_below(pad: OpView) -> bool:
    left, right, _, below = pad["pad"][:4] if len(pad["pad"]) > 2 else (0, 0, 0, 0)
    constant = pad["mode"] in (None, "constant")
    return bool(constant and len(pad.shape()) < 5 and not left and right > 0 and below > 0)


def _join_the_right_border(op: OpView, input: Tensor, pad: list[int], **_: Any) -> Tensor:
    x = applied_to(op, input, pad=[0, 0, *pad[2:]])
    edge = x[..., :1]
    if edge.is_floating_point() and not op.is_quantized:
        edge = edge.clamp(-1, 1)  # 0 times an infinite value is NaN
    return torch.cat([x, *[edge * 0 + (op["value"] or 0)] * pad[1]], x.dim() - 1)


PAD_RIGHT_AND_BELOW = Entry(
    "pad-right-and-below",
    "pad constant_pad_nd",
    "padded right and below but not left, as by (0, 1, 0, 1), the right border is left unwritten",
    "add the right border with `torch.cat([x, x[..., :1] * 0], -1)`, after the other pads",
    when=_pads_right_and_below,
    may=True,
    rewrite=replace_with(_join_the_right_border),
    example=lambda: (F.pad, torch.randn(1, 4, 8, 8), (0, 1, 0, 1)),
)
PAD_WITHOUT_A_VALUE = Entry(
    "pad-without-a-value",
    "constant_pad_nd",
    "with the default value, the builder raises IndexError; with any, the quantizer leaves this op in float",
    "write `F.pad(x, pad, value=value)`",
    when=lambda op: len(op.node.args) < 3 or op.config.precision_at(op.node).activation_bits,
    errors=(LoweringError, QuantizeError),
    may=True,
    says=f"IndexError|{IN_FLOAT}",
    rewrite=replace_with(lambda op, input, pad, value=0, **_: F.pad(input, pad, value=value or None)),
    example=lambda: (torch.ops.aten.constant_pad_nd.default, torch.randn(1, 4, 8, 8), [2, 2]),
)
STFT_REAL_OUTPUT = Entry(
    "stft-real-output",
    "stft",
    "with return_complex=False the result is noise: -3 dB",
    "write `torch.view_as_real(torch.stft(x, n_fft, return_complex=True))`",
    when=lambda op: op["return_complex"] is False,
    precisions=FP16,
    no_rewrite="PyTorch has deprecated that form",
    db=NOISE,
    example=lambda: (torch.ops.aten.stft.default, torch.randn(1, 64), 16, 4, 16, None, False, True, False),
)
GRID_SAMPLER_2D = Entry(
    "grid-sampler-2d",
    "grid_sampler_2d",
    "torch.grid_sampler_2d stays in float",
    "write `F.grid_sample(x, grid)`",
    rewrite=replace_with(lambda op, **given: torch.grid_sampler(*given.values())),
    example=lambda: (torch.grid_sampler_2d, torch.randn(1, 4, 8, 8), torch.rand(1, 5, 6, 2) * 2 - 1, 0, 0, False),
    **without_a_rule(),
)
