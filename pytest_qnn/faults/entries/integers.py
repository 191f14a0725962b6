"""Faults of casts, and of arithmetic on integers and booleans."""

from __future__ import annotations

from functools import partial
from typing import Any

from pytest_qnn.errors import LoweringError, NotDelegated, OutputMismatch, QuantizeError
from pytest_qnn.faults.deferred import F, Kind, OpView, Range, Tensor, fx, queries, torch
from pytest_qnn.faults.entry import EXACT_IN_FP16, FP16, QUANTIZED, Entry
from pytest_qnn.faults.rewrite import Replacement, Unsupported, constant, replace_with, same_op
from pytest_qnn.faults.symptoms import CHANGED_FORM, EITHER, IN_FLOAT, NOISE, TYPES_REFUSED, WRONG_TYPES

_CASTS = "to _to_copy type_as"
_SMALL_TABLE = 2**8
_LARGEST_TABLE = 2**16


def _casts_more_than_0_and_1(op: OpView) -> bool:
    if op.kinds == ("int", "bool"):
        return op.range().low < 0 or op.range().high > 1
    return op.kinds == ("float", "bool")


CAST_FLOAT_TO_BOOL = Entry(
    "cast-float-to-bool",
    _CASTS,
    "negative values come out False, and at 8 bits zeros True; an integer above 1 is kept, as a cast back shows",
    "write `x != 0`",
    when=_casts_more_than_0_and_1,
    rewrite=replace_with(lambda op, input, **_: input != 0),
    example=lambda: (torch.Tensor.bool, torch.randint(-3, 3, (4, 8))),
)
CAST_FLOAT_TO_INTEGER = Entry(
    "cast-float-to-integer",
    _CASTS,
    "to an integer it gives the quantized codes at 8 bits, 255 for 9, and is not delegated at 16",
    "keep the value in float with `x.trunc()`, or use `precision='fp16'`",
    when=lambda op: op.kinds == ("float", "int"),
    precisions=QUANTIZED,
    errors=(OutputMismatch, NotDelegated),
    says=WRONG_TYPES,
    cause="probably builders/op_to.py casts the codes",
    no_rewrite="every way to an integer tensor goes through the same cast",
    example=lambda: (torch.Tensor.int, torch.tensor([-3.7, -1.3, 0.4, 2.6, 9.2])),
)


def _casts_codes(op: OpView) -> bool:
    """A boolean is right at 8 bits, and an int64 input of the graph at 16."""
    is_right = op.dtype("input") == "bool"
    if op.config.precision_at(op.node).activation_bits == 16:
        is_right = op.dtype("input") == "int64" and op.before[0].is_input
    return op.is_discrete("input") and op.kinds[1] == "float" and op.varies() and not is_right


def _as_float(op: OpView, operand: fx.Node) -> Replacement:
    """A cast of an argument. Where floats are quantized, an integer is looked up in a table.

    The table holds every value that the graph can give, if those are few. Otherwise it covers the calibrated range
    of the float that it makes, up to the next power of two, and clips beyond that as any quantized float does.
    """
    if OpView(op.context, operand).dtype() == "bool":
        return lambda x: torch.where(x, 1.0, 0.0)
    if not op.is_quantized:
        return lambda x: (x.int() + 0).float()
    first, last = map(int, op.bounds(operand)[:2])
    if max(last, 0) - min(first, 0) >= _SMALL_TABLE:
        calibrated = op.calibrated(operand)
        end = 2 ** int(max(calibrated.magnitude, 1)).bit_length() - 1
        first, last = max(first, -end if calibrated.low < 0 else 0), min(last, end)
    if last - first >= _LARGEST_TABLE:
        raise Unsupported("its integers have more values than 16 bits hold")
    table = torch.arange(first, last + 1.0)
    return lambda x: table.index_select(0, (x.int().clamp(first, last) - first).flatten()).view(x.shape)


