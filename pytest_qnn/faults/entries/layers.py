"""Faults of linear layers, and of the activations that are fused into them."""

from __future__ import annotations

import math
import re
from functools import partial
from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch
from pytest_qnn.faults.deferred import F, OpView, Tensor, nn, torch
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, HIGHEST_RANK, QUANTIZED, SIXTEEN_BITS, Entry, with_weights
from pytest_qnn.faults.rewrite import Replacement, Unsupported, constant, replace_with, same_op
from pytest_qnn.faults.symptoms import CANNOT_BUILD, CRASHED, EITHER, NOISE, NOT_BUILT, OVERFLOWS

_AS_A_CONVOLUTION = "write it as a 1x1 convolution: `F.conv2d(x[..., None, None], weight[..., None, None]).flatten(1)`"
ADDMM_ALPHA_BETA = Entry(
    "addmm-alpha-beta",
    "addmm",
    "with alpha or beta the result is noise: -7 dB",
    "write `torch.addmm(beta * c, alpha * a, b)`",
    when=lambda op: (op["alpha"], op["beta"]) != (1, 1),
    precisions=EIGHT_BITS,
    rewrite=replace_with(lambda op, input, mat1, mat2, beta, alpha: torch.addmm(input * beta, mat1 * alpha, mat2)),
    example=lambda: (partial(torch.addmm, alpha=0.5, beta=-2), torch.randn(4, 6), torch.randn(4, 8), torch.randn(8, 6)),
)


def _bias_outgrows_int32(layer: OpView) -> bool:
    if (
        layer["bias"] is None
        or not layer.config.per_channel
        or layer.varies("weight")
        or len(layer.shape("weight")) < 2
    ):
        return False
    precision = layer.config.precision_at(layer.node)
    input_step = layer.range().span / 2 ** (precision.activation_bits or 0)
    weight_steps = layer.value("weight").flatten(1).abs().amax(1) / 2 ** ((precision.weight_bits or 0) - 1)
    return bool((layer.value("bias").abs() > input_step * weight_steps * 2**31).any())


BIAS_BEYOND_INT32 = Entry(
    "bias-beyond-int32",
    "conv1d conv2d conv3d linear",
    "a channel with faint weights, as a BatchNorm gamma of 0.01 leaves them, is lost",
    "pass `per_channel=False`",
    when=_bias_outgrows_int32,
    precisions=QUANTIZED,
    cause="the bias is stored in int32, in steps of the input's scale times the channel's",
    may=True,
    no_rewrite="the remedy is an option of the quantizer, and no change to the module",
    **OVERFLOWS,
    example=lambda: (with_weights(nn.Conv2d(4, 2, 3), weight=torch.randn(2, 4, 3, 3) * 1e-5), torch.randn(1, 4, 8, 8)),
    example_at="16a8w",
)


def _use_a_convolution(op: OpView) -> Replacement:
    weight = constant(op, "weight")[..., None, None].clone()
    bias = constant(op, "bias")

    def convolve(input: Tensor, **_: Any) -> Tensor:
        image = input.reshape(1, 1, -1, input.shape[-1]).permute(0, 3, 1, 2)
        return F.conv2d(image, weight, bias).permute(0, 2, 3, 1).reshape(op.shape_out)

    return convolve


BLOCK_WEIGHTS_WIDE_LINEAR = Entry(
    "block-weights-wide-linear",
    "linear",
    f"more output features than input features give noise, 0 to 3 dB; with over 256 of them, {CANNOT_BUILD}",
    _AS_A_CONVOLUTION,
    when=lambda op: op.shape("weight")[0] > op.shape("weight")[-1],
    precisions=("16a4w_block",),
    errors=(OutputMismatch, LoweringError),
    cause="the compiler looks for the largest scale among the first `in_features` channels only",
    may=True,
    says=NOT_BUILT,
    rewrite=_use_a_convolution,
    example=lambda: (nn.Linear(64, 256), torch.randn(4, 64)),
)
BLOCK_WEIGHTS_LARGE_LINEAR = Entry(
    "block-weights-large-linear",
    "linear",
    "in a large one with more inputs than outputs, the outputs from about the 256th on are wrong: -4 to 17 dB",
    _AS_A_CONVOLUTION,
    when=lambda op: op.shape("weight")[-1] > op.shape("weight")[0] > 256 and math.prod(op.shape("weight")) > 400_000,
    precisions=("16a4w_block",),
    cause="those outputs seem to get the scales of other blocks, since weights with equal scales are right",
    may=True,
    htp=">=v73",
    rewrite=_use_a_convolution,
    example=lambda: (with_weights(nn.Linear(1536, 576), weight=torch.randn(576, 1536) * 0.05), torch.randn(4, 1536)),
)


