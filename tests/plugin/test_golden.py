"""A golden's life cycle."""

import pytest

SOURCE = """
import pytest
@pytest.mark.parametrize("name", {names})
def test_it(qnn_golden, qnn_soc, name):
    qnn_golden([name, "new" if qnn_soc.htp >= {since} else "old"])
"""


@pytest.fixture
def golden(project, run_pytest):
    project.makepyfile(test_it=SOURCE.format(names=["a", "b"], since=73))
    run_pytest("--soc=all", "--qnn-update-golden").assert_outcomes(passed=12)
    return project.path / "golden/test_it.txt"


def test_a_missing_golden_fails_with_the_command_that_makes_it(project, run_pytest):
    project.makepyfile(
        test_it="import torch\ndef test_it(export_and_verify, qnn_golden): "
        "qnn_golden(export_and_verify(torch.relu, torch.linspace(-1, 1, 12).view(3, 4)))"
    )
    command = next(line for line in run_pytest().outlines if line.startswith("record it: pytest "))
    run_pytest(*command.replace("'", "").split()[3:]).assert_outcomes(passed=1)
    assert "v79: relu -> relu; 1 partition; 8a\n" in (project.path / "golden/test_it.txt").read_text()
    run_pytest().assert_outcomes(passed=1)


def test_a_change_is_a_diff_that_names_the_toolchain(golden, project, run_pytest):
    project.makepyfile(test_it=SOURCE.format(names=["a", "b"], since=81))
    result = run_pytest("--soc=v68,v79")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["--- golden (QNN 2.*)", "+++ now (QNN 2.*)", "-new", "+old", "*--qnn-update-golden"])


def test_a_checkout_with_crlf_and_a_bom_matches(golden, run_pytest):
    golden.write_bytes(golden.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    run_pytest("--soc=all").assert_outcomes(passed=12)


def test_a_partial_update_under_xdist_keeps_the_rest(golden, project, run_pytest):
    before = golden.read_text()
    assert "test_it[a]\n  v68-v69: a\n  v68-v69: old\n  v73-v81: a\n  v73-v81: new\n" in before
    project.makepyfile(test_it=SOURCE.format(names=["a", "b"], since=69))
    run_pytest("--soc=v69,v73", "--qnn-update-golden", "-n2", "-k", "[a-").assert_outcomes(passed=2)
    assert golden.read_text() == before.replace("v68-v69", "v68", 2).replace("v73-v81", "v69-v81", 2)


def test_stale_entries_are_reported_after_a_full_run_and_removed_by_an_update(golden, project, run_pytest):
    project.makepyfile(test_it=SOURCE.format(names=["a"], since=73))
    golden.with_name("test_gone.txt").write_text(golden.read_text())
    run_pytest("-k", "test_it").stdout.no_fnmatch_line("stale*")
    run_pytest().stdout.fnmatch_lines(
        ["stale golden: test_it.txt: test_it[[]b]*", "*test_gone.txt has no test module*"]
    )
    run_pytest("--qnn-update-golden")
    assert "test_it[b]" not in golden.read_text() and "v68-v69: old" in golden.read_text()


def test_an_update_at_one_precision_keeps_a_variant_that_has_only_another(project, run_pytest):
    source = """
        from pytest_qnn.cases import cases, given, randn
        @cases(main=randn(4), half=given(randn(4)).at("fp16"))
        def {}(case, qnn_golden):
            qnn_golden(["a line"])
    """
    project.makepyfile(test_it=source.format("test_it"))
    run_pytest("--qnn-extended", "--qnn-update-golden")
    golden = project.path / "golden/test_it.txt"
    before = golden.read_text()
    run_pytest("--qnn-precision=8a8w").stdout.no_fnmatch_line("stale*")
    run_pytest("--qnn-precision=8a8w", "--qnn-update-golden").assert_outcomes(passed=1)
    assert "test_it[half-fp16]" in before and golden.read_text() == before
    project.makepyfile(test_it=source.format("test_renamed"))
    run_pytest("--qnn-precision=8a8w", "--qnn-update-golden")
    assert "test_it[" not in golden.read_text()


def test_a_damaged_golden_is_kept(golden, run_pytest):
    golden.write_text(damaged := golden.read_text() + "<<<<<<< HEAD\n")
    result = run_pytest("--qnn-update-golden")
    result.stdout.fnmatch_lines(["*SetupError*Resolve any merge conflict*"])
    assert (result.ret, golden.read_text()) == (1, damaged)


def test_an_id_with_a_hash_sign_keeps_its_other_versions(project, run_pytest):
    project.makepyfile(test_it=SOURCE.format(names=["number # 12"], since=73))
    for version in ("v79", "v68"):
        run_pytest(f"--soc={version}", "--qnn-update-golden")
    run_pytest("--soc=v68,v79").assert_outcomes(passed=2)


def test_two_modules_never_share_a_golden(golden, project, run_pytest):
    before = golden.read_text()
    project.makepyfile(**{"tests/test_it": SOURCE.format(names=["c"], since=73)})
    result = run_pytest("--import-mode=importlib", "--qnn-update-golden")
    result.stdout.fnmatch_lines(["*would share one golden. Rename*"])
    assert (result.ret, golden.read_text()) == (1, before)


def test_a_dict_is_refused(project, run_pytest):
    project.makepyfile("def test_it(qnn_golden): qnn_golden({'scale': '0.1'})")
    run_pytest("--qnn-update-golden").stdout.fnmatch_lines(["*InputError*lines of text, not dict*"])


@pytest.mark.parametrize("conflict_at", [0, 3], ids=["header", "body"])
def test_a_golden_is_no_doctest(project, run_pytest, conflict_at):
    project.makepyfile(test_it="def test_it(qnn_golden): qnn_golden(['a line'])")
    run_pytest("--qnn-update-golden")
    golden = project.path / "golden/test_it.txt"
    lines = golden.read_text().splitlines()
    lines[conflict_at] = f"<<<<<<< ours\n{lines[conflict_at]}\n=======\n{lines[conflict_at]}\n>>>>>>> theirs"
    golden.write_text("\n".join(lines))
    (project.path / "golden/test_mine.txt").write_text(">>> 1 + 1\n2\n")
    result = run_pytest()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*Resolve any merge conflict*"])
