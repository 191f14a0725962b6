"""Giving an error of the stages its culprit, its known faults and its text."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import time
from collections.abc import Iterator

from pytest_qnn.accuracy.trace import Trace
from pytest_qnn.diagnosis.diagnosing import diagnose
from pytest_qnn.diagnosis.findings import Diagnosis, Failure
from pytest_qnn.diagnosis.render import next_steps, render
from pytest_qnn.errors import QnnError
from pytest_qnn.faults.site import Scene
from pytest_qnn.lab.lab import Lab
from pytest_qnn.pipeline.stages import Stages
from pytest_qnn.toolchain.quantize import Quantized

_TIMES_THE_TEST = 4
_AT_LEAST_SECONDS = 60


@contextlib.contextmanager
def explaining(
    stages: Stages, lab: Lab | None, scene: Scene, trace: Trace | None = None, quantized: Quantized | None = None
) -> Iterator[None]:
    """For whatever a stage raises."""
    __tracebackhide__ = True
    try:
        yield
    except QnnError as error:
        explained(Failure(error=error, scene=scene, trace=trace, quantized=quantized), stages, lab)
        raise


def explained(failure: Failure, stages: Stages, lab: Lab | None) -> QnnError:
    """A failure that the test expects gets only the diagnosis that needs no further lowering."""
    error = failure.error
    error.precision = stages.precision.name
    diagnosis = diagnose(failure, None)
    error.others = tuple(_told(copy.copy(error), *other) for other in diagnosis.others)
    _told(error, failure, diagnosis)
    if lab and not (stages.settings.no_diagnosis or stages.expects(error) or lab.compiler.options.get("saver")):
        diagnosis = diagnose(failure, dataclasses.replace(lab, deadline=_deadline(stages, failure)))
        _told(error, failure, diagnosis)
        stages.attempt.attach(diagnosis.files or {})
    error.suspect = None
    return error


def _told(error: QnnError, failure: Failure, diagnosis: Diagnosis) -> QnnError:
    error.culprit = diagnosis.culprit
    error.faults = tuple(diagnosis.faults)
    error.message = render(failure, diagnosis)
    error.next_steps = "\n".join(next_steps(failure, diagnosis))
    return error


def _deadline(stages: Stages, failure: Failure) -> float:
    """The test's time says nothing of a lowering's after a cache hit, nor of a search for a finer setting."""
    now = time.monotonic()
    cached = failure.program and failure.program.cached
    too_coarse = failure.verdict and failure.verdict.blame == "quantization"
    at_least = stages.settings.seconds_allowed if cached or too_coarse else _AT_LEAST_SECONDS
    return now + max(at_least, _TIMES_THE_TEST * (now - stages.started))
