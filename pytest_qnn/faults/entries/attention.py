"""Faults of softmax, attention and their masks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import InputError, LoweringError, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, MASK_FROM, QUANTIZED, SIXTEEN_BITS, Entry

if TYPE_CHECKING:
    from torch import Tensor

    from pytest_qnn.faults.site import Site

_ATTENTION = "scaled_dot_product_attention"
_SOFTMAXES = ("softmax", _ATTENTION)


def scores(site: Site) -> Tensor:
    """What a softmax or an attention weighs, but for the masked values."""
    found: Tensor = site.value()
    if site.name == _ATTENTION:
        key = site.value("key")
        if site["enable_gqa"]:
            key = key.repeat_interleave(found.shape[-3] // key.shape[-3], -3)
        found = found @ key.mT * (site["scale"] or found.shape[-1] ** -0.5)
        if "float" in site.dtype("attn_mask"):
            found = found + site.value("attn_mask")
    return found[found > MASK_FROM]


def float_operands(site: Site) -> list[Site]:
    """Of an attention, only the mask counts."""
    floats = [each for each in site.before if "float" in each.dtype()]
    return [each for each in floats if site.name != _ATTENTION or each.node is site["attn_mask"]]


def softmaxes_after(first: Site) -> list[Site]:
    """Those whose scores this op's result becomes, or is added to."""
    found = [first]
    for site in (each for each in found if each.name not in _SOFTMAXES):
        onward = [each for each in site.after if site in float_operands(each) and each not in found]
        found += [
            e for e in onward if e.is_pointwise or e.only_moves or e.name in (*_SOFTMAXES, "cat", "max", "repeat")
        ]
    return [site for site in found if site.name in _SOFTMAXES]


def _masks(attention: Site) -> bool:
    return bool(attention["is_causal"]) or attention.dtype("attn_mask") == "bool"


def _has_small_scores(site: Site) -> bool:
    return not _masks(site) and site.measured(scores).span < 0.3


def _brings_in_a_fill(site: Site) -> bool:
    numbers = [each for each in site.node.args if isinstance(each, int | float)]
    lowest = min([0, *numbers, *(each.range_out.low for each in float_operands(site))])
    return lowest < MASK_FROM and bool(softmaxes_after(site))


ENTRIES = [
    Entry(
        "attention-boolean-mask",
        "scaled_dot_product_attention",
        "a boolean or causal mask takes the scores' whole range, which leaves an SQNR of 12 to 22 dB",
        "pass an additive mask: `attn_mask=torch.where(mask, 0.0, -50.0)`",
        when=_masks,
        precisions=QUANTIZED,
        may=True,
    ),
    Entry(
        "attention-large-scores",
        "scaled_dot_product_attention",
        "large scores lose their fraction before the softmax: single errors of 1% near 80, and 35 dB near 170",
        "use `precision='16a8w'`; or if the keys share an offset, pass `k - k.mean(-2, keepdim=True)`",
        when=lambda s: s.measured(scores).magnitude > 32,
        precisions=FP16,
        cause="the op is taken apart, and the scores between its parts are stored in fp16",
        may=True,
        no_rewrite="centring the keys helps only where they share an offset",
    ),
    Entry(
        "attention-without-heads",
        "scaled_dot_product_attention",
        "with three dims, queries and keys of different lengths make a pass raise",
        "add a dim for the heads: `F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]`",
        when=lambda s: len(s.shape()) == 3 and s.shape()[1] != s.shape("key")[1],
        errors=(LoweringError, QuantizeError),
        cause="the pass takes the lengths for the numbers of heads",
    ),
    Entry(
        "softmax-long-rows",
        "softmax scaled_dot_product_attention",
        "at 8 bits, the probabilities of 100 values add up to 1.1 (19 dB), and for 1,000 values it is 2 dB",
        "use `precision='16a8w'`, or `e = (x - x.amax(-1, keepdim=True)).exp()` and `e / e.sum(-1, keepdim=True)`",
        when=lambda s: (s.shape()[s["dim"]] if s.name == "softmax" else s.shape("key")[-2]) >= 32,
        precisions=EIGHT_BITS,
        may=True,
    ),
    Entry(
        "softmax-small-scores",
        "softmax scaled_dot_product_attention",
        "at 16 bits, if all scores lie within a range of 0.25, the probabilities are wrong: 18 dB",
        "widen the range, which changes no probability: `(x + 8).softmax(-1)`",
        when=_has_small_scores,
        precisions=SIXTEEN_BITS,
    ),
    Entry(
        "mask-fill",
        "add sub mul where masked_fill scaled_dot_product_attention",
        "a mask's fill value, such as -3.4e38, takes the scores' whole range, so that every score rounds to 0",
        "fill with a value just below the scores: `scores.masked_fill(mask, -50.0)`",
        when=_brings_in_a_fill,
        precisions=QUANTIZED,
        errors=(OutputMismatch, InputError, QuantizeError),
        limit=True,
    ),
]
