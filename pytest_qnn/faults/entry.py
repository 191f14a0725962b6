"""What the catalogue says of one defect. Nothing here needs torch."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple

from pytest_qnn.compat import without_flavour
from pytest_qnn.errors import Blame, OutputMismatch, QnnError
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
EXACT_IN_FP16 = 2048
HIGHEST_RANK = 5
MASK_FROM = -500  # an operand below this, on its way to a softmax, is a mask
EITHER: tuple[Blame, ...] = ("backend", "quantization")
NOISE = (-math.inf, 20)
MISPLACED = (-10, math.inf)  # right values in the wrong places: how far that is off depends on how smooth they are
CHANGED_FORM = "quantization changed the module's outputs"
CRASHED = "crashed"
IN_FLOAT = "stayed in float"
NOT_BUILT = "Failed to generate Qnn context binary"
NOT_STORED = "to be parameter, buffer"
WRONG_TYPES = "datatypes"
CANNOT_BUILD = "it passes validation, and then HTP cannot build it"
_WITHOUT_A_RULE = "grid_sampler_2d linalg_diagonal max_pool1d moveaxis movedim relu6 t tile upsample_nearest1d"
NO_RULE = "the quantizer has no rule for it; between two quantized ops it goes unnoticed"


def stays_in_float(site: Site) -> bool:
    """For an op without a rule: whether no neighbour has one either. Only a SoC with fp16 can run it in between."""
    neighbours = {each.name for each in (*site.before, *site.after)} - {"", *_WITHOUT_A_RULE.split()}
    return site.varies() and site.kinds[1] == "float" and not (neighbours and site.config.soc.fp16)


class Symptom(NamedTuple):
    """What a run has shown at one op."""

    error: type[QnnError]
    text: str = ""
    blame: Blame | None = None
    db: float | None = None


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
    # The evidence that a failure must show, beside one of those errors. `fits` tests it.
    says: str = ""  # a regular expression, for any error but a wrong result
    blames: tuple[Blame, ...] = ("backend",)  # for a wrong result
    db: tuple[float, float] = (-math.inf, math.inf)  # of the op, with a margin; open where the data decides the size
    cause: str = ""
    may: bool = False  # the model's own data decides, so an op that matches can be right
    limit: bool = False  # it is a limit of the precision or of HTP, and no fault of the toolchain
    no_rewrite: str = ""  # why `workarounds=True` cannot help, if it cannot

    def applies(self, precision: str, htp: int) -> bool:
        return precision in self.precisions and htp in htp_versions(self.htp)

    def fits(self, symptom: Symptom) -> bool:
        if not issubclass(symptom.error, self.errors):
            return False
        if symptom.blame is None:
            return bool(re.search(self.says, symptom.text))
        return symptom.blame in self.blames and (symptom.db is None or self.db[0] <= symptom.db <= self.db[1])

    def fault(self, versions: Mapping[str, str], op: str = "", module: str = "", location: str = "") -> Fault:
        measured = all(without_flavour(versions.get(name, "")) == version for name, version in SEEN_IN.items())
        seen_in = "" if measured else f"QNN {SEEN_IN['qnn']} with ExecuTorch {SEEN_IN['executorch']}"
        told = (self.id, self.symptom, self.workaround, self.cause)
        return Fault(*told, self.may, not self.no_rewrite, seen_in, op, module, location, self.limit)
