"""Faults of elementwise ops, casts, constants and reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, OpView, Tensor, torch
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, QUANTIZED, SIXTEEN_BITS, Entry, without_a_rule
from pytest_qnn.faults.remedies import decompose
from pytest_qnn.faults.rewrite import Replacement, Unsupported, replace_with, same_op
from pytest_qnn.faults.symptoms import BUILD_FAILS, CHANGED_FORM, CRASHED, EITHER, NOISE, WRONG_TYPES

_ARGUMENT_OF_THE_LOG = {
    "log1p": lambda x: x + 1,
    "acosh": lambda x: x + (x * x - 1).sqrt(),
    "asinh": lambda x: x + (x * x + 1).sqrt(),
}
_WIDE_ENOUGH = 5
_PRODUCTS: dict[str, Replacement] = {
    "addbmm": lambda batch1, batch2: torch.bmm(batch1, batch2).sum(0),
    "addcdiv": lambda tensor1, tensor2: tensor1 / tensor2,
    "addcmul": lambda tensor1, tensor2: tensor1 * tensor2,
    "addmv": lambda mat, vec: (mat * vec).sum(-1, keepdim=True).squeeze(-1),
    "addr": lambda vec1, vec2: vec1[:, None] * vec2,
    "baddbmm": lambda batch1, batch2: torch.bmm(batch1, batch2),
}
COS_LARGE_ANGLE = Entry(
    "cos-large-angle",
    "cos sin",
    "it degrades with the angle: a cosine has 50 dB up to 12, 42 dB up to 30 and 17 dB up to 500, which breaks RoPE",
    "compute the table on the host and pass it in: `forward(x, angles.cos(), angles.sin())`",
    when=lambda op: op.varies() and op.range().magnitude > 7,
    precisions=FP16,
    may=True,
    no_rewrite="fp16 has lost the angle's fraction before any op could reduce it",
    db=(5, 60),
    blames=EITHER,
    example=lambda: (torch.cos, torch.rand(4, 16) * 500),
)


def _along_memory(op: OpView) -> bool:
    if op.before[0].channels_last and len(op.shape()) == 4:
        return bool(op["dim"] == 1)
    return op.is_last(op["dim"])


def _sum_along_the_last_dim(op: OpView, input: Tensor, dim: int, **_: Any) -> Tensor:
    turned = input.transpose(dim, -1)
    return turned.flatten(0, -2).cumsum(-1).view(turned.shape).transpose(dim, -1)


CUMSUM_INNER_DIM = Entry(
    "cumsum-inner-dim",
    "cumsum",
    "with negative values, the sums are wrong (-3 dB) unless the dim is the last, or after a convolution dim 1",
    "sum the rows of a matrix: `y = x.transpose(dim, -1)`, and `y.flatten(0, -2).cumsum(-1).view_as(y)`",
    when=lambda op: op.kinds == ("float", "float") and not _along_memory(op) and op.range().low < 0,
    precisions=EIGHT_BITS,
    cause="QNN",
    may=True,
    db=NOISE,
    rewrite=replace_with(_sum_along_the_last_dim),
    example=lambda: (torch.cumsum, torch.randn(2, 3, 4, 5), 1),
)
CUMSUM_RANK_5 = Entry(
    "cumsum-rank-5",
    "cumsum",
    "with five dims it is not delegated",
    CUMSUM_INNER_DIM.workaround,
    when=lambda op: len(op.shape()) == 5 and op.varies(),
    errors=(NotDelegated,),
    says="incorrect Rank 5",
    rewrite=CUMSUM_INNER_DIM.rewrite,
    example=lambda: (torch.cumsum, torch.randn(1, 4, 2, 3, 3), 3),
    example_at="16a8w",
)


def _spans_a_byte(op: OpView) -> bool:
    """Whether 8 bits are too few to tell the smallest divisor from 0."""
    least, most = op.measured(lambda each: torch.as_tensor(each.value("other")).abs())
    return least < most / 255


DIVISION_OF_ZEROS = Entry(
    "division-of-zeros",
    "div",
    "where both operands round to 0, the quotient is the largest value of its range: 1 for -1 in F.normalize",
    "keep the divisor away from 0, as in `x / y.clamp(min=0.05)`, or use `precision='16a8w'`",
    when=lambda op: op.varies("other") and _spans_a_byte(op),
    precisions=EIGHT_BITS,
    may=True,
    no_rewrite="the smallest divisor that matters is the model's to choose",
    limit=True,
    blames=EITHER,
    example=lambda: (torch.div, torch.tensor([-0.005, -3.0, 1.0, 3.0]), torch.tensor([0.005, 3.0, 1.0, 3.0])),
)
FP16_OVERFLOW = Entry(
    "fp16-overflow",
    "add sub mul pow square exp linear matmul",
    "beyond fp16's range a result saturates at 131008, where it should be right or inf",
    "scale the values down first, as in `(x / 64).pow(2)`, or use `precision='16a8w'`",
    when=lambda op: op.kinds[1] == "float" and op.measured(lambda x: x.result().nan_to_num(0, 0, 0)).magnitude > 131008,
    precisions=FP16,
    may=True,
    no_rewrite="where to scale back depends on the rest of the model",
    limit=True,
    blames=EITHER,
    example=lambda: (torch.add, torch.tensor([6e4, 1.0]), torch.tensor([9e4, 1.0])),
)
ISINF = Entry(
    "isinf",
    "isinf",
    "it passes validation, and then HTP cannot build it",
    "test for a bound that fp16 holds, before anything overflows: `x.abs() > 6e4`",
    **BUILD_FAILS,
    no_rewrite="on HTP, a comparison does not see an infinite input as large",
    example=lambda: (torch.isinf, torch.randn(4, 8)),
)


def _append_a_small_value(op: OpView) -> Replacement:
    """One more element widens the result's range, and changes no other."""
    argument = _ARGUMENT_OF_THE_LOG.get(op.name, lambda x: x)
    base = {"log2": 2, "log10": 10}.get(op.name)
    small = torch.tensor([op.range_out.high * math.log(base or math.e) - _WIDE_ENOUGH]).exp()

    def log(input: Tensor) -> Any:
        natural = torch.cat([argument(input).flatten(), small]).log()[:-1].view(input.shape)
        return natural / math.log(base) if base else natural

    return log


