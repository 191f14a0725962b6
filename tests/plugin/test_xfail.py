"""A `qnn_xfail` excuses its own fault, and nothing else."""

from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
TESTS = """
import pytest, torch, torch.nn.functional as F
from pytest_qnn import LoweringError, OutputMismatch, QnnError

def expecting(match=None, raises=OutputMismatch):
    return pytest.mark.qnn_xfail(raises=raises, match=match, reason=str(match))

def resize(x): return F.interpolate(x, size=(13, 13))
def both(x): return resize(x), 2.0**x
X = torch.linspace(-2, 2, 128)[torch.arange(128) * 37 % 128].view(1, 2, 8, 8)

@expecting("upsample")
def test_excused_twice_the_same_op(export_and_verify): export_and_verify(lambda x: (resize(x), resize(x * 2)), X)

@expecting("culprit: aten.upsample")
@expecting("culprit: aten.pow")
def test_excused_a_mark_for_each(export_and_verify): export_and_verify(both, X)

@expecting("known fault: (nearest-uneven|pow-scalar-base)")
def test_excused_a_pattern_for_both(export_and_verify): export_and_verify(both, X)

@expecting("upsample")
def test_fails_one_is_named(export_and_verify): export_and_verify(both, X)

@expecting()
def test_fails_none_is_named(export_and_verify): export_and_verify(both, X)

@expecting("blame: backend")
def test_fails_a_pattern_that_fits_anything(export_and_verify): export_and_verify(both, X)

@expecting(raises=LoweringError)
def test_fails_a_timeout(export_and_verify): export_and_verify(resize, X, timeout=0.01, no_cache=True)
"""


def test_a_second_wrong_op_and_a_timeout_are_not_excused(project, run_pytest):
    project.makepyfile(test_it=TESTS)
    result = run_pytest("--qnn-no-diagnosis", "-rfx")
    result.assert_outcomes(xfailed=3, failed=4)
    result.stdout.no_fnmatch_line("FAILED *test_excused*")
    result.stdout.fnmatch_lines(["*culprit: aten.pow.Scalar at *", "*also wrong: aten.upsample_nearest2d.vec at *"])
