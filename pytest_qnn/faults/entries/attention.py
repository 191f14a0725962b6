"""Faults of softmax, attention and their masks."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from pytest_qnn.errors import LoweringError, NotDelegated, QuantizeError
from pytest_qnn.faults.deferred import F, OpView, Range, Tensor, torch
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, MASK_FROM, QUANTIZED, SIXTEEN_BITS, Entry
from pytest_qnn.faults.remedies import decompose
from pytest_qnn.faults.rewrite import Replacement, Unsupported, constant, replace_with, same_op
from pytest_qnn.faults.symptoms import EITHER

ATTENTION = "scaled_dot_product_attention"
_NEGLIGIBLE = 20  # so far below a row's other scores, the probability is 2e-9
_WIDE_ENOUGH = 8.0


def _hides_a_key(op: OpView) -> bool:
    return op.dtype("attn_mask") == "bool" and not op.range("attn_mask").low


def fill_for(scores: Range) -> float:
    """A mask's value that hides any score of this calibrated range, and of one that is twice as wide."""
    return -float(math.ceil(_NEGLIGIBLE + 2 * scores.span))


def scores_before_the_mask(attention: OpView) -> Tensor:
    """The scores before any mask."""
    query, key = attention.value("query"), attention.value("key")
    if attention["enable_gqa"]:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if attention["scale"] is None else attention["scale"]
    return query @ key.mT * scale  # type: ignore[no-any-return]


def _each_row_sees_a_key(op: OpView) -> Tensor:
    mask: Tensor = op.value("attn_mask") if op.dtype("attn_mask") == "bool" else op.value().new_ones(1)
    return mask.any(-1)


def _has_blind_rows(op: OpView) -> bool:
    """Whether a query may see no key. A mask that varies can hide them all."""
    if not op.varies("attn_mask"):
        return not _each_row_sees_a_key(op).all()
    return op.context.any_input or not op.measured(_each_row_sees_a_key).low


def _make_the_mask_additive(op: OpView) -> Replacement:
    """At fp16 the scores have no limit, so the fill is -inf. A row that sees no key is cleared."""
    fill = fill_for(op.measured(scores_before_the_mask)) if op.is_quantized else -math.inf
    clears = _has_blind_rows(op)

    def masks_from(shown: Tensor) -> tuple[Tensor, Tensor | None]:
        sees = shown.any(-1, keepdim=True) if clears else None
        if op.is_quantized or sees is None:
            return torch.where(shown, 0.0, fill), sees
        return shown | sees.logical_not(), sees

    known = None
    if op["is_causal"]:
        known = masks_from(torch.ones(op.shape()[-2], op.shape("key")[-2]).tril().bool())
    elif not op.varies("attn_mask"):
        known = masks_from(constant(op, "attn_mask"))

    def attend(**given: Any) -> Any:
        mask, sees = known or masks_from(given["attn_mask"])
        result = same_op(op, attn_mask=mask, is_causal=False)(**given)
        return result if sees is None else torch.where(sees, result, 0.0)

    return attend


ATTENTION_BOOLEAN_MASK = Entry(
    "attention-boolean-mask",
    "scaled_dot_product_attention",
    "a boolean mask takes the scores' whole range, which leaves an SQNR of 12 to 22 dB",
    "pass an additive mask: `attn_mask=torch.where(mask, 0.0, -50.0)`",
    when=_hides_a_key,
    precisions=QUANTIZED,
    db=(3, 40),
    blames=EITHER,
    rewrite=_make_the_mask_additive,
    example=lambda: (F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 6, 8), torch.ones(6, 6).tril() > 0),
)
ATTENTION_BLIND_ROWS = Entry(
    "attention-blind-rows",
    "scaled_dot_product_attention",
    "a query that may see no key, as one that is padded on the left, should give zeros, and does not",
    "clear those rows: `torch.where(mask.any(-1, keepdim=True), result, 0.0)`",
    when=lambda op: _hides_a_key(op) and _has_blind_rows(op),
    precisions=FP16,
    rewrite=_make_the_mask_additive,
    example=lambda: (F.scaled_dot_product_attention, *torch.randn(3, 1, 2, 6, 8), torch.ones(6, 6).tril(-2) > 0),
)


def _give_each_head_its_keys(op: OpView, query: Tensor, key: Tensor, value: Tensor, **rest: Any) -> Any:
    key, value = (x.expand(*query.shape[:-2], *x.shape[-2:]) for x in (key, value))
    return same_op(op)(query=query, key=key, value=value, **rest)


