"""Timing and the runner's options, on the rig."""

import contextlib
import json

import pytest
import torch
from torch import nn

from pytest_qnn import DeviceError, ExecutionError, Pipeline, export_and_verify
from pytest_qnn.toolchain.pte import read_method
from tests.htp.common import Counter, read_program

X = (torch.linspace(-1, 1, 12).view(3, 4),)


def profiled(device, module=torch.relu, inputs=X, **options):
    where = {"device": device.serial} if device else {}
    return export_and_verify(module, inputs, soc="SM8750", profile=True, iterations=6, warmup=3, **where, **options)


def levels(device):
    return [line.partition("--profile_level=")[2][:1] for line in device.lines("runner-commands")]


def test_every_timed_run_gets_the_real_inputs(rig):
    """The linear's result takes the memory of the indices."""
    model, ids = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 8)), torch.arange(16).view(2, 8)
    on_cpu = {"allow_cpu": "aten.embedding", "lowering_options": {"skip_node_op_set": {"aten.embedding.default"}}}
    assert profiled(rig.add(), model, ids, precision="fp16", **on_cpu).profile.iterations == 6


def test_a_program_whose_cycles_qnn_cannot_count_is_still_timed(toolchain):
    result = profiled(None, nn.LayerNorm(16), torch.randn(2, 5, 16), precision="fp16")
    assert (result.profile.iterations, result.profile.op_cycles) == (6, {})
    assert "could not be counted: Incorrect number of op stats" in result.notes[0]


def test_timed_runs_that_give_other_outputs_fail_unless_the_program_has_state(rig):
    device = rig.add()
    assert profiled(device, Counter(), torch.ones(2, 4), precision="fp16").profile
    device.inject("runner-fault", "drift")
    with pytest.raises(ExecutionError, match="the last profiled run differs from the verified one"):
        profiled(device, no_diagnosis=True)


@pytest.mark.parametrize(
    ("asked", "runs"), [({}, ["1", "2"]), ({"profile_level": 1}, ["1"]), ({"profile_level": 2}, ["2"])]
)
def test_cycles_are_counted_in_a_run_that_is_not_timed(rig, asked, runs):
    profile = profiled(device := rig.add(), **asked).profile
    assert levels(device) == ["", *runs]
    assert (profile.level, profile.iterations, bool(profile.op_cycles)) == (int(runs[0]), 6, "2" in runs)


def test_a_baseline_of_level_2_still_gates(rig, project, run_pytest):
    project.makepyfile("import torch\ndef test_it(export_and_verify): export_and_verify(torch.relu, torch.randn(3, 4))")
    options = ("--device", (device := rig.add()).serial, "--qnn-iterations=2", "--qnn-warmup=0")
    run_pytest(*options, "--qnn-save-baseline=base.json", "--qnn-profile-level=2").assert_outcomes(passed=1)
    saved = json.loads((project.path / "base.json").read_text())
    for entry in saved["entries"]["SM8750/device"].values():
        entry.update(p50_ms=1e-6, iqr_ms=0)
    (project.path / "base.json").write_text(json.dumps(saved))
    result = run_pytest(*options, "--qnn-baseline=base.json")
    result.stdout.fnmatch_lines(["*LatencyError*slower than its baseline*level 2*save the baseline again*"])
    assert "1" not in levels(device)


@pytest.mark.parametrize("target", ["emulator", "device"])
def test_a_program_that_dumps_its_tensors_runs_and_is_profiled(request, toolchain, target):
    device = request.getfixturevalue("rig").add() if target == "device" else None
    assert profiled(device, compiler_options={"dump_intermediate_outputs": True}).profile.op_cycles


def test_shared_buffers_reach_the_compiler_and_the_memory_plan(rig, tmp_path):
    with (
        contextlib.closing(Pipeline("SM8750", device=rig.add().serial, artifacts_dir=tmp_path)) as pipeline,
        pytest.raises(DeviceError, match="shared buffers are not available") as caught,
    ):
        pipeline.export_and_verify(torch.relu, X, shared_buffer=True)
    pte = (caught.value.artifacts / "model.pte").read_bytes()
    (plan,) = read_program(pte).execution_plan
    assert read_method(pte, "forward").shared_buffer
    assert [plan.values[index].val.allocation_info for index in (*plan.inputs, *plan.outputs)] == [None, None]


def test_the_heartbeat_does_not_outlive_its_command(rig, project, run_pytest):
    """It ignores TERM here, as under Android's shell until its sleep is over. Had it lived on, the call would hang."""
    project.makepyfile("def test_it(qnn_device): assert qnn_device.shell('echo done') == (0, 'done\\n')")
    device = rig.add()
    shell = (device.root / "bin/sh").resolve() if (device.root / "bin/sh").exists() else "/bin/sh"
    (device.root / "bin/sh").unlink(missing_ok=True)
    (device.root / "bin/sh").write_text(f'#!/bin/sh\ntrap "" TERM\nexec {shell} "$@"\n')
    (device.root / "bin/sh").chmod(0o755)
    run_pytest("--device", device.serial, "--qnn-timeout=3", "--qnn-adb-timeout=3").assert_outcomes(passed=1)


def test_only_the_first_and_the_last_repetition_reach_the_flash(rig):
    profiled(device := rig.add(), profile_level=1)
    written = [name for name in device.lines("flash") if "output_" in name]
    assert written == ["out/output_0_0.raw", "out/output_0_0.raw", "out/output_8_0.raw"]
