"""Generating and shrinking cases, and resuming a search."""

import itertools
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_qnn import InputError
from pytest_qnn.cli import main
from pytest_qnn.generate import graphs, opinfo
from pytest_qnn.generate.graphs import FAMILIES
from pytest_qnn.generate.journal import Finding, Journal, summarize
from pytest_qnn.generate.search import GeneratedCase, Worker, cases_left, search


def test_every_family_gives_a_graph_of_its_own():
    assert [graphs.generate(0, 2 * number).steps[0].family for number in range(len(FAMILIES))] == FAMILIES


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(0, 10**6))
def test_a_graph_is_the_same_each_time_and_stays_within_its_domain(seed, number):
    graph = graphs.generate(seed, number)
    module, args, _ = graphs.write(graph).call(graph.seed)
    assert graph == graphs.generate(seed, number) and module(*args).isfinite().all()


def test_each_op_gets_a_sample_before_any_gets_a_second():
    names = [f"{op}:{number}" for op, count in {"add": 9, "max.binary": 1, "sum": 3}.items() for number in range(count)]
    order = opinfo.in_turns(names, 0)
    assert [name.partition(":")[0] for name in order[:5]] == ["add", "max.binary", "sum", "add", "sum"]
    assert sorted(order) == names and order == opinfo.in_turns(names, 0) != opinfo.in_turns(names, 1)


def test_a_new_failure_is_shrunk_to_a_test_that_fails(project, run_pytest, monkeypatch):
    steps = [graphs.Step(text, 0) for text in ("F.relu({x})", "torch.pow(2.0, {x})", "torch.neg({x})")]
    monkeypatch.setattr(graphs, "generate", lambda *_: graphs.Graph((4, 8), False, tuple(steps), 0))
    journal = Journal(project.path, {})
    search(Worker("SM8750", {}, 0, catalogue=False), iter([GeneratedCase("graph:0", "8a8w")]), journal, 1, 600)
    assert summarize(journal, catalogue=True)[1] == 0 and summarize(journal, catalogue=False)[1] == 1
    assert "faults of the catalogue, found again: pow-scalar-base" in summarize(journal, catalogue=False)[0]
    (found,) = project.path.glob("found_*.py")
    assert "return torch.pow(2.0, x)" in found.read_text()
    run_pytest(found).stdout.fnmatch_lines(["*known fault: pow-scalar-base*", "*1 failed*"])


def test_a_case_that_kills_its_worker_costs_no_other(toolchain, tmp_path):
    class Fragile:
        def serve(self, case):
            return os.abort() if case.name == "b" else Finding(case.name, "fp16", "passed")

    search(Fragile(), (GeneratedCase(name, "fp16") for name in "abc"), journal := Journal(tmp_path, {}), 2, 600)
    assert sorted(each[::2][:2] for each in journal.findings) == [
        ("a", "passed"),
        ("b", "failed to run"),
        ("c", "passed"),
    ]


def test_a_search_resumes_even_from_a_cut_line_and_never_mixes_with_another(tmp_path):
    journal = Journal(tmp_path, {"seed": 0})
    names = [case.name for case in itertools.islice(cases_left(["graphs"], ["fp16"], journal), 4)]
    journal.add([Finding(name, "fp16", "passed") for name in names[:3]])
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write(json.dumps({"name": names[3]})[:-5])
    assert next(cases_left(["graphs"], ["fp16"], Journal(tmp_path, {"seed": 0}))).name == names[3]
    with pytest.raises(InputError, match="another search"):
        Journal(tmp_path, {"seed": 1})


def test_a_faults_script_needs_only_executorch_and_shows_the_fault(project, run_pytest, capsys):
    assert main(["faults", "--script", "nearest-uneven"]) == 0
    script = capsys.readouterr().out
    assert "pytest_qnn" not in script
    project.makepyfile(test_script=f"def test_it(): exec({script!r}, {{}})")
    (line,) = [line for line in run_pytest("-s").outlines if line.startswith("SQNR")]
    assert float(line.split()[1]) < 20
