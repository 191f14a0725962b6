"""Rewrites of elementwise ops, casts, constants and reductions."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, rewrites
from pytest_qnn.faults.site import Site
from pytest_qnn.graph import queries
from pytest_qnn.graph.kinds import short_name

_WIDE_ENOUGH = 5
_INDEXING = "embedding gather index index_add index_copy index_put index_select one_hot scatter scatter_add take"
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")
_ARGUMENT_OF_THE_LOG = {
    "log1p": lambda x: x + 1,
    "acosh": lambda x: x + (x * x - 1).sqrt(),
    "asinh": lambda x: x + (x * x + 1).sqrt(),
}
_PRODUCTS: dict[str, Replacement] = {
    "addbmm": lambda batch1, batch2: torch.bmm(batch1, batch2).sum(0),
    "addcdiv": lambda tensor1, tensor2: tensor1 / tensor2,
    "addcmul": lambda tensor1, tensor2: tensor1 * tensor2,
    "addmv": lambda mat, vec: (mat * vec).sum(-1, keepdim=True).squeeze(-1),
    "addr": lambda vec1, vec2: vec1[:, None] * vec2,
    "baddbmm": lambda batch1, batch2: torch.bmm(batch1, batch2),
}


@rewrites("compound-arithmetic")
def product_and_sum(site: Site) -> Replacement:
    def times(factor: float, x: Tensor) -> Tensor:
        return x if factor == 1 else x * factor

    def total(input: Tensor, beta: float = 1, alpha: float = 1, value: float = 1, **operands: Tensor) -> Tensor:
        product = times(alpha * value, _PRODUCTS[site.name](**operands))
        return times(beta, input) + product if beta else product  # with a beta of 0, the input may hold anything

    return (lambda input, end, weight: input + (end - input) * weight) if site.name == "lerp" else total


@rewrites("cumsum-inner-dim")
def along_the_last_dim(site: Site) -> Replacement:
    def cumsum(input: Tensor, dim: int, **_: Any) -> Tensor:
        turned = input.transpose(dim, -1)
        return turned.flatten(0, -2).cumsum(-1).view(turned.shape).transpose(dim, -1)

    return cumsum


@rewrites("log-of-small-values")
def beside_a_small_value(site: Site) -> Replacement:
    """One more element widens the result's range, and changes no other."""
    argument = _ARGUMENT_OF_THE_LOG.get(site.name, lambda x: x)
    base = {"log2": 2, "log10": 10}.get(site.name)
    small = torch.tensor([site.range_out.high * math.log(base or math.e) - _WIDE_ENOUGH]).exp()

    def log(input: Tensor) -> Any:
        natural = torch.cat([argument(input).flatten(), small]).log()[:-1].view(input.shape)
        return natural / math.log(base) if base else natural

    return log


@rewrites("max-dim-of-two")
def values_and_indices_apart(site: Site) -> Replacement:
    values, indices = (torch.amax, torch.argmax) if site.name == "max" else (torch.amin, torch.argmin)
    return lambda input, dim, keepdim: (values(input, dim, keepdim), indices(input, dim, keepdim))


@rewrites("pow-broadcast-base")
def with_the_base_expanded(site: Site) -> Replacement:
    return lambda input, exponent: input.expand(site.shape_out).pow(exponent)


@rewrites("pow-scalar-base")
def exponential(site: Site) -> Replacement:
    if site["input"] <= 0:
        raise Unsupported("its base is not positive")
    return lambda input, exponent: (exponent * math.log(input)).exp()


@rewrites("relu6-function")
def hardtanh(site: Site) -> Replacement:
    return lambda input: F.hardtanh(input, 0.0, 6.0)


@rewrites("sum-of-a-product")
def keeping_its_dims(site: Site) -> Replacement:
    return lambda input, dim, **_: input.sum(dim, keepdim=True).squeeze(tuple(dim))


@rewrites("sum-of-everything")
def over_each_dim(site: Site) -> Replacement:
    return lambda input, **_: input.sum(list(range(input.dim())), keepdim=True).view(())


@rewrites("t-function")
def transpose(site: Site) -> Replacement:
    return lambda input: input.transpose(0, -1)


@rewrites("cond")
def both_branches(site: Site) -> Replacement:
    for branch in map(site.scene.value_of, site.node.args[1:3]):  # type: ignore[arg-type]
        for node in branch.graph.nodes:
            name = short_name(node.target)
            if name in _INDEXING.split() or (name in _DIVISIONS and not queries.yields_float(node)):
                raise Unsupported(f"a branch has {name}, which can fail on the inputs that the condition keeps from it")

    def choose(condition: Tensor, one: Any, other: Any, operands: Any) -> Any:
        return [torch.where(condition, *pair) for pair in zip(one(*operands), other(*operands), strict=True)]

    return choose


@rewrites("asinh-negative")
def by_symmetry(site: Site) -> Replacement:
    return lambda input: torch.where(input < 0, -(positive := input.abs().asinh()), positive)


@rewrites("keepdim-without-dim")
def flattened(site: Site) -> Replacement:
    dim = [0] if site.name == "linalg_vector_norm" else 0
    return lambda input, **rest: again(site, dim=dim)(input=input.flatten(), **rest).view(site.shape_out)


@rewrites("max-of-a-vector")
def keeping_the_dim(site: Site) -> Replacement:
    unfused = values_and_indices_apart(site)
    return lambda input, **_: tuple(each.view(()) for each in unfused(input, 0, True))


@rewrites("rsub-alpha")
def subtracted(site: Site) -> Replacement:
    return lambda input, other, alpha: other - input * alpha
