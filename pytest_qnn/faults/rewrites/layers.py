"""Rewrites of weighted layers, normalization, activations and attention."""

from __future__ import annotations

import functools
import itertools
import operator
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, constant, rewrites
from pytest_qnn.faults.site import Site


def _per_channel(site: Site, values: Tensor) -> Tensor:
    return values.view(-1, *[1] * (len(site.shape_out) - 2))


def _total(terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


@rewrites("addmm-alpha-beta")
def scaled_first(site: Site) -> Replacement:
    return lambda input, mat1, mat2, beta, alpha: torch.addmm(input * beta, mat1 * alpha, mat2)


@rewrites("batch-norm-16-bits", "batch-norm-8-bits", "batch-norm-eps", "batch-norm-no-bias", "batch-norm-shared-bias")
@rewrites("instance-norm-running-statistics")
def scale_and_shift(site: Site) -> Replacement:
    weight, bias, mean, variance = (constant(site, name) for name in ("weight", "bias", "running_mean", "running_var"))
    scale = (variance + site["eps"]).rsqrt() * (1 if weight is None else weight)
    scale, shift = _per_channel(site, scale), _per_channel(site, (0 if bias is None else bias) - mean * scale)
    return lambda input, **_: input * scale + shift


@rewrites("batch-norm-batch-statistics")
def with_the_batchs_statistics(site: Site) -> Replacement:
    """A group norm over the whole batch. Spelled out, the squares would overflow fp16."""
    batch, channels, *_ = site.shape()
    weight, bias = constant(site, "weight"), constant(site, "bias")
    weight = torch.ones(channels) if weight is None else weight
    bias = torch.zeros(channels) if bias is None else bias

    def normalize(input: Tensor, eps: float, **_: Any) -> Any:
        x = input.reshape(1, batch, channels, -1).transpose(1, 2)
        return F.group_norm(x, channels, weight, bias, eps).transpose(1, 2).reshape(input.shape)

    return normalize


@rewrites("block-weights-large-kernel", "conv-wide-dilation")
def sum_of_pointwise_convolutions(site: Site) -> Replacement:
    if isinstance(site["padding"], str):
        raise Unsupported("its padding is a word")
    weight = constant(site, "weight")
    bias = constant(site, "bias")

    def window(axis: int, tensor: int) -> tuple[slice, tuple[int, int]] | None:
        """The part of the input that one tap of the kernel meets, and the zeros around its result."""
        stride = site.each("stride")[axis]
        size = site.shape_out[2 + axis]
        first = tensor * site.each("dilation")[axis] - site.each("padding")[axis]
        met = [out for out in range(size) if 0 <= first + out * stride < site.shape()[2 + axis]]
        if not met:
            return None
        return slice(first + met[0] * stride, first + met[-1] * stride + 1, stride), (met[0], size - 1 - met[-1])

    tensors = [
        (rows, columns, weight[..., i : i + 1, j : j + 1].clone())
        for i, j in itertools.product(*map(range, weight.shape[2:]))
        if (rows := window(0, i)) and (columns := window(1, j))
    ]
    shift = None if bias is None else _per_channel(site, bias)

    def convolve(input: Tensor, groups: int, **_: Any) -> Any:
        parts = ((F.conv2d(input[..., r[0], c[0]], w, groups=groups), [*c[1], *r[1]]) for r, c, w in tensors)
        total = _total(F.pad(part, pad) if any(pad) else part for part, pad in parts)
        return total if shift is None else total + shift

    return convolve


@rewrites("block-weights-wide-linear", "block-weights-large-linear")
def as_a_convolution(site: Site) -> Replacement:
    weight = constant(site, "weight")[..., None, None].clone()
    bias = constant(site, "bias")

    def convolve(input: Tensor, **_: Any) -> Tensor:
        image = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
        return F.conv2d(image, weight, bias).permute(0, 2, 3, 1).reshape(site.shape_out)

    return convolve


@rewrites("conv-same-padding-even-kernel", "conv1d-padding-word", "conv3d-padding-word")
def padded_first(site: Site) -> Replacement:
    totals = [d * (k - 1) for d, k in zip(site.each("dilation"), site.shape("weight")[2:], strict=True)]
    pad = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    convolve = getattr(F, site.name)
    if site["padding"] == "valid" or not any(total % 2 for total in totals):
        numbers = [total // 2 * (site["padding"] == "same") for total in totals]
        return lambda padding, **rest: convolve(padding=numbers, **rest)
    return lambda input, padding, **rest: convolve(F.pad(input, pad), **rest)


@rewrites("conv-transpose-groups", "conv-transpose-depthwise", "conv-transpose-output-padding")
def without_groups(site: Site) -> Replacement:
    groups = constant(site, "weight").chunk(site["groups"])
    count = len(groups)
    width = groups[0].shape[1]
    dense = torch.cat([F.pad(part, (0, 0, 0, 0, i * width, (count - 1 - i) * width)) for i, part in enumerate(groups)])
    return again(site, weight=dense, groups=1)


@rewrites("conv3d-few-bits")
def depth_as_channels(site: Site) -> Replacement:
    if site["groups"] != 1 or isinstance(site["padding"], str) or len(site.shape()) != 5:
        raise Unsupported("it has groups, no batch, or a word as its padding")
    weight = constant(site, "weight")
    (batch, _, _, *plane) = site.shape()
    depth = site.shape_out[2]
    (stride, *strides), (pad, *pads), (gap, *gaps) = map(site.each, ("stride", "padding", "dilation"))
    flat = weight.transpose(1, 2).flatten(1, 2).clone()

    def convolve(input: Tensor, bias: Tensor | None, **_: Any) -> Any:
        x = (F.pad(input, (0, 0, 0, 0, pad, pad)) if pad else input).transpose(1, 2)
        tensors = [x[:, k * gap : k * gap + (depth - 1) * stride + 1 : stride] for k in range(weight.shape[2])]
        stacked = torch.cat([tensor.reshape(batch * depth, -1, *plane) for tensor in tensors], 1)
        return F.conv2d(stacked, flat, bias, strides, pads, gaps).unflatten(0, (batch, depth)).transpose(1, 2)

    return convolve


@rewrites("group-norm-3d-input", "group-norm-rank-5")
def in_four_dims(site: Site) -> Replacement:
    return lambda input, **rest: again(site)(input=input.reshape(*input.shape[:2], -1, 1), **rest).view(input.shape)


@rewrites("hadamard-8-bits")
def with_the_rows_reversed(site: Site) -> Replacement:
    weight = constant(site, "weight").flip(0)
    bias = constant(site, "bias")
    bias = None if bias is None else bias.flip(0)
    return lambda input, **_: F.linear(input, weight, bias).flip(-1)


@rewrites("layer-norm-no-weight")
def with_a_weight(site: Site) -> Replacement:
    return again(site, weight=torch.ones(site["normalized_shape"]), bias=torch.zeros(site["normalized_shape"]))


@rewrites("linear-computed-weight", "linear-used-twice")
def with_its_own_weight(site: Site) -> Replacement:
    if not (site.varies("weight") or site.varies("bias")):
        return again(site, weight=constant(site, "weight"), bias=constant(site, "bias"))
    if site["bias"] is None:
        return lambda input, weight, **_: input @ weight.transpose(0, 1)
    return lambda input, weight, bias: input @ weight.transpose(0, 1) + bias


@rewrites("prelu-per-channel")
def two_relus(site: Site) -> Replacement:
    slopes = _per_channel(site, constant(site, "weight"))
    return lambda input, **_: input.relu() - slopes * (-input).relu()


@rewrites("tanh-after-linear")
def kept_apart(site: Site) -> Replacement:
    return lambda input: -(-input).tanh()


@rewrites("einsum-without-a-batch")
def as_a_matmul(site: Site) -> Replacement:
    if not (found := re.fullmatch(r"(\w\w),(\w\w)->(\w)(\w)", site["equation"].replace(" ", ""))):
        raise Unsupported("it is no product of two matrices")
    first, second, row, column = found.groups()
    inner = {*first, *second} - {row, column}
    if len(inner) != 1 or sorted(first + second) != sorted([row, column, *inner, *inner]) or first[0] == first[1]:
        raise Unsupported("it is no product of two matrices")

    def multiply(tensors: list[Tensor], **_: Any) -> Tensor:
        (left, a), (right, b) = sorted(zip((first, second), tensors, strict=True), key=lambda each: row not in each[0])
        return (a if left[0] == row else a.transpose(0, 1)) @ (b if right[1] == column else b.transpose(0, 1))

    return multiply


@rewrites("instance-norm-eps")
def one_group_for_each_channel(site: Site) -> Replacement:
    batch, channels, *_ = site.shape()
    return lambda input, weight, bias, eps, **_: F.group_norm(
        input.reshape(batch, channels, -1, input.shape[-1]), channels, weight, bias, eps
    ).reshape(site.shape_out)


@rewrites("linear-rank-5")
def on_a_matrix(site: Site) -> Replacement:
    """Without an op between, HTP would merge the linear with the reshape after it."""
    negated: Any = [None if x is None else -x for x in (constant(site, "weight"), constant(site, "bias"))]
    return lambda input, **_: (-F.linear(input.flatten(0, -2), *negated)).view(site.shape_out)


@rewrites("tanh-of-small-values")
def by_its_series(site: Site) -> Replacement:
    """It is exact up to 0.1, which is a hundred times the operand's calibrated range."""
    if site.range().magnitude >= 0.001:
        raise Unsupported("its calibrated range is too wide for the series")
    return lambda input: (x := input.clamp(-0.1, 0.1)) * (1 - x * x / 3)
