"""Faults of elementwise ops, casts, constants and reductions."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, cast

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import (
    CHANGED_FORM,
    EIGHT_BITS,
    EITHER,
    FP16,
    IN_FLOAT,
    NO_RULE,
    NOISE,
    NOT_BUILT,
    NOT_STORED,
    QUANTIZED,
    SIXTEEN_BITS,
    Entry,
    stays_in_float,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from pytest_qnn.faults.site import Site


def _along_memory(site: Site) -> bool:
    if site.before[0].channels_last and len(site.shape()) == 4:
        return bool(site["dim"] % 4 == 1)
    return site.is_last(site["dim"])


def _divisors(site: Site) -> Tensor:
    return abs(site.value("other"))  # type: ignore[no-any-return]  # it can also be a number


def _spans_a_byte(site: Site) -> bool:
    """Whether 8 bits are too few to tell the smallest divisor from 0."""
    least, most = site.measured(_divisors)
    return least < most / 255


def _finite_results(site: Site) -> Tensor:
    return site.result().nan_to_num(0, 0, 0)  # type: ignore[no-any-return]


def _share_of_the_tail(site: Site) -> Tensor:
    """The error comes from the inputs below -1. This is its size beside the result's, but for a factor."""
    return ((site.value() < -1).float().mean() / site.result().square().mean()).sqrt()  # type: ignore[no-any-return]


def _cancels_an_offset(site: Site) -> bool:
    shifts = site.varies() and not site.varies("other") and site.kinds[1] == "float"
    return shifts and site.range().span > 30 * site.range_out.span


def _change_in_a_step(site: Site) -> Tensor:
    x = site.value()
    op = cast("Callable[[Tensor], Tensor]", site.node.target)
    half_a_step = (x.max().clamp(min=0) - x.min().clamp(max=0)) / 510
    return op(x + half_a_step) - op(x - half_a_step)


def _is_steep_on_an_input(site: Site) -> bool:
    """Whether one 8-bit step of the graph's input can move the result by more than a twentieth of its peak.

    Of fewer values, it is likely that none is rounded the other way.
    """
    is_first = site.before[0].is_input and site.kinds == ("float", "float") and math.prod(site.shape()) > 100
    return is_first and site.measured(_change_in_a_step).magnitude > site.range_out.magnitude / 20