def _cast_integers_to_float(op: OpView) -> Replacement:
    if op.node in Kind.CAST:
        cast = _as_float(op, op["input"])
        return lambda input, **_: cast(input)
    casts = {x: _as_float(op, op[x]) for x in ("input", "other") if op.is_discrete(x) and op.varies(x)}
    if op.name == "mul" and "bool" in (op.dtype("input"), op.dtype("other")) and len(op.before) == 2:
        mask, values = ("input", "other") if op.dtype("input") == "bool" else ("other", "input")
        return lambda **given: torch.where(given[mask], given[values], 0.0)
    return lambda **given: same_op(op)(**given | {name: cast(given[name]) for name, cast in casts.items()})


CAST_INTEGER_TO_FLOAT = Entry(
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
    rewrite=_cast_integers_to_float,
    example=lambda: (torch.Tensor.float, torch.randint(-99, 99, (4, 8)).int()),
)
CAST_UINT8_TO_FLOAT = Entry(
    "cast-uint8-to-float",
    f"{_CASTS} add sub mul div",
    "from uint8, bright pixels come out as 1",
    "write `(frame.int() + 0).float()`",
    when=lambda op: op.dtype("input") == "uint8" and op.kinds[1] == "float" and op.varies(),
    precisions=FP16,
    db=NOISE,
    rewrite=_cast_integers_to_float,
    example=lambda: (torch.Tensor.float, torch.randint(256, (4, 8)).byte()),
)
MUL_BY_MASK = Entry(
    "mul-by-mask",
    "add sub rsub mul div",
    "an integer or boolean operand is cast to float and left unquantized, and HTP rejects the mixed types",
    "for a mask, write `torch.where(mask != 0, x, 0.0)`",
    when=lambda op: op.kinds[1] == "float" and any(op.is_discrete(n) and op.varies(n) for n in ("input", "other")),
    precisions=QUANTIZED,
    errors=(NotDelegated, OutputMismatch, QuantizeError),
    says=f"{WRONG_TYPES}|{IN_FLOAT}",
    rewrite=_cast_integers_to_float,
    example=lambda: (torch.mul, torch.randn(2, 3, 4, 5), torch.randn(4, 5) > 0),
)


def _cast_the_parts(op: OpView) -> Replacement:
    def cast(node: fx.Node) -> Replacement:
        if queries.yields_float(node) or node not in op.context.varying:
            return lambda x: x if x.is_floating_point() else x.float()
        return _as_float(op, node)

    casts = [cast(node) for node in op["tensors"]]
    return lambda tensors, dim: torch.cat([each(x) for each, x in zip(casts, tensors, strict=True)], dim)


CAT_OF_INTEGERS_AND_FLOATS = Entry(
    "cat-of-integers-and-floats",
    "cat",
    "the quantizer takes an integer part for floats, as with the labels of SAM's points",
    "give all parts one type: `torch.cat([labels, -torch.ones(1, dtype=labels.dtype)])`",
    when=lambda op: (
        op.kinds[1] == "float" and op.node in op.context.varying and any("int" in x.dtype() for x in op.before)
    ),
    precisions=QUANTIZED,
    errors=(QuantizeError,),
    says="takes the integers",
    rewrite=_cast_the_parts,
    example=lambda: (lambda x, y: torch.cat([x, y], 1), torch.randint(4, (4, 3)), torch.randn(4, 5)),
)


def _join_the_padding(op: OpView, input: Tensor, pad: list[int], value: float | None, **_: Any) -> Tensor:
    if min(pad) < 0:
        raise Unsupported("it also crops")
    for dim, *sizes in zip(reversed(range(input.dim())), pad[::2], pad[1::2], strict=False):
        shapes = ((*input.shape[:dim], size, *input.shape[dim + 1 :]) for size in sizes)
        before, after = (torch.full(shape, value or 0, dtype=input.dtype) for shape in shapes)
        input = torch.cat([x for x in (before, input, after) if x.numel()], dim) if any(sizes) else input
    return input


PAD_OF_INTEGERS = Entry(
    "pad-of-integers",
    "pad",
    "on integers, such as the labels of SAM 2's points, it is not delegated",
    "join the padding yourself: `torch.cat([labels, self.padding], -1)`",
    when=lambda op: op.kinds[0] == "int" and op["mode"] == "constant" and op.varies(),
    **TYPES_REFUSED,
    rewrite=replace_with(_join_the_padding),
    example=lambda: (F.pad, torch.randint(9, (2, 3)), (0, 1), "constant", -1),
    example_at="16a8w",
)