LOG_OF_SMALL_VALUES = Entry(
    "log-of-small-values",
    "log log2 log10 log1p acosh asinh",
    "at 16 bits, if the natural logarithms and 0 lie within a range of 4, the result is noise: 0 dB or worse",
    "widen that range with one small value: `torch.cat([x.flatten(), small]).log()[:-1].view(x.shape)`",
    when=lambda op: op.varies() and op.range_out.span * math.log({"log2": 2, "log10": 10}.get(op.name, math.e)) < 4,
    precisions=SIXTEEN_BITS,
    cause="QNN or its emulator",
    db=NOISE,
    rewrite=_append_a_small_value,
    example=lambda: (torch.log, torch.rand(4, 16) * 3 + 1),
)


MAX_DIM_OF_TWO = Entry(
    "max-dim-of-two",
    "max min",
    "if the result's first dim is 2, only half of the values is written, and the rest are zeros or garbage",
    "write `x.amax(dim)` and `x.argmax(dim)`, or `amin` and `argmin`",
    when=lambda op: op["dim"] is not None and op.shape_out[:1] == (2,) and op.uses_result(0),
    errors=(OutputMismatch, ExecutionError),
    cause="builders/op_max_dim.py takes a tensor of length 2 for a pair",
    rewrite=decompose,
    example=lambda: (torch.max, torch.randperm(48).view(2, 4, 6) / 10, 1),
)


def _keeps_its_indices(op: OpView) -> bool:
    """A pass splits the indices off only if the op came from the function, which no rewritten graph remembers."""
    sources = [source for _, source in op.node.meta.get("source_fn_stack", ())]
    is_split = sources[-1:] in ([torch.max], [torch.min]) and not op.context.any_input
    return op["dim"] is not None and op.varies() and bool(op.uses_result(1)) and not is_split


MAX_METHOD_WITH_INDICES = Entry(
    "max-method-with-indices",
    "max min",
    "if the indices of the method x.max(dim) are used, the compiler crashes, or the op is not delegated",
    "write `x.amax(dim)` and `x.argmax(dim)`, or `amin` and `argmin`",
    when=_keeps_its_indices,
    errors=(LoweringError, NotDelegated),
    says=f"{CRASHED}|{WRONG_TYPES}",
    cause="_passes/decompose_minmaxdim.py knows the function torch.max, and not the method",
    rewrite=decompose,
    example=lambda: (lambda x: tuple(x.max(-1)), torch.randperm(360).view(1, 36, 10) / 100),
)
POW_BROADCAST_BASE = Entry(
    "pow-broadcast-base",
    "pow",
    "if the base is broadcast along the last dim, results land in the wrong places, and vary from run to run",
    "expand the base first: `base.expand(shape).pow(exponent)`",
    when=lambda op: op.overload == "Tensor_Tensor" and op.shape()[-1:] != op.shape_out[-1:],
    precisions=QUANTIZED,
    may=True,
    rewrite=replace_with(lambda op, input, exponent: input.expand(op.shape_out).pow(exponent)),
    example=lambda: (torch.pow, torch.rand(5, 1) * 3 + 0.5, torch.rand(5) * 2 + 0.5),
)


