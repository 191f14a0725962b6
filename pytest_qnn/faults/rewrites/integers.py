"""Rewrites of casts, and of arithmetic on integers and booleans."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pytest_qnn.faults.bounds import LARGEST_INTEGER, Bounds
from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, constant, rewrites
from pytest_qnn.faults.site import Range, Site
from pytest_qnn.graph.kinds import Kind

_LARGEST_TABLE = 2**16
_SMALL_TABLE = 2**8


@rewrites("cast-float-to-bool")
def nonzero(site: Site) -> Replacement:
    return lambda input, **_: input != 0


@rewrites("any-of-numbers")
def any_nonzero(site: Site) -> Replacement:
    return lambda input, **rest: again(site)(input=input != 0, **rest)


def _as_float(site: Site, name: str) -> Replacement:
    """A cast of an argument. Where floats are quantized, an integer is looked up in a table.

    The table holds every value that the graph can give, if those are few. Otherwise it covers the calibrated range
    of the float that it makes, up to the next power of two, and clips beyond that as any quantized float does.
    """
    if site.dtype(name) == "bool":
        return lambda x: torch.where(x, 1.0, 0.0)
    if not site.is_quantized:
        return lambda x: (x.int() + 0).float()
    first, last = map(int, site.bounds(name)[:2])
    if max(last, 0) - min(first, 0) >= _SMALL_TABLE:
        calibrated = site.calibrated(site[name])
        end = 2 ** int(max(calibrated.magnitude, 1)).bit_length() - 1
        first, last = max(first, -end if calibrated.low < 0 else 0), min(last, end)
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


def _int32(x: Tensor | int) -> Any:
    """With the addition, no pass merges the cast with the next one."""
    return x.int() + 0 if isinstance(x, Tensor) and x.dtype not in (torch.int32, torch.int64) else x


def _absolute(x: Tensor, bounds: Bounds) -> Tensor:
    return torch.where(x < 0, 0 - x, x) if bounds.low < 0 else x


@rewrites("floor-divide-by-a-number", "floor-divide-large-integers", "floor-divide-mixed-integers", "integer-remainder")
def by_long_division(site: Site) -> Replacement:
    """Long division takes no float. It has a step for each bit that the quotient can have."""
    dividends, divisors = site.bounds("input"), site.bounds("other")
    known = None
    if not site.varies("other"):
        known = constant(site, "other").long() if site.dtype("other") else torch.tensor(site["other"])
    least = max(1, divisors.low, -divisors.high)
    if max(dividends.magnitude, divisors.magnitude) > LARGEST_INTEGER:
        raise Unsupported("its integers do not fit int32")
    bits = max(1, int(dividends.magnitude // least).bit_length())
    floors = site.name in ("floor_divide", "remainder") or site["rounding_mode"] == "floor"
    dtype = getattr(torch, site.dtype())
    wide = torch.int64 if dtype == torch.int64 else torch.int32

    def doublings(divisor: Tensor) -> list[Any]:
        """A multiple that int32 cannot hold becomes its largest value, which fits into no dividend."""
        multiples = [_absolute(divisor, divisors)]
        for _ in range(bits - 1):
            last = multiples[-1]
            multiples.append(last + torch.minimum(last, LARGEST_INTEGER + 1 - last))
        return multiples

    stored = None if known is None else [each.to(wide).reshape(each.shape or (1,)) for each in doublings(known)]

    def divide(input: Tensor, other: Any, **_: Any) -> Any:
        input = _int32(input).to(wide)
        other = _int32(other).to(wide) if known is None else known
        multiples = stored or doublings(other)
        rest = _absolute(input, dividends)
        quotient = input - input
        for bit in reversed(range(bits)):
            fits = rest >= multiples[bit]
            rest = torch.where(fits, rest - multiples[bit], rest)
            quotient = torch.where(fits, quotient + 2**bit, quotient)
        if dividends.low < 0 or divisors.low < 0:
            opposite = torch.bitwise_xor(input < 0, other < 0) if divisors.low < 0 else input < 0
            quotient = torch.where(opposite, 0 - quotient, quotient)
            rest = torch.where(input < 0, 0 - rest, rest)
            if floors:
                rounds_down = opposite & (rest != 0)
                quotient = torch.where(rounds_down, quotient - 1, quotient)
                rest = torch.where(rounds_down, rest + (other if divisors.low < 0 else multiples[0]), rest)
        result = rest if site.name in ("remainder", "fmod") else quotient
        return result.to(dtype).reshape(site.shape_out)

    return divide


@rewrites("integer-negation")
def subtracted(site: Site) -> Replacement:
    if site.dtype() == "bool":
        return lambda input: input.logical_not()
    return lambda input: (0 if site.name == "neg" else -1) - input


@rewrites("integer-product")
def without_multiplying(site: Site) -> Replacement:
    """Long multiplication, with a step for each bit of the smaller operand. For a mask, that is one selection."""
    dtype = getattr(torch, site.dtype())
    if not site.dtype("other"):
        return lambda input, other: _by_doubling(input, other)
    proven = {name: site.range(name) for name in ("other", "input")}
    if not any(each.low >= 0 and each.high <= 1 for each in proven.values()):
        proven = {name: Range(*site.bounds(name)[:2]) for name in proven}
    small, large = sorted(proven, key=lambda name: (proven[name].magnitude, proven[name].span))
    bounds = Bounds(*proven[small])
    if bounds.magnitude > LARGEST_INTEGER:
        raise Unsupported("its integers do not fit int32")

    def multiply(**given: Tensor) -> Tensor:
        factor, values = _int32(given[small]), _int32(given[large])
        rest = _absolute(factor, bounds)
        product: Any = None
        for bit in reversed(range(max(1, int(bounds.magnitude).bit_length()))):
            is_set = rest >= 2**bit
            rest = torch.where(is_set, rest - 2**bit, rest)
            term = torch.where(is_set, values, 0)
            product = term if product is None else product + product + term
        return (torch.where(factor < 0, 0 - product, product) if bounds.low < 0 else product).to(dtype)

    return multiply


def _by_doubling(x: Tensor, factor: int) -> Tensor:
    if factor <= 0:
        return 0 - _by_doubling(x, -factor) if factor else x - x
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
