def test_stops_before_the_run_and_says_so(project, run_pytest):
    project.makepyfile(
        """
        import pytest, torch
        from pytest_qnn import OutputMismatch

        @pytest.mark.qnn_xfail(raises=OutputMismatch, reason="only a run can show this")
        def test_wrong_when_run(export_and_verify):
            result = export_and_verify(torch.nn.ConstantPad2d(1, 4.5), (torch.rand(1, 2, 4, 4),))
            assert (result.target, result.outputs, result.accuracy) == ("compile-only", (), None)

        def test_left_on_the_cpu(export_and_verify):
            export_and_verify(torch.erf, (torch.rand(4),), precision="fp16")
        """
    )
    result = run_pytest("--qnn-compile-only", "-v", "--junitxml=junit.xml")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        ["*test_wrong_when_run*COMPILED (not run)*", "*compile-only: nothing is run*", "*1 compiled*"]
    )
    assert 'name="qnn.target" value="compile-only"' in (project.path / "junit.xml").read_text()
