"""Rewrites of casts, and of arithmetic on integers and booleans."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_qnn.faults.entry import EXACT_IN_FP16
from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, constant, rewrites
from pytest_qnn.faults.site import Site
from pytest_qnn.graph.kinds import Kind

_LARGEST_TABLE = 2**16
_SPARE_BITS = 3


@rewrites("cast-float-to-bool")
def nonzero(site: Site) -> Replacement:
    return lambda input, **_: input != 0


@rewrites("any-of-numbers")
def any_nonzero(site: Site) -> Replacement:
    return lambda input, **rest: again(site)(input=input != 0, **rest)


def _as_float(site: Site, name: str) -> Replacement:
    """An integer is looked up in a table that reaches the next power of two, and is clipped beyond that."""
    if site.dtype(name) == "bool":
        return lambda x: torch.where(x, 1.0, 0.0)
    if not site.config.precision_at(site.node).activation_bits:
        return lambda x: (x.int() + 0).float()
    low, high = site.range(name)
    last = 255 if site.dtype(name) == "uint8" else 2 ** int(max(-low, high, 1)).bit_length() - 1
    first = -last if low < 0 else 0
    if last - first >= _LARGEST_TABLE:
        raise Unsupported("its integers have more values than 16 bits hold")
    table = torch.arange(first, last + 1.0)
    return lambda x: table.index_select(0, (x.int().clamp(first, last) - first).flatten()).view(x.shape)


@rewrites("cast-integer-to-float", "cast-uint8-to-float", "mul-by-mask")
def in_float(site: Site) -> Replacement:
    if site.node in Kind.CAST:
        cast = _as_float(site, "input")
        return lambda input, **_: cast(input)
    casts = {name: _as_float(site, name) for name in ("input", "other") if site.is_discrete(name) and site.varies(name)}
    if site.name == "mul" and "bool" in (site.dtype("input"), site.dtype("other")) and len(site.before) == 2:
        mask, values = ("input", "other") if site.dtype("input") == "bool" else ("other", "input")
        return lambda **given: torch.where(given[mask], given[values], 0.0)
    return lambda **given: again(site)(**given | {name: cast(given[name]) for name, cast in casts.items()})


@rewrites("floor-divide-mixed-integers")
def in_one_type(site: Site) -> Replacement:
    return lambda input, other: (input // other.to(input.dtype)).long()


@rewrites("floor-divide-by-a-number", "floor-divide-large-integers", "integer-remainder")
def by_an_exact_quotient(site: Site) -> Replacement:
    """Long division takes no float. It reaches at least eight times the quotients that were seen."""
    divisor = constant(site, "other") if site.dtype("other") else torch.tensor([site["other"]])
    divisor = divisor.to(site.value().dtype)
    seen = site.range()
    if divisor.min() <= 0 or (seen.low < 0 and (site.name == "fmod" or site["rounding_mode"] == "trunc")):
        raise Unsupported("its divisor is not positive, or it rounds negative quotients towards 0")
    gives_the_rest = site.name in ("remainder", "fmod")
    if seen.magnitude <= EXACT_IN_FP16 and not gives_the_rest:
        return lambda input, **_: input // divisor
    bits = int(seen.magnitude // int(divisor.min())).bit_length() + _SPARE_BITS
    if int(divisor.max()) << bits >= 2**30:
        raise Unsupported("its integers come too near the end of int32")
    multiples = [divisor << bit for bit in range(bits + 1)]

    def divide(input: Tensor, **_: Any) -> Any:
        rest = torch.where(input < 0, input + multiples[bits], input)
        quotient = torch.where(input < 0, -(2**bits), 0).to(input.dtype)
        for bit in reversed(range(bits)):
            fits = rest >= multiples[bit]
            rest = torch.where(fits, rest - multiples[bit], rest)
            quotient = torch.where(fits, quotient + 2**bit, quotient)
        return rest if gives_the_rest else quotient

    return divide


@rewrites("integer-negation")
def subtracted(site: Site) -> Replacement:
    if site.dtype() == "bool":
        return lambda input: input.logical_not()
    return lambda input: (0 if site.name == "neg" else -1) - input


@rewrites("integer-product")
def without_multiplying(site: Site) -> Replacement:
    """An operand that has only ever held 0 and 1 is taken for a mask."""
    if isinstance(factor := site["other"], int) and factor > 0:
        return lambda input, **_: _by_doubling(input, factor)
    tensors = [name for name in ("other", "input") if site.dtype(name)]
    if not (masks := [name for name in tensors if site.range(name).low >= 0 and site.range(name).high <= 1]):
        raise Unsupported("neither operand is a mask or a positive number")
    values = "input" if masks[0] == "other" else "other"
    dtype = site.result().dtype
    return lambda **given: torch.where(given[masks[0]] != 0, given[values], 0).to(dtype)


def _by_doubling(x: Tensor, factor: int) -> Tensor:
    if factor == 1:
        return x
    rest = _by_doubling(x + x, factor // 2)
    return rest + x if factor % 2 else rest


@rewrites("integer-argmax")
def by_comparing(site: Site) -> Replacement:
    def position(input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
        x = input.flatten() if dim is None else input.transpose(dim, -1) if not site.is_last(dim) else input
        best = x.amax(-1, keepdim=True) if site.name == "argmax" else x.amin(-1, keepdim=True)
        found = torch.where(x == best, torch.arange(x.shape[-1]), x.shape[-1]).amin(-1, keepdim=True)
        return (found if dim is None or site.is_last(dim) else found.transpose(dim, -1)).reshape(site.shape_out)

    return position


@rewrites("integer-sum")
def in_int32(site: Site) -> Replacement:
    dims = site["dim"] or list(range(len(site.shape())))
    return lambda input, **_: (input.int() + 0).sum(dims, True, dtype=torch.int32).reshape(site.shape_out).long()


@rewrites("one-hot")
def by_equality(site: Site) -> Replacement:
    classes = torch.arange(site.shape_out[-1])
    return lambda input, **_: (input.unsqueeze(-1) == classes).long()
