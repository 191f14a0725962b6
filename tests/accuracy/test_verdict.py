"""Properties of the comparison, on made-up outputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pytest_qnn import Close, Cosine, InputError, OutputMismatch, Sqnr, Steps
from pytest_qnn.accuracy.difference import Difference
from pytest_qnn.accuracy.expectation import Expectation, refuse_vacuous_checks
from pytest_qnn.accuracy.floors import Tolerances
from pytest_qnn.accuracy.verdict import Run, judge
from pytest_qnn.diagnosis.findings import Diagnosis, Failure
from pytest_qnn.diagnosis.render import render


@st.composite
def cases(draw):
    """A float output, its rounded twin and their expectation, from a single op up to a whole model."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    exact = torch.randn(draw(st.integers(32, 4000)), generator=generator) * 10 ** draw(st.floats(-3, 3))
    bits, depth = draw(st.sampled_from([8, 16, None])), draw(st.integers(1, 2000))
    if bits is None:
        return Expectation([(exact,)], None, [], Tolerances(None, None, depth)), exact.half().float()
    step = float(exact.max() - exact.min()) / (2**bits - 1)
    rounded = (exact / step).round() * step
    scale = Tolerances(bits, draw(st.sampled_from([None, 2, 4, 8])), depth)
    return Expectation([(exact,)], [(rounded,)], [step], scale), rounded


def mismatch_in(expectation, outputs):
    verdict = judge(expectation, Run(outputs))
    text = verdict.blame and render(Failure(error=OutputMismatch(""), verdict=verdict), Diagnosis())
    return text and OutputMismatch(text, blame=verdict.blame)


def mismatch(expectation, output):
    return mismatch_in(expectation, [(output,)])


@given(cases())
def test_rounding_passes(case):
    expectation, output = case
    off_by_one = output + (expectation.steps[0] if expectation.steps else 0) * (torch.arange(len(output)) % 3 - 1)
    assert mismatch(expectation, off_by_one) is None


@given(cases(), st.sampled_from([0.0, 0.5, 0.9, 1.1, -1.0]))
def test_a_scaled_output_fails(case, factor):
    expectation, output = case
    assert mismatch(expectation, output * factor).blame == "backend"


@given(cases(), st.integers(1, 31))
def test_a_shuffled_output_fails(case, shift):
    expectation, output = case
    assert mismatch(expectation, output.roll(shift))
    assert mismatch(expectation, output.flip(0))


@given(cases(), st.integers(0, 31), st.sampled_from([0.5, -1.0, torch.nan, torch.inf]))
def test_one_wild_element_fails_and_is_shown(case, index, size):
    expectation, output = case
    output = output.clone()
    output[index] += size * output.abs().max()
    assert f"\n  [{index}] " in mismatch(expectation, output).message


@given(cases(), st.integers(1, 31))
def test_calls_that_are_pooled_have_the_figures_of_one_call_with_all_their_values(case, cut):
    expectation, output = case
    (want,) = expectation.floats[0]
    whole, pooled = (
        Difference(output, want),
        Difference.pooled([(output[:cut], want[:cut]), (output[cut:], want[cut:])]),
    )
    for name in ("sqnr_db", "gain", "cosine", "max_error", "peak", "rms"):
        assert getattr(pooled, name) == pytest.approx(getattr(whole, name))


@given(st.lists(st.integers(-(2**31), 2**31 - 2), min_size=1, max_size=20), st.sampled_from([(), (Sqnr(1),)]))
def test_integers_are_exact_whatever_the_check(values, checks):
    exact = torch.tensor(values)
    expectation = Expectation([(exact,)], [(exact,)], [None], Tolerances(8, 8, 500), checks)
    assert mismatch(expectation, exact) is None
    assert mismatch(expectation, exact + (torch.arange(len(exact)) == 0)).blame == "backend"


def test_count_shape_and_dtype():
    exact = torch.ones(2, 3)
    expectation = Expectation([(exact,)], None, [], Tolerances(None, None, 1))
    assert "returned 2 outputs" in mismatch_in(expectation, [(exact, exact)]).message
    assert "float32[3, 2] on the target" in mismatch(expectation, exact.t()).message
    assert "float16[2, 3] on the target" in mismatch(expectation, exact.half()).message


def test_an_all_zero_reference_wants_zeros():
    expectation = Expectation([(torch.zeros(4),)], None, [], Tolerances(None, None, 1))
    assert mismatch(expectation, torch.zeros(4)) is None
    assert mismatch(expectation, torch.full((4,), 1e-3))


def test_a_step_so_coarse_that_zeros_are_near_blames_quantization():
    expectation = Expectation([(torch.full((8,), 0.1),)], [(torch.zeros(8),)], [1.0], Tolerances(8, None, 1))
    assert mismatch(expectation, torch.zeros(8)).blame == "quantization"


@pytest.mark.parametrize("check", [Close(rtol=1), Close(atol=2), Sqnr(0), Cosine(0), Steps(300)], ids=repr)
def test_a_check_that_zeros_pass_is_refused(check):
    exact = torch.linspace(-1, 1, 9)
    with pytest.raises(InputError, match="zeros would pass"):
        refuse_vacuous_checks(Expectation([(exact,)], [(exact,)], [2 / 255], Tolerances(8, None, 1), (check,)))


@st.composite
def data_sets(draw):
    """Calls with one or two logits each, of which the first lies near zero, and a target that is 60 dB from them."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    exact = torch.randn(draw(st.integers(20, 200)), draw(st.integers(1, 2)), generator=generator)
    exact[0] *= 1e-4
    target = exact + 1e-3 * torch.randn(exact.shape, generator=generator)
    return Expectation([(call,) for call in exact], None, [], Tolerances(None, None, 1)), target


@given(data_sets())
def test_a_logit_near_zero_is_judged_beside_the_other_calls(case):
    expectation, target = case
    assert mismatch_in(expectation, [(call,) for call in target]) is None


@given(data_sets(), st.integers(0, 19), st.sampled_from([0.1, -1.0, torch.nan]))
def test_one_call_that_is_plainly_wrong_fails_and_is_named(case, call, error):
    expectation, target = case
    target[call, 0] += error
    assert f"output 0 of call {call} " in mismatch_in(expectation, [(each,) for each in target]).message


def test_a_call_that_quantization_destroys_fails():
    loud, quiet = torch.linspace(-9, 9, 64), torch.linspace(-1e-3, 1e-3, 64)
    rounded = [(loud,), (quiet * 0,)]
    expectation = Expectation([(loud,), (quiet,)], rounded, [0.07], Tolerances(8, None, 1))
    assert mismatch_in(expectation, rounded).blame == "quantization"


def test_a_quiet_call_with_many_values_is_held_to_its_own_signal():
    loud, quiet = torch.linspace(-9, 9, 64), torch.linspace(-1e-3, 1e-3, 64)
    expectation = Expectation([(loud,), (quiet,)], None, [], Tolerances(None, None, 1))
    assert "of call 1" in mismatch_in(expectation, [(loud,), (quiet * 0,)]).message


@given(st.integers(0, 2**31))
def test_a_target_as_near_to_float_as_the_fake_quantized_module_passes(seed):
    exact, one, other = torch.randn(3, 500, generator=torch.Generator().manual_seed(seed))
    expectation = Expectation([(exact,)], [(exact + one * 0.04,)], [1e-4], Tolerances(16, 8, 1))
    assert mismatch(expectation, exact + other * 0.02) is None
    assert mismatch(expectation, exact + other * 0.08).blame == "backend"
