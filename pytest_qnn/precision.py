"""The nine precisions, and which SoCs have them."""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

from pytest_qnn.records import Soc, Widths
from pytest_qnn.util.names import choose

PrecisionName = Literal["fp16", "8a8w", "8a4w", "16a8w", "16a4w", "16a4w_block", "16a2w", "16a16w", "fp16a8w"]


class Precision(NamedTuple):
    name: PrecisionName
    activation_bits: int | None  # None: fp16
    weight_bits: int | None
    since_htp: int = 68
    blockwise: bool = False

    def missing_on(self, soc: Soc) -> str | None:
        """Why `soc` cannot run this precision, or None if it can."""
        if self.activation_bits is None and not soc.fp16:
            return f"{soc} (HTP v{soc.htp}) has no fp16; use a quantized precision such as 16a8w"
        if soc.htp < self.since_htp:
            return f"{self.name} needs HTP v{self.since_htp} or later, and {soc} is v{soc.htp}"
        return None

    def admits(self, widths: Widths) -> bool:
        """A mixture goes by the name of any quantized precision in it, and integer ops by any name."""
        if not widths.quantized:
            return not widths.fp16 or self.weight_bits is None
        same = self.activation_bits in (widths.activations or (None,))
        return same and (not widths.weights or self.weight_bits in widths.weights)


PRECISIONS: dict[str, Precision] = {
    precision.name: precision
    for precision in (
        Precision("fp16", None, None),
        Precision("8a8w", 8, 8),
        Precision("8a4w", 8, 4),
        Precision("16a8w", 16, 8),
        Precision("16a4w", 16, 4),
        Precision("16a4w_block", 16, 4, since_htp=69, blockwise=True),
        Precision("16a2w", 16, 2),
        Precision("16a16w", 16, 16, since_htp=73),
        Precision("fp16a8w", None, 8),
    )
}
DEFAULT_PRECISION: PrecisionName = "8a8w"
PRECISION_IN_AN_ID = re.compile(rf"(?<=[\[-])(?:{'|'.join(PRECISIONS)})(?=[\]-])")  # as a parameter of a test


def find_precision(name: str) -> Precision:
    return PRECISIONS[choose("precision", name, PRECISIONS)]
