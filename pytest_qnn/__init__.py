"""Test PyTorch ops and models on Qualcomm's NPU (HTP).

Public are the names in `__all__`, and the modules `pytest_qnn.cases` and `pytest_qnn.etdump`. All else is private.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pytest_qnn.errors import (
    DeviceError,
    ExecutionError,
    ExportError,
    InputError,
    LatencyError,
    LoweringError,
    NotDelegated,
    OutputMismatch,
    QnnError,
    QuantizeError,
    SetupError,
    UnsupportedPrecision,
)
from pytest_qnn.records import Accuracy, Cost, Culprit, Fault, Layer, Profile, Program, Result

if TYPE_CHECKING:
    from pytest_qnn.accuracy.checks import Close, Cosine, Sqnr, Steps
    from pytest_qnn.accuracy.tasks import Agreement, Metric, Perplexity
    from pytest_qnn.api import Pipeline, apply_workarounds, export_and_verify
    from pytest_qnn.pipeline.inspection import Inspection
    from pytest_qnn.pipeline.options import ExportAndVerify
    from pytest_qnn.targets.base import Execution

__all__ = [
    "Accuracy",
    "Agreement",
    "Close",
    "Cosine",
    "Cost",
    "Culprit",
    "DeviceError",
    "Execution",
    "ExecutionError",
    "ExportAndVerify",
    "ExportError",
    "Fault",
    "InputError",
    "Inspection",
    "LatencyError",
    "Layer",
    "LoweringError",
    "Metric",
    "NotDelegated",
    "OutputMismatch",
    "Perplexity",
    "Pipeline",
    "Profile",
    "Program",
    "QnnError",
    "QuantizeError",
    "Result",
    "SetupError",
    "Sqnr",
    "Steps",
    "UnsupportedPrecision",
    "apply_workarounds",
    "export_and_verify",
]

# pytest imports this package in every run of the environment, so numpy and torch wait until they are needed.
_LAZY = {
    **dict.fromkeys(("Agreement", "Metric", "Perplexity"), "accuracy.tasks"),
    **dict.fromkeys(("Close", "Cosine", "Sqnr", "Steps"), "accuracy.checks"),
    **dict.fromkeys(("apply_workarounds", "export_and_verify"), "api"),
    "Execution": "targets.base",
    "Inspection": "pipeline.inspection",
    "Pipeline": "api",
    "ExportAndVerify": "pipeline.options",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
