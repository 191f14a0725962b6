"""Ops that the backend does not know, and that are avoided by writing them in other ops."""

from __future__ import annotations

from pytest_qnn.errors import NotDelegated, QuantizeError
from pytest_qnn.faults.deferred import OpView, nn, torch
from pytest_qnn.faults.entry import ANY_OP, QUANTIZED, Entry
from pytest_qnn.faults.remedies import can_be_decomposed, decompose


def _is_unknown_to_the_backend(op: OpView) -> bool:
    """An op that has a builder can run in fp16, between the quantized ones."""
    from pytest_qnn.toolchain.quantize import is_unknown

    if not (op.arguments and op.is_plain):  # a higher-order op has no arguments, and a spelling has its own entry
        return False
    computes = op.node in op.context.varying and op.kinds == ("float", "float") and not op.only_moves
    return computes and is_unknown(op.node, op.config.soc) and can_be_decomposed(op)


NO_RULE_AND_NO_BUILDER = Entry(
    "no-rule-and-no-builder",
    ANY_OP,
    "an op that the backend does not know, such as softplus or mish, stays in float or on the CPU",
    "write it in other ops: `x.relu() + ((-x.abs()).exp() + 1).log()` for softplus",
    when=_is_unknown_to_the_backend,
    precisions=QUANTIZED,
    errors=(QuantizeError, NotDelegated),
    may=True,
    rewrite=decompose,
    example=lambda: (nn.Softplus(), torch.randn(4, 32)),
    example_at="16a8w",
)
