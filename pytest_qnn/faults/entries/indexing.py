"""Faults of ops that move, pick or join elements."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import (
    CHANGED_FORM,
    IN_FLOAT,
    MISPLACED,
    NO_RULE,
    NOISE,
    NOT_BUILT,
    QUANTIZED,
    WRONG_TYPES,
    Entry,
    stays_in_float,
)

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site

_MIN_MAX = "pass `observer=MinMaxObserver`, from torchao.quantization.pt2e"
_SHARED_OBSERVER = "the quantizer gives the operands and the result one moving-average observer"
_AN_OPTION = "the remedy is an option of the quantizer, and no change to the module"


def _outgrows_its_first_operand(site: Site) -> bool:
    if site.config.observer is not None or site.kinds[1] != "float":
        return False
    first = site.range_of(site.before[0].node)
    result = site.range_out
    low = min(first.low, 0)
    high = max(first.high, 0)
    harmless = 0.05 if site.config.precision_at(site.node).activation_bits == 8 else 0.02
    return max(low - result.low, result.high - high) > harmless * (high - low)


def _broadcasts_a_mask_in_five_dims(site: Site) -> bool:
    mask = site.shape("condition" if site.name == "where" else "mask")
    return len(site.shape_out) == 5 and site.shape_out[0] > 1 and len(mask) > 1 and mask != site.shape_out


def _masks_beside_a_convolution(site: Site) -> bool:
    mask = (0, 0) if site.name == "triu" else site.shape("condition" if site.name == "where" else "mask")
    return 0 < len(mask) < len(site.shape_out) and any(each.channels_last for each in (*site.before, *site.after))


ENTRIES = [
    Entry(
        "cat-constant-after-convolution",
        "cat concat concatenate",
        "beside a convolution's result, a constant comes out as 0",
        "compute the constant from the other operand: `torch.cat([y, y * 0 + 0.5], 1)`",
        when=lambda s: (
            any(e.node not in s.scene.varying and e.result().any() for e in s.before)
            and any(e.channels_last for e in s.before)
        ),
        precisions=QUANTIZED,
    ),
    Entry(
        "copy-broadcast",
        "copy",
        "the quantizer leaves a source that is broadcast in float, and HTP rejects the mixed types",
        "write `source.expand_as(x)`",
        when=lambda s: s.shape("src") != s.shape() and s.varies("src") and not (s.writes_to_a_slice or s.writes_state),
        precisions=QUANTIZED,
        errors=(NotDelegated,),
        says=WRONG_TYPES,
    ),
    Entry(
        "index-inner-dim",
        "index",
        "x[:, i] with a 2-D index is right only for the first batch, and at fp16 it fails to run",
        "write `x.index_select(1, i.flatten()).unflatten(1, i.shape)`",
        when=lambda s: s["indices"][0] is None and s.shape()[0] > 1 and any(len(e.shape_out) > 1 for e in s.before[1:]),
        errors=(OutputMismatch, ExecutionError),
        says="Fail to execute graph",
        db=NOISE,
    ),
    Entry(
        "index-with-several",
        "index",
        "with several index tensors, as in the masks of transformers, or on booleans, it is not delegated",
        "merge the dims, and pick with one index: `x.flatten(0, 1).index_select(0, (i * x.shape[1] + j).flatten())`",
        when=lambda s: s.varies() and (sum(i is not None for i in s["indices"]) > 1 or s.dtype() == "bool"),
        errors=(NotDelegated, LoweringError, QuantizeError, OutputMismatch),
        says="aten.index.Tensor|in the pass",
    ),
    Entry(
        "index-negative",
        "index",
        "negative indices pick the wrong rows",
        "write `x[torch.where(i < 0, i + len(x), i)]`",
        when=lambda s: s.range("indices").low < 0,
        precisions=QUANTIZED,
        cause="builders/op_index.py does not wrap them",
        may=True,
        db=MISPLACED,
    ),
    Entry(
        "join-clips-wider-operand",
        "stack select_scatter slice_scatter",
        "the wider operand is clipped to about the first one's range",
        f"write it with `torch.cat`, or {_MIN_MAX}",
        when=_outgrows_its_first_operand,
        precisions=QUANTIZED,
        cause=_SHARED_OBSERVER,
        may=True,
        blames=("quantization",),
    ),
    Entry(
        "repeat-interleave",
        "repeat_interleave",
        "its reshapes are left in float, and HTP rejects the mixed types; at fp16, HTP cannot build it",
        "write `x.index_select(dim, torch.arange(x.shape[dim]).repeat_interleave(n))`, with the index in a buffer",
        when=lambda s: s.overload == "self_int" and s["dim"] is not None and s.varies(),
        errors=(NotDelegated, LoweringError, QuantizeError),
        may=True,
        says=f"{WRONG_TYPES}|{NOT_BUILT}|{IN_FLOAT}",
    ),
    Entry(
        "repeat-new-dims",
        "repeat",
        "with more repeats than dims, HTP rejects the ranks",
        "add the dims first: `x[None].repeat(2, 1, 2)`",
        when=lambda s: len(s["repeats"]) > len(s.shape()) and s.varies(),
        errors=(NotDelegated,),
        cause="the builder does not add the new dims",
        says="parameter multiples",
    ),
    Entry(
        "scatter-clips-result",
        "scatter scatter_add scatter_reduce index_put",
        "what falls outside the first operand's range is clipped",
        _MIN_MAX,
        when=lambda s: s.overload != "value" and s["accumulate"] is not False and _outgrows_its_first_operand(s),
        precisions=QUANTIZED,
        cause=_SHARED_OBSERVER,
        may=True,
        no_rewrite=_AN_OPTION,
        blames=("quantization",),
    ),
    Entry(
        "scatter-value-into-input",
        "scatter",
        "scattered into an input of the graph, 0.5 comes out as another number, such as -1.3",
        "put any op before it: `(-x).scatter(dim, index, -0.5).neg()`",
        when=lambda s: s.overload == "value" and s.before[0].is_input,
        precisions=QUANTIZED,
    ),
    Entry(
        "slice-assignment",
        "copy",
        "the quantized graph drops `y[:, 4:5] = ...`, so the tensor keeps its old values",
        "write `y = torch.cat([y[:, :4], new, y[:, 5:]], 1)`, or `y = y.slice_scatter(new, 1, 4, 5)`",
        when=lambda s: s.writes_to_a_slice,
        precisions=QUANTIZED,
        cause="a quantize between a tensor and its slice makes the slice a copy",
        blames=("quantization",),
    ),
    Entry(
        "sort-indices",
        "sort topk",
        "int32 indices are written into the int64 result, and when quantized into the values' place",
        "cast them at once: `x.topk(k).indices.to(torch.int32)`",
        when=lambda s: s.is_last(s["dim"]) and any(use.dtype() != "int32" for use in s.uses_result(1)),
        errors=(OutputMismatch, ExecutionError),
        cause="probably builders/op_topk.py never casts them back",
    ),
    Entry(
        "gather-rank-5",
        "gather",
        "with five dims it passes validation, and then HTP cannot build it",
        "keep the tensors and the result in four dims: `x.flatten(-2).gather(1, index.flatten(-2))`",
        when=lambda s: len(s.shape()) == 5,
        errors=(LoweringError,),
        no_rewrite="HTP undoes any reshape that gives the result its five dims back",
        says=NOT_BUILT,
    ),
    Entry(
        "pixel-unshuffle-rank-5",
        "pixel_unshuffle",
        "with five dims the builder fails an assertion",
        "merge the leading dims: `F.pixel_unshuffle(x.flatten(0, 1), factor)`",
        when=lambda s: len(s.shape()) == 5,
        errors=(LoweringError,),
        says="block size",
    ),
    Entry(
        "roll-negative-dim",
        "roll",
        "along a negative dim it rolls the wrong one: the shape is wrong, or a pass raises",
        "count the dim from the front: `x.roll(1, x.dim() - 2)`",
        when=lambda s: len(s.shape()) > 1 and min(s["dims"], default=0) < 0,
        errors=(OutputMismatch, LoweringError, QuantizeError),
        cause="_passes/decompose_roll.py repeats a slice `dim` times",
        says=f"{CHANGED_FORM}|DecomposeRoll|shape|size",
    ),
    Entry(
        "where-rank-5",
        "where masked_fill",
        "with five dims, a mask that is broadcast over the batch picks the wrong values: 2 dB",
        "give the mask the whole batch: `torch.cat([mask] * len(x))`",
        when=_broadcasts_a_mask_in_five_dims,
        may=True,
        db=MISPLACED,
    ),
    Entry(
        "narrow-negative-dim",
        "narrow",
        "beside a convolution, a negative dim makes the builder raise ValueError",
        "count the dim from the front, or slice: `x[..., 1:5]`",
        when=lambda s: s["dim"] < 0 and any(each.channels_last for each in (*s.before, *s.after)),
        errors=(LoweringError,),
        says="not in tuple",
    ),
    Entry(
        "mask-beside-convolution",
        "where masked_fill triu",
        "beside a convolution or a pool, a mask with fewer dims than the tensor makes the builder raise",
        "give the mask all dims: `torch.where(mask[None, None], x, 0.0)`",
        when=_masks_beside_a_convolution,
        errors=(LoweringError,),
        says="number of dimensions in the tensor input",
    ),
    Entry(
        "tile-function",
        "tile",
        "x.tile() stays in float",
        "write `x.repeat(1, 2)`, with a number for each dim",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        when=stays_in_float,
        says=IN_FLOAT,
    ),
    Entry(
        "movedim-function",
        "movedim moveaxis",
        "x.movedim() stays in float",
        "write `x.permute(1, 2, 0)`, with a number for each dim",
        when=stays_in_float,
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        says=IN_FLOAT,
    ),
    Entry(
        "linalg-diagonal",
        "linalg_diagonal",
        "torch.linalg.diagonal stays in float",
        "write `x.diagonal(0, -2, -1)`",
        when=stays_in_float,
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        says=IN_FLOAT,
    ),
]
