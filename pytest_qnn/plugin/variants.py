"""Turning the decorators of `pytest_qnn.cases` into parameters and markers, and the `case` fixture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pytest

from pytest_qnn.plugin.markers import applies
from pytest_qnn.plugin.state import STATE
from pytest_qnn.records import Soc
from pytest_qnn.settings import FIELDS

if TYPE_CHECKING:
    from pytest_qnn.cases import BoundCase, Case


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    test = metafunc.definition
    if (mark := test.get_closest_marker("qnn_cases")) is None:
        return
    from pytest_qnn.cases.marks import fault_id_of
    from pytest_qnn.faults.catalogue import CATALOGUE

    variants = mark.args[0]
    asked = metafunc.config.stash[STATE].settings.precision
    for other in (*test.iter_markers("qnn_fault"), *test.iter_markers("qnn_refusal")):
        if unknown := [name for name in other.kwargs["variants"] if name not in variants]:
            pytest.fail(f"{test.name} has no variant {unknown[0]!r}. It has: {', '.join(variants)}.", pytrace=False)
    parameters = []
    for name, case in variants.items():
        faults = [each.kwargs for each in test.iter_markers("qnn_fault") if name in each.kwargs["variants"]]
        marks = [] if name == "main" else [pytest.mark.qnn_extended]
        marks += [pytest.mark.qnn_xfail(**{k: v for k, v in each.items() if k != "variants"}) for each in faults]
        for precision in _precisions(name, case, asked):
            parameters.append(pytest.param((name, case, False), precision, id=f"{name}-{precision}", marks=marks))
            here = [fault_id_of(each) for each in faults if precision in each.get("precision", [precision])]
            if here and not any(CATALOGUE[each].no_rewrite for each in here):  # its twin, with the op rewritten
                twin = f"{name}-workarounds-{precision}"
                parameters.append(pytest.param((name, case, True), precision, id=twin, marks=pytest.mark.qnn_extended))
    if not parameters:  # pytest refuses an empty set of parameters in strict mode
        skip = pytest.mark.skip(reason=f"no variant of it is for {', '.join(asked)}")
        parameters = [pytest.param(None, asked[0], id=f"none-{asked[0]}", marks=skip)]
    # As a mark, since that is how the fixtures see that qnn_precision is taken care of.
    test.add_marker(pytest.mark.parametrize(("case", "qnn_precision"), parameters, indirect=True))


def _precisions(name: str, case: Case, asked: Sequence[str]) -> Sequence[str]:
    own = case.precisions
    if not own and name != "main" and not any(draw.is_float for draw in case.draws):
        own = ("8a8w",)  # nothing is quantized, so one precision tells all
    if not own:
        return asked
    return own if asked == FIELDS["precision"].default else [precision for precision in own if precision in asked]


@pytest.fixture
def case(
    request: pytest.FixtureRequest, export_and_verify: Any, qnn_golden: Any, qnn_soc: Soc, qnn_precision: str
) -> BoundCase:
    """Each variant that `pytest_qnn.cases.cases` gives the test."""
    from pytest_qnn.cases import BoundCase
    from pytest_qnn.cases.marks import fault_id_of, refusal_of
    from pytest_qnn.faults.catalogue import CATALOGUE

    if not request.node.get_closest_marker("qnn_cases"):
        pytest.fail("the case fixture needs @cases(...) from pytest_qnn.cases on the test", pytrace=False)
    (name, variant, workarounds) = request.param
    settings = request.config.stash[STATE].settings
    marks = [mark.kwargs for mark in request.node.iter_markers("qnn_fault") if name in mark.kwargs["variants"]]
    faults = [fault_id_of(keywords) for keywords in marks if applies(keywords, qnn_soc, qnn_precision, "emulator")]
    refusal = refusal_of(request.node, qnn_soc, qnn_precision)
    if workarounds and (refusal or not faults or any(CATALOGUE[each].no_rewrite for each in faults)):
        pytest.skip("it has no fault here that a rewrite avoids")
    golden = qnn_golden if settings.update_golden or settings.golden_dir.is_dir() else lambda _: None
    return BoundCase(variant, qnn_precision, qnn_soc, export_and_verify, golden, refusal, faults, workarounds)
