"""Rewrites of softmax and attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pytest_qnn.faults.entries.attention import has_blind_rows, scores
from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, constant, rewrites
from pytest_qnn.faults.site import Site

_NEGLIGIBLE = 20  # so far below a row's other scores, the probability is 2e-9
_WIDE_ENOUGH = 8.0


def fill_for(softmax: Site) -> float:
    """A mask's value that hides a score even if the scores spread twice as far as they were seen to."""
    return -float(math.ceil(_NEGLIGIBLE + 2 * softmax.measured(scores).span))


@rewrites("attention-boolean-mask", "attention-causal", "attention-blind-rows")
def additive_mask(site: Site) -> Replacement:
    fill = fill_for(site)
    known = torch.ones(site.shape()[-2], site.shape("key")[-2]).tril().bool() if site["is_causal"] else None
    known = constant(site, "attn_mask") if known is None and not site.varies("attn_mask") else known
    stored = None if known is None else torch.where(known, 0.0, fill)
    clears = has_blind_rows(site)

    def attend(**given: Any) -> Any:
        sees = given["attn_mask"].any(-1, keepdim=True) if clears else None
        shown = given["attn_mask"] if sees is None else given["attn_mask"] | sees.logical_not()
        mask = torch.where(shown, 0.0, fill) if stored is None or clears else stored
        result = again(site, attn_mask=mask, is_causal=False)(**given)
        return result if sees is None else torch.where(sees, result, 0.0)

    return attend


@rewrites("softmax-small-scores")
def shifted(site: Site) -> Replacement:
    if site.name == "softmax":
        return lambda input, **rest: again(site)(input=input + _WIDE_ENOUGH, **rest)
    if "float" in site.dtype("attn_mask"):
        return lambda attn_mask, **rest: again(site)(attn_mask=attn_mask + _WIDE_ENOUGH, **rest)
    if site["attn_mask"] is not None and site.varies("attn_mask"):
        fill = fill_for(site)
        return lambda attn_mask, **rest: again(site)(attn_mask=torch.where(attn_mask, _WIDE_ENOUGH, fill), **rest)
    return again(site, attn_mask=torch.full((1, site.shape("key")[-2]), _WIDE_ENOUGH))


@rewrites("softmax-long-rows")
def by_exponentials(site: Site) -> Replacement:
    def softmax(input: Tensor, dim: int, **_: Any) -> Any:
        powers = (input - input.amax(dim, keepdim=True)).exp()
        return powers / powers.sum(dim, keepdim=True)

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, scale: float | None, **_: Any) -> Any:
        if site["enable_gqa"]:
            key, value = (x.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for x in (key, value))
        products = (query * (scale or query.shape[-1] ** -0.5)) @ key.transpose(-1, -2)
        return softmax(products if attn_mask is None else products + attn_mask, -1) @ value

    if site["is_causal"] or site.dtype("attn_mask") == "bool":
        raise Unsupported("its mask is boolean")
    return softmax if site.name == "softmax" else attend


@rewrites("attention-without-heads")
def with_one_head(site: Site) -> Replacement:
    def attend(**given: Any) -> Any:
        lifted = {name: x.unsqueeze(1) for name, x in given.items() if isinstance(x, Tensor) and x.dim() == 3}
        return again(site)(**given | lifted).squeeze(1)

    return attend
