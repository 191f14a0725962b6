"""The text of an OutputMismatch: one screen."""

from __future__ import annotations

import numpy as np

from pytest_qnn.accuracy.difference import Difference, Mask, as_array
from pytest_qnn.accuracy.verdict import EXACT, Expectation, Failure, Output
from pytest_qnn.errors import Blame
from pytest_qnn.graph.tensors import describe
from pytest_qnn.util.names import plural
from pytest_qnn.util.tables import table

_WORST_SHOWN = 4


def explain(failures: list[Failure], expectation: Expectation, blame: Blame) -> str:
    output, _, check, difference, whole, lost_part = failures[0]
    offenders = check.offenders(difference)
    if not offenders.any():
        offenders = difference.error > 0
    if blame == "quantization" and not (lost_part or difference is output.quantization):
        meaning = "the values need a finer precision"
    elif blame == "quantization":
        meaning = "the fake-quantized module is already this far from float"
    elif output.quantized is None and (expectation.tolerances.activation_bits or expectation.tolerances.weight_bits):
        meaning = "or else quantization: there is no fake-quantized module, such as verify() takes as quantized="
    else:
        meaning = f"the target differs from the {'float' if output.quantized is None else 'fake-quantized'} module"
    lines = [
        f"{output.name} ({describe(output.float)}) is wrong. blame: {blame} ({meaning})",
        f"{offenders.sum()} of {plural(offenders.size, 'element')} off, within {_bounding_box(offenders)}; the worst:",
        *_worst_elements(output, difference, offenders),
    ]
    if check is EXACT:
        lines.append("needed: equality, as for all integers and booleans")
    elif lost_part:
        lines.append(
            f"this part of a concatenation is lost ({difference.sqnr_db:.1f} dB, and it needs {check!r}), since it "
            "shares one range with larger values; return it apart"
        )
    else:
        over = f" over all {len(expectation.floats)} calls" if whole else ""
        lines += [f"measured{over}: {_figures(whole or output)}", f"needed: {check!r}"]
    if others := [failure.output.name for failure in failures[1:]]:
        lines.append(f"also wrong: {', '.join(others[:6])}" + (f" and {len(others) - 6} more" if others[6:] else ""))
    return "\n".join(lines)


def _bounding_box(mask: Mask) -> str:
    spans = [(axis.min(), axis.max()) for axis in np.nonzero(mask)] if mask.ndim and mask.any() else []
    return "[" + ", ".join(str(low) if low == high else f"{low}:{high + 1}" for low, high in spans) + "]"


def _worst_elements(output: Output, difference: Difference, offenders: Mask) -> list[str]:
    named = {"target": output.target, "quantized": output.quantized, "float": output.float}
    columns = {name: as_array(values).ravel() for name, values in named.items() if values is not None}
    order = np.argsort(-np.where(offenders, difference.error, -1).ravel(), kind="stable")
    digits = 5 if output.float.is_floating_point() else 12
    rows = [
        [
            str([int(i) for i in np.unravel_index(at, offenders.shape)]),
            *(f"{v[at]:.{digits}g}" for v in columns.values()),
        ]
        for at in order[: min(_WORST_SHOWN, int(offenders.sum()))]
    ]
    return table(["index", *columns], rows, indent="  ")


def _figures(output: Output) -> str:
    parts = [f"the target against float: {output.overall.sqnr_db:.1f} dB"]
    if output.quantization:
        steps = "" if output.backend.steps is None else f" ({output.backend.steps:.0f} steps)"
        parts.append(f"against the fake-quantized module: {output.backend.sqnr_db:.1f} dB{steps}")
        parts.append(f"that module against float: {output.quantization.sqnr_db:.1f} dB")
    if abs(output.backend.gain - 1) > 0.02:
        parts.append(f"scaled by {output.backend.gain:.2f}")
    return "; ".join(parts)