ATTENTION_SHARED_KEYS = Entry(
    "attention-shared-keys",
    "scaled_dot_product_attention",
    "if all heads share one key and value by broadcasting, as in MobileNetV4, a pass raises",
    "expand them: `key.expand(-1, heads, -1, -1)`",
    when=lambda op: not op["enable_gqa"] and op.shape("key")[-3:-2] == (1,) != op.shape()[-3:-2],
    precisions=QUANTIZED,
    errors=(QuantizeError,),
    says="head mismatch",
    rewrite=replace_with(_give_each_head_its_keys),
    example=lambda: (F.scaled_dot_product_attention, torch.randn(1, 4, 6, 8), *torch.randn(2, 1, 1, 6, 8)),
    example_at="16a8w",
)
ATTENTION_CAUSAL = Entry(
    "attention-causal",
    "scaled_dot_product_attention",
    "with is_causal, the ops that make the mask are not delegated",
    "store the mask in a buffer, and pass it: `attn_mask=torch.full((n, n), -50.0).triu(1)`",
    when=lambda op: op["is_causal"],
    errors=(NotDelegated,),
    says="aten.le.Scalar",
    rewrite=_make_the_mask_additive,
    example=lambda: (partial(F.scaled_dot_product_attention, is_causal=True), *torch.randn(3, 1, 2, 6, 8)),
)


def weighed(op: OpView) -> Tensor:
    """What a softmax or an attention weighs, with any additive mask."""
    if op.name != ATTENTION:
        return op.value()  # type: ignore[no-any-return]
    return scores_before_the_mask(op) + (op.value("attn_mask") if "float" in op.dtype("attn_mask") else 0)


ATTENTION_LARGE_SCORES = Entry(
    "attention-large-scores",
    "scaled_dot_product_attention",
    "large scores lose their fraction before the softmax: single errors of 1% near 80, 35 dB near 170, and "
    "15 dB in wav2vec2",
    "use `precision='16a8w'`; or if the keys share an offset, pass `k - k.mean(-2, keepdim=True)`",
    when=lambda op: op.measured(lambda each: weighed(each).amax(-1)).magnitude > 32,
    precisions=FP16,
    cause="the op is taken apart, and the scores between its parts are stored in fp16",
    may=True,
    no_rewrite="centring the keys helps only where they share an offset",
    limit=True,
    db=(5, 60),
    blames=EITHER,
    example=lambda: (F.scaled_dot_product_attention, *torch.randn(2, 2, 4, 8, 16) + 6, torch.randn(2, 4, 8, 16)),
)


def _add_a_head(op: OpView, **given: Any) -> Any:
    lifted = {name: x.unsqueeze(1) for name, x in given.items() if isinstance(x, torch.Tensor) and x.dim() == 3}
    return same_op(op)(**given | lifted).squeeze(1)


ATTENTION_WITHOUT_HEADS = Entry(
    "attention-without-heads",
    "scaled_dot_product_attention",
    "with three dims, queries and keys of different lengths make a pass raise",
    "add a dim for the heads: `F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None])[:, 0]`",
    when=lambda op: len(op.shape()) == 3 and op.shape()[1] != op.shape("key")[1],
    errors=(LoweringError, QuantizeError),
    cause="the pass takes the lengths for the numbers of heads",
    says="SDPA head mismatch",
    rewrite=replace_with(_add_a_head),
    example=lambda: (F.scaled_dot_product_attention, torch.randn(4, 3, 8), *torch.randn(2, 4, 6, 8)),
)


def _has_faint_probabilities(op: OpView) -> bool:
    length = (op.shape() or (1,))[op["dim"]] if op.name == "softmax" else op.shape("key")[-2]
    highest = 0.5 if length >= 96 else 0.1
    return length > 10 and op.measured(lambda x: weighed(x).softmax(x.arguments.get("dim", -1))).high < highest


