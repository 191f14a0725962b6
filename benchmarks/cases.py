"""The workload as a user's tests."""

from typing import Any

import pytest

from benchmarks import workload


def test_warm_up(export_and_verify: Any) -> None:
    """It takes the imports' time, and is not counted."""
    export_and_verify(*workload.make("warm_up"), no_cache=True)


@pytest.mark.parametrize("name", workload.OPS)
def test_op(export_and_verify: Any, name: str) -> None:
    export_and_verify(*workload.make(name))
