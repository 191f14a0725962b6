"""Rewrites of softmax and attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pytest_qnn.faults.entries.attention import has_blind_rows, products
from pytest_qnn.faults.rewrites import Replacement, Unsupported, again, constant, rewrites
from pytest_qnn.faults.site import Range, Site

_NEGLIGIBLE = 20  # so far below a row's other scores, the probability is 2e-9
_WIDE_ENOUGH = 8.0


def fill_for(scores: Range) -> float:
    """A mask's value that hides any score of this calibrated range, and of one that is twice as wide."""
    return -float(math.ceil(_NEGLIGIBLE + 2 * scores.span))


@rewrites("attention-boolean-mask", "attention-causal", "attention-blind-rows")
def additive_mask(site: Site) -> Replacement:
    """At fp16 the scores have no limit, so the fill is -inf. A row that sees no key is cleared."""
    fill = fill_for(site.measured(products)) if site.is_quantized else -math.inf
    clears = has_blind_rows(site)

    def masks_from(shown: Tensor) -> tuple[Tensor, Tensor | None]:
        sees = shown.any(-1, keepdim=True) if clears else None
        if site.is_quantized or sees is None:
            return torch.where(shown, 0.0, fill), sees
        return shown | sees.logical_not(), sees

    known = None
    if site["is_causal"]:
        known = masks_from(torch.ones(site.shape()[-2], site.shape("key")[-2]).tril().bool())
    elif not site.varies("attn_mask"):
        known = masks_from(constant(site, "attn_mask"))

    def attend(**given: Any) -> Any:
        mask, sees = known or masks_from(given["attn_mask"])
        result = again(site, attn_mask=mask, is_causal=False)(**given)
        return result if sees is None else torch.where(sees, result, 0.0)

    return attend


@rewrites("softmax-small-scores")
def shifted(site: Site) -> Replacement:
    if site.name == "softmax":
        return lambda input, **rest: again(site)(input=input + _WIDE_ENOUGH, **rest)
    if "float" in site.dtype("attn_mask"):
        return lambda attn_mask, **rest: again(site)(attn_mask=attn_mask + _WIDE_ENOUGH, **rest)
    if site["attn_mask"] is not None and not constant(site, "attn_mask").all():
        raise Unsupported("its mask is boolean")
    return again(site, attn_mask=torch.full((1, site.shape("key")[-2]), _WIDE_ENOUGH))


@rewrites("softmax-long-rows")
def by_exponentials(site: Site) -> Replacement:
    def softmax(input: Tensor, dim: int, **_: Any) -> Any:
        powers = (input - input.amax(dim, keepdim=True)).exp()
        return powers / powers.sum(dim, keepdim=True)

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, scale: float | None, **_: Any) -> Any:
        if site["enable_gqa"]:
            key, value = (x.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for x in (key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
        return softmax(scores if attn_mask is None else scores + attn_mask, -1) @ value

    if site["is_causal"] or site.dtype("attn_mask") == "bool":
        raise Unsupported("its mask is boolean")
    return softmax if site.name == "softmax" else attend


@rewrites("attention-without-heads")
def with_one_head(site: Site) -> Replacement:
    def attend(**given: Any) -> Any:
        lifted = {name: x.unsqueeze(1) for name, x in given.items() if isinstance(x, Tensor) and x.dim() == 3}
        return again(site)(**given | lifted).squeeze(1)

    return attend
