"""Turns the vocabulary of `cases.py` into parameters and markers. A folder `vNN` means that version and later."""

import re

import pytest
from torch.utils import _pytree as pytree

from pytest_qnn.plugin.state import STATE
from pytest_qnn.settings import FIELDS
from tests.htp.cases import BoundCase, Draw, refusal_of


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    mark = metafunc.definition.get_closest_marker("cases")
    if mark is None:
        return
    variants = mark.args[0]
    for other in (*metafunc.definition.iter_markers("fault"), *metafunc.definition.iter_markers("refusal")):
        assert set(other.kwargs["variants"]) <= set(variants), f"{metafunc.definition.name}: unknown variant in {other}"
    asked = metafunc.config.stash[STATE].settings.precision
    parameters = []
    for name, case in variants.items():
        marks = [] if name == "main" else [pytest.mark.qnn_extended]
        for known in metafunc.definition.iter_markers("fault"):
            if name in known.kwargs["variants"]:
                marks.append(pytest.mark.qnn_xfail(**{k: v for k, v in known.kwargs.items() if k != "variants"}))
        for precision in _precisions(name, case, asked):
            parameters.append(pytest.param((name, case), precision, id=f"{name}-{precision}", marks=marks))
    # As a mark, since that is how the plugin sees that qnn_precision is taken care of.
    metafunc.definition.add_marker(pytest.mark.parametrize(("case", "qnn_precision"), parameters, indirect=True))


def _precisions(name, case, asked):
    own = case.precisions
    draws = [leaf for leaf in pytree.tree_leaves((case.args, case.kwargs)) if isinstance(leaf, Draw)]
    if not own and name != "main" and not any(draw.is_float for draw in draws):
        own = ("8a8w",)  # nothing is quantized, so one precision tells all
    if not own:
        return asked
    return own if asked == FIELDS["precision"].default else [precision for precision in own if precision in asked]


def pytest_itemcollected(item):
    if since := re.search(r"(?:^|/)htp/(v\d\d)/", item.path.as_posix()):
        item.add_marker(pytest.mark.qnn_requires(htp=f">={since[1]}"))
    if item.path.parent.name == "utils":
        item.add_marker(pytest.mark.filterwarnings("ignore"))  # ExecuTorch's utilities warn about their own internals


@pytest.fixture
def case(request, export_and_verify, qnn_golden, qnn_soc, qnn_precision):
    return BoundCase(
        request.param[1], qnn_precision, export_and_verify, qnn_golden, refusal_of(request.node, qnn_soc, qnn_precision)
    )
