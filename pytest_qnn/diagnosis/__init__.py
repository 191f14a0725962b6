"""Finding the op behind a mismatch. It starts only after a failure, and can only add to the error."""

from __future__ import annotations

import time

from pytest_qnn.diagnosis import backend, quantization, reproducer
from pytest_qnn.diagnosis.report import culprit_lines, finding_lines
from pytest_qnn.diagnosis.subject import Subject
from pytest_qnn.errors import OutputMismatch, summarize

__all__ = ["Subject", "diagnose"]

_TIMES_THE_TEST = 4
_AT_LEAST_SECONDS = 30


def diagnose(
    mismatch: OutputMismatch, subject: Subject, test_seconds: float, at_least: float | None
) -> dict[str, bytes]:
    """Set the mismatch's culprit and extend its message. It returns the files of a reproducer."""
    if subject.verdict.accuracy is None or (trace := subject.verdict.trace) is None:  # no values can be followed
        return {}
    deadline = time.monotonic() + max(at_least or _AT_LEAST_SECONDS, _TIMES_THE_TEST * test_seconds)
    try:
        finding = (backend if mismatch.blame == "backend" else quantization).find(subject, trace, deadline)
        if finding.op and not mismatch.culprit:
            mismatch.culprit = trace.describe(finding.op, finding.reason)
            mismatch.message += culprit_lines(mismatch.culprit)
        mismatch.message += finding_lines(finding)
        return reproducer.files(trace, finding.op, subject.quantized.config) if finding.op else {}
    except Exception as error:
        mismatch.message += f"\nthe search for the culprit stopped: {summarize(error, lines=1)}"
        return {}