ENTRIES = [
    Entry(
        "arange-fractional-step",
        "arange",
        "with a fractional step, the last element comes out as the first: -1 for 1",
        "make the range once, in `__init__`: `self.register_buffer('steps', torch.arange(-1, 1.5, 0.5))`",
        when=lambda s: s["step"] is not None and s["step"] % 1,
        precisions=SIXTEEN_BITS,
    ),
    Entry(
        "cos-large-angle",
        "cos",
        "it degrades with the angle: 50 dB up to 12, 42 dB up to 30 and 17 dB up to 500, which breaks RoPE",
        "compute the table on the host and pass it in: `forward(x, angles.cos(), angles.sin())`",
        when=lambda s: s.varies() and s.range().magnitude > 7,
        precisions=FP16,
        may=True,
        no_rewrite="fp16 has lost the angle's fraction before any op could reduce it",
        db=(5, 60),
        blames=EITHER,
    ),
    Entry(
        "cumsum-inner-dim",
        "cumsum",
        "with negative values, the sums are wrong (-3 dB) unless the dim is the last, or after a convolution dim 1",
        "sum the rows of a matrix: `y = x.transpose(dim, -1)`, and `y.flatten(0, -2).cumsum(-1).view_as(y)`",
        when=lambda s: s.kinds == ("float", "float") and not _along_memory(s) and s.range().low < 0,
        precisions=EIGHT_BITS,
        cause="QNN",
        may=True,
        db=NOISE,
    ),
    Entry(
        "division-of-zeros",
        "div",
        "where both operands round to 0, the quotient is the largest value of its range: 1 for -1 in F.normalize",
        "keep the divisor away from 0, as in `x / y.clamp(min=0.05)`, or use `precision='16a8w'`",
        when=lambda s: s.varies("other") and _spans_a_byte(s),
        precisions=EIGHT_BITS,
        may=True,
        no_rewrite="the smallest divisor that matters is the model's to choose",
        limit=True,
        blames=EITHER,
    ),
    Entry(
        "fp16-overflow",
        "add sub mul pow square exp linear matmul",
        "beyond fp16's range a result saturates at 131008, where it should be right or inf",
        "scale the values down first, as in `(x / 64).pow(2)`, or use `precision='16a8w'`",
        when=lambda s: s.kinds[1] == "float" and s.measured(_finite_results).magnitude > 131008,
        precisions=FP16,
        may=True,
        no_rewrite="where to scale back depends on the rest of the model",
        limit=True,
        blames=EITHER,
    ),
    Entry(
        "isinf",
        "isinf",
        "it passes validation, and then HTP cannot build it",
        "test for a bound that fp16 holds, before anything overflows: `x.abs() > 6e4`",
        errors=(LoweringError,),
        no_rewrite="on HTP, a comparison does not see an infinite input as large",
        says=NOT_BUILT,
    ),
    Entry(
        "log-of-small-values",
        "log log2 log10 log1p acosh asinh",
        "at 16 bits, if the natural logarithms and 0 lie within a range of 4, the result is noise: 0 dB or worse",
        "widen that range with one small value: `torch.cat([x.flatten(), small]).log()[:-1].view(x.shape)`",
        when=lambda s: s.varies() and s.range_out.span * math.log({"log2": 2, "log10": 10}.get(s.name, math.e)) < 4,
        precisions=SIXTEEN_BITS,
        cause="QNN or its emulator",
        db=NOISE,
    ),
    Entry(
        "max-dim-of-two",
        "max min",
        "if the result's first dim is 2, only half of the values is written, and the rest are zeros or garbage",
        "write `x.amax(dim)` and `x.argmax(dim)`, or `amin` and `argmin`",
        when=lambda s: s["dim"] is not None and s.shape_out[:1] == (2,) and s.uses_result(0),
        errors=(OutputMismatch, ExecutionError),
        cause="builders/op_max_dim.py takes a tensor of length 2 for a pair",
    ),
    Entry(
        "pow-broadcast-base",
        "pow",
        "if the base is broadcast along the last dim, results land in the wrong places, and vary from run to run",
        "expand the base first: `base.expand(shape).pow(exponent)`",
        when=lambda s: s.overload == "Tensor_Tensor" and s.shape()[-1:] != s.shape_out[-1:],
        precisions=QUANTIZED,
        may=True,
    ),
    Entry(
        "pow-scalar-base",
        "pow",
        "2 ** [-1, 0, 1, 2] gives [0.5, 1, 0, 0]",
        "write `torch.exp(x * math.log(2))`",
        when=lambda s: s.overload == "Scalar",
        precisions=QUANTIZED,
    ),
    Entry(
        "compound-arithmetic",
        "addbmm addcdiv addcmul addmv addr baddbmm lerp",
        "it stays in float, or on the CPU beside quantized ops; addbmm, addmv and lerp stay on the CPU at fp16 too",
        "write the product and the sum apart, as in `beta * c + alpha * torch.bmm(a, b)`",
        when=lambda s: s.config.precision_at(s.node).activation_bits or s.name in ("addbmm", "addmv", "lerp"),
        errors=(QuantizeError, NotDelegated),
        cause="the quantizer has no rule for it, and it is decomposed only afterwards",
    ),
    Entry(
        "relu6-function",
        "relu6",
        "F.relu6 stays in float",
        "write `nn.ReLU6()` or `F.hardtanh(x, 0, 6)`",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        when=stays_in_float,
        says=IN_FLOAT,
    ),
    Entry(
        "stft-computed-window",
        "stft",
        "a window that is made in forward() fails an assertion, where it should be folded or refused",
        "make it in `__init__`: `self.register_buffer('window', torch.hann_window(n_fft))`",
        when=lambda s: s.is_computed("window"),
        precisions=FP16,
        errors=(LoweringError,),
        says=NOT_STORED,
    ),
    Entry(
        "sub-far-below-its-operand",
        "add sub",
        "with a constant, a result of a 40th of the other operand's range has 46 dB, and one of a 200th has 37 dB",
        "take the offset out earlier, as in the bias of the layer before, or use `precision='fp16'`",
        when=_cancels_an_offset,
        precisions=SIXTEEN_BITS,
        may=True,
        no_rewrite="any other way to take the offset out has to round it as well",
        db=(20, 60),
    ),
    Entry(
        "sum-of-a-product",
        "sum",
        "at 16 bits, the row sums of a matrix times a vector are noise (-7 dB) if the summed dim is dropped",
        "keep the dim: `(m * v).sum(-1, keepdim=True).squeeze(-1)`",
        when=lambda s: len(s.shape()) == 2 and len(s.shape_out) == 1 and any(x.name == "mul" for x in s.before),
        precisions=SIXTEEN_BITS,
        htp="<v73",
        may=True,
        db=NOISE,
    ),
    Entry(
        "sum-of-everything",
        "sum",
        "a sum without dims stays in float",
        "name every dim: `x.sum((0, 1, 2), keepdim=True)`",
        when=lambda s: s.overload == "default" and stays_in_float(s),
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        says=IN_FLOAT,
    ),
    Entry(
        "t-function",
        "t",
        "x.t() stays in float",
        "write `x.transpose(0, 1)`",
        when=stays_in_float,
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=NO_RULE,
        may=True,
        says=IN_FLOAT,
    ),
    Entry(
        "asinh-negative",
        "asinh",
        "it degrades for negative values: down to -10, it has 41 dB at fp16, and errors of 45 steps at 8 bits",
        "write `y = x.abs().asinh()`, and `torch.where(x < 0, -y, y)`",
        when=lambda s: s.range().low < -3,
        precisions=FP16 + EIGHT_BITS,
        cause="it is computed as log(x + sqrt(x * x + 1)), whose terms cancel",
        may=True,
        db=(20, 60),
    ),
    Entry(
        "keepdim-without-dim",
        "argmax argmin linalg_vector_norm",
        "with keepdim and no dim, the result has one dim where it should keep all",
        "drop `keepdim`, and add the dims with `.view(1, 1, 1)`",
        when=lambda s: s["keepdim"] and s["dim"] is None and len(s.shape()) > 1,
        errors=(OutputMismatch, QuantizeError),
        says=CHANGED_FORM,
    ),
    Entry(
        "max-of-a-vector",
        "max min",
        "along the only dim of a vector, the builder raises TypeError",
        "write `x.amax(0, keepdim=True)` and `x.argmax(0, keepdim=True)`",
        when=lambda s: s["dim"] is not None and len(s.shape()) == 1 and not s["keepdim"],
        errors=(LoweringError,),
        says="0-d tensor",
    ),
    Entry(
        "relu-always-zero",
        "relu",
        "if all its inputs were negative in calibration, it returns 0.0001 for many, and not 0",
        "remove the dead layer, or calibrate on inputs that reach it",
        when=lambda s: s.range().high < 0,
        precisions=SIXTEEN_BITS,
        may=True,
        no_rewrite="the remedy is other calibration data",
        blames=EITHER,
    ),
    Entry(
        "rsub-alpha",
        "rsub",
        "with a tensor and alpha, the result is wrong: 5 dB",
        "write `other - alpha * x`",
        when=lambda s: s.overload == "Tensor" and s["alpha"] != 1,
    ),
    Entry(
        "sigmoid-tail",
        "sigmoid silu",
        "a sigmoid is coarse near 0: if all inputs lie below -6, it has 12 dB at fp16, and 30 dB at 16 bits",
        "for such inputs, write `e = x.exp()` and `e / (1 + e)`",
        when=lambda s: s.range().high < -2,
        precisions=FP16 + SIXTEEN_BITS,
        may=True,
        no_rewrite="that form overflows for inputs above 11",
        db=(3, 60),
        blames=EITHER,
    ),
    Entry(
        "gelu-tail",
        "gelu",
        "it is off by up to 0.002, which shows if most inputs are negative: 48 dB in Whisper, and 31 dB around -4",
        "if your task can bear that error, pass `allow_inexact={'aten.gelu.default'}` with a task check",
        when=lambda s: s.measured(_share_of_the_tail).high > 4.5,
        precisions=FP16 + SIXTEEN_BITS,
        may=True,
        no_rewrite="approximate='tanh' has the same error",
        db=(10, 60),
    ),
    Entry(
        "tan-near-a-pole",
        "tan",
        "beyond the first period it is 3% off near a pole: about 30 dB",
        "reduce the angle on the host, and pass `x.remainder(math.pi)` in",
        when=lambda s: s.range().magnitude > 2 and s.range_out.magnitude > 5,
        precisions=FP16 + SIXTEEN_BITS,
        cause="it is computed as sin / cos, and the cosine's error grows with the angle",
        may=True,
        no_rewrite="rounding has lost the angle's fraction before any op could reduce it",
        db=(15, 60),
    ),
    Entry(
        "any-to-a-scalar",
        "any",
        "a result without dims comes out with one",
        "keep the dim: `x.flatten().any(0, keepdim=True)`",
        when=lambda s: not s.shape_out and s.varies(),
        may=True,
        no_rewrite="it takes another output shape, which is the caller's to change",
    ),
    Entry(
        "asin-at-the-edge",
        "asin acos",
        "quantizing can round an input near -1 or 1 out of the domain, and its result is then far off: 0 for -1.57",
        "keep the inputs inside the domain: `x.clamp(-0.99, 0.99)`",
        when=lambda s: s.range().magnitude > 0.99,
        precisions=QUANTIZED,
        may=True,
        no_rewrite="clamping changes the result, which is the model's to allow",
        limit=True,
        blames=EITHER,
    ),
    Entry(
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
    ),
]
