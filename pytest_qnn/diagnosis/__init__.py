"""Finding the op behind a mismatch. It starts only after a failure, and can only add to the error."""

from __future__ import annotations

import time

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis import backend, quantization, reproducer
from pytest_qnn.diagnosis.subject import Finding, Subject
from pytest_qnn.errors import OutputMismatch, summarize
from pytest_qnn.util.tables import table

__all__ = ["Subject", "diagnose"]

_TIMES_THE_TEST = 4
_AT_LEAST_SECONDS = 30
_ROWS_AROUND = 2


def diagnose(
    mismatch: OutputMismatch, subject: Subject, test_seconds: float, at_least: float | None
) -> dict[str, bytes]:
    """Set the mismatch's culprit and extend its message. It returns the files of a reproducer."""
    if (failure := subject.verdict.failure) is None:  # the outputs have the wrong form, so no values can be followed
        return {}
    deadline = time.monotonic() + max(at_least or _AT_LEAST_SECONDS, _TIMES_THE_TEST * test_seconds)
    try:
        trace = Trace.of(subject.quantized.captured, subject.quantized.graph, failure.output.call)
        finding = (backend if mismatch.blame == "backend" else quantization).find(subject, trace, deadline)
        mismatch.culprit = finding.tap and trace.describe(finding.tap, finding.reason)
        mismatch.message += _text(mismatch, finding, trace)
        return reproducer.files(trace, finding.tap, subject.quantized.config) if finding.tap else {}
    except Exception as error:
        mismatch.message += f"\nthe search for the culprit stopped: {summarize(error, lines=1)}"
        return {}


def _text(mismatch: OutputMismatch, finding: Finding, trace: Trace) -> str:
    lines = [f"culprit: {finding.reason}"]
    if culprit := mismatch.culprit:
        place = " ".join(
            filter(None, [culprit.module and f"in {culprit.module}", culprit.location and f"at {culprit.location}"])
        )
        lines = [f"culprit: {culprit.op} {place}".rstrip(), f"  {culprit.shapes}"]
        lines += [f"  {text}" for text in (culprit.quantization, culprit.reason) if text]
    taps = list(finding.figures)
    if len(taps) > 1:
        middle = taps.index(finding.tap) if finding.tap in taps else None
        if middle is None:
            shown = [*taps[: -1 : max(1, len(taps) // 4)], taps[-1]]
        else:
            shown = taps[max(0, middle - _ROWS_AROUND) : middle + _ROWS_AROUND + 1]
        rows = [
            [(">" if tap is finding.tap else " ") + tap.label, *(db and f"{db:.1f}" for db in finding.figures[tap])]
            for tap in shown
        ]
        lines += table([" SQNR in dB", "so far", "this op alone"], rows, indent="  ")
    return "\n" + "\n".join([*lines, *filter(None, [finding.advice])])
