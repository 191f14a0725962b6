"""results.json, merging and comparing."""

import csv
import json
import re
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


def rows(folder):
    return json.loads(Path(folder, "results.json").read_text())["results"]


def test_six_jobs_merge(jobs, report):
    assert report(*jobs, "-o", "all")[0] == 0
    found = {(row["op"], row["precision"], row["soc"]): row for row in rows("all")}
    assert len(found) == 30
    outcomes = [found[key]["outcome"] for key in sorted(found) if key[2] == "SM8350"]
    assert outcomes == ["failed", "xfailed", "passed", "unsupported", "skipped"]
    pad, relu = found["pad", "8a8w", "SM8750"], found["relu", "fp16", "SM8750"]
    assert (pad["stage"], pad["ops"], pad["partitions"]) == ("compare", ["aten.pad.default"], 1)
    assert (relu["target"], relu["toolchain"]["executorch"][:3]) == ("emulator", "1.6")
    assert relu["accuracy"]["sqnr_db"] > 50 and relu["profile"]["p50_ms"] > 0
    assert "| emulator | SM8750 | 1 | 1 | 2 | 0 | 1 |" in Path("all/summary.md").read_text()


def test_text_stays_text_in_markdown_and_csv(edited, report):
    hostile = edited("hostile", lambda some: [some[-1] | {"outcome": "failed"}])
    report(hostile, "-o", "out")
    with open("out/results.csv", newline="") as file:
        (row,) = csv.DictReader(file)
    assert row["message"] == "'" + rows(hostile)[0]["message"]
    (line,) = [line for line in Path("out/summary.md").read_text().splitlines() if "onerror" in line]
    assert line.count("|") == 5 and not set("<>[]@") & set(line)


def test_an_interrupted_run_keeps_its_results(project, run_pytest, report):
    project.makepyfile("def test_first(qnn_soc): pass\ndef test_second(qnn_soc): raise KeyboardInterrupt")
    assert run_pytest("--qnn-report=cut").ret == pytest.ExitCode.INTERRUPTED
    assert [(row["op"], row["outcome"]) for row in rows("cut")] == [("first", "passed")]
    assert "did not reach its end" in report("cut", "-o", "out")[1]
    assert "Incomplete run" in Path("out/summary.md").read_text()


def test_comparing(edited, report):
    def later(some):
        pad, power, quantized, fp16, _ = some
        quantized["accuracy"]["sqnr_db"] -= 10
        quantized["profile"]["p50_ms"] += 1000
        return [pad | {"outcome": "passed"}, power, quantized, fp16 | {"outcome": "failed", "message": "it crashed"}]

    unchanged = report(edited("same", list), "--compare", "v79")
    assert unchanged == (0, "0 broke, 0 less accurate, 0 slower, 0 fixed, 0 no longer run\n")
    status, printed = report(edited("later", later), "--compare", "v79")
    assert status == 1
    assert [line.partition(" (")[0].replace("test_it.py::test_", "") for line in printed.splitlines()[:-1]] == [
        "broke: relu[fp16]",
        "less accurate: relu[8a8w]",
        "slower: relu[8a8w]",
        "fixed: pad",
    ]


