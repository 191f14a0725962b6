"""The fields of `results.json` that reports rely on. Others are carried along as they are."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from pytest_qnn.errors import InputError
from pytest_qnn.records import Outcome


class _Accuracy(BaseModel):
    sqnr_db: float | None


class _Profile(BaseModel):
    min_ms: float
    p50_ms: float
    p90_ms: float
    mean_ms: float
    iqr_ms: float
    iterations: float
    level: float
    device: str | None
    thermal: str | None
    op_cycles: dict[str, Any]


class _Place(BaseModel):
    op: str
    module: str
    location: str


class _Layer(_Place):
    sqnr_db: float | None
    sqnr_so_far_db: float | None


class _Fault(BaseModel):
    id: str
    symptom: str
    workaround: str


class _Row(BaseModel):
    test: str
    name: str
    op: str
    soc: str
    precision: str
    target: str
    outcome: Outcome
    message: str
    rerun: str
    stage: str | None
    device: str | None
    check: str | None
    accuracy: _Accuracy | None
    profile: _Profile | None
    ops: list[Any]
    toolchain: dict[str, Any]
    partitions: float | None
    notes: list[str] = []
    workarounds: list[str] = []
    emulator_differences: list[str] | None = None
    single_op: str | None = None
    culprit: _Place | None = None
    faults: list[_Fault] = []
    layers: list[_Layer] = []
    baseline_p50_ms: float | None = None
    ops_checked: bool | None = None


class _Document(BaseModel):
    results: list[_Row]


def checked_rows(path: Path, document: dict[str, Any]) -> list[dict[str, Any]]:
    try:
        _Document.model_validate(document, strict=True)
    except ValidationError as error:
        _, *where = error.errors()[0]["loc"]
        number, field = int(where[0]) + 1 if where else 1, where[-1] if where[1:] else "record"
        raise InputError(f"{path} is damaged: result {number} has no usable {field}. Run its job again.") from None
    return list(document["results"])
