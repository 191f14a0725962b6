"""Modules that the toolchain gets wrong without complaint. The default verdict must catch and blame each."""

import pytest

from pytest_qnn import OutputMismatch
from tests.faulty import FAULTS
from tests.helpers import on_sm8750_emulator

CASES = [(name, precision) for name, fault in FAULTS.items() for precision in fault.precisions]


@on_sm8750_emulator
@pytest.mark.parametrize(("name", "precision"), CASES)
def test_raises_with_the_right_blame(export_and_verify, name, precision):
    fault = FAULTS[name]
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(fault.module(), fault.inputs(), precision=precision)
    assert (caught.value.blame, caught.value.faults[0].id) == (fault.blame, fault.id)
    assert len(str(caught.value).splitlines()) <= 30
