"""What the catalogue says of one defect. Nothing here needs torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from pytest_qnn.compat import without_flavour
from pytest_qnn.errors import OutputMismatch, QnnError
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.records import Fault
from pytest_qnn.socs import htp_versions

if TYPE_CHECKING:
    from pytest_qnn.faults.site import Site

SEEN_IN = {"qnn": "2.51.0", "executorch": "1.6.0", "torchao": "0.18.0"}
ANY = tuple(PRECISIONS)
QUANTIZED = tuple(name for name, each in PRECISIONS.items() if each.activation_bits)
EIGHT_BITS, SIXTEEN_BITS, FP16 = (
    tuple(name for name, each in PRECISIONS.items() if each.activation_bits == bits) for bits in (8, 16, None)
)
ANY_OP = "any-op"
HIGHEST_RANK = 5
MASK_FROM = -500  # an operand below this, on its way to a softmax, is a mask
CANNOT_BUILD = "it passes validation, and then HTP cannot build it"
NO_RULE = "the quantizer has no rule for it; between two quantized ops it goes unnoticed"


@dataclass(frozen=True)
class Entry:
    id: str
    ops: str  # ATen names without overload, such as "log log2"; empty for a fault of an option or a utility
    symptom: str
    workaround: str  # code that the user can type stands in backticks
    _: KW_ONLY
    when: Callable[[Site], object] | None = lambda _: True  # None: nothing in a graph or its options tells
    precisions: tuple[str, ...] = ANY
    htp: str = ">=v68"
    errors: tuple[type[QnnError], ...] = (OutputMismatch,)
    cause: str = ""
    may: bool = False  # the model's own data decides, so an op that matches can be right
    limit: bool = False  # it is a limit of the precision or of HTP, and no fault of the toolchain
    no_rewrite: str = ""  # why `workarounds=True` cannot help, if it cannot

    def applies(self, precision: str, htp: int) -> bool:
        return precision in self.precisions and htp in htp_versions(self.htp)

    def fault(self, versions: Mapping[str, str], op: str = "", module: str = "", location: str = "") -> Fault:
        measured = all(without_flavour(versions.get(name, "")) == version for name, version in SEEN_IN.items())
        seen_in = "" if measured else f"QNN {SEEN_IN['qnn']} with ExecuTorch {SEEN_IN['executorch']}"
        told = (self.id, self.symptom, self.workaround, self.cause)
        return Fault(*told, self.may, not self.no_rewrite, seen_in, op, module, location, self.limit)
