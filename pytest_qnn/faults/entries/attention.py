"""Faults of softmax, attention and their masks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import InputError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import EIGHT_BITS, EITHER, FP16, MASK_FROM, QUANTIZED, SIXTEEN_BITS, Entry

if TYPE_CHECKING:
    from torch import Tensor

    from pytest_qnn.faults.site import Site

ATTENTION = "scaled_dot_product_attention"
_SOFTMAXES = ("softmax", ATTENTION)
_ON_THE_WAY = (*_SOFTMAXES, "cat", "max", "repeat")


def products(attention: Site) -> Tensor:
    """The scores before any mask."""
    query, key = attention.value("query"), attention.value("key")
    if attention["enable_gqa"]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if attention["scale"] is None else attention["scale"]
    return query @ key.mT * scale  # type: ignore[no-any-return]


def weighed(site: Site) -> Tensor:
    """What a softmax or an attention weighs, with any additive mask."""
    if site.name != ATTENTION:
        return site.value()  # type: ignore[no-any-return]
    return products(site) + (site.value("attn_mask") if "float" in site.dtype("attn_mask") else 0)


def _unmasked_scores(site: Site) -> Tensor:
    found = weighed(site)
    return found[found > MASK_FROM]


def _leading_scores(site: Site) -> Tensor:
    return weighed(site).amax(-1)


def _probabilities(site: Site) -> Tensor:
    return weighed(site).softmax(site["dim"] if site.name == "softmax" else -1)


def _has_faint_probabilities(site: Site) -> bool:
    length = site.shape()[site["dim"]] if site.name == "softmax" else site.shape("key")[-2]
    return length > 10 and site.measured(_probabilities).high < (0.5 if length >= 96 else 0.1)


def float_operands(site: Site) -> list[Site]:
    """Of an attention, only the mask counts."""
    floats = [each for each in site.before if "float" in each.dtype()]
    return [each for each in floats if site.name != ATTENTION or each.node is site["attn_mask"]]


def softmaxes_after(first: Site) -> list[Site]:
    """Those whose scores this op's result becomes, or is added to."""
    found = [first]
    for site in (each for each in found if each.name not in _SOFTMAXES):
        onward = [each for each in site.after if site in float_operands(each) and each not in found]
        found += [each for each in onward if each.is_pointwise or each.only_moves or each.name in _ON_THE_WAY]
    return [site for site in found if site.name in _SOFTMAXES]


def _hides_a_key(site: Site) -> bool:
    return site.dtype("attn_mask") == "bool" and not site.range("attn_mask").low


def _each_row_sees_a_key(site: Site) -> Tensor:
    mask: Tensor = site.value("attn_mask") if site.dtype("attn_mask") == "bool" else site.value().new_ones(1)
    return mask.any(-1)


def has_blind_rows(site: Site) -> bool:
    """Whether a query may see no key. A mask that varies can hide them all."""
    if not site.varies("attn_mask"):
        return not _each_row_sees_a_key(site).all()
    return site.scene.any_input or not site.measured(_each_row_sees_a_key).low


def _has_small_scores(site: Site) -> bool:
    return not (site["is_causal"] or _hides_a_key(site)) and site.measured(_unmasked_scores).span < 0.3


def _brings_in_a_fill(site: Site) -> bool:
    numbers = [each for each in site.node.args if isinstance(each, int | float)]
    lowest = min([0, *numbers, *(site.range_of(each.node).low for each in float_operands(site))])
    return lowest < MASK_FROM and bool(softmaxes_after(site))


ENTRIES = [
    Entry(
        "attention-boolean-mask",
        "scaled_dot_product_attention",
        "a boolean mask takes the scores' whole range, which leaves an SQNR of 12 to 22 dB",
        "pass an additive mask: `attn_mask=torch.where(mask, 0.0, -50.0)`",
        when=_hides_a_key,
        precisions=QUANTIZED,
        db=(3, 40),
        blames=EITHER,
    ),
    Entry(
        "attention-blind-rows",
        "scaled_dot_product_attention",
        "a query that may see no key, as one that is padded on the left, should give zeros, and does not",
        "clear those rows: `torch.where(mask.any(-1, keepdim=True), result, 0.0)`",
        when=lambda s: _hides_a_key(s) and has_blind_rows(s),
        precisions=FP16,
    ),
    Entry(
        "attention-causal",
        "scaled_dot_product_attention",
        "with is_causal, the ops that make the mask are not delegated",
        "store the mask in a buffer, and pass it: `attn_mask=torch.full((n, n), -50.0).triu(1)`",
        when=lambda s: s["is_causal"],
        errors=(NotDelegated,),
        says="aten.le.Scalar",
    ),
    Entry(
        "attention-large-scores",
        "scaled_dot_product_attention",
        "large scores lose their fraction before the softmax: single errors of 1% near 80, and 35 dB near 170",
        "use `precision='16a8w'`; or if the keys share an offset, pass `k - k.mean(-2, keepdim=True)`",
        when=lambda s: s.measured(_leading_scores).magnitude > 32,
        precisions=FP16,
        cause="the op is taken apart, and the scores between its parts are stored in fp16",
        may=True,
        no_rewrite="centring the keys helps only where they share an offset",
        limit=True,
        db=(20, 60),
        blames=EITHER,
    ),
    Entry(
        "attention-without-heads",
        "scaled_dot_product_attention",
        "with three dims, queries and keys of different lengths make a pass raise",
        "add a dim for the heads: `F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]`",
        when=lambda s: len(s.shape()) == 3 and s.shape()[1] != s.shape("key")[1],
        errors=(LoweringError, QuantizeError),
        cause="the pass takes the lengths for the numbers of heads",
        says="SDPA head mismatch",
    ),
    Entry(
        "softmax-long-rows",
        "softmax scaled_dot_product_attention",
        "at 8 bits, the probabilities of 100 values add up to 1.1 (19 dB), and for 1,000 values it is 2 dB",
        "use `precision='16a8w'`, or `e = (x - x.amax(-1, keepdim=True)).exp()` and `e / e.sum(-1, keepdim=True)`",
        when=_has_faint_probabilities,
        precisions=EIGHT_BITS,
        may=True,
        db=(-15, 40),
    ),
    Entry(
        "softmax-small-scores",
        "softmax scaled_dot_product_attention",
        "at 16 bits, if all scores lie within a range of 0.25, the probabilities are wrong: 18 dB",
        "widen the range, which changes no probability: `(x + 8).softmax(-1)`",
        when=_has_small_scores,
        precisions=SIXTEEN_BITS,
        db=(8, 45),
    ),
    Entry(
        "mask-fill",
        "add sub mul where masked_fill softmax scaled_dot_product_attention",
        "a mask's fill value, such as -3.4e38, takes the scores' whole range, so that every score rounds to 0",
        "fill with a value just below the scores: `scores.masked_fill(mask, -50.0)`",
        when=_brings_in_a_fill,
        precisions=QUANTIZED,
        errors=(OutputMismatch, InputError, QuantizeError),
        limit=True,
        says="NaN or inf",
        blames=("quantization",),
    ),
]
