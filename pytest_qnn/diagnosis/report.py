"""The lines that a diagnosis adds to an error."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_qnn.diagnosis.subject import Finding
from pytest_qnn.records import Culprit, Fault
from pytest_qnn.util.tables import table

_ROWS_AROUND = 2
_FAULTS_SHOWN = 3


def culprit_lines(culprit: Culprit) -> str:
    details = (culprit.shapes, culprit.quantization, culprit.reason)
    return f"\nculprit: {culprit.place}" + "".join(f"\n  {text}" for text in details if text)


def fault_lines(faults: Sequence[Fault], elsewhere: Sequence[Fault]) -> str:
    """`elsewhere` are those that match other ops of the module, and may be the next error."""
    lines = []
    for fault in list({fault.id: fault for fault in faults}.values())[:_FAULTS_SHOWN]:
        lines += [f"{fault.standing}: {fault.id}: {fault.symptom}", f"  work-around: {fault.workaround}"]
        lines[-1] += "; or pass workarounds=True" * fault.rewritable
    if others := [str(fault) for fault in elsewhere if not fault.may]:
        more = f" and {len(others) - _FAULTS_SHOWN} more" * (len(others) > _FAULTS_SHOWN)
        lines.append(f"other ops match: {', '.join(others[:_FAULTS_SHOWN])}{more}; see `pytest-qnn faults ID`")
    return "".join(f"\n{line}" for line in lines)


def finding_lines(finding: Finding) -> str:
    """The figures around the culprit, or a sample of all if there is none, and the advice."""
    lines = [] if finding.op else [f"culprit: {finding.reason}"]
    taps = list(finding.figures)
    if len(taps) > 1:
        marked = next((tap for tap in taps if tap.op is finding.op), None)
        if marked is None:
            shown = [*taps[: -1 : max(1, len(taps) // 4)], taps[-1]]
        else:
            shown = taps[max(0, taps.index(marked) - _ROWS_AROUND) : taps.index(marked) + _ROWS_AROUND + 1]
        rows = [
            [(">" if tap is marked else " ") + tap.label, *(db and f"{db:.1f}" for db in finding.figures[tap])]
            for tap in shown
        ]
        lines += table([" SQNR in dB", "so far", "this op alone"], rows, indent="  ")
    return "".join(f"\n{line}" for line in (*lines, finding.advice) if line)
