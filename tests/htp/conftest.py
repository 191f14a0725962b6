"""Turns the vocabulary of `cases.py` into parameters and markers. A folder `vNN` means that version and later."""

import re

import pytest
from torch.utils import _pytree as pytree

from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.plugin.markers import applies
from pytest_qnn.plugin.state import STATE
from pytest_qnn.settings import FIELDS
from tests.htp.cases import BoundCase, Draw, fault_id_of, refusal_of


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
        faults = [each.kwargs for each in metafunc.definition.iter_markers("fault") if name in each.kwargs["variants"]]
        marks += [pytest.mark.qnn_xfail(**{k: v for k, v in each.items() if k != "variants"}) for each in faults]
        for precision in _precisions(name, case, asked):
            parameters.append(pytest.param((name, case), precision, id=f"{name}-{precision}", marks=marks))
            here = [fault_id_of(each) for each in faults if precision in each.get("precision", [precision])]
            if here and not any(CATALOGUE[each].no_rewrite for each in here):  # its twin, with the op rewritten
                twin = f"{name}-workarounds-{precision}"
                parameters.append(pytest.param((name, case), precision, id=twin, marks=pytest.mark.qnn_extended))
    if not parameters:  # pytest refuses an empty set of parameters in strict mode
        reason = f"no variant of it is for {', '.join(asked)}"
        parameters = [
            pytest.param(("main", None), asked[0], id=f"none-{asked[0]}", marks=pytest.mark.skip(reason=reason))
        ]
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
    refusal, faults = (
        refusal_of(request.node, qnn_soc, qnn_precision),
        marked_faults(request.node, qnn_soc, qnn_precision),
    )
    workarounds = "-workarounds" in request.node.callspec.id
    if workarounds and (refusal or not faults or any(CATALOGUE[each].no_rewrite for each in faults)):
        pytest.skip("it has no fault here that a rewrite avoids")
    return BoundCase(
        request.param[1], qnn_precision, qnn_soc, export_and_verify, qnn_golden, refusal, faults, workarounds
    )


def marked_faults(item, soc, precision):
    variant = item.callspec.id.partition("-")[0]
    marks = [mark.kwargs for mark in item.iter_markers("fault") if variant in mark.kwargs["variants"]]
    return [fault_id_of(keywords) for keywords in marks if applies(keywords, soc, precision, "emulator")]
