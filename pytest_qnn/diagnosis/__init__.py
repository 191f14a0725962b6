"""Finding the op behind a mismatch. It starts only after a failure, and can only add to the error."""

from __future__ import annotations

from pytest_qnn.diagnosis import backend, quantization
from pytest_qnn.diagnosis.report import culprit_lines, finding_lines
from pytest_qnn.diagnosis.subject import Subject
from pytest_qnn.errors import OutputMismatch, summarize

__all__ = ["Subject", "diagnose"]


def diagnose(mismatch: OutputMismatch, subject: Subject, deadline: float) -> None:
    """Set the mismatch's culprit if the verdict has not, and extend its message."""
    if subject.verdict.accuracy is None or (trace := subject.verdict.trace) is None:  # no values can be followed
        return
    try:
        finding = (backend if mismatch.blame == "backend" else quantization).find(subject, trace, deadline)
        if finding.op and not mismatch.culprit:
            mismatch.culprit, mismatch.suspect = trace.describe(finding.op, finding.reason), finding.op
            mismatch.message += culprit_lines(mismatch.culprit)
        mismatch.message += finding_lines(finding)
    except Exception as error:
        mismatch.message += f"\nthe search for the culprit stopped: {summarize(error, lines=1)}"
