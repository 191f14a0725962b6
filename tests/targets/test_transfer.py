"""Running programs through the rig."""

import contextlib
import os
import time

import pytest
import torch
from torch import nn

from pytest_qnn import DeviceError, InputError, Pipeline, export_and_verify
from pytest_qnn.cli import main
from tests.htp.common import Counter

X = (torch.linspace(-1, 1, 12).view(3, 4),)


def on(device, module=torch.relu, inputs=X, **options):
    return export_and_verify(module, inputs, soc=device.soc, device=device.serial, **options)


@pytest.mark.parametrize("faults", [(), ("old-protocol",)], ids=["shell_v2", "old_protocol"])
def test_twelve_inputs_and_outputs_keep_their_order(rig, faults):
    def module(*xs):
        return *(x * (index + 2) for index, x in enumerate(xs[:10])), xs[10] + 1, xs[11] > 0

    inputs = (*(torch.linspace(-1, index + 1, 6) for index in range(10)), torch.arange(5), torch.tensor([-1.0, 2.0]))
    device = rig.add(faults=faults)
    result = on(device, module, inputs)
    assert (result.target, result.device) == ("device", device.serial)
    torch.testing.assert_close(result.outputs, export_and_verify(module, inputs, soc="SM8750").outputs, rtol=0, atol=0)


def test_libraries_are_pushed_once_and_again_only_when_they_change(rig):
    device = rig.add()

    def libraries_pushed():
        before = len(device.lines("pushed"))
        on(device)
        return [name.split(".")[0] for name in device.lines("pushed")[before:] if name != "in.tar"]

    assert len(libraries_pushed()) == 7
    assert libraries_pushed() == []
    (rig.build / "build-android/backends/qualcomm/libqnn_executorch_backend.so").write_text("rebuilt")
    next(device.storage.rglob("libQnnSystem.so")).write_text("cut short")
    assert libraries_pushed() == ["libqnn_executorch_backend", "libQnnSystem"]


def test_a_program_stays_on_the_device_until_others_need_its_room(rig):
    device = rig.add()
    inputs = (torch.ones(1, 512),)
    folder = device.storage / "pytest-qnn/qnn-programs"
    folder.mkdir(parents=True)
    for days, name in enumerate(["a" * 20 + ".pte", "b" * 20 + ".pte", "mine.pte"], 1):
        (folder / name).touch()
        os.truncate(folder / name, 600 << 20)
        os.utime(folder / name, (time.time() - 86400 * days,) * 2)
    with contextlib.closing(Pipeline("SM8750", device=device.serial)) as pipeline:
        program = pipeline.lower(nn.Linear(512, 512), inputs, precision="fp16")
        first, second = (pipeline.run(program, inputs).outputs[0] for _ in range(2))
        (kept,) = (path for path in folder.iterdir() if path.stat().st_size == len(program.pte))
        assert sum(name.startswith(kept.name) for name in device.lines("pushed")) == 1
        kept.write_text("cut short")
        torch.testing.assert_close([second, pipeline.run(program, inputs).outputs[0]], [first, first], rtol=0, atol=0)
    assert {path.name for path in folder.iterdir()} == {kept.name, "a" * 20 + ".pte", "mine.pte"}
    assert all(f"--model_path={kept}" in line for line in device.lines("runner-commands"))


def test_only_our_own_files_are_removed_whatever_the_folder_is_called(rig):
    device = rig.add()
    name = "a b'c\"$(touch $RIG_ROOT/injected)*"
    (device.storage / name).mkdir(parents=True)
    (device.storage / name / "theirs").touch()
    on(device, device_dir=f"/data/local/tmp/{name}")
    assert sorted(path.name for path in (device.storage / name).iterdir()) == ["qnn-lib", "qnn-run", "theirs"]
    assert not list((device.storage / name / "qnn-run").iterdir())
    assert not (device.root / "injected").exists()


