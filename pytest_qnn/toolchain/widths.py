"""What the user lowers as it is must not carry another precision's name, nor be judged by its floor."""

from __future__ import annotations

import re
from typing import Any

from torch.fx import GraphModule

from pytest_qnn.errors import InputError, QuantizeError
from pytest_qnn.precision import Precision
from pytest_qnn.records import Program
from pytest_qnn.toolchain.quantize import activation_bits, weight_bits


def check_program(program: Program, precision: Precision, method: str | None = None) -> None:
    """With no method named, it is enough that one of them has the precision."""
    _check([achieved for name, achieved in program.achieved_by_method.items() if method in (None, name)], precision)


def check_module(module: Any, precision: Precision) -> None:
    """A module with nothing quantized in it says nothing about the program."""
    if not isinstance(module, GraphModule):
        raise InputError(f"quantized must be what quantize() returned, not {type(module).__name__}.")
    activations = "+".join(f"{bits}a" for bits in sorted(activation_bits(module)))
    weights = "+".join(f"{bits}w" for bits in sorted(set(filter(None, weight_bits(module).values()))))
    _check([(activations or "fp16a") + weights] if activations or weights else [], precision)


def _check(achieved: list[str], precision: Precision) -> None:
    if not achieved or any(_fits(each, precision) for each in achieved):
        return
    if set(achieved) == {"fp16"}:
        raise QuantizeError(
            f"nothing in the program is quantized, so it is not {precision.name}. Pass precision='fp16'."
        )
    found = " and ".join(dict.fromkeys(achieved))
    raise QuantizeError(f"the program is quantized to {found}, not {precision.name}. Pass its precision.")


def _fits(achieved: str, precision: Precision) -> bool:
    """A mixture, such as "8a+fp16", goes by the name of any quantized precision in it."""
    if achieved == "int":
        return True
    if achieved == "fp16":
        return precision.weight_bits is None
    activations, weights = ({int(bits) for bits in re.findall(rf"(?<![p\d])(\d+){kind}", achieved)} for kind in "aw")
    same = precision.activation_bits in activations if activations else precision.activation_bits is None
    return same and (not weights or precision.weight_bits in weights)
