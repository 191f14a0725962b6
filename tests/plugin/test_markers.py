import pytest

HEAD = "import pytest, torch\nfrom pytest_qnn import *\n"


@pytest.mark.parametrize(
    ("need", "runs_on"),
    [
        ("htp='>=v73'", 4),
        ("htp='>=v69,<v79'", 3),
        ("fp16=True", 5),
        ("vtcm_mb=8", 5),
        ("device=True", 0),
        ("program='nope'", 0),
    ],
)
def test_requires(project, run_pytest, need, runs_on):
    project.makepyfile(f"{HEAD}@pytest.mark.qnn_requires({need})\ndef test_it(qnn_soc): pass")
    run_pytest("--soc=all").assert_outcomes(passed=runs_on, skipped=6 - runs_on)


@pytest.mark.parametrize(
    ("need", "outcome"),
    [("program='nope'", "skipped"), ("device=True", "skipped"), ("htp='v68'", "skipped"), ("htp='v73'", "passed")],
)
def test_requires_holds_without_a_qnn_fixture(project, run_pytest, need, outcome):
    project.makepyfile(f"{HEAD}@pytest.mark.qnn_requires({need})\ndef test_it(): pass")
    run_pytest("--soc=v69,v73").assert_outcomes(**{outcome: 1})


@pytest.mark.parametrize(
    ("keywords", "body", "outcome"),
    [
        ("raises=OutputMismatch", "raise OutputMismatch('x')", "xfailed"),
        ("raises=OutputMismatch", "pass", "failed"),
        ("raises=OutputMismatch, target='emulator'", "pass", "failed"),
        ("raises=OutputMismatch, target='device'", "pass", "xpassed"),
        ("raises=OutputMismatch", "raise LoweringError('x')", "failed"),
        ("raises=OutputMismatch, match='zeros'", "raise OutputMismatch('ones')", "failed"),
        ("raises=OutputMismatch, htp='v68'", "raise OutputMismatch('x')", "failed"),
        ("raises=QnnError", "raise SetupError('x')", "failed"),
        ("raises=Exception", "raise DeviceError('x')", "failed"),
        ("raises=InputError, precision='fp16'", "export_and_verify(None, None, precision='fp16')", "xfailed"),
        ("raises=InputError, precision='fp16'", "export_and_verify(None, None)", "failed"),
    ],
)
def test_xfail(project, run_pytest, keywords, body, outcome):
    project.makepyfile(f"{HEAD}@pytest.mark.qnn_xfail({keywords}, reason='r')\ndef test_it(export_and_verify): {body}")
    run_pytest().assert_outcomes(**{outcome: 1})
    assert outcome == "failed" or not (project.path / "qnn-artifacts").exists()


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("qnn_xfail(reason='r')", "needs raises="),
        ("qnn_xfail(raises=OutputMismatch)", "needs raises="),
        ("qnn_xfail(raises=SetupError, reason='r')", "says nothing about the module"),
        ("qnn_xfail(raises=QnnError, reason='r', precision='int8')", "unknown precision"),
        ("qnn_xfail(raises=QnnError, reason=3)", "needs raises="),
        ("qnn_xfail(raises=QnnError, reason='r', match='(')", "not a regular expression"),
        ("qnn_settings(60)", "only keywords"),
        ("qnn_requires(hpt='v73')", "Did you mean htp"),
        ("qnn_requires(htp='>=v74')", "cannot read the HTP version"),
        ("qnn_requires('v73')", "only keywords"),
        ("qnn_settings(timeout=-1)", "not a number"),
    ],
)
def test_a_bad_marker_stops_collection(project, run_pytest, marker, message):
    project.makepyfile(f"{HEAD}@pytest.mark.{marker}\ndef test_it(qnn_soc): pass")
    result = run_pytest()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([f"*test_it*{message}*"])


def test_a_precision_that_the_soc_lacks_skips_from_a_fixture_too(project, run_pytest):
    project.makepyfile(
        f"{HEAD}@pytest.fixture\ndef result(export_and_verify): "
        "export_and_verify(torch.relu, torch.ones(4), precision='fp16')\ndef test_it(result): pass"
    )
    result = run_pytest("--soc=v68")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["SM8350: 1 unsupported"])


def test_extended(project, run_pytest):
    project.makepyfile(test_x=f"{HEAD}@pytest.mark.qnn_extended\ndef test_it(qnn_soc): pass")
    run_pytest().assert_outcomes(deselected=1)
    run_pytest("--qnn-extended").assert_outcomes(passed=1)
    run_pytest("test_x.py::test_it[SM8750]").assert_outcomes(passed=1)


PAD = "export_and_verify(torch.nn.ConstantPad2d(1, 4.5), torch.linspace(0, 1, 16).view(1, 1, 4, 4){})"


def test_a_fault_covers_only_its_own_precision_and_error(project, run_pytest):
    project.makepyfile(
        f"""
        import pytest, torch
        from pytest_qnn import *

        @pytest.mark.qnn_xfail(precision="fp16", raises=OutputMismatch, reason="gone")
        def test_at_another_precision(export_and_verify):
            {PAD.format(", precision='fp16'")}
            {PAD.format("")}

        @pytest.mark.qnn_xfail(raises=NotDelegated, reason="another error")
        def test_with_another_error(export_and_verify):
            {PAD.format("")}

        @pytest.mark.qnn_xfail(target="emulator", raises=OutputMismatch, reason="clipped")
        @pytest.mark.qnn_xfail(target="device", raises=ExecutionError, reason="crashes")
        def test_two_faults(export_and_verify):
            {PAD.format("")}
        """
    )
    result = run_pytest()
    result.assert_outcomes(failed=2, xfailed=1)
    assert len(list(project.path.glob("qnn-artifacts/*/reproducer.py"))) == 2


def test_a_fault_of_another_toolchain_is_reported_as_fixed_even_without_a_golden(project, run_pytest):
    project.makepyfile(
        test_it="""
        import pytest
        from pytest_qnn import QuantizeError
        @pytest.mark.qnn_xfail(raises=QuantizeError, reason="it stays in float", qnn="<2.50", executorch="1.6")
        def test_gone(qnn_golden): qnn_golden("lowered")
        @pytest.mark.qnn_xfail(raises=QuantizeError, reason="it stays in float", qnn="2.37")
        def test_still_there(qnn_soc): raise QuantizeError("float")
        @pytest.mark.qnn_xfail(raises=QuantizeError, reason="it stays in float", qnn=">=2.50", executorch=">=1.6")
        def test_strict_here(qnn_golden): qnn_golden("lowered")
        """
    )
    result = run_pytest()
    result.assert_outcomes(xpassed=1, xfailed=1, failed=1)
    result.stdout.no_fnmatch_line("*no golden*")
    result.stdout.fnmatch_lines(
        [
            "fixed: test_gone* passes with QNN 2.*. Delete its mark at test_it.py:3, once you no longer*",
            "fixed: test_strict_here* Delete its mark at test_it.py:7 (it stays in float)",
        ]
    )