def _spell_out_softmax(op: OpView) -> Replacement:
    def softmax(input: Tensor, dim: int, **_: Any) -> Any:
        powers = (input - input.amax(dim, keepdim=True)).exp()
        return powers / powers.sum(dim, keepdim=True)

    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, scale: float | None, **_: Any) -> Any:
        if op["enable_gqa"]:
            key, value = (x.repeat_interleave(query.shape[-3] // key.shape[-3], -3) for x in (key, value))
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
        return softmax(scores if attn_mask is None else scores + attn_mask, -1) @ value

    if op["is_causal"] or op.dtype("attn_mask") == "bool":
        raise Unsupported("its mask is boolean")
    return softmax if op.name == "softmax" else attend


SOFTMAX_LONG_ROWS = Entry(
    "softmax-long-rows",
    "softmax scaled_dot_product_attention",
    "at 8 bits, the probabilities of 100 values add up to 1.1 (19 dB), and for 1,000 values it is 2 dB",
    "use `precision='16a8w'`, or `e = (x - x.amax(-1, keepdim=True)).exp()` and `e / e.sum(-1, keepdim=True)`",
    when=_has_faint_probabilities,
    precisions=EIGHT_BITS,
    may=True,
    db=(-15, 40),
    rewrite=_spell_out_softmax,
    example=lambda: (torch.softmax, torch.randn(4, 1000) * 0.3, -1),
)


ATTENTION_MANY_KEYS = Entry(
    "attention-many-keys",
    "scaled_dot_product_attention",
    "at 16 bits, if some queries attend to one key and others to 1,500, it stays under 44 dB, as in Whisper's encoder",
    "keep that layer in float, with `layer_precision={path: 'fp16'}`",
    when=lambda op: op.shape("key")[-2] >= 1000,
    precisions=SIXTEEN_BITS,
    cause="all probabilities share one scale, on which a 1,500th is only 44 steps",
    may=True,
    limit=True,
    no_rewrite="dividing by the sum afterwards moves the error to the rows whose sum is small",
    db=(0, 50),
    example=lambda: (
        F.scaled_dot_product_attention,
        torch.randn(1, 1, 1500, 16) * torch.tensor([12.0] + [0.2] * 1499)[:, None],
        torch.randn(1, 1, 1500, 16),
        torch.randn(1, 1, 1500, 16) + 3,
    ),
)


def _unmasked_scores(op: OpView) -> Tensor:
    found = weighed(op)
    return found[found > MASK_FROM]


def _shift_the_scores(op: OpView) -> Replacement:
    if op.name == "softmax":
        return lambda input, **rest: same_op(op)(input=input + _WIDE_ENOUGH, **rest)
    if "float" in op.dtype("attn_mask"):
        return lambda attn_mask, **rest: same_op(op)(attn_mask=attn_mask + _WIDE_ENOUGH, **rest)
    if op["attn_mask"] is not None and not constant(op, "attn_mask").all():
        raise Unsupported("its mask is boolean")
    return same_op(op, attn_mask=torch.full((1, op.shape("key")[-2]), _WIDE_ENOUGH))


SOFTMAX_SMALL_SCORES = Entry(
    "softmax-small-scores",
    "softmax scaled_dot_product_attention",
    "at 16 bits, if all scores lie within a range of 0.25, the probabilities are wrong: 18 dB",
    "widen the range, which changes no probability: `(x + 8).softmax(-1)`",
    when=lambda op: not (op["is_causal"] or _hides_a_key(op)) and op.measured(_unmasked_scores).span < 0.3,
    precisions=SIXTEEN_BITS,
    db=(-math.inf, 45),
    rewrite=_shift_the_scores,
    example=lambda: (torch.softmax, torch.randn(4, 17, 17) * 0.01, -1),
)


def _follows_a_factor_above_1(op: OpView) -> bool:
    product = op.before[0]
    if product.name != "mul" or len(product.after) != 1:
        return False
    factors = [torch.as_tensor(product.value(name)) for name in ("input", "other") if not product.varies(name)]
    return len(factors) == 1 and factors[0].numel() == 1 and bool(factors[0] > 1)


LOG_SOFTMAX_AFTER_A_FACTOR = Entry(
    "log-softmax-after-a-factor",
    "log_softmax",
    "after a product with a number above 1, as with a temperature, the result is noise: -2.30 for each of ten classes",
    "divide by the number's reciprocal: `(x / 0.1).log_softmax(-1)`",
    when=_follows_a_factor_above_1,
    precisions=QUANTIZED,
    cause="probably HTP folds the factor into the op",
    may=True,
    db=(-math.inf, 40),
    rewrite=decompose,
    example=lambda: (lambda x: (x * 10).log_softmax(-1), torch.randn(8, 10)),
)