def _use_exp(op: OpView) -> Replacement:
    if op["input"] <= 0:
        raise Unsupported("its base is not positive")
    return lambda input, exponent: (exponent * math.log(input)).exp()


POW_SCALAR_BASE = Entry(
    "pow-scalar-base",
    "pow",
    "2 ** [-1, 0, 1, 2] gives [0.5, 1, 0, 0]",
    "write `torch.exp(x * math.log(2))`",
    when=lambda op: op.overload == "Scalar",
    precisions=QUANTIZED,
    rewrite=_use_exp,
    example=lambda: (torch.pow, 2.0, torch.tensor([-1.0, 0.0, 1.0, 2.0])),
)


def _split_product_and_sum(op: OpView) -> Replacement:
    def times(factor: float, x: Tensor) -> Tensor:
        return x if factor == 1 else x * factor

    def total(input: Tensor, beta: float = 1, alpha: float = 1, value: float = 1, **operands: Tensor) -> Tensor:
        product = times(alpha * value, _PRODUCTS[op.name](**operands))
        return times(beta, input) + product if beta else product  # with a beta of 0, the input may hold anything

    return (lambda input, end, weight: input + (end - input) * weight) if op.name == "lerp" else total


COMPOUND_ARITHMETIC = Entry(
    "compound-arithmetic",
    "addbmm addcdiv addcmul addmv addr baddbmm lerp",
    "it stays in float, or on the CPU beside quantized ops; addbmm, addmv and lerp stay on the CPU at fp16 too",
    "write the product and the sum apart, as in `beta * c + alpha * torch.bmm(a, b)`",
    when=lambda op: op.config.precision_at(op.node).activation_bits or op.name in ("addbmm", "addmv", "lerp"),
    errors=(QuantizeError, NotDelegated),
    cause="the quantizer has no rule for it, and it is decomposed only afterwards",
    rewrite=_split_product_and_sum,
    example=lambda: (partial(torch.addcmul, value=0.5), *torch.randn(3, 2, 3, 4, 5)),
)
RELU6_FUNCTION = Entry(
    "relu6-function",
    "relu6",
    "F.relu6 stays in float",
    "write `nn.ReLU6()` or `F.hardtanh(x, 0, 6)`",
    rewrite=replace_with(lambda op, input: F.hardtanh(input, 0.0, 6.0)),
    example=lambda: (F.relu6, torch.randn(2, 3, 4, 5) * 5),
    **without_a_rule(),
)


def _cancels_an_offset(op: OpView) -> bool:
    shifts = op.varies() and not op.varies("other") and op.kinds[1] == "float"
    return shifts and op.range().span > 30 * op.range_out.span


SUB_FAR_BELOW_ITS_OPERAND = Entry(
    "sub-far-below-its-operand",
    "add sub",
    "with a constant, a result of a 40th of the other operand's range has 46 dB, and one of a 200th has 37 dB",
    "take the offset out earlier, as in the bias of the layer before, or use `precision='fp16'`",
    when=_cancels_an_offset,
    precisions=SIXTEEN_BITS,
    may=True,
    no_rewrite="any other way to take the offset out has to round it as well",
    db=(20, 60),
    example=lambda: (torch.sub, torch.rand(4, 64) + 179.5, 180.0),
)
SUM_OF_A_PRODUCT = Entry(
    "sum-of-a-product",
    "sum",
    "at 16 bits, the row sums of a matrix times a vector are noise (-7 dB) if the summed dim is dropped",
    "keep the dim: `(m * v).sum(-1, keepdim=True).squeeze(-1)`",
    when=lambda op: len(op.shape()) == 2 and len(op.shape_out) == 1 and any(x.name == "mul" for x in op.before),
    precisions=SIXTEEN_BITS,
    htp="<v73",
    may=True,
    db=NOISE,
    rewrite=replace_with(lambda op, input, dim, **_: input.sum(dim, keepdim=True).squeeze(tuple(dim))),
    example=lambda: (lambda m, v: (m * v).sum(-1), torch.randn(16, 8), torch.randn(8)),
)
SUM_OF_EVERYTHING = Entry(
    "sum-of-everything",
    "sum",
    "a sum without dims stays in float",
    "name every dim: `x.sum((0, 1, 2), keepdim=True)`",
    **without_a_rule(overload="default"),
    rewrite=replace_with(lambda op, input, **_: input.sum(list(range(input.dim())), keepdim=True).view(())),
    example=lambda: (torch.sum, torch.randn(2, 3, 4) + 1),
)
ASINH_NEGATIVE = Entry(
    "asinh-negative",
    "asinh",
    "it degrades for negative values: down to -10, it has 41 dB at fp16, and errors of 45 steps at 8 bits",
    "write `y = x.abs().asinh()`, and `torch.where(x < 0, -y, y)`",
    when=lambda op: op.range().low < -3,
    precisions=FP16 + EIGHT_BITS,
    cause="it is computed as log(x + sqrt(x * x + 1)), whose terms cancel",
    may=True,
    db=(20, 60),
    rewrite=replace_with(lambda op, input: torch.where(input < 0, -(positive := input.abs().asinh()), positive)),
    example=lambda: (torch.asinh, torch.linspace(-10, -1, 64)),
    example_at="fp16",
)