def _hadamard(size: int) -> Tensor:
    return torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(size)] for row in range(size)])


def _is_hadamard(op: OpView) -> bool:
    name = "other" if op.name == "matmul" else "weight"
    rows, *rest = op.shape(name)
    is_square = rest == ([rows, 1, 1] if op.name == "conv2d" else [rows])
    if op.varies(name) or op["bias"] is not None or not is_square or rows < 2 or rows & (rows - 1):
        return False
    weight = op.value(name).reshape(rows, rows)
    if not weight[0, 0] or (weight.abs() != weight[0, 0].abs()).any():
        return False
    return torch.equal(weight / weight[0, 0], _hadamard(rows).to(weight.dtype))


def _reverse_the_outputs(op: OpView) -> Replacement:
    name, outputs = ("other", 1) if op.name == "matmul" else ("weight", 0)
    reversed_op = same_op(op, **{name: constant(op, name).flip(outputs)})
    return lambda **given: reversed_op(**given).flip(-3 if op.name == "conv2d" else -1)


def _a_hadamard_layer() -> tuple[Any, ...]:
    return with_weights(nn.Linear(16, 16, bias=False), weight=_hadamard(16) / 4), torch.randn(4, 16)


_HIDE_THE_MATRIX = "hide the matrix: `F.linear(x, weight.flip(0)).flip(-1)`"
HADAMARD_8_BITS = Entry(
    "hadamard-8-bits",
    "linear matmul conv2d",
    "a Hadamard weight is replaced by a transform that HTP has only at 16 bits",
    _HIDE_THE_MATRIX,
    when=_is_hadamard,
    precisions=EIGHT_BITS,
    errors=(NotDelegated, LoweringError),
    says="hadamard",
    rewrite=_reverse_the_outputs,
    example=_a_hadamard_layer,
)
HADAMARD_16_BITS = Entry(
    "hadamard-16-bits",
    "linear matmul conv2d",
    "a Hadamard weight is replaced by a transform that can get the lowest result wrong: -2.06 for -2.22, and 33 dB",
    _HIDE_THE_MATRIX,
    when=_is_hadamard,
    precisions=SIXTEEN_BITS,
    may=True,
    rewrite=_reverse_the_outputs,
    example=_a_hadamard_layer,
)
LINEAR_2_BITS_BEFORE_V73 = Entry(
    "linear-2-bits-before-v73",
    "linear",
    "2-bit weights should be refused before v73, as in a convolution, and give noise",
    "use `precision='16a4w'`",
    precisions=("16a2w",),
    htp="<v73",
    no_rewrite="the hardware lacks 2-bit weights",
    example=lambda: (nn.Linear(32, 16), torch.randn(4, 32)),
)


def _copy_the_weight(op: OpView) -> Replacement:
    if not (op.varies("weight") or op.varies("bias")):
        return same_op(op, weight=constant(op, "weight"), bias=constant(op, "bias"))
    if op.name != "linear":
        raise Unsupported("its weight or bias depends on the inputs or on state")
    if op["bias"] is None:
        return lambda input, weight, **_: input @ weight.transpose(0, 1)
    return lambda input, weight, bias: input @ weight.transpose(0, 1) + bias