def _compares_whole_floats(op: OpView) -> bool:
    is_of_floats = op.kinds[0] == "float" and op.node in op.context.varying
    return is_of_floats and all(op.context.bounds.of(op[name], op.node).whole for name in ("input", "other"))


def _compare_the_distance(op: OpView, input: Tensor, other: Any) -> Tensor:
    distance: Tensor = (input - other).abs()
    return distance < 0.5 if op.name == "eq" else distance > 0.5


EQUALITY_OF_WHOLE_FLOATS = Entry(
    "equality-of-whole-floats",
    "eq ne",
    "whole numbers in a quantized float, such as labels, are rounded, and then equal no other number",
    "write `(x - 1).abs() < 0.5`",
    when=_compares_whole_floats,
    precisions=QUANTIZED,
    blames=EITHER,
    may=True,
    limit=True,
    rewrite=replace_with(_compare_the_distance),
    example=lambda: (lambda a, b: torch.where(a, 7.0, -3.0) + torch.where(b, 1.0, 0.0) == 7, *torch.randn(2, 64).gt(0)),
)
ANY_OF_NUMBERS = Entry(
    "any-of-numbers",
    "any all",
    "on numbers, any counts fractions as False and lets 1 and -1 cancel, and all is not delegated",
    "write `(x != 0).any(dim)`",
    when=lambda op: op.kinds[0] != "bool" and op.varies(),
    errors=(OutputMismatch, NotDelegated),
    says=WRONG_TYPES,
    cause="_passes/decompose_any.py adds the values up as int32, and its cast to bool before that is lost",
    may=True,
    rewrite=replace_with(lambda op, input, **rest: same_op(op)(input=input != 0, **rest)),
    example=lambda: (torch.any, torch.tensor([[1.0, 0.0], [0.5, 0.0], [1.0, -1.0], [0.0, 0.0]]), 1),
)


def _absolute(x: Tensor, lowest: float) -> Tensor:
    return torch.where(x < 0, 0 - x, x) if lowest < 0 else x


def _int32(x: Tensor | int) -> Any:
    """With the addition, no pass merges the cast with the next one."""
    return x.int() + 0 if isinstance(x, torch.Tensor) and x.dtype not in (torch.int32, torch.int64) else x


