"""A native crash or hang fails one test, and the next one runs."""

import pytest

SOURCE = """
import torch

X = (torch.linspace(-1, 1, 8).view(2, 4),)

def test_crash(export_and_verify):
    # An empty tensor inside the graph makes the compiler divide by zero.
    on_cpu = {"aten.slice_copy", "aten.sum"}
    export_and_verify(lambda x: x[:0].relu().sum() + x, X, precision="fp16", allow_cpu=on_cpu, no_diagnosis=True)

def test_after_the_crash(export_and_verify):
    export_and_verify(torch.relu, X)

def test_hang(export_and_verify):
    # The emulator waits for ever for threads that a loaded method holds in the parent.
    from executorch.runtime import Runtime
    method = Runtime.get().load_program(export_and_verify(torch.relu, X).program.pte).load_method("forward")
    try:
        method.execute(X)
        export_and_verify(torch.relu, X, performance_mode="burst", timeout=2)
    finally:
        del method

def test_after_the_hang(export_and_verify):
    export_and_verify(torch.relu, X, no_cache=True)
"""


@pytest.mark.parametrize("workers", ["0", "2"])
@pytest.mark.slow
def test_each_fails_exactly_one_test(project, run_pytest, workers):
    project.makepyfile(SOURCE)
    result = run_pytest("-n", workers)
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*LoweringError*crashed with SIGFPE", "*log tail:", "*stage: lower (SM8750, fp16*"])
    result.stdout.fnmatch_lines(["*ExecutionError*still busy after 2 s*--qnn-timeout", "*stage: run (SM8750, 8a8w*"])


def test_the_flag_bounds_a_lowering(project, run_pytest):
    project.makepyfile("import torch\ndef test_it(export_and_verify): export_and_verify(torch.relu, (torch.randn(4),))")
    result = run_pytest("--qnn-timeout=0.001", "--qnn-no-cache")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*LoweringError*still busy after 0.001 s*"])
