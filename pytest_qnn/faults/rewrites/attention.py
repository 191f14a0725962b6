"""Rewrites of softmax and attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from pytest_qnn.faults.entries.attention import scores
from pytest_qnn.faults.rewrites import Replacement, again, constant, rewrites
from pytest_qnn.faults.site import Site

_NEGLIGIBLE = 20  # so far below a row's other scores, the probability is 2e-9
_WIDE_ENOUGH = 8.0


def fill_for(softmax: Site) -> float:
    """A mask's value that hides a score even if the scores spread twice as far as they were seen to."""
    return -float(math.ceil(_NEGLIGIBLE + 2 * softmax.measured(scores).span))


def _sees_something(attention: Site) -> Tensor:
    return attention.value("attn_mask").any(-1).all() if attention.dtype("attn_mask") == "bool" else torch.ones(())


@rewrites("attention-boolean-mask")
def additive_mask(site: Site) -> Replacement:
    fill = fill_for(site)
    known = torch.ones(site.shape()[-2], site.shape("key")[-2]).tril().bool() if site["is_causal"] else None
    known = constant(site, "attn_mask") if known is None and not site.varies("attn_mask") else known
    stored = None if known is None else torch.where(known, 0.0, fill)
    # PyTorch gives zeros for a query that may see no key, as one that is padded on the left.
    has_blind_rows = not site.measured(_sees_something).low

    def attend(**given: Any) -> Any:
        mask = torch.where(given["attn_mask"], 0.0, fill) if stored is None else stored
        result = again(site, attn_mask=mask, is_causal=False)(**given)
        return torch.where(given["attn_mask"].any(-1, keepdim=True), result, 0.0) if has_blind_rows else result

    return attend


@rewrites("softmax-small-scores")
def shifted(site: Site) -> Replacement:
    if site.name == "softmax":
        return lambda input, **rest: again(site)(input=input + _WIDE_ENOUGH, **rest)
    shift = torch.full((1, site.shape("key")[-2]), _WIDE_ENOUGH)
    return lambda attn_mask, **rest: again(site)(attn_mask=shift if attn_mask is None else attn_mask + shift, **rest)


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

    return softmax if site.name == "softmax" else attend


@rewrites("attention-without-heads")
def with_one_head(site: Site) -> Replacement:
    def attend(**given: Any) -> Any:
        lifted = {name: x.unsqueeze(1) for name, x in given.items() if isinstance(x, Tensor) and x.dim() == 3}
        return again(site)(**given | lifted).squeeze(1)

    return attend