def _divide_bit_by_bit(op: OpView) -> Replacement:
    """Long division takes no float. It has a step for each bit that the quotient can have."""
    dividends, divisors = op.bounds("input"), op.bounds("other")
    known = None
    if not op.varies("other"):
        known = constant(op, "other").long() if op.dtype("other") else torch.tensor(op["other"])
    least = max(1, divisors.low, -divisors.high)
    bits = max(1, int(dividends.magnitude // least).bit_length())
    floors = op.name in ("floor_divide", "remainder") or op["rounding_mode"] == "floor"
    dtype = getattr(torch, op.dtype())
    wide = torch.int64 if dtype == torch.int64 else torch.int32

    def doublings(divisor: Tensor) -> list[Any]:
        """A multiple that int32 cannot hold becomes its largest value, which fits into no dividend."""
        multiples = [_absolute(divisor, divisors.low)]
        for _ in range(bits - 1):
            last = multiples[-1]
            multiples.append(last + torch.minimum(last, 2**31 - 1 - last))
        return multiples

    stored = None if known is None else [each.to(wide).reshape(each.shape or (1,)) for each in doublings(known)]

    def divide(input: Tensor, other: Any, **_: Any) -> Any:
        input = _int32(input).to(wide)
        other = _int32(other).to(wide) if known is None else known
        multiples = stored or doublings(other)
        rest = _absolute(input, dividends.low)
        quotient = input - input
        for bit in reversed(range(bits)):
            fits = rest >= multiples[bit]
            rest = torch.where(fits, rest - multiples[bit], rest)
            quotient = torch.where(fits, quotient + 2**bit, quotient)
        if dividends.low < 0 or divisors.low < 0:
            opposite = torch.bitwise_xor(input < 0, other < 0) if divisors.low < 0 else input < 0
            quotient = torch.where(opposite, 0 - quotient, quotient)
            rest = torch.where(input < 0, 0 - rest, rest)
            if floors:
                rounds_down = opposite & (rest != 0)
                quotient = torch.where(rounds_down, quotient - 1, quotient)
                rest = torch.where(rounds_down, rest + (other if divisors.low < 0 else multiples[0]), rest)
        result = rest if op.name in ("remainder", "fmod") else quotient
        return result.to(dtype).reshape(op.shape_out)

    return divide


FLOOR_DIVIDE_MIXED_INTEGERS = Entry(
    "floor-divide-mixed-integers",
    "floor_divide",
    "int32 by int64 gives int32, and should give int64",
    "give both one type: `a // b.to(a.dtype)`, and cast the result with `.long()`",
    when=lambda op: op.kinds == ("int", "int") and op.dtype("input") != op.dtype(),
    rewrite=_divide_bit_by_bit,
    example=lambda: (torch.floor_divide, torch.randint(-20, 20, (4, 3)).int(), torch.tensor([-3, 2, 5])),
)


def _on_integers(op: OpView) -> bool:
    return op.kinds == ("int", "int") and op.varies()


FLOOR_DIVIDE_BY_A_NUMBER = Entry(
    "floor-divide-by-a-number",
    "floor_divide",
    "an integer that is divided by a Python number makes a pass raise",
    "divide by a tensor: `i // self.width`, with `self.register_buffer('width', torch.tensor([8]))`",
    when=lambda op: _on_integers(op) and not op.dtype("other"),
    precisions=FP16,
    errors=(LoweringError,),
    says="DecomposeFloorDivide",
    rewrite=_divide_bit_by_bit,
    example=lambda: (torch.floor_divide, torch.randint(900, (4, 8)), 8),
)
FLOOR_DIVIDE_LARGE_INTEGERS = Entry(
    "floor-divide-large-integers",
    "floor_divide",
    "integers are divided in fp16, so beyond 2,048 the quotient can be wrong",
    "return `i`, and divide it on the host; or count the multiples below it: `(i[..., None] >= multiples).sum(-1)`",
    when=lambda op: _on_integers(op) and op.range().magnitude > EXACT_IN_FP16,
    cause="_passes/decompose_floor_divide.py divides in float",
    may=True,
    htp=">=v69",
    rewrite=_divide_bit_by_bit,
    example=lambda: (partial(torch.floor_divide, other=torch.tensor([7])), torch.randint(60000, (4, 64))),
)
INTEGER_REMAINDER = Entry(
    "integer-remainder",
    "remainder fmod div",
    "on integers, a remainder or a rounded quotient turns into float32, or is not delegated",
    "for integers below 2,048, write `i - i // d * d`, with `d` a tensor",
    when=_on_integers,
    errors=(QuantizeError, NotDelegated, OutputMismatch),
    says=f"{WRONG_TYPES}|{CHANGED_FORM}",
    rewrite=_divide_bit_by_bit,
    example=lambda: (torch.remainder, torch.randint(900, (4, 8)), 8),
)


def _by_doubling(x: Tensor, factor: int) -> Tensor:
    if factor <= 0:
        return 0 - _by_doubling(x, -factor) if factor else x - x
    if factor == 1:
        return x
    rest = _by_doubling(x + x, factor // 2)
    return rest + x if factor % 2 else rest


def _multiply_bit_by_bit(op: OpView) -> Replacement:
    """Long multiplication, with a step for each bit of the smaller operand. For a mask, that is one selection."""
    dtype = getattr(torch, op.dtype())
    if not op.dtype("other"):
        return lambda input, other: _by_doubling(input, other)
    proven = {name: op.range(name) for name in ("other", "input")}
    if not any(each.low >= 0 and each.high <= 1 for each in proven.values()):
        proven = {name: Range(*op.bounds(name)[:2]) for name in proven}
    small, large = sorted(proven, key=lambda name: (proven[name].magnitude, proven[name].span))
    factors = proven[small]

    def multiply(**given: Tensor) -> Tensor:
        factor, values = _int32(given[small]), _int32(given[large])
        rest = _absolute(factor, factors.low)
        product: Any = None
        for bit in reversed(range(max(1, int(factors.magnitude).bit_length()))):
            is_set = rest >= 2**bit
            rest = torch.where(is_set, rest - 2**bit, rest)
            term = torch.where(is_set, values, 0)
            product = term if product is None else product + product + term
        return (torch.where(factor < 0, 0 - product, product) if factors.low < 0 else product).to(dtype)

    return multiply


INTEGER_PRODUCT = Entry(
    "integer-product",
    "mul",
    "a product of integers is refused in some processes, and accepted in others",
    "for a mask, write `torch.where(mask != 0, i, 0)`; for a small factor, add: `i + i`",
    when=_on_integers,
    errors=(NotDelegated,),
    says=r"aten.mul.Tensor: .* has incorrect Value \d, expected <",
    cause="the validator seems to read an axis that was never set",
    may=True,
    rewrite=_multiply_bit_by_bit,
    example=lambda: (torch.mul, torch.randint(-9, 9, (4, 7)), 6),
)


def _subtract(op: OpView) -> Replacement:
    if op.dtype() == "bool":
        return lambda input: input.logical_not()
    return lambda input: (0 if op.name == "neg" else -1) - input


INTEGER_NEGATION = Entry(
    "integer-negation",
    "neg bitwise_not",
    "`-i` on integers, and `~` on integers or booleans, are not delegated",
    "write `0 - i`, `-1 - i` or `mask.logical_not()`",
    when=lambda op: op.is_discrete("input") and op.varies(),
    errors=(NotDelegated,),
    says="bitwise_not|ElementWiseNeg",
    rewrite=_subtract,
    example=lambda: (torch.neg, torch.randint(9, (4, 10))),
)


def _find_by_comparing(op: OpView, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    x = input.flatten() if dim is None else input.transpose(dim, -1) if not op.is_last(dim) else input
    best = x.amax(-1, keepdim=True) if op.name == "argmax" else x.amin(-1, keepdim=True)
    found = torch.where(x == best, torch.arange(x.shape[-1]), x.shape[-1]).amin(-1, keepdim=True)
    return (found if dim is None or op.is_last(dim) else found.transpose(dim, -1)).reshape(op.shape_out)


INTEGER_ARGMAX = Entry(
    "integer-argmax",
    "argmax argmin",
    "the quantizer takes its integers for floats, and the quantized graph cannot run",
    "write `torch.where(i == i.amax(-1, keepdim=True), positions, len(positions)).amin(-1)`",
    when=_on_integers,
    precisions=QUANTIZED,
    errors=(QuantizeError,),
    says="for floats",
    rewrite=replace_with(_find_by_comparing),
    example=lambda: (torch.argmax, torch.randint(90000, (4, 8)), -1),
)


def _sum_in_int32(op: OpView) -> Replacement:
    dims = op["dim"] or list(range(len(op.shape())))
    return lambda input, **_: (input.int() + 0).sum(dims, True, dtype=torch.int32).reshape(op.shape_out).long()


INTEGER_SUM = Entry(
    "integer-sum",
    "sum",
    "a sum of integers or booleans is int64, which HTP rejects",
    "write `i.int().sum(dim, dtype=torch.int32)`",
    when=lambda op: op.dtype() == "int64" and op.varies(),
    **TYPES_REFUSED,
    rewrite=_sum_in_int32,
    example=lambda: (torch.sum, torch.randint(99, (4, 7)), 1),
)
ONE_HOT = Entry(
    "one-hot",
    "one_hot",
    "it is taken apart into comparisons that are not delegated",
    "write `(i.unsqueeze(-1) == classes).long()`, with `classes = torch.arange(n)`",
    when=lambda op: op.varies(),
    errors=(NotDelegated, QuantizeError),
    says="aten.(ge|lt).Scalar|LongTensor",
    rewrite=replace_with(lambda op, input, **_: (input.unsqueeze(-1) == torch.arange(op.shape_out[-1])).long()),
    example=lambda: (F.one_hot, torch.randint(8, (4,)), 8),
)
