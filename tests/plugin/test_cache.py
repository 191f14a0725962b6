"""Reruns, and work shared between SoCs and between machines."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import execnet.script
import pytest
import torch
from torch import nn

from pytest_qnn import Metric, OutputMismatch, Pipeline
from tests.helpers import conv_relu, image, needs_qnn, on_sm8750_emulator

SOURCE = """
import pytest, torch
@pytest.mark.parametrize("op", [torch.relu, torch.sigmoid, torch.tanh])
def test_it(export_and_verify, op):
    export_and_verify(op, torch.randn(3, 4))
"""


def test_hits_are_counted_and_a_damaged_entry_is_rebuilt(project, run_pytest):
    project.makepyfile(test_it=SOURCE)
    run_pytest("--qnn-cache-dir=one").stdout.fnmatch_lines(["cache: 0 hits of 3 programs"])
    shutil.move(project.path / "one", project.path / "restored")
    next((project.path / "restored").iterdir()).write_text("damaged")
    for hits in (2, 3):
        result = run_pytest("--qnn-cache-dir=restored")
        result.stdout.fnmatch_lines(["SM8750: 3 passed", f"cache: {hits} hits of 3 programs"])
    run_pytest("--qnn-cache-dir=unused", "--qnn-no-cache", "-k", "relu").stdout.no_fnmatch_line("cache:*")
    assert not (project.path / "unused").exists()


@on_sm8750_emulator
def test_a_hit_is_run_and_judged_afresh_and_other_calibration_misses(clean_environment, qnn_soc, tmp_path):
    pipeline, model, inputs = Pipeline(qnn_soc, cache_dir=tmp_path), conv_relu(), image()
    assert [pipeline.export_and_verify(model, inputs).program.cached for _ in range(2)] == [False, True]
    with pytest.raises(OutputMismatch) as caught:  # the same program, with a check that it misses
        pipeline.export_and_verify(model, inputs, check=Metric(lambda *_: 0, 1), no_diagnosis=True)
    assert caught.value.result.program.cached
    assert not pipeline.export_and_verify(model, inputs, calibration=[inputs[0] * 1.5]).program.cached
    pipeline.close()


def test_a_soc_gets_the_same_program_after_another_as_alone(project, run_pytest):
    project.makepyfile(
        """
        import torch
        def test_it(export_and_verify):
            norm = torch.nn.BatchNorm2d(4).eval()  # its builder edits the graph that the SoCs share
            norm.running_var.uniform_(0.2, 0.5)
            export_and_verify(torch.nn.Sequential(torch.nn.ReLU(), norm), torch.randn(1, 4, 8, 8))
        """
    )
    run_pytest("--soc=v68,v81", "--qnn-no-cache", "--qnn-report=shared").assert_outcomes(passed=2)
    run_pytest("--soc=v81", "--qnn-no-cache", "--qnn-report=alone").assert_outcomes(passed=1)
    assert figures(project.path / "shared")[1:] == figures(project.path / "alone")


@needs_qnn
def test_a_custom_op_registered_late_is_decomposed(export_and_verify):
    export_and_verify(conv_relu(), image(), no_cache=True)
    with torch.library._scoped_library("late", "DEF") as library:
        library.define("swish(Tensor x) -> Tensor")
        library.impl("swish", lambda x: x * x.sigmoid(), "CompositeImplicitAutograd")
        module = type("Late", (nn.Module,), {"forward": lambda _, x: torch.ops.late.swish(x)})()
        program = export_and_verify(module, image(), precision="fp16").program
    assert (program.delegated_ops, program.cached) == (("aten.mul.Tensor", "aten.sigmoid.default"), False)


def figures(report):
    results = json.loads((report / "results.json").read_text())["results"]
    same = ("name", "soc", "outcome", "accuracy", "partitions")
    return [([row[name] for name in same], row["profile"] and row["profile"]["iterations"]) for row in results]


@pytest.mark.slow
def test_socket_workers_in_folders_of_their_own_give_the_same_report(project, run_pytest, tmp_path):
    project.makeini("[pytest]")
    project.makepyfile(test_it=SOURCE)
    servers, workers = [], []
    try:
        for number in range(2):
            folder = shutil.copytree(project.path, tmp_path / f"machine{number}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            script = Path(execnet.script.__file__).with_name("socketserver.py")
            environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
            command = [sys.executable, "-uP", script, address]
            servers.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE))
            servers[-1].stdout.readline()
            workers.append(f"--tx=socket={address}//chdir={folder}")
        options = ("--soc=v73,v79", "--profile", "--qnn-iterations=3")
        run_pytest(*options, "--qnn-report=remote", "--dist=load", *workers).assert_outcomes(passed=6)
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    assert any((tmp_path / f"machine{number}/cache/pytest-qnn/programs").exists() for number in range(2))
    run_pytest(*options, "--qnn-report=local").assert_outcomes(passed=6)
    assert figures(project.path / "remote") == figures(project.path / "local")
