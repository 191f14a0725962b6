"""Rewrites of ops that move, pick or join elements."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, rewrites
from pytest_qnn.faults.site import Site


@rewrites("cat-constant-after-convolution")
def with_computed_constants(site: Site) -> Replacement:
    fixed = [node not in site.scene.varying for node in site["tensors"]]

    def join(tensors: list[Tensor], dim: int) -> Tensor:
        zeros = tensors[fixed.index(False)].narrow(dim, 0, 1) * 0
        return torch.cat([zeros + x if is_fixed else x for x, is_fixed in zip(tensors, fixed, strict=True)], dim)

    return join


@rewrites("copy-broadcast")
def expanded(site: Site) -> Replacement:
    return lambda input, src, **_: input * 0 + src


@rewrites("index-inner-dim", "index-negative", "index-with-several")
def index_select(site: Site) -> Replacement:
    dims = [dim for dim, index in enumerate(site["indices"]) if index is not None]
    sites = [Site(site.scene, site["indices"][dim]) for dim in dims]
    if dims[-1] - dims[0] >= len(dims) or any(each.dtype() in ("bool", "uint8") for each in sites):
        raise Unsupported("it has a mask as an index, or a slice between two indices")
    sizes = [site.shape()[dim] for dim in dims]
    wraps = [site.range_of(each.node).low < 0 for each in sites]

    def flat(indices: list[Tensor]) -> Any:
        wrapped = [
            torch.where(index < 0, index + size, index) if wrap else index
            for index, size, wrap in zip(indices, sizes, wraps, strict=True)
        ]
        total = wrapped[0]
        for index, size in zip(wrapped[1:], sizes[1:], strict=True):
            total = total * size + index
        return total.flatten()

    varies = any(each.node in site.scene.varying for each in sites)
    known = None if varies else flat([each.result() for each in sites]).clone()
    if known is not None and torch.equal(known, torch.arange(math.prod(sizes))):
        return lambda input, **_: input.reshape(site.shape_out)

    def pick(input: Tensor, indices: list[Any]) -> Tensor:
        index = flat([indices[dim] for dim in dims]) if known is None else known
        x = input.flatten(dims[0], dims[-1])
        picked = x.int().index_select(dims[0], index) != 0 if x.dtype == torch.bool else x.index_select(dims[0], index)
        return picked.reshape(site.shape_out)

    return pick


@rewrites("join-clips-wider-operand")
def cat(site: Site) -> Replacement:
    if site.name == "stack":
        return lambda tensors, dim: torch.cat([x.unsqueeze(dim) for x in tensors], dim)
    if site.name == "select_scatter":
        at = site["index"] % site.shape()[site["dim"]]
        return lambda input, src, dim, **_: spliced(input, src.unsqueeze(dim), dim, at, at + 1)
    if site["step"] != 1:
        raise Unsupported("it has a step")
    return lambda input, src, dim, start, end, **_: spliced(input, src, dim, start, end)


@rewrites("repeat-interleave")
def by_index(site: Site) -> Replacement:
    index = torch.arange(site.shape()[site["dim"]]).repeat_interleave(site["repeats"])
    return lambda input, dim, **_: input.index_select(dim, index)


@rewrites("repeat-new-dims")
def with_the_dims_added(site: Site) -> Replacement:
    return lambda input, repeats: input.view(*[1] * (len(repeats) - input.dim()), *input.shape).repeat(repeats)


@rewrites("scatter-value-into-input")
def negated(site: Site) -> Replacement:
    return lambda input, dim, index, value: -(-input).scatter(dim, index, -value)


@rewrites("sort-indices")
def through_int32(site: Site) -> Replacement:
    def ranked(**given: Any) -> Any:
        values, indices = again(site)(**given)
        return values, (indices.int() + 0).long() + 0  # or a pass would merge the casts

    return ranked


def spliced(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None) -> Tensor:
    start, end, _ = slice(start, end).indices(size := x.shape[dim])
    parts = [x.narrow(dim, 0, start)] if start else []
    return torch.cat([*parts, source, *([x.narrow(dim, end, size - end)] if end < size else [])], dim)


@rewrites("pixel-unshuffle-rank-5")
def with_one_batch_dim(site: Site) -> Replacement:
    return lambda input, **rest: again(site)(input=input.flatten(0, 1), **rest).reshape(site.shape_out)


@rewrites("roll-negative-dim")
def from_the_front(site: Site) -> Replacement:
    return again(site, dims=[dim % len(site.shape()) for dim in site["dims"]])


@rewrites("where-rank-5")
def with_the_batch_merged(site: Site) -> Replacement:
    def merged(x: Any) -> Any:
        if not (isinstance(x, Tensor) and x.dim()):
            return x
        x = x.reshape(*[1] * (5 - x.dim()), *x.shape)
        repeats = [whole // own for whole, own in zip(site.shape_out[:2], x.shape, strict=False)]
        return x.flatten(2, 3).repeat(*repeats, 1, 1).reshape(-1, *x.shape[2:]) if max(repeats) > 1 else x.flatten(0, 1)

    if site.name == "masked_fill":
        return lambda input, mask, value: merged(input).masked_fill(merged(mask), value).reshape(site.shape_out)
    return lambda **given: torch.where(*map(merged, given.values())).reshape(site.shape_out)


@rewrites("narrow-negative-dim")
def with_the_dim_from_the_front(site: Site) -> Replacement:
    return again(site, dim=site["dim"] % len(site.shape()))


@rewrites("mask-beside-convolution")
def with_a_mask_of_full_rank(site: Site) -> Replacement:
    rank = len(site.shape_out)

    def lifted(x: Any) -> Any:
        return x.reshape(*[1] * (rank - x.dim()), *x.shape) if isinstance(x, Tensor) and x.dim() else x

    if site.name == "triu":
        kept = lifted(torch.ones(site.shape()[-2:]).triu(site["diagonal"]).bool())
        return lambda input, **_: torch.where(kept, input, 0.0)
    return lambda **given: site.node.target(*map(lifted, given.values()))  # type: ignore[operator]


@rewrites("tile-function")
def repeat(site: Site) -> Replacement:
    return lambda input, dims: input.repeat(*[1] * (input.dim() - len(dims)), *dims)


@rewrites("movedim-function")
def permute(site: Site) -> Replacement:
    # Dim n of the stand-in has the size n, so its shape afterwards is the order of the dims.
    order = torch.empty(*range(len(site.shape())), device="meta").movedim(site["source"], site["destination"]).shape
    return lambda input, **_: input.permute(order)


@rewrites("linalg-diagonal")
def diagonal(site: Site) -> Replacement:
    return lambda A, offset, dim1, dim2: A.diagonal(offset, dim1, dim2)


@rewrites("result-without-dims")
def through_one_dim(site: Site) -> Replacement:
    if site.name == "copy":
        return lambda input, src, **_: src.to(input.dtype)
    return lambda input, dim, index: input.narrow(0, index % len(input), 1).view(())