def _flatten_first(op: OpView) -> Replacement:
    dim = [0] if op.name == "linalg_vector_norm" else 0
    return lambda input, **rest: same_op(op, dim=dim)(input=input.flatten(), **rest).view(op.shape_out)


KEEPDIM_WITHOUT_DIM = Entry(
    "keepdim-without-dim",
    "argmax argmin linalg_vector_norm",
    "with keepdim and no dim, the result has one dim where it should keep all",
    "drop `keepdim`, and add the dims with `.view(1, 1, 1)`",
    when=lambda op: op["keepdim"] and op["dim"] is None and len(op.shape()) > 1,
    errors=(OutputMismatch, QuantizeError),
    says=CHANGED_FORM,
    rewrite=_flatten_first,
    example=lambda: (partial(torch.argmax, keepdim=True), torch.arange(24.0).view(4, 6)),
)
MAX_OF_A_VECTOR = Entry(
    "max-of-a-vector",
    "max min",
    "along the only dim of a vector, the builder raises TypeError",
    "write `x.amax(0, keepdim=True)` and `x.argmax(0, keepdim=True)`",
    when=lambda op: op["dim"] is not None and len(op.shape()) == 1 and not op["keepdim"],
    errors=(LoweringError,),
    says="0-d tensor",
    rewrite=decompose,
    example=lambda: (torch.max, torch.randperm(24) / 10, 0),
)
RELU_ALWAYS_ZERO = Entry(
    "relu-always-zero",
    "relu",
    "if all its inputs were negative in calibration, it returns 0.0001 for many, and not 0",
    "remove the dead layer, or calibrate on inputs that reach it",
    when=lambda op: op.range().high < 0,
    precisions=SIXTEEN_BITS,
    may=True,
    no_rewrite="the remedy is other calibration data",
    blames=EITHER,
    example=lambda: (torch.relu, torch.rand(4, 8) * 2.9 - 3),
)
RSUB_ALPHA = Entry(
    "rsub-alpha",
    "rsub",
    "with a tensor and alpha, the result is wrong: 5 dB",
    "write `other - alpha * x`",
    when=lambda op: op.overload == "Tensor" and op["alpha"] != 1,
    rewrite=replace_with(lambda op, input, other, alpha: other - input * alpha),
    example=lambda: (partial(torch.rsub, alpha=2), *torch.randn(2, 2, 3, 4, 5)),
)
SIGMOID_TAIL = Entry(
    "sigmoid-tail",
    "sigmoid silu",
    "a sigmoid is coarse near 0: if all inputs lie below -6, it has 12 dB at fp16, and 30 dB at 16 bits",
    "for such inputs, write `e = x.exp()` and `e / (1 + e)`",
    when=lambda op: op.range().high < -2,
    precisions=FP16 + SIXTEEN_BITS,
    may=True,
    no_rewrite="that form overflows for inputs above 11",
    db=(3, 60),
    blames=EITHER,
    example=lambda: (torch.sigmoid, torch.rand(4, 16) * 4 - 10),
    example_at="fp16",
)
GELU_OF_SMALL_VALUES = Entry(
    "gelu-of-small-values",
    "gelu",
    "at 16 bits, if the inputs and 0 lie within a range of 0.00017, it is wrong: 14 dB at 0.00001, and 0 dB at 0.0001",
    "for such inputs, write `x * (0.5 + 0.39894 * x)`",
    when=lambda op: op.varies() and op.range().span < 1.75e-4,
    precisions=SIXTEEN_BITS,
    may=True,
    db=(-10, 30),
    blames=EITHER,
    # The series of both forms of GELU is exact up to 0.05, which is over 250 times the operand's calibrated range.
    rewrite=replace_with(lambda op, input, **_: input * (input / math.sqrt(2 * math.pi) + 0.5)),
    example=lambda: (F.gelu, torch.randn(16, 64) * 1e-5),
)


