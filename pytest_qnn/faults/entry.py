"""One known fault: what it does, which ops meet it, how to avoid it, and an example."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pytest_qnn.compat import without_flavour
from pytest_qnn.errors import Blame, NotDelegated, OutputMismatch, QnnError, QuantizeError
from pytest_qnn.faults.deferred import OpView, Tensor, nn
from pytest_qnn.faults.rewrite import GraphRewrite, Rewrite
from pytest_qnn.faults.symptoms import IN_FLOAT, WRONG_TYPES, Symptom
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Fault, Soc
from pytest_qnn.socs import DEFAULT_SOC, FLAGSHIPS, htp_versions

SEEN_IN = {"qnn": "2.51.0", "executorch": "1.6.0", "torchao": "0.18.0"}
ANY = tuple(PRECISIONS)
QUANTIZED = tuple(name for name, each in PRECISIONS.items() if each.activation_bits)
EIGHT_BITS, SIXTEEN_BITS, FP16 = (
    tuple(name for name, each in PRECISIONS.items() if each.activation_bits == bits) for bits in (8, 16, None)
)
ANY_OP = "any-op"
EXACT_IN_FP16 = 2048
HIGHEST_RANK = 5
MASK_FROM = -500  # an operand below this, on its way to a softmax, is a mask
_OPS_WITHOUT_A_RULE = (
    "adaptive_max_pool1d dstack grid_sampler_2d hstack linalg_diagonal max_pool1d movedim mT numpy_T relu6 t tile "
    "upsample_nearest1d vstack"
)


def without_a_rule(overload: str | None = None) -> dict[str, Any]:
    """Return the fields of an entry for an op, or one overload, that stays in float as the quantizer has no rule."""

    def stays_in_float(op: OpView) -> bool:
        neighbours = {each.name for each in (*op.before, *op.after) if each.node.op != "get_attr"}
        runs_in_fp16 = op.config.soc.fp16 and neighbours.isdisjoint(["", *_OPS_WITHOUT_A_RULE.split()])
        varies = op.node in op.context.varying
        return overload in (None, op.overload) and varies and op.kinds[1] == "float" and not runs_in_fp16

    cause = "the quantizer has no rule for it; beside one quantized op HTP refuses it, and between two it runs in fp16"
    evidence = {"errors": (QuantizeError, NotDelegated), "says": f"{IN_FLOAT}|{WRONG_TYPES}", "may": True}
    return {"when": stays_in_float, "precisions": QUANTIZED, "cause": cause, **evidence}


def with_weights(layer: nn.Module, **weights: Tensor) -> nn.Module:
    """Return a layer for an example, with these parameters set."""
    layer.load_state_dict(weights, strict=False)
    return layer


def then(layer: nn.Module, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return a module for an example, which applies a function to a layer's result."""
    return lambda x: function(layer(x))


@dataclass(frozen=True)
class Entry:
    """A known fault. `docs/adding-an-op.md` explains each field."""

    id: str
    ops: str  # ATen names without overload, such as "log log2"; empty for a fault of an option or a utility
    symptom: str
    workaround: str  # code that the user can type stands in backticks
    _: KW_ONLY
    when: Callable[[OpView], object] | None = lambda _: True  # None: nothing in a graph or its options tells
    precisions: tuple[str, ...] = ANY
    htp: str = ">=v68"
    errors: tuple[type[QnnError], ...] = (OutputMismatch,)
    # The evidence that a failure must show, beside one of those errors. `fits` tests it.
    says: str = ""  # a regular expression, for any error but a wrong result
    blames: tuple[Blame, ...] = ("backend",)  # for a wrong result
    db: tuple[float, float] = (-math.inf, math.inf)  # of the op, with a margin; open where the data decides the size
    cause: str = ""
    may: bool = False  # the model's own data decides, so an op that matches can be right
    limit: bool = False  # it is a limit of the precision or of HTP, and no fault of the toolchain
    rewrite: Rewrite | GraphRewrite | None = None
    no_rewrite: str = ""  # why `workarounds=True` cannot help, if it cannot
    example: Callable[[], tuple[Any, ...]] | None = None  # it returns a function or a module, and then its arguments
    example_at: str = ""  # the precision at which the example fails, if that is not `shown_on`'s own choice

    @property
    def shown_on(self) -> tuple[Soc, str]:
        """The SoC and the precision of the example: the most usual ones that have the fault."""
        usual = (name for name in ("8a8w", "16a8w", "fp16", *self.precisions) if name in self.precisions)
        precision = self.example_at or next(usual)
        socs = (DEFAULT_SOC, *reversed(FLAGSHIPS.values()))
        return next(soc for soc in socs if self.applies(precision, soc.htp)), precision

    def applies(self, precision: str, htp: int) -> bool:
        return precision in self.precisions and htp in htp_versions(self.htp)

    def fits(self, symptom: Symptom) -> bool:
        """Whether a failure shows what this fault does."""
        if not issubclass(symptom.error, self.errors):
            return False
        if symptom.blame is None:
            return bool(re.search(self.says, symptom.text))
        return symptom.blame in self.blames and (symptom.db is None or self.db[0] <= symptom.db <= self.db[1])

    def fault(self, versions: Mapping[str, str], op: str = "", module: str = "", location: str = "") -> Fault:
        """Return the record of this fault at one op, on a toolchain of these versions."""
        measured = all(without_flavour(versions.get(name, "")) == version for name, version in SEEN_IN.items())
        seen_in = "" if measured else f"QNN {SEEN_IN['qnn']} with ExecuTorch {SEEN_IN['executorch']}"
        told = (self.id, self.symptom, self.workaround, self.cause)
        return Fault(*told, self.may, not self.no_rewrite, seen_in, op, module, location, self.limit)
