"""Faults of casts, and of arithmetic on integers and booleans."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.entry import (
    CHANGED_FORM,
    EIGHT_BITS,
    EXACT_IN_FP16,
    FP16,
    IN_FLOAT,
    NOISE,
    QUANTIZED,
    WRONG_TYPES,
    Entry,
)

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site

_CASTS = "to _to_copy type_as"


def _casts_codes(site: Site) -> bool:
    """A boolean is right at 8 bits, and an int64 input of the graph at 16."""
    is_right = site.dtype("input") == "bool"
    if site.config.precision_at(site.node).activation_bits == 16:
        is_right = site.dtype("input") == "int64" and site.before[0].is_input
    return site.is_discrete("input") and site.kinds[1] == "float" and site.varies() and not is_right


def _casts_more_than_0_and_1(site: Site) -> bool:
    if site.kinds == ("int", "bool"):
        return site.range().low < 0 or site.range().high > 1
    return site.kinds == ("float", "bool")


def _on_integers(site: Site) -> bool:
    return site.kinds == ("int", "int") and site.varies()


ENTRIES = [
    Entry(
        "cast-float-to-bool",
        _CASTS,
        "negative values come out False, and at 8 bits zeros True; an integer above 1 is kept, as a cast back shows",
        "write `x != 0`",
        when=_casts_more_than_0_and_1,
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
        "from an integer it gives other numbers, such as -27 for 93, and from uint8 or bool it is not delegated",
        "look the value up: `table.index_select(0, i.flatten()).view(i.shape)`, with `table = torch.arange(256.0)`",
        when=_casts_codes,
        precisions=QUANTIZED,
        errors=(OutputMismatch, NotDelegated),
        cause="probably builders/op_to.py casts the codes",
        says=WRONG_TYPES,
        db=NOISE,
    ),
    Entry(
        "cast-uint8-to-float",
        f"{_CASTS} add sub mul div",
        "from uint8, bright pixels come out as 1",
        "write `(frame.int() + 0).float()`",
        when=lambda s: s.dtype("input") == "uint8" and s.kinds[1] == "float" and s.varies(),
        precisions=FP16,
        db=NOISE,
    ),
    Entry(
        "mul-by-mask",
        "add sub rsub mul div",
        "an integer or boolean operand is cast to float and left unquantized, and HTP rejects the mixed types",
        "for a mask, write `torch.where(mask != 0, x, 0.0)`",
        when=lambda s: s.kinds[1] == "float" and any(s.is_discrete(n) and s.varies(n) for n in ("input", "other")),
        precisions=QUANTIZED,
        errors=(NotDelegated, OutputMismatch, QuantizeError),
        says=f"{WRONG_TYPES}|{IN_FLOAT}",
    ),
    Entry(
        "any-of-numbers",
        "any",
        "on numbers, fractions count as False, and 1 and -1 cancel",
        "write `(x != 0).any(dim)`",
        when=lambda s: s.kinds[0] != "bool" and s.varies(),
        cause="_passes/decompose_any.py adds the values up as int32, and its cast to bool before that is lost",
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
        "floor-divide-by-a-number",
        "floor_divide",
        "an integer that is divided by a Python number makes a pass raise",
        "divide by a tensor: `i // self.width`, with `self.register_buffer('width', torch.tensor([8]))`",
        when=lambda s: _on_integers(s) and not s.dtype("other"),
        precisions=FP16,
        errors=(LoweringError,),
        says="DecomposeFloorDivide",
    ),
    Entry(
        "floor-divide-large-integers",
        "floor_divide",
        "integers are divided in fp16, so beyond 2,048 the quotient can be wrong",
        "return `i`, and divide it on the host; or count the multiples below it: `(i[..., None] >= multiples).sum(-1)`",
        when=lambda s: _on_integers(s) and s.range().magnitude > EXACT_IN_FP16,
        cause="_passes/decompose_floor_divide.py divides in float",
        may=True,
        htp=">=v69",
    ),
    Entry(
        "integer-remainder",
        "remainder fmod div",
        "on integers, a remainder or a rounded quotient turns into float32, or is not delegated",
        "for integers below 2,048, write `i - i // d * d`, with `d` a tensor",
        when=_on_integers,
        errors=(QuantizeError, NotDelegated, OutputMismatch),
        says=f"{WRONG_TYPES}|{CHANGED_FORM}",
    ),
    Entry(
        "integer-product",
        "mul",
        "a product of integers is refused in some processes, and accepted in others",
        "for a mask, write `torch.where(mask != 0, i, 0)`; for a small factor, add: `i + i`",
        when=_on_integers,
        errors=(NotDelegated,),
        says=r"aten.mul.Tensor: .* has incorrect Value \d, expected <",
        cause="the validator seems to read an axis that was never set",
        may=True,
    ),
    Entry(
        "integer-negation",
        "neg bitwise_not",
        "`-i` on integers, and `~` on integers or booleans, are not delegated",
        "write `0 - i`, `-1 - i` or `mask.logical_not()`",
        when=lambda s: s.is_discrete("input") and s.varies(),
        errors=(NotDelegated,),
        says="bitwise_not|ElementWiseNeg",
    ),
    Entry(
        "integer-argmax",
        "argmax argmin",
        "the quantizer takes its integers for floats, and the quantized graph cannot run",
        "write `torch.where(i == i.amax(-1, keepdim=True), positions, len(positions)).amin(-1)`",
        when=_on_integers,
        precisions=QUANTIZED,
        errors=(QuantizeError,),
        says="for floats",
    ),
    Entry(
        "integer-sum",
        "sum",
        "a sum of integers or booleans is int64, which HTP rejects",
        "write `i.int().sum(dim, dtype=torch.int32)`",
        when=lambda s: s.dtype() == "int64" and s.varies(),
        errors=(NotDelegated,),
        says=WRONG_TYPES,
    ),
    Entry(
        "one-hot",
        "one_hot",
        "it is taken apart into comparisons that are not delegated",
        "write `(i.unsqueeze(-1) == classes).long()`, with `classes = torch.arange(n)`",
        when=lambda s: s.varies(),
        errors=(NotDelegated, QuantizeError),
        says="aten.(ge|lt).Scalar|LongTensor",
    ),
]
