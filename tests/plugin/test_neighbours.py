"""The plugin loads in every pytest run of an environment, so it must cost nothing and break nothing."""

import pytest

from tests.helpers import needs_qnn

THEIR_OPTIONS = """
def pytest_addoption(parser):
    parser.addoption("--device", default="cpu")
    parser.addoption("--profile", action="store_true")
"""


def test_loading_imports_nothing_heavy(project):
    project.makepyfile(
        """
        import sys
        def test_it():
            assert "pytest_qnn.plugin" in sys.modules
            heavy = {"torch", "torchao", "numpy", "adbutils", "executorch", "pydantic", "webencodings"}
            assert not heavy & set(sys.modules)
            ours = {name.split(".")[1] for name in sys.modules if name.startswith("pytest_qnn.")}
            assert not ours & {"accuracy", "diagnosis", "graph", "pipeline", "targets", "toolchain"}
        """
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # other installed plugins import numpy
        result = project.runpytest_subprocess("-p", "pytest_qnn.plugin")
    result.assert_outcomes(passed=1)
    assert "qnn:" not in result.stdout.str()


@pytest.mark.parametrize("owner", ["conftest", "nested/conftest", "theirs"])
def test_another_owner_of_device_and_profile(project, run_pytest, owner):
    project.makepyfile(**{owner: THEIR_OPTIONS, "nested/test_it": "def test_it(qnn_soc): pass"})
    project.syspathinsert()
    plugin = ["-p", "theirs"] if owner == "theirs" else []
    run_pytest(*plugin).assert_outcomes(passed=1)
    result = run_pytest(*plugin, "nested", "--device", "cuda", "--profile", "--soc", "v73")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["warning: --device belongs to another plugin or a conftest*Use --qnn-device*"])


@needs_qnn
def test_a_passing_run_is_quiet_under_the_strictest_flags(project):
    project.makepyfile(
        """
        import torch
        def test_block(export_and_verify):
            export_and_verify(torch.nn.Conv2d(3, 4, 3), (torch.randn(1, 3, 8, 8),))
        """
    )
    flags = [
        "-p",
        "no:cacheprovider",
        "-p",
        "no:xdist",
        "--strict-markers",
        "-W",
        "error",
        "-s",
        "-q",
        "--qnn-no-cache",
    ]
    result = project.runpytest_subprocess("--soc", "SM8750", *flags)
    result.assert_outcomes(passed=1)
    assert result.errlines == []
    result.stdout.fnmatch_lines(
        [
            ".",
            "=* qnn =*",
            "qnn: SM8750 (v79), on the HTP emulator; QNN 2.*, executorch 1.6*",
            "SM8750: 1 passed",
            "1 passed*",
        ],
        consecutive=True,
    )
    assert len(result.outlines) == 5


def test_a_short_flags_value_is_not_taken_for_a_path(project, run_pytest):
    project.makeini("[pytest]\ntestpaths = checks")
    project.makepyfile(**{"checks/conftest": THEIR_OPTIONS, "checks/test_it": "def test_it(qnn_soc): pass"})
    (project.path / "SM8750").mkdir()
    run_pytest("--soc", "SM8750", "--device=cuda").stdout.fnmatch_lines(["warning: --device belongs to another*"])


def test_a_seed_that_a_fixture_sets_stands(project, run_pytest):
    project.makepyfile(
        """
        import pytest, torch
        @pytest.fixture
        def seeded(): torch.manual_seed(7)
        def test_own(seeded, qnn_soc): assert torch.initial_seed() == 7
        def test_next(qnn_soc): assert torch.initial_seed() != 7
        """
    )
    run_pytest().assert_outcomes(passed=2)


def test_executorchs_own_flags_are_taken(project, run_pytest):
    project.makepyfile("def test_it(qnn_soc): pass")
    result = run_pytest("--soc_model", "SM8650", "--build_folder", "build-android", "--compile_only")
    result.stdout.fnmatch_lines(["qnn: SM8650 (v75), compile-only*", "qnn: speed-ups: *op registry*", "*1 passed*"])
    project.makeconftest("def pytest_addoption(parser): parser.addoption('--soc_model')")
    run_pytest("--soc_model=SM8650").stdout.fnmatch_lines(["warning: --soc_model belongs*Use --qnn-soc*"])
