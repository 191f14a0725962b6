"""The compiler's counts, and the gates on them."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from pytest_qnn import Cost, InputError
from pytest_qnn.cli import main
from pytest_qnn.profiling.baseline import compare
from pytest_qnn.toolchain.nativelog import traffic
from tests.helpers import conv_relu, image, on_sm8750_emulator

# For its mean, all of a 3 MB tensor must be held at once.
SOURCE = """
import os, torch

def test_it(export_and_verify):
    up, down = torch.nn.Conv2d(8, 256, 1), torch.nn.Conv2d(256, 8, 1)
    gate = (lambda y: y * y.mean((2, 3), keepdim=True)) if os.environ["WHOLE"] else torch.sigmoid
    export_and_verify(lambda x: down(gate(up(x))), torch.randn(1, 8, 112, 112), outputs_only=True)
"""


@pytest.mark.slow
def test_a_change_that_spills_fails_the_gate_only_on_the_soc_with_less_vtcm(project, run_pytest, monkeypatch, capsys):
    project.makepyfile(test_it=SOURCE)
    socs = "--soc=SM8750,SSG2115P"
    monkeypatch.setenv("WHOLE", "")
    run_pytest(socs, "--qnn-save-baseline=base.json", "--qnn-iterations=1", "--qnn-warmup=0", "--qnn-report=old")
    monkeypatch.setenv("WHOLE", "1")
    result = run_pytest(socs, "--qnn-baseline=base.json", "--qnn-max-slowdown=traffic:5%", "--junitxml=junit.xml")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(
        [
            "*LatencyError: the program costs more than its baseline: traffic *; it now spills *",
            "test_it.py::test_it: on SSG2115P, it does not fit in the 2 MB of VTCM, so each call spills *",
            "FAILED *SSG2115P*",
        ]
    )
    assert "qnn latency" not in result.stdout.str()
    spills = ElementTree.parse("junit.xml").findall(".//property[@name='qnn.spill_bytes']")
    assert [each.get("value") == "0" for each in spills] == [True, False]

    run_pytest(socs, "--qnn-report=new")
    capsys.readouterr()
    assert main(["report", "new", "--compare", "old", "--max-slowdown", "traffic:5%", "--max-sqnr-drop=99"]) == 1
    assert "costlier: test_it.py::test_it (SSG2115P" in (printed := capsys.readouterr().out) and "SM8750" not in printed
    shutil.copytree("new", "same")
    assert main(["report", "new", "--compare", "same", "--max-slowdown", "size:0%"]) == 0


def test_a_gate_with_no_counts_to_compare_with_fails(project, run_pytest, capsys):
    project.makepyfile(
        test_it="import torch\ndef test_it(export_and_verify): export_and_verify(torch.relu, torch.randn(8))"
    )
    run_pytest("--qnn-save-baseline=base.json", "--qnn-report=new").assert_outcomes(passed=1)
    shutil.copytree("new", "old")
    for path in (Path("base.json"), Path("old/results.json")):  # as a release without counts wrote them
        without = json.loads(path.read_text(), object_hook=lambda x: {k: v for k, v in x.items() if k != "cost"})
        path.write_text(json.dumps(without))
    result = run_pytest("--qnn-baseline=base.json", "--qnn-max-slowdown=size:5%")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*the earlier run has no size for it", "error: nothing was compared*"])
    assert main(["report", "new", "--compare", "old", "--max-slowdown", "size:5%"]) == 1
    assert "no test has its size in both runs" in capsys.readouterr().out


@on_sm8750_emulator
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # ExecuTorch's own
def test_the_counts_repeat_and_leave_the_program_as_it_is(qnn_pipeline, monkeypatch):
    model, x = conv_relu(), image()
    first, cached = (qnn_pipeline.export_and_verify(model, x, outputs_only=True).program for _ in range(2))
    assert cached.cached and cached.cost == first.cost and "[INFO]" not in first.log
    assert (first.cost.size_bytes, first.cost.spill_bytes) == (len(first.pte), 0) and first.cost.read_bytes > 0
    monkeypatch.setattr("pytest_qnn.compat.lowering._at_info_level", lambda options: options)
    quiet = qnn_pipeline.export_and_verify(model, x, outputs_only=True, no_cache=True).program
    assert (quiet.cost, quiet.log) == (Cost(len(first.pte)), first.log)
    specs = [read_specs(each.pte) for each in (first, quiet)]
    assert specs[0] == specs[1]


def read_specs(pte):
    from executorch.exir._serialize._program import deserialize_pte_binary

    return deserialize_pte_binary(pte).program.execution_plan[0].delegates[0].compile_specs


@on_sm8750_emulator
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # ExecuTorch's own
def test_each_method_has_its_own_counts_and_a_context_binary_is_recognised(qnn_pipeline, tmp_path):
    from executorch.backends.qualcomm.utils.utils import dump_context_from_pte

    model, sizes = conv_relu(), {"small": image(), "large": (torch.randn(1, 3, 64, 64),)}
    program = qnn_pipeline.lower(dict.fromkeys(sizes, model), sizes, precision="fp16")
    assert program.cost == program.cost_of("large") and program.cost_of("small").read_bytes < program.cost.read_bytes
    (tmp_path / "model.pte").write_bytes(program.pte)
    binary = dump_context_from_pte(str(tmp_path / "model.pte"))[0]
    with pytest.raises(InputError, match=r"is a QNN context binary, and not an ExecuTorch program.*pass that"):
        qnn_pipeline.verify(binary, model, sizes["small"])


def test_a_count_that_the_log_lacks_is_absent():
    log = "QnnGraph_create started for graph forward\n== DDR bandwidth summary ==\nspill_bytes=0\n"
    assert traffic(log * 2) == {"forward": {"spill_bytes": 0}}
    assert traffic(log + "QnnGraph_create started for graph forward") == {}


def test_another_thermal_state_is_pointed_out():
    entry = dict.fromkeys(("min_ms", "p50_ms", "iqr_ms"), 1.0) | {"level": 1, "toolchain": {}, "device": "R5C"}
    text = compare(entry | {"thermal": "severe"}, entry | {"thermal": "none"}, "p50:10%").text
    assert "the thermal state was none, and is severe" in text