LINEAR_COMPUTED_WEIGHT = Entry(
    "linear-computed-weight",
    "linear",
    "a weight or bias that is an input or a slice, as in cross-attention, makes a pass raise KeyError: 'scale'",
    "write `x @ weight.transpose(0, 1) + bias`, or give each slice an `nn.Linear` of its own",
    when=lambda op: op.config.per_channel and (op.varies("weight") or op.varies("bias") or op.is_computed("weight")),
    precisions=QUANTIZED,
    errors=(LoweringError,),
    says="KeyError: 'scale'",
    rewrite=_copy_the_weight,
    example=lambda: (F.linear, torch.randn(4, 8), torch.randn(6, 8), torch.randn(6)),
)
LINEAR_USED_TWICE = Entry(
    "linear-used-twice",
    "linear conv1d conv2d conv3d",
    "per channel, a layer with a bias that is used twice gives 12 dB",
    "pass `per_channel=False`, or give the second use a `copy.deepcopy(layer)`",
    when=lambda op: op.config.per_channel and op.is_shared("bias"),
    precisions=QUANTIZED,
    cause="probably the bias gets one derived scale for both inputs, in quantizer/qconfig.py",
    may=True,
    rewrite=_copy_the_weight,
    example=lambda: (nn.Sequential(*[nn.Linear(8, 8)] * 2), torch.randn(4, 8)),
)


def _use_two_relus(op: OpView) -> Replacement:
    slopes = op.along_channels(constant(op, "weight"))
    return lambda input, **_: input.relu() - slopes * (-input).relu()


PRELU_PER_CHANNEL = Entry(
    "prelu-per-channel",
    "prelu",
    "with a slope per channel and no convolution beside it, negative values get the wrong slopes: under 10 dB",
    "write `x.relu() - weight.view(-1, 1, 1) * (-x).relu()`",
    when=lambda op: (
        op.shape("weight") != (1,)
        and len(op.shape()) > 2
        and not any(e.channels_last for e in (op.before[0], *op.after))
    ),
    cause="builders/op_prelu.py broadcasts on the last axis",
    rewrite=_use_two_relus,
    example=lambda: (nn.PReLU(4), torch.randn(1, 4, 8, 8)),
)


def _is_fused_and_small(op: OpView) -> bool:
    is_fused = op.before[0].name in ("linear", "conv2d") and len(op.before[0].after) == 1
    return is_fused and op.measured(lambda each: each.result().square().mean().sqrt()).low < 0.25


TANH_AFTER_LINEAR = Entry(
    "tanh-after-linear",
    "tanh",
    "fused into a linear, small values come out 3% too small: 30 dB",
    "keep the two apart: `-torch.tanh(-linear(x))`",
    when=_is_fused_and_small,
    precisions=FP16,
    htp=">=v73",
    may=True,
    db=(22, 45),
    rewrite=replace_with(lambda op, input: -(-input).tanh()),
    example=lambda: (nn.Sequential(nn.Linear(384, 384), nn.Tanh()), torch.randn(1, 384) * 0.1),
)
TANH_OF_SMALL_VALUES = Entry(
    "tanh-of-small-values",
    "tanh",
    "its result has a fixed range of -1 to 1, so values below 0.001, as in a soft cap, are a few steps",
    "write `x * (1 - x * x / 3)`",
    when=lambda op: op.varies() and op.range().magnitude < 0.001,
    precisions=SIXTEEN_BITS,
    may=True,
    limit=True,
    db=(-10, 30),
    blames=EITHER,
    # The series is exact up to 0.1, which is a hundred times the operand's calibrated range.
    rewrite=replace_with(lambda op, input: (x := input.clamp(-0.1, 0.1)) * (1 - x * x / 3)),
    example=lambda: (torch.tanh, torch.randn(4, 64) * 4e-5),
)


def _is_rescaled(op: OpView) -> bool:
    """Either op of the pair can be the culprit. The fault needs more than two rows."""
    pairs = [(op, each) for each in op.after] if op.name == "tanh" else [(each, op) for each in op.before]
    found = any(a.name == "tanh" and b.name in ("add", "mul") and len(b.before) == 1 for a, b in pairs)
    return found and math.prod(op.shape_out[:-1]) > 2


TANH_RESCALED = Entry(
    "tanh-rescaled",
    "tanh add mul",
    "in `tanh(y) + 1` or `tanh(y) * 2`, as in GPT-2's GELU, all but the first two of 16 rows can be noise: 2 dB",
    "write `F.gelu(x, approximate='tanh')`, or for `tanh(y) + 1`, `2 * torch.sigmoid(2 * y)`",
    when=_is_rescaled,
    precisions=SIXTEEN_BITS,
    may=True,
    no_rewrite="two ops have to change together",
    db=NOISE,
    example=lambda: (lambda x: torch.tanh(x * 0.8) + 1, torch.randn(1, 16, 3072)),
)


