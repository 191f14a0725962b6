"""A folder `vNN` means that version and later. Each case also holds the catalogue to the truth."""

import re

import pytest

from pytest_qnn import InputError, QnnError
from pytest_qnn.cases import BoundCase
from pytest_qnn.faults.context import MatchContext
from pytest_qnn.faults.matching import find_matches
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.precision import PRECISIONS
from pytest_qnn.toolchain.quantize import QuantConfig

BY_CHANCE = {"hadamard-16-bits"}  # one layer is wrong on some random inputs and right on others, in no known pattern


def pytest_itemcollected(item):
    if since := re.search(r"(?:^|/)htp/(v\d\d)/", item.path.as_posix()):
        item.add_marker(pytest.mark.qnn_requires(htp=f">={since[1]}"))
    if item.path.parent.name == "utils":
        item.add_marker(pytest.mark.filterwarnings("ignore"))  # ExecuTorch's utilities warn about their own internals


class AuditedCase(BoundCase):
    """The catalogue must match what fails, and nothing that passes."""

    def verify_call(self, call):
        __tracebackhide__ = True
        try:
            result = super().verify_call(call)
        except QnnError as error:
            if self.faults and not isinstance(error, InputError):
                named = {each.id for each in error.faults if error.culprit and each.op == error.culprit.op}
                assert named & set(self.faults), f"the error does not name {self.faults}: {error}"
            raise
        # A device may lack a fault, and a case with a looser check has accepted one.
        if result and result.target == "emulator" and not (self.faults or self.case.checks.get(self.precision)):
            options = {name: value for name, value in self.case.options.items() if name in ("per_channel", "observer")}
            config = QuantConfig(self.soc, PRECISIONS[self.precision], **options)
            matches = find_matches(MatchContext(Captured.unrun(call.module, Signature(call.args, call.kwargs)), config))
            assert not {match.entry.id for match in matches} - BY_CHANCE, "a healthy case matches the catalogue"
        return result


@pytest.fixture
def case(case):
    return AuditedCase(**vars(case))
