"""Rewrites that span many ops. They are made in this order, and before those of single ops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from pytest_qnn.faults.entry import HIGHEST_RANK
from pytest_qnn.faults.rewrites import Unsupported, rewrites_the_graph
from pytest_qnn.faults.site import Scene, Site
from pytest_qnn.graph import constants, queries
from pytest_qnn.graph.capture import Captured, recapture
from pytest_qnn.graph.copies import copy_graph
from pytest_qnn.graph.kinds import Kind


@rewrites_the_graph("computed-constant", "arange-fractional-step", "stft-computed-window", "weight-computed")
def with_the_constants_stored(scene: Scene, _: list[Site]) -> Captured:
    return recapture(scene.captured, constants.folded(scene.captured))


@rewrites_the_graph("slice-assignment")
def without_writes_in_place(scene: Scene, _: list[Site]) -> Captured:
    return recapture(scene.captured, copy_graph(scene.captured.graph), functional=True)


@rewrites_the_graph("rms-norm-many-rows")
def with_the_rows_merged(scene: Scene, sites: list[Site]) -> Captured:
    def normalize(x: Tensor, dims: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
        return F.rms_norm(x.reshape(-1, *dims), dims, weight, eps).view(x.shape)

    graph = copy_graph(scene.captured.graph)
    nodes = {node.name: node for node in graph.graph.nodes}
    for site in sites:
        node = nodes[site.node.name]
        if site.name != "rms_norm":
            x, weight, eps = _spelled_out_norm(site)
            node.args = nodes[x.name], [site.shape_out[-1]], nodes[weight.name], eps
        queries.replace(node, normalize, "rms-norm-many-rows")
    return recapture(scene.captured, graph)


def _spelled_out_norm(site: Site) -> tuple[Node, Node, float]:
    """The input, the weight and the eps of `weight * (x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt())`."""
    parts = queries.rms_norm_parts(site.node)
    square, mean, add, _, scaled = (Site(site.scene, part) for part in parts if not queries.is_reshape(part))
    (weight,) = set(site.node.all_input_nodes) - set(parts)
    x = square["input"]
    is_of_x = queries.before_reshapes(x) in map(queries.before_reshapes, scaled.node.all_input_nodes)
    keeps_shapes = mean.shape_out == (*site.shape_out[:-1], 1) and square.shape() == scaled.shape_out == site.shape_out
    has_an_eps = isinstance(add["other"], float | int) and add["alpha"] == 1
    if not (square["exponent"] == 2 and is_of_x and keeps_shapes and has_an_eps):
        raise Unsupported("its ops only resemble an RMS norm")
    return x, weight, add["other"]


@rewrites_the_graph("rank-above-5")
def in_fewer_dims(scene: Scene, _: list[Site]) -> Captured:
    """A tensor of too many dims is held with the same order of elements in any other shape, until it has few again."""
    graph = copy_graph(scene.captured.graph)
    for old, node in zip(scene.captured.graph.graph.nodes, graph.graph.nodes, strict=True):
        site = Site(scene, old)
        if site.highest_rank <= HIGHEST_RANK:
            continue
        if old.op != "call_function" or scene.captured.dims or queries.writes_to(old):
            raise Unsupported("such a tensor is an input, an output or a weight, is written to, or has a dynamic size")
        queries.replace(node, _in_any_shape(site) if queries.is_op(old) else lambda *_, **__: None, "rank-above-5")
    return recapture(scene.captured, graph)


def _in_any_shape(site: Site) -> Callable[..., Tensor]:
    node = site.node
    shape = site.shape()
    compute: Callable[..., Tensor]
    if queries.is_reshape(node) or site.name == "alias":
        compute = lambda x, *_, **__: x  # noqa: E731
    elif node in Kind.TRANSPOSE:
        # Dim n of the stand-in has the size n, so its shape afterwards is the order of the dims.
        order = node.target(torch.empty(*range(len(shape)), device="meta"), *node.args[1:]).shape  # type: ignore[operator]
        compute = lambda x, *_: _permuted(x, shape, order)  # noqa: E731
    elif site.name in ("select", "slice", "narrow"):
        dim = site["dim"] % len(shape)
        around = (math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))
        compute = lambda x, *_: node.target(x.reshape(around), 1, *node.args[2:])  # type: ignore[operator]  # noqa: E731
    elif site.name == "expand" or site.is_pointwise:
        compute = _broadcasting(site)
    else:
        raise Unsupported(f"{site.name} works on such a tensor")
    if len(site.shape_out) > HIGHEST_RANK:
        return compute
    return lambda *args, **kwargs: compute(*args, **kwargs).reshape(site.shape_out)


def _permuted(x: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """Each step brings one run of dims to its place, and takes four dims."""
    now = [dim for dim in range(len(shape)) if shape[dim] > 1]
    wanted = [dim for dim in order if shape[dim] > 1]
    for place in range(len(now)):
        if (start := now.index(wanted[place])) > place:
            pairs = zip(now[start:], wanted[place:], strict=False)
            end = start + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            done, passed, run, rest = now[:place], now[place:start], now[start:end], now[end:]
            x = x.reshape([math.prod(shape[dim] for dim in dims) for dims in (done, passed, run, rest)]).transpose(1, 2)
            now = done + run + passed + rest
    return x


def _broadcasting(site: Site) -> Callable[..., Tensor]:
    """Neighbouring dims merge if each operand is broadcast along both or along neither."""
    out = site.shape_out
    shapes = {each.node: (*[1] * (len(out) - len(each.shape_out)), *each.shape_out) for each in site.before}
    dims = [dim for dim, size in enumerate(out) if size > 1]
    runs = [list(run) for _, run in itertools.groupby(dims, lambda dim: [each[dim] > 1 for each in shapes.values()])]
    if len(runs) > HIGHEST_RANK:
        raise Unsupported(f"{site.name} broadcasts along too many dims")

    def merged(shape: Sequence[int]) -> list[int]:
        return [math.prod(shape[dim] for dim in run) for run in runs]

    def compute(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip([*site.node.args, *site.node.kwargs.values()], [*args, *kwargs.values()], strict=True))
        lower = {node: given[node].reshape(merged(shapes[node])) for node in site.node.all_input_nodes}
        if site.name == "expand":
            return lower[site["input"]].expand(merged(out))
        args, kwargs = map_arg((site.node.args, site.node.kwargs), lower.__getitem__)
        return site.node.target(*args, **kwargs)  # type: ignore[operator]

    return compute
