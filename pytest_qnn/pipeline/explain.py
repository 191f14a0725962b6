"""Giving an error of the stages its culprit, its known faults and its text, from what is known without another run."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.diagnose import diagnose, other_kinds_of_wrong_op
from pytest_qnn.diagnosis.findings import Diagnosis, Failure
from pytest_qnn.diagnosis.render import next_steps, render
from pytest_qnn.errors import QnnError
from pytest_qnn.graph.capture import Captured
from pytest_qnn.pipeline.task import Task
from pytest_qnn.toolchain.quantize import Quantized


@dataclass(frozen=True, repr=False)
class Explanation:
    """What an error carries up to `advice`, which goes on from it."""

    task: Task | None  # None: the failure cannot be tried again
    failure: Failure
    diagnosis: Diagnosis


@contextlib.contextmanager
def explaining(
    task: Task, captured: Captured, trace: Trace | None = None, quantized: Quantized | None = None
) -> Iterator[None]:
    """Explain whatever a stage in the body raises."""
    __tracebackhide__ = True
    try:
        yield
    except QnnError as error:
        explain(Failure(error=error, context=task.context(captured), trace=trace, quantized=quantized), task)
        raise


def explain(failure: Failure, task: Task | None) -> QnnError:
    """Diagnose and word the failure, and return its error."""
    error = failure.error
    error.precision = failure.context.config.precision.name if failure.context else None
    diagnosis = diagnose(failure)
    others = other_kinds_of_wrong_op(failure, diagnosis)
    error.others = tuple(put_in_words(copy.copy(error), *other) for other in others)
    error.explanation = Explanation(task, failure, diagnosis) if task else None
    error.suspect = None
    return put_in_words(error, failure, diagnosis)


def put_in_words(error: QnnError, failure: Failure, diagnosis: Diagnosis) -> QnnError:
    error.culprit = diagnosis.culprit
    error.faults = tuple(diagnosis.faults)
    error.message = render(failure, diagnosis)
    error.args = (error.message,)
    error.next_steps = "\n".join(next_steps(failure, diagnosis))
    return error
