"""What a failure shows, in the terms that several entries share."""

import math
from typing import Any, NamedTuple

from pytest_qnn.errors import Blame, LoweringError, NotDelegated, QnnError, QuantizeError

EITHER: tuple[Blame, ...] = ("backend", "quantization")
# Ranges of SQNR. How far misplaced values are off depends on how smooth they are.
NOISE = (-math.inf, 20)
MISPLACED = (-10, math.inf)
# Parts of an error's text.
CHANGED_FORM = "quantization changed the module's outputs"
CRASHED = "crashed"
IN_FLOAT = "stayed in float"
NOT_BUILT = "Failed to generate Qnn context binary"
NOT_STORED = "to be parameter, buffer"
WRONG_TYPES = "datatypes"
# An error with its text, as fields of an entry.
BUILD_FAILS: dict[str, Any] = {"errors": (LoweringError,), "says": NOT_BUILT}
OVERFLOWS: dict[str, Any] = {"errors": (QuantizeError,), "says": "overflows int32"}
TYPES_REFUSED: dict[str, Any] = {"errors": (NotDelegated,), "says": WRONG_TYPES}
CANNOT_BUILD = "it passes validation, and then HTP cannot build it"  # for an entry's symptom


class Symptom(NamedTuple):
    """What a run has shown at one op."""

    error: type[QnnError]
    text: str = ""
    blame: Blame | None = None
    db: float | None = None