def test_a_linux_board_gets_its_own_libraries(rig):
    device = rig.add("QCS9100")
    on(device, device_target="aarch64-oe-linux-gcc11.2")
    assert "aarch64-oe-linux-gcc11.2" in next(device.storage.rglob("libQnnHtpV73Stub.so")).read_text()
    assert "build-oe-linux" in next(device.storage.rglob("libqnn_executorch_backend.so")).read_text()


def test_runtime_flags_are_passed_only_when_asked_for(rig):
    device = rig.add()
    on(device)
    on(device, performance_mode="power_saver")
    with pytest.raises(DeviceError, match="shared buffers are not available"):
        on(device, shared_buffer=True)
    plain, saving, shared, _known_good = device.lines("runner-commands")
    assert not any(flag in plain for flag in ("performance_mode", "profile_level", "shared_buffer"))
    assert "--htp_performance_mode=4" in saving
    assert shared.endswith("--shared_buffer")


def test_state_carries_over_between_calls(rig):
    result = on(rig.add(), Counter(), (torch.ones(2, 4),), more_inputs=[torch.ones(2, 4) * 3], precision="fp16")
    assert result.outputs[0].unique().tolist() == pytest.approx([12.0])


def test_each_dynamic_shape_gets_its_shape_files(rig):
    device, rows = rig.add(), {0: torch.export.Dim("rows", max=8)}
    on(
        device,
        torch.erf,
        precision="fp16",
        allow_cpu="aten.erf",
        dynamic_shapes=(rows,),
        more_inputs=[torch.ones(5, 4)],
    )
    assert ["--input_shape_path" in line for line in device.lines("runner-commands")] == [True, True]


def test_a_wrong_input_never_reaches_the_runner(rig):
    device = rig.add()
    with contextlib.closing(Pipeline("SM8750", device=device.serial)) as pipeline:
        program = pipeline.lower(nn.ReLU(), X, precision="fp16")
        with pytest.raises(InputError, match=r"float32\[300, 4\], and the program takes float32\[3, 4\]"):
            pipeline.run(program, torch.ones(300, 4))
    assert device.lines("pushed") == []


def test_doctor_runs_an_op_on_each_device_and_names_the_broken_one(rig, capsys):
    healthy, broken = rig.add(), rig.add("SM8650")
    assert main(["doctor", "--device", healthy.serial]) == 0
    broken.inject("runner-fault", "skel")
    assert main(["doctor", "--device", "all"]) == 1
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines_random(
        [
            "ok    emulator, SM8750: *",
            f"ok    device {healthy.serial}*",
            f"FAIL  device {broken.serial}*",
            "*diagnosis: the skel*",
        ]
    )


def test_socs(capsys):
    assert main(["socs"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()[1:-1]}
    assert len(rows) == 25
    assert rows["SM8350"].split()[2:] == ["v68", "4", "MB", "8a8w", "8a4w", "16a8w", "16a4w", "16a2w"]


def test_state_that_another_shape_would_lose_is_refused_before_it_runs(rig):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(4))

        def forward(self, x):
            return x.erf() + self.total.add_(1)

    device, shapes = rig.add(), ({0: torch.export.Dim("rows", max=8)},)
    options = {"precision": "fp16", "allow_cpu": {"aten.erf", "aten.add"}, "dynamic_shapes": shapes}
    with pytest.raises(InputError, match="would lose its state between the calls"):
        on(device, Total(), more_inputs=[torch.ones(5, 4)], **options)
    assert not device.lines("runner-commands")


def test_libraries_that_have_long_been_unused_are_removed(rig):
    on(device := rig.add())
    folder = device.storage / "pytest-qnn/qnn-lib"
    used, old, foreign = set(folder.iterdir()), folder / ("0" * 20), folder / "mine"
    for path in (old, foreign, *used):
        path.mkdir(exist_ok=True)
        os.utime(path, (time.time() - 86400 * (20 if path in used else 40),) * 2)
    on(device)
    assert set(folder.iterdir()) == {*used, foreign}
    assert all(path.stat().st_mtime > time.time() - 3600 for path in used)
