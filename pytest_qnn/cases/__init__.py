"""A vocabulary for testing ops: each test lists its variants, and runs once for each variant, precision and SoC.

Example:
    @cases(main=randn(2, 8), rank1=randn(9), scaled=given(randn(2, 8), alpha=0.3))
    def test_elu(case):
        case.verify(F.elu)

`docs/adding-an-op.md` has the whole vocabulary.
"""

from pytest_qnn.cases.marks import BoundCase, cases, fault, refusal
from pytest_qnn.cases.values import (
    Case,
    Draw,
    among,
    bools,
    constant,
    distinct,
    given,
    indices,
    integers,
    randn,
    ranks,
    tensor,
    uniform,
    weights,
)

__all__ = [
    "BoundCase",
    "Case",
    "Draw",
    "among",
    "bools",
    "cases",
    "constant",
    "distinct",
    "fault",
    "given",
    "indices",
    "integers",
    "randn",
    "ranks",
    "refusal",
    "tensor",
    "uniform",
    "weights",
]
