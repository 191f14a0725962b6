"""Rewrites of pooling, padding and resizing."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, rewrites
from pytest_qnn.faults.site import Site


def _on(site: Site, x: Tensor, **changes: Any) -> Any:
    """The op's own result for another input."""
    return again(site, **changes)(**site.arguments | {"input": x})


@rewrites("adaptive-max-pool-uneven")
def window_by_window(site: Site) -> Replacement:
    if site.uses_result(1):
        raise Unsupported("its indices are used")

    def pool(x: Tensor, dim: int) -> Tensor:
        old = site.shape()[dim]
        new = site.shape_out[dim]
        bounds = [(i * old // new, -(-(i + 1) * old // new)) for i in range(new)]
        return torch.cat([x.narrow(dim, start, end - start).amax(dim, keepdim=True) for start, end in bounds], dim)

    return lambda input, **_: (pool(pool(input, -1), -2), None)


@rewrites("avg-pool-ceil-mode", "avg-pool-padding-one-row", "avg-pool3d-divisor", "avg-pool3d-padding")
def padded_first(site: Site) -> Replacement:
    kernel, stride, padding = map(site.each, ("kernel_size", "stride", "padding"))
    sizes = zip(site.shape()[-len(kernel) :], site.shape_out[-len(kernel) :], kernel, stride, padding, strict=True)
    pad = [side for old, new, k, s, p in reversed([*sizes]) for side in (p, max(0, (new - 1) * s + k - old - p))]

    def pool(x: Tensor) -> Any:
        return getattr(F, site.name)(F.pad(x, pad) if any(pad) else x, kernel, stride)

    # PyTorch divides a window at the edge by another count than the whole kernel's.
    ones = torch.ones(1, 1, *site.shape()[-len(kernel) :])
    factors = (_on(site, ones) / pool(ones))[0]
    if torch.allclose(factors, torch.ones(())):
        return lambda input, **_: pool(input)
    return lambda input, **_: pool(input) * factors


@rewrites("bicubic-16-bits", "bilinear-fractional-scale")
def by_two_matrices(site: Site) -> Replacement:
    """Both modes are linear and separable, so the op's answers to single rows and columns are its matrices."""
    height, width = site.shape()[-2:]
    rows = _on(site, torch.eye(height)[:, None, :, None].expand(-1, -1, -1, width))[:, 0, :, 0].t().contiguous()
    columns = _on(site, torch.eye(width)[:, None, None, :].expand(-1, -1, height, -1))[:, 0, 0, :].t().contiguous()
    return lambda input, **_: F.linear(F.linear(input, columns).transpose(-1, -2), rows).transpose(-1, -2)


@rewrites("max-pool3d-fp16")
def planes_and_then_depth(site: Site) -> Replacement:
    if site.name != "max_pool3d":
        raise Unsupported("it is adaptive")
    (kernel, *kernels), (stride, *strides), (pad, *pads) = map(site.each, ("kernel_size", "stride", "padding"))
    if site["ceil_mode"] or max(site.each("dilation")) > 1 or len(site.shape()) != 5:
        raise Unsupported("it has ceil_mode, a dilation or no batch")
    (batch, channels, depth, *_) = site.shape()
    (*_, height, width) = site.shape_out

    def pool(input: Tensor, **_: Any) -> Tensor:
        planes = F.max_pool2d(input.flatten(1, 2), kernels, strides, pads).reshape(
            batch, channels, depth, height * width
        )
        return F.max_pool2d(planes, (kernel, 1), (stride, 1), (pad, 0)).reshape(site.shape_out)

    return pool


@rewrites("nearest-uneven")
def by_index(site: Site) -> Replacement:
    height, width = site.shape()[-2:]
    sources = _on(site, torch.arange(float(height * width)).view(1, 1, height, width)).long()[0, 0]
    rows = sources[:, 0] // width
    columns = sources[0] % width
    return lambda input, **_: input.index_select(2, rows).index_select(3, columns)


@rewrites("pad-negative")
def cropped_first(site: Site) -> Replacement:
    def crop(x: Tensor, dim: int) -> Tensor:
        start, end = (max(0, -side) for side in site["pad"][2 * dim : 2 * dim + 2])
        return x.narrow(-1 - dim, start, x.shape[-1 - dim] - start - end) if start or end else x

    rest = [max(0, side) for side in site["pad"]]

    def pad(input: Tensor, **_: Any) -> Any:
        cropped = functools.reduce(crop, range(len(rest) // 2), input)
        return _on(site, cropped, pad=rest) if any(rest) else cropped

    return pad


@rewrites("pad-value-outside-range")
def zeros_plus_a_border(site: Site) -> Replacement:
    border = _on(site, torch.zeros(site.shape()[-(len(site["pad"]) // 2) :]))
    return lambda input, pad, **_: F.pad(input, pad) + border


@rewrites("pool-without-stride")
def with_a_stride(site: Site) -> Replacement:
    return again(site, stride=site.each("kernel_size"))


@rewrites("upsample-bilinear-plain-overload", "upsample-nearest-plain-overload")
def interpolate(site: Site) -> Replacement:
    mode = {"mode": "bilinear", "align_corners": site["align_corners"]} if "bilinear" in site.name else {}
    return lambda input, output_size, **_: F.interpolate(input, output_size, **mode)


@rewrites("interpolate-linear")
def by_a_matrix(site: Site) -> Replacement:
    matrix = _on(site, torch.eye(site.shape()[-1])[:, None])[:, 0].t().contiguous()
    return lambda input, **_: F.linear(input, matrix)


@rewrites("avg-pool-padding-without-overlap", "max-pool-padding-even-kernel")
def without_a_stride(site: Site) -> Replacement:
    picks = [slice(None, None, stride) for stride in site.each("stride")]
    return lambda input, **_: _on(site, input, stride=[1] * len(picks))[..., *picks]


@rewrites("pad-right-and-below")
def with_the_right_border_joined(site: Site) -> Replacement:
    def pad(input: Tensor, pad: list[int], **_: Any) -> Tensor:
        x = _on(site, input, pad=[0, 0, *pad[2:]])
        edge = x[..., :1]
        if edge.is_floating_point() and not site.is_quantized:
            edge = edge.clamp(-1, 1)  # 0 times an infinite value is NaN
        return torch.cat([x, *[edge * 0 + (site["value"] or 0)] * pad[1]], x.dim() - 1)

    return pad


@rewrites("one-dim-stays-float")
def in_two_dims(site: Site) -> Replacement:
    if site.name == "upsample_nearest1d":
        sources = _on(site, torch.arange(float(site.shape()[-1]))[None, None]).long()[0, 0]
        return lambda input, **_: input.index_select(2, sources)
    kernel, stride, padding, dilation = (site.each(n)[0] for n in ("kernel_size", "stride", "padding", "dilation"))
    return lambda input, ceil_mode, **_: F.max_pool2d(
        input.reshape(-1, input.shape[-2], 1, input.shape[-1]),
        (1, kernel),
        (1, stride),
        (0, padding),
        (1, dilation),
        ceil_mode,
    ).reshape(site.shape_out)


@rewrites("pad-replicate")
def with_the_edges_repeated(site: Site) -> Replacement:
    def pad(input: Tensor, pad: list[int], **_: Any) -> Tensor:
        for dim, before, after in zip(reversed(range(input.dim())), pad[::2], pad[1::2], strict=False):
            edges = [input.narrow(dim, 0, 1)] * before, [input.narrow(dim, input.shape[dim] - 1, 1)] * after
            input = torch.cat([*edges[0], input, *edges[1]], dim) if before or after else input
        return input

    return pad


@rewrites("pad-without-a-value")
def as_the_function(site: Site) -> Replacement:
    return lambda input, pad, value=0, **_: F.pad(input, pad, value=value or None)


@rewrites("padding-without-a-batch")
def with_a_batch(site: Site) -> Replacement:
    if site.name.endswith("_with_indices"):
        raise Unsupported("it returns indices")
    return lambda input, **_: _on(site, input.unsqueeze(0)).squeeze(0)


@rewrites("grid-sampler-2d")
def grid_sampler(site: Site) -> Replacement:
    return lambda **given: torch.grid_sampler(*given.values())


@rewrites("adaptive-avg-pool1d-layer")
def as_one_row(site: Site) -> Replacement:
    def pool(input: Tensor, output_size: list[int]) -> Tensor:
        row = input.reshape(-1, input.shape[-2], 1, input.shape[-1])
        return F.adaptive_avg_pool2d(row, (1, output_size[0])).reshape(site.shape_out)

    return pool
