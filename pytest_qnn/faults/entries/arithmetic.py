"""Faults of elementwise ops, casts, constants and reductions."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import ExecutionError, LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import EIGHT_BITS, FP16, QUANTIZED, SIXTEEN_BITS, Entry

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site

_CASTS = "to _to_copy type_as"
_NO_RULE = "the quantizer has no rule for it; between two quantized ops it goes unnoticed"


def _along_memory(site: Site) -> bool:
    if site.before[0].channels_last and len(site.shape()) == 4:
        return bool(site["dim"] % 4 == 1)
    return site.is_last(site["dim"])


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
        "cast-float-to-bool",
        _CASTS,
        "negative values should be True and come out False; at 8 bits zeros come out True too",
        "write `x != 0`",
        when=lambda s: s.kinds == ("float", "bool"),
    ),
    Entry(
        "cast-float-to-integer",
        _CASTS,
        "to an integer it gives the quantized codes, 255 for 9, and not the values",
        "keep the value in float with `x.trunc()`, or use `precision='fp16'`",
        when=lambda s: s.kinds == ("float", "int"),
        precisions=EIGHT_BITS,
        cause="probably builders/op_to.py casts the codes",
        no_rewrite="every way to an integer tensor goes through the same cast",
    ),
    Entry(
        "cast-integer-to-float",
        _CASTS,
        "from an integer it gives other numbers, such as -27 for 93",
        "cast outside the model and pass `ids.float()` as the input, or use `precision='fp16'`",
        when=lambda s: s.kinds == ("int", "float") and s.varies(),
        precisions=QUANTIZED,
        cause="probably builders/op_to.py casts the codes",
        no_rewrite="it takes another input type, which is the caller's to change",
    ),
    Entry(
        "cos-large-angle",
        "cos",
        "it degrades with the angle: 40 dB up to 30, 31 dB up to 100 and 17 dB up to 500, which breaks RoPE",
        "compute the table on the host and pass it in: `forward(x, angles.cos(), angles.sin())`",
        when=lambda s: s.varies() and s.value().abs().max() > 12,
        precisions=FP16,
        may=True,
        no_rewrite="fp16 has lost the angle's fraction before any op could reduce it",
    ),
    Entry(
        "cumsum-inner-dim",
        "cumsum",
        "with negative values, the sums are wrong (-3 dB) unless the dim is the last, or after a convolution dim 1",
        "sum the rows of a matrix: `y = x.transpose(dim, -1)`, and `y.flatten(0, -2).cumsum(-1).view_as(y)`",
        when=lambda s: s.kinds == ("float", "float") and not _along_memory(s) and s.value().min() < 0,
        precisions=EIGHT_BITS,
        cause="QNN",
        may=True,
    ),
    Entry(
        "floor-divide-mixed-integers",
        "floor_divide",
        "int32 by int64 gives int32, and should give int64",
        "give both one type: `a // b.to(a.dtype)`, and cast the result with `.long()`",
        when=lambda s: s.kinds == ("int", "int") and s.dtype("input") != s.dtype(),
    ),
    Entry(
        "fp16-overflow",
        "add sub mul pow square exp linear matmul",
        "beyond fp16's range a result saturates at 131008, where it should be right or inf",
        "scale the values down first, as in `(x / 64).pow(2)`, or use `precision='16a8w'`",
        when=lambda s: s.kinds[1] == "float" and s.result().nan_to_num(0, 0, 0).abs().max() > 131008,
        precisions=FP16,
        may=True,
        no_rewrite="where to scale back depends on the rest of the model",
    ),
    Entry(
        "isinf",
        "isinf",
        "it passes validation, and then HTP cannot build it",
        "test for a bound that fp16 holds, before anything overflows: `x.abs() > 6e4`",
        precisions=FP16,
        errors=(LoweringError,),
        no_rewrite="on HTP, a comparison does not see an infinite input as large",
    ),
    Entry(
        "log-of-small-values",
        "log log2 log10 log1p acosh asinh",
        "at 16 bits, a logarithm of small values is wrong, 0 dB or worse; log of 10 to 200 is right",
        "scale the argument up: `torch.log(64 * x) - math.log(64)`",
        when=lambda s: s.varies() and s.value().min() < 8,
        precisions=SIXTEEN_BITS,
        cause="QNN or its emulator",
        may=True,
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
        "mul-by-mask",
        "mul",
        "a boolean mask is cast to float and left unquantized, and HTP rejects the mixed types",
        "write `torch.where(mask, x, 0.0)`",
        when=lambda s: s.kinds[1] == "float" and any(s.dtype(n) == "bool" and s.varies(n) for n in ("input", "other")),
        precisions=QUANTIZED,
        errors=(NotDelegated,),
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
        "relu6-function",
        "relu6",
        "F.relu6 stays in float",
        "write `nn.ReLU6()` or `F.hardtanh(x, 0, 6)`",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=_NO_RULE,
        may=True,
    ),
    Entry(
        "stft-computed-window",
        "stft",
        "a window that is made in forward() fails an assertion, where it should be folded or refused",
        "make it in `__init__`: `self.register_buffer('window', torch.hann_window(n_fft))`",
        when=lambda s: s.is_computed("window"),
        precisions=FP16,
        errors=(LoweringError,),
    ),
    Entry(
        "sum-of-everything",
        "sum",
        "a sum without dims stays in float",
        "name every dim: `x.sum((0, 1, 2), keepdim=True)`",
        when=lambda s: s.overload == "default" and s.kinds[1] == "float",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=_NO_RULE,
        may=True,
    ),
    Entry(
        "t-function",
        "t",
        "x.t() stays in float",
        "write `x.transpose(0, 1)`",
        when=lambda s: s.varies() and s.kinds[1] == "float",
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        cause=_NO_RULE,
        may=True,
    ),
]
