import shlex

SOURCE = """
import pytest, torch
from pytest_qnn import OutputMismatch

@pytest.mark.parametrize("name", ["a b; $(x) 'q'/../z"])
def test_wrong(export_and_verify, name):
    export_and_verify(torch.nn.ConstantPad2d(1, 4.5), (torch.rand(1, 2, 4, 4),))

def test_expected(export_and_verify):
    with pytest.raises(OutputMismatch):
        export_and_verify(torch.nn.ConstantPad2d(1, 4.5), (torch.rand(1, 2, 4, 4),))
"""


def test_a_failure_keeps_its_files_and_prints_a_command_that_reruns_it(project, run_pytest):
    project.makepyfile(SOURCE)
    result = run_pytest("--soc=v73")
    result.assert_outcomes(failed=1, passed=1)
    (folder,) = (project.path / "qnn-artifacts").iterdir()
    kept = {path.name for path in folder.iterdir()}
    assert kept >= {"model.pte", "input_0_0.pt", "target_0_0.pt", "float_0_0.pt", "quantized_0_0.pt", "log.txt"}
    result.stdout.fnmatch_lines([f"*files: {folder}"])
    assert "pytest_qnn/pipeline" not in result.stdout.str()

    command = next(line.partition("rerun: ")[2] for line in result.outlines if "rerun: " in line)
    again = run_pytest(*shlex.split(command)[1:])
    again.assert_outcomes(failed=1)
    assert [line for line in again.outlines if "measured:" in line] == [
        line for line in result.outlines if "measured:" in line
    ]
