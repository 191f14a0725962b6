import pytest
import torch
from torch import nn

from pytest_qnn import LoweringError, OutputMismatch, Sqnr
from tests.diagnosis.planted import CASES, PLACES, network
from tests.faulty import FAULTS
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
QUICK = {
    ("pad", "8a8w", "middle"),
    ("nearest", "fp16", "start"),
    ("log2", "16a8w", "end"),
    ("slice_scatter", "8a8w", "middle"),
}


def mismatch_of(export_and_verify, *args, **options):
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(*args, **options)
    return caught.value


@pytest.mark.parametrize(
    ("name", "precision", "place"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.qnn_extended) for case in CASES],
)
def test_a_planted_op_is_named_and_its_reproducer_fails_alike(export_and_verify, name, precision, place):
    mismatch = mismatch_of(export_and_verify, *network(name, place), precision=precision)
    print(mismatch)
    assert (mismatch.culprit.op.split(".")[1], mismatch.blame) == (FAULTS[name].op, FAULTS[name].blame)
    assert mismatch.culprit.module == str(PLACES.index(place))
    assert "planted.py:" in mismatch.culprit.location
    assert len(str(mismatch).splitlines()) <= 30

    path = mismatch.artifacts / "reproducer.py"
    exec(path.read_text(), reproducer := {"__file__": str(path)})
    again = mismatch_of([test for key, test in reproducer.items() if key.startswith("test_")][-1], export_and_verify)
    assert (again.culprit.op, again.blame) == (mismatch.culprit.op, mismatch.blame)


@pytest.mark.parametrize("precision", ["fp16", "8a8w"])
def test_a_folded_norm_is_not_blamed_for_what_it_would_do_alone(export_and_verify, precision):
    model, inputs = network("nearest", "end")
    model.insert(0, nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, eps=5).eval()))  # alone, HTP ignores its eps
    mismatch = mismatch_of(export_and_verify, model, inputs, precision=precision)
    assert mismatch.culprit.op == "aten.upsample_nearest2d.vec"


def test_an_in_place_op_does_not_spoil_the_result_before_it(export_and_verify):
    def residual(x):
        hidden = x.tanh()
        hidden += x * 3
        return nn.functional.interpolate(hidden, size=(11, 11))

    mismatch = mismatch_of(export_and_verify, residual, torch.randn(1, 4, 8, 8), precision="fp16")
    assert (mismatch.culprit.op, "a correct op reaches" in mismatch.message) == ("aten.upsample_nearest2d.vec", True)


def unreadable(*_, **__):
    raise LoweringError("as if the extra outputs could not be built")


def test_bisection_finds_it_too(export_and_verify, monkeypatch):
    monkeypatch.setattr("pytest_qnn.execution.intermediates.IntermediatesReader.read", unreadable)
    mismatch = mismatch_of(export_and_verify, *network("pad", "middle"))
    assert (mismatch.culprit.op, "may be fused" in mismatch.message) == ("aten.pad.default", True)


def test_bisection_names_no_op_that_the_user_has_accepted(export_and_verify, monkeypatch):
    monkeypatch.setattr("pytest_qnn.execution.intermediates.IntermediatesReader.read", unreadable)
    assert mismatch_of(export_and_verify, *network("pad", "middle"), allow_inexact="aten.pad").culprit is None


def test_rounding_that_adds_up_has_no_culprit(export_and_verify):
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(6)))
    mismatch = mismatch_of(export_and_verify, model, torch.randn(8, 32), precision="fp16", check=Sqnr(68))
    assert (mismatch.culprit, mismatch.blame) == (None, "quantization")
    assert "no single op; each op is within rounding" in mismatch.message


def test_too_wide_a_range_is_named_with_the_precision_that_passes(export_and_verify):
    x = torch.randn(4, 32)
    x[0, 0] = 500
    mismatch = mismatch_of(export_and_verify, lambda x: (x * 2).tanh(), x)
    assert "input 0 has a range of" in mismatch.culprit.reason
    assert "try: precision='16a8w'" in mismatch.message
    export_and_verify(lambda x: (x * 2).tanh(), x, precision="16a8w")


def test_a_failing_search_does_not_hide_the_mismatch(export_and_verify, monkeypatch):
    monkeypatch.setattr("pytest_qnn.execution.intermediates.IntermediatesReader.read", unreadable)
    monkeypatch.setattr("pytest_qnn.advice.search._AT_LEAST_SECONDS", 0)
    monkeypatch.setattr("pytest_qnn.advice.search._TIMES_THE_TEST", 0)
    mismatch = mismatch_of(export_and_verify, *network("pad", "end"), no_cache=True)
    assert mismatch.culprit is None
    assert "is wrong. blame: backend" in mismatch.message and "not found in time" in mismatch.message


def test_it_reads_the_ops_of_a_test_that_checks_only_outputs(export_and_verify):
    assert mismatch_of(export_and_verify, *network("pad", "end"), outputs_only=True).culprit.op == "aten.pad.default"


def test_it_can_be_switched_off(export_and_verify):
    mismatch = mismatch_of(export_and_verify, *network("pad", "end"), no_diagnosis=True, outputs_only=True)
    assert mismatch.culprit is None and not (mismatch.artifacts / "reproducer.py").exists()


@pytest.mark.qnn_xfail(raises=OutputMismatch, reason="the pad value is clipped")
def test_it_costs_nothing_on_a_pass_or_an_expected_failure(export_and_verify, monkeypatch):
    monkeypatch.setattr("pytest_qnn.advice.search._deadline", lambda *_: pytest.fail("it searched"))
    export_and_verify(torch.relu, torch.randn(8))
    export_and_verify(*network("pad", "end"))
