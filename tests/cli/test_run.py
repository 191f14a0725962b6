"""`pytest-qnn run`."""

import json

import pytest
import torch
from torch import nn

from pytest_qnn import OutputMismatch, Pipeline, export_and_verify
from pytest_qnn.cli import main
from pytest_qnn.etdump import ETDump

LEFT, RIGHT = torch.arange(6.0).view(2, 3), torch.ones(2, 3)


class Difference(nn.Module):
    def forward(self, left, right):
        return left - right


@pytest.fixture
def folder(clean_environment, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pipeline = Pipeline("SM8650")
    options = {"constant_methods": {"input_order": ["left", "right"]}}
    (tmp_path / "model.pte").write_bytes(
        pipeline.lower(Difference(), (LEFT, RIGHT), precision="fp16", lowering_options=options).pte
    )
    pipeline.close()
    (tmp_path / "data").mkdir()
    torch.save(LEFT, tmp_path / "data/left one.pt")
    torch.save(LEFT, tmp_path / "data/left.pt")
    RIGHT.numpy().tofile(tmp_path / "data/right.raw")
    return tmp_path


def run(folder, listing, *args):
    (folder / "data/list.txt").write_bytes(listing if isinstance(listing, bytes) else listing.encode())
    return main(["run", "model.pte", "-i", "data/list.txt", *args])


def test_the_list_may_be_saved_in_any_way(folder):
    listings = [
        "left.pt right.raw",
        "%output_0 output_1\nleft.pt right.raw",
        "\ufeffleft.pt\tright.raw \r\n\r\n",
        "# inputs\r'left one.pt'  data\\right.raw\r",
        "left.pt right.raw\r\n".encode("utf-16"),
        'right:=right.raw left:="left one.pt"\n',
    ]
    for number, listing in enumerate(listings):
        assert run(folder, listing, "-o", f"out{number}") == 0
        torch.testing.assert_close(torch.load(folder / f"out{number}/Result_0/output_0.pt"), LEFT - RIGHT)


def test_bad_input_names_the_line_and_the_fix(folder, capsys):
    (folder / "data/short.raw").write_bytes(b"1234")
    torch.save(LEFT.t(), folder / "data/turned.pt")
    problems = {
        "": "lists no inputs",
        "left.pt right.raw\nleft.pt": "line 2: the program takes 2 inputs, and the line has 1",
        "left.pt nope.raw": "nope.raw is neither beside the list",
        "left.pt short.raw": "has 4 bytes, and a raw float32[2, 3] has 24",
        "turned.pt right.raw": "input 0 is float32[3, 2], and the program takes float32[2, 3]",
        "left:=left.pt wrong:=right.raw": "The program's inputs are left, right",
    }
    for listing, message in problems.items():
        assert run(folder, listing) == 2
        assert message in capsys.readouterr().err
    assert run(folder, "left.pt right.raw", "--soc", "SM8750") == 2
    assert "compiled for SM8650" in capsys.readouterr().err
    (folder / "model.pte").write_bytes((folder / "model.pte").read_bytes()[:5000])
    assert run(folder, "left.pt right.raw") == 2
    assert "cut short" in capsys.readouterr().err


@pytest.mark.parametrize("target", ["emulator", "device"])
def test_profile(folder, request, target):
    device = ["--device", request.getfixturevalue("rig").add("SM8650").serial] if target == "device" else []
    assert (
        run(folder, "left.pt right.raw\nright.raw left.pt", "--profile", "--iterations=4", "--warmup=2", *device) == 0
    )
    torch.testing.assert_close(torch.load(folder / "qnn-output/Result_1/output_0.pt"), RIGHT - LEFT)
    performance = json.loads((folder / "qnn-output/performance.json").read_text())
    assert (performance["target"], performance["iterations"]) == (target, 4)
    assert performance["thermal"] == ("light" if device else None)
    assert performance["p50_ms"] == ETDump(folder / "qnn-output/etdump.etdp").summary(warmup=2).total.p50 / 1e6


def test_nothing_of_an_earlier_run_is_left_to_pass_for_this_ones(folder):
    run(folder, "left.pt right.raw\nright.raw left.pt", "--profile", "-o", "out")
    (folder / "out/notes.txt").write_text("mine")
    run(folder, "left.pt right.raw", "-o", "out")
    assert sorted(path.name for path in (folder / "out").rglob("*")) == [
        "Result_0",
        "notes.txt",
        "output_0.pt",
        "outputs.json",
    ]


def test_replaying_a_failed_tests_folder_fails_the_same_way(folder, capsys):
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(nn.ConstantPad2d(1, 4.5), (torch.rand(1, 2, 4, 4),), soc="SM8750", artifacts_dir="kept")
    assert main(["run", str(caught.value.artifacts)]) == 1
    assert "\n".join(caught.value.message.splitlines()[:8]) in capsys.readouterr().err
    assert main(["run", str(caught.value.artifacts), "--method=forward"]) == 1
    path = caught.value.artifacts / "case.json"
    case = json.loads(path.read_text())
    for damage in ({"steps": []}, {"scale": case["verdict"]["scale"] | {"depth": "x"}}):
        path.write_text(json.dumps(case | {"verdict": case["verdict"] | damage}))
        assert (main(["run", str(path.parent)]), "is damaged" in capsys.readouterr().err) == (2, True)


def test_a_lost_part_of_a_concatenation_is_replayed(folder, capsys):
    inputs = (torch.rand(4, 8) * 640, torch.rand(4, 8))
    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(lambda *parts: torch.cat(parts).flatten(), inputs, soc="SM8750", artifacts_dir="kept")
    assert main(["run", str(caught.value.artifacts)]) == 1
    assert "a part of the concatenation is lost" in capsys.readouterr().err