def test_an_emulator_run_is_never_compared_with_a_devices(edited, report):
    status, printed = report(edited("phone", lambda some: [r | {"target": "device"} for r in some]), "--compare", "v79")
    assert (status, "share no SoC and target" in printed) == (2, True)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "does not exist"),
        (lambda path: path.write_text(path.read_text()[:500]), "is damaged"),
        (lambda path: path.write_text(re.sub(r'(_db": )[0-9.]+', r"\g<1>1e999", path.read_text())), "not a finite"),
        (lambda path: path.write_text(path.read_text().replace('"version": 1', '"version": 2')), "Upgrade pytest-qnn"),
        (
            lambda path: path.write_text(path.read_text().replace('"passed"', '"fine"')),
            "is damaged at results.2.outcome",
        ),
    ],
    ids=["missing", "cut", "infinite", "newer", "edited"],
)
def test_a_bad_input_is_named(jobs, report, spoil, message):
    spoil(Path("v73/results.json"))
    status, printed = report(*jobs, "-o", "out")
    assert (status, message in printed, "v73" in printed, Path("out").exists()) == (2, True, True, False)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_value_in_a_record_gives_a_report_or_the_clear_error(jobs, report, data):
    document = json.loads(Path("v79/results.json").read_text())
    row = document["results"][2]
    holder = data.draw(st.sampled_from([row, row["accuracy"], row["profile"], row["toolchain"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(st.sampled_from([None, 0, -1.5, "", "x", [1], {}]))
    Path("fuzzed.json").write_text(json.dumps(document))
    status, printed = report("fuzzed.json", "--compare", "v79", "-o", "out")
    assert status in (0, 1) or "damaged" in printed or "share no SoC" in printed


def test_each_module_of_a_test_has_its_own_outcome(project, run_pytest):
    project.makepyfile(
        """
        import pytest, torch
        from pytest_qnn import OutputMismatch
        class TestMany:
            def test_ops(self, export_and_verify):
                export_and_verify(torch.relu, torch.linspace(-1, 1, 12).view(3, 4))
                with pytest.raises(OutputMismatch):
                    export_and_verify(lambda x: 2.0**x, torch.arange(-1.0, 3), no_diagnosis=True)
                export_and_verify(torch.relu, torch.ones(4), precision="fp16")
        """
    )
    run_pytest("--soc=v68", "--qnn-report=out")
    run_pytest("--fixtures", "--qnn-report=out")  # it runs nothing, and must leave the report alone
    assert [(row["op"], row["precision"], row["outcome"]) for row in rows("out")] == [
        ("TestMany.ops", "8a8w", "passed"),
        ("TestMany.ops", "8a8w", "xfailed"),
        ("TestMany.ops", "fp16", "unsupported"),
    ]


def test_a_module_that_a_worker_cannot_import_makes_the_run_incomplete(project, run_pytest, report):
    project.makepyfile(test_good="def test_it(qnn_soc): pass", test_bad="import nowhere")
    run_pytest("-n1", "--qnn-report=out")
    status, printed = report("out", "-o", "merged")
    assert (status, "did not reach its end" in printed) == (0, True)
    status, printed = report("merged", "--compare", "out")
    assert (status, "did not reach its end" in printed) == (1, True)


def test_a_test_that_ran_nothing_on_htp_is_no_pass_in_the_report(project, run_pytest):
    project.makepyfile(
        """
        import torch
        def test_all_on_the_cpu(export_and_verify):
            export_and_verify(torch.erf, torch.rand(4), precision="fp16", allow_cpu="aten.erf")
        def test_only_lowered(qnn_pipeline):
            qnn_pipeline.lower(torch.nn.ReLU(), torch.rand(4), precision="fp16")
        """
    )
    run_pytest("--qnn-report=out").assert_outcomes(passed=2)
    found = [(row["precision"], row["partitions"], row["outcome"]) for row in rows("out")]
    assert found == [("fp16", 0, "refused"), ("fp16", 1, "compiled")]


def test_latency_that_cannot_be_compared_is_said(edited, report):
    def later(some):
        some[2]["profile"], some[3]["profile"]["level"] = None, 2
        return some

    status, printed = report(edited("later", later), "--compare", "v79")
    assert (status, printed.rstrip().rpartition(", ")[2]) == (0, "2 not compared in latency")


def test_a_job_that_is_named_twice_counts_once(jobs, report):
    report("v79", str(Path("v79").resolve()), "-o", "out")
    assert rows("out") == rows("v79")


@pytest.mark.parametrize("name", ["index.html", "results.json", "summary.md", "results.csv"])
def test_someone_elses_file_is_never_overwritten(jobs, report, run_pytest, name):
    assert [report("v79", "-o", "site")[0] for _ in range(2)] == [0, 0]
    Path("site", name).write_text("mine")
    assert report("v79", "-o", "site")[0] == 2
    refused = f"{name} holds something else" in run_pytest("--qnn-report=site").stderr.str()
    assert refused == (name in ("index.html", "results.json"))  # a job writes only those two
    assert Path("site", name).read_text() == "mine"


@pytest.mark.parametrize(
    ("index", "change"),
    [
        (2, {"ops_checked": False}),
        (2, {"outcome": "compiled", "ops_checked": None, "accuracy": None}),
        (0, {"outcome": "passed", "ops_checked": False}),
    ],
    ids=["outputs_only", "not_run", "green_by_not_looking"],
)
def test_a_weaker_check_is_a_regression(edited, report, index, change):
    earlier = edited("earlier", lambda some: [some[index] | {"ops_checked": True}])
    later = edited("later", lambda some: [some[index] | change])
    status, printed = report(later, "--compare", earlier, "-o", "out")
    assert (status, printed.startswith("less checked: "), "1 less checked" in printed) == (1, True, True)
    assert "less checked (1)" in Path("out/summary.md").read_text()
    assert "less checked" not in report(earlier, "--compare", later)[1]


def test_merging_keeps_the_fields_of_a_later_release(edited, report):
    later = edited("later", lambda some: [some[2] | {"new": [1], "accuracy": some[2]["accuracy"] | {"newer": 2}}])
    report(later, "-o", "out")
    assert rows("out") == rows(later)