def _multiplies_without_a_batch(einsum: OpView) -> bool:
    operands, _, result = einsum["equation"].replace(" ", "").partition("->")
    first, second, *_ = *map(set, operands.split(",")), set[str]()
    return bool(first & second) and not first & second & set(result) and min(len(first), len(second)) > 1


def _use_matmul(op: OpView, tensors: list[Tensor], **_: Any) -> Tensor:
    if not (found := re.fullmatch(r"(\w+),(\w+)->(\w+)", op["equation"].replace(" ", ""))):
        raise Unsupported("it is no product of two tensors with named dims")
    first, second, result = found.groups()
    sizes = dict(zip(first + second, (*tensors[0].shape, *tensors[1].shape), strict=True))
    batch = [each for each in result if each in first and each in second]
    rows, columns = ([each for each in result if each not in other] for other in (second, first))
    inner = [each for each in first if each in second and each not in result]

    def grouped(x: Tensor, letters: str, *groups: list[str]) -> Tensor:
        order = [letters.index(each) for group in groups for each in group]
        if len(order) != len(letters) or x.shape != tuple(map(sizes.get, letters)):
            raise Unsupported("it also broadcasts, takes a diagonal or sums one operand")
        x = x if order == sorted(order) else x.permute(order)
        return x.reshape([math.prod(map(sizes.__getitem__, group)) for group in groups][not batch :])

    product = grouped(tensors[0], first, batch, rows, inner) @ grouped(tensors[1], second, batch, inner, columns)
    letters = [*batch, *rows, *columns]
    product = product.reshape([sizes[each] for each in letters])
    return product if letters == list(result) else product.permute([letters.index(each) for each in result])


EINSUM_WITHOUT_A_BATCH = Entry(
    "einsum-without-a-batch",
    "einsum",
    "a product with no batch dim, such as 'ij,jk->ik', is noise: about 0 dB",
    "write `a @ b`",
    when=_multiplies_without_a_batch,
    precisions=FP16,
    may=True,
    db=NOISE,
    rewrite=replace_with(_use_matmul),
    example=lambda: (torch.einsum, "ij,kj->ik", torch.randn(2, 3), torch.randn(4, 3)),
)
EINSUM_MANY_INDICES = Entry(
    "einsum-many-indices",
    "einsum",
    "with over five different indices, it is taken apart into tensors of too many dims, as in Mamba-2",
    "merge the indices that go together, and write `a @ b`",
    when=lambda op: len(set(filter(str.isalpha, op["equation"]))) > HIGHEST_RANK,
    errors=(NotDelegated,),
    says="incorrect Rank [6-9]",
    rewrite=EINSUM_WITHOUT_A_BATCH.rewrite,
    example=lambda: (torch.einsum, "bclhn,bcshn->bclsh", *torch.randn(2, 1, 2, 3, 4, 8)),
    example_at="16a8w",
)


def _flatten_to_a_matrix(op: OpView) -> Replacement:
    """Without an op between, HTP would merge the linear with the reshape after it."""
    negated: Any = [None if x is None else -x for x in (constant(op, "weight"), constant(op, "bias"))]
    return lambda input, **_: (-F.linear(input.flatten(0, -2), *negated)).view(op.shape_out)


LINEAR_RANK_5 = Entry(
    "linear-rank-5",
    "linear",
    "on an input with five dims it gives noise, or HTP cannot build it; at fp16, before a GLU, the process dies",
    "write `x @ linear.weight.T + linear.bias`",
    when=lambda op: len(op.shape()) == 5 and (op.config.precision.activation_bits or op.after[0].name == "glu"),
    errors=(OutputMismatch, LoweringError, ExecutionError),
    says=f"{NOT_BUILT}|{CRASHED}",
    db=NOISE,
    rewrite=_flatten_to_a_matrix,
    example=lambda: (nn.Linear(6, 6), torch.randn(1, 2, 4, 6, 6)),
)
