"""Generating, screening and shrinking cases, and resuming a search."""

import json

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_qnn import InputError
from pytest_qnn.cases.values import Call
from pytest_qnn.cli import main
from pytest_qnn.generate import graphs, opinfo
from pytest_qnn.generate.families import FAMILIES
from pytest_qnn.generate.findings import Finding, Journal, summarize
from pytest_qnn.generate.screening import screen
from pytest_qnn.generate.search import batches, search
from pytest_qnn.generate.worker import Batch, Worker
from tests.helpers import on_sm8750_emulator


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


@on_sm8750_emulator
def test_screening_passes_only_the_cases_that_are_right(qnn_pipeline):
    x = torch.rand(2, 2, 4, 4)
    ops = {"relu": torch.relu, "wrong": torch.nn.ConstantPad2d(1, 4.5), "cpu": lambda x: x.softmax(0), "exp": torch.exp}
    calls = {name: Call(op, (x,), {}) for name, op in (ops | {"pool": lambda x: F.max_pool2d(x, 2)}).items()}
    with qnn_pipeline._stages.call("8a8w") as stages:
        passed, on_the_cpu = screen(stages, calls)
    assert (passed, list(on_the_cpu)) == (["relu", "exp"], ["cpu"])


def test_a_new_failure_is_shrunk_to_a_test_that_fails(project, run_pytest, monkeypatch):
    steps = [graphs.Step(text, 0) for text in ("F.relu({x})", "torch.pow(2.0, {x})", "torch.neg({x})")]
    monkeypatch.setattr(graphs, "generate", lambda *_: graphs.Graph((4, 8), False, tuple(steps), 0))
    journal = Journal(project.path, {})
    search(Worker("SM8750", {}, 0, catalogue=False), iter([Batch(("graph:0",), "8a8w")]), journal, 1, 600)
    assert summarize(journal, catalogue=True)[1] == 0 and summarize(journal, catalogue=False)[1] == 1
    assert "faults of the catalogue, found again: pow-scalar-base" in summarize(journal, catalogue=False)[0]
    (found,) = project.path.glob("found_*.py")
    assert "return torch.pow(2.0, x)" in found.read_text()
    run_pytest(found).stdout.fnmatch_lines(["*known fault: pow-scalar-base*", "*1 failed*"])


def test_a_case_that_kills_its_worker_costs_no_other(toolchain, tmp_path):
    class Fragile:
        def serve(self, batch):
            return [
                Finding(name, "fp16", "passed") if name != "b" else __import__("os").abort() for name in batch.names
            ]

    search(Fragile(), iter([Batch(("a", "b", "c"), "fp16")]), journal := Journal(tmp_path, {}), 2, 600)
    assert sorted(each[::2][:2] for each in journal.findings) == [
        ("a", "passed"),
        ("b", "failed to run"),
        ("c", "passed"),
    ]


def test_a_search_resumes_even_from_a_cut_line_and_never_mixes_with_another(tmp_path):
    first = next(batches(["graphs"], ["fp16"], 4, journal := Journal(tmp_path, {"seed": 0})))
    journal.add([Finding(name, "fp16", "passed") for name in first.names[:3]])
    with (tmp_path / "journal.jsonl").open("a") as file:
        file.write(json.dumps({"name": first.names[3]})[:-5])
    assert next(batches(["graphs"], ["fp16"], 4, Journal(tmp_path, {"seed": 0}))).names[0] == first.names[3]
    with pytest.raises(InputError, match="another search"):
        Journal(tmp_path, {"seed": 1})


def test_a_faults_script_needs_only_executorch_and_shows_the_fault(project, run_pytest, capsys):
    assert main(["faults", "--script", "nearest-uneven"]) == 0
    script = capsys.readouterr().out
    assert "pytest_qnn" not in script
    project.makepyfile(test_script=f"def test_it(): exec({script!r}, {{}})")
    (line,) = [line for line in run_pytest("-s").outlines if line.startswith("SQNR")]
    assert float(line.split()[1]) < 20