def _share_of_the_tail(op: OpView) -> Tensor:
    """The error comes from the inputs below -1. This is its size beside the result's, but for a factor."""
    return ((op.value() < -1).float().mean() / op.result().square().mean()).sqrt()  # type: ignore[no-any-return]


GELU_TAIL = Entry(
    "gelu-tail",
    "gelu",
    "it is off by up to 0.002, which shows if most inputs are negative: 48 dB in Whisper, and 31 dB around -4",
    "if your task can bear that error, pass `allow_inexact={'aten.gelu.default'}` with a task check",
    when=lambda op: op.measured(_share_of_the_tail).high > 4.5,
    precisions=FP16 + SIXTEEN_BITS,
    may=True,
    no_rewrite="approximate='tanh' has the same error",
    db=(10, 60),
    example=lambda: (F.gelu, torch.randn(16, 64) * 0.7 - 4),
)
TAN_NEAR_A_POLE = Entry(
    "tan-near-a-pole",
    "tan",
    "beyond the first period it is 3% off near a pole: about 30 dB",
    "reduce the angle on the host, and pass `x.remainder(math.pi)` in",
    when=lambda op: op.range().magnitude > 2 and op.range_out.magnitude > 5,
    precisions=FP16 + SIXTEEN_BITS,
    cause="it is computed as sin / cos, and the cosine's error grows with the angle",
    may=True,
    no_rewrite="rounding has lost the angle's fraction before any op could reduce it",
    db=(15, 60),
    example=lambda: (torch.tan, torch.tensor([-7.8984375, -4.59375, 0.5, 4.59375, 7.8984375])),
    example_at="fp16",
)
ANY_TO_A_SCALAR = Entry(
    "any-to-a-scalar",
    "any",
    "a result without dims comes out with one",
    "keep the dim: `x.flatten().any(0, keepdim=True)`",
    when=lambda op: not op.shape_out and op.varies(),
    may=True,
    no_rewrite="it takes another output shape, which is the caller's to change",
    example=lambda: (torch.any, torch.randn(8, 3) > 1),
)
ASIN_AT_THE_EDGE = Entry(
    "asin-at-the-edge",
    "asin acos",
    "quantizing can round an input near -1 or 1 out of the domain, and its result is then far off: 0 for -1.57",
    "keep the inputs inside the domain: `x.clamp(-0.99, 0.99)`",
    when=lambda op: op.range().magnitude > 0.99,
    precisions=QUANTIZED,
    may=True,
    no_rewrite="clamping changes the result, which is the model's to allow",
    limit=True,
    blames=EITHER,
    example=lambda: (torch.acos, torch.linspace(-1, 1, 5)),
    example_at="16a8w",
)


def _change_in_a_step(op: OpView) -> Tensor:
    x = op.value()
    function: Callable[[Tensor], Tensor] = op.target
    half_a_step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 510
    return function(x + half_a_step) - function(x - half_a_step)


def _is_steep_on_an_input(op: OpView) -> bool:
    """Whether one 8-bit step of the graph's input can move the result by more than a twentieth of its peak.

    Of fewer values, it is likely that none is rounded the other way.
    """
    is_first = op.before[0].is_input and op.kinds == ("float", "float") and math.prod(op.shape()) > 100
    return is_first and op.measured(_change_in_a_step).magnitude > op.range_out.magnitude / 20


INPUT_ROUNDED_THE_OTHER_WAY = Entry(
    "input-rounded-the-other-way",
    "sin cos tan ceil floor round trunc",
    "2% of a graph's inputs are rounded to the further level, which shows where an op is steep: 9 steps in a sine",
    "use `precision='16a8w'`, or round the inputs to their levels before you pass them",
    when=_is_steep_on_an_input,
    precisions=EIGHT_BITS,
    cause="HTP's own rounding of an input is off by up to a twentieth of a step",
    may=True,
    no_rewrite="it happens before the first op",
    db=(20, 60),
    example=lambda: (torch.sin, torch.rand(40, 40) * 20 - 10),
)
