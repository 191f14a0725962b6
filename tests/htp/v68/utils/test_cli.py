"""ExecuTorch's own Qualcomm command line, from a .pt2 to outputs and a profile. It executes on the rig."""

import json
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

import adbutils
import pytest
import torch

from pytest_qnn.etdump import ETDump
from tests.htp.common import Residual, image

pytestmark = pytest.mark.qnn_requires(program="dot", reason="apt install graphviz")


def cli(*arguments):
    """Its exit status. A fork spares each command the imports."""

    def main():
        torch.set_num_threads(1)
        sys.argv = ["cli", *map(str, arguments)]
        runpy.run_module("executorch.examples.qualcomm.util_scripts.cli", run_name="__main__")

    process = multiprocessing.get_context("fork").Process(target=main)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


@pytest.fixture
def rig(request):
    try:
        return request.getfixturevalue("rig")
    except pytest.FixtureLookupError:
        pytest.skip("it needs the rig of stand-in devices, which only pytest in a clone of pytest-qnn has")


def test_quantize_compile_execute(qnn_pipeline, qnn_soc, rig, tmp_path, monkeypatch):
    pytest.importorskip("pydot", reason="could not import pydot: pip install pydot")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(adbutils.__file__).with_name('binaries')}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("ADB_SERVER_SOCKET", f"tcp:127.0.0.1:{rig.port}")
    model, calls = Residual().eval(), [image(), image()]
    torch.export.save(torch.export.export(model, calls[0]), "model.pt2")
    for index, (tensor,) in enumerate(calls):
        torch.save(tensor, f"{index}.pt")
    (tmp_path / "list.txt").write_text("0.pt\n1.pt\n")
    inputs, soc = ("-i", "list.txt"), ("-m", qnn_soc)

    assert cli("quantize", "-a", "model.pt2", *inputs, *soc, "-c", "use_9a9w") == 1
    assert cli("quantize", "-a", "model.pt2", *inputs, *soc, "--activation_observer", "MinMaxObserver", "-o", "q") == 0
    graph = torch.export.load("q/model_quantized.pt2").module(check_guards=False)
    assert sum("quantized_decomposed.quantize" in str(node.target) for node in graph.graph.nodes) == 6

    assert cli("compile", "-a", "q/model_quantized.pt2", *soc, "-o", "c") == 0
    assert "executorch_call_delegate" in (tmp_path / "c/model_quantized.svg").read_text()
    pte = tmp_path / "c/model_quantized.pte"
    results = [qnn_pipeline.verify(pte, model, call, precision="8a8w") for call in calls]
    assert results[0].partitions == 1

    execute = ("execute", "-a", pte, *inputs, *soc, "-b", rig.build / "build-android", "-s")
    assert cli(*execute, "no-such-device") == 1
    serial = rig.add(qnn_soc, faults=["phone"]).serial  # this command sets only ADSP_LIBRARY_PATH
    assert cli(*execute, serial, "-o", "out") == 0
    for index, call in enumerate(calls):
        assert torch.allclose(torch.load(f"out/Result_{index}/output_0.pt"), model(*call), atol=0.03)

    assert cli(*execute, serial, "-o", "profile", "--profile") == 0
    assert ETDump("profile/etdump.etdp").summary().total.runs == 100
    events = json.loads((tmp_path / "profile/performance.json").read_text())
    assert {"Method::execute", "DELEGATE_CALL"} <= {event["event_name"] for event in events}
