"""Running programs over ssh: a real sshd on loopback, and the real ONNX Runtime on the emulator."""

import contextlib
import dataclasses
import json
import re
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from pytest_qnn import DeviceError, ExecutionError, InputError, Pipeline, SetupError, export_and_verify
from pytest_qnn.cli import main
from pytest_qnn.graph.tensors import identical
from pytest_qnn.settings import resolve_arguments
from pytest_qnn.targets.base import Job
from pytest_qnn.targets.target import SshTarget, open_target
from pytest_qnn.toolchain.pte import read_method, read_partitions
from tests.htp.common import Counter
from tests.rig import wait_for

X = (torch.linspace(-1, 1, 12).view(3, 4),)
RELU = "export_and_verify(torch.relu, (torch.linspace(-1, 1, 12).view(3, 4),))"
# Has ONNX Runtime's `run` do something first, when its input starts with 7.
ON_A_SEVEN = """
import os, signal, time
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime
run = onnxruntime.InferenceSession.run
def troubled(self, names, feed):
    if next(iter(feed.values())).flat[0] == 7:
        {}
    return run(self, names, feed)
onnxruntime.InferenceSession.run = troubled
"""
SEVENS = (torch.full((3, 4), 7.0),)


def pipeline_on(*machines, **settings):
    return contextlib.closing(Pipeline("SM8750", device=[each.serial for each in machines], **settings))


def target_on(*serials, **settings):
    return contextlib.closing(open_target(resolve_arguments({"device": serials, **settings})))


@pytest.fixture(scope="module")
def job(toolchain):
    program = export_and_verify(torch.relu, X, soc="SM8750").program
    return Job(program.pte, read_method(program.pte, "forward"), [X], program.soc)


def test_the_outputs_and_each_op_have_the_local_emulators_bits(boards):
    def module(index, unused, x, half, y):
        shared = (x * y).sigmoid()
        return shared, index + 1, y > 0, x, half * 2, shared

    inputs = (torch.arange(5), torch.ones(1), X[0], X[0].half(), X[0][1])
    machine = boards.add()
    (machine.home / ".bashrc").write_text("printf 'Welcome\\nto this board'")
    with pipeline_on(machine) as pipeline:
        remote = pipeline.export_and_verify(module, inputs, precision="fp16")
    local = export_and_verify(module, inputs, soc="SM8750", precision="fp16")
    assert identical([remote.outputs], [local.outputs])
    assert remote.layers == local.layers and any(layer.checked for layer in remote.layers)
    assert (remote.target, remote.device) == ("emulator", None)
    assert re.fullmatch(
        r"ONNX Runtime .* on the emulator of ssh:board0, without ExecuTorch's runtime", remote.notes[-1]
    )
    assert [path.name for path in (machine.home / ".cache").iterdir()] == ["pytest-qnn"]  # and no telemetry


def test_the_board_has_neither_torch_nor_the_plugin(boards, job):
    with target_on(boards.add().serial) as target, target.hold(job.soc) as board:
        names = ("onnxruntime_qnn", "torch", "pytest_qnn", "execnet", "onnx")
        assert [board.shell(f"python3 -I -c 'import {name}'")[0] for name in names] == [0, 1, 1, 1, 1]


def test_a_program_is_sent_once_and_a_folders_name_stays_text(boards, job):
    machine = boards.add()
    folder = machine.home / f"a b'c\"$(touch {machine.home}/injected)*"
    with target_on(machine.serial, device_dir=str(folder)) as target:
        with target.stepping(job, target.settings) as step:
            step(X)
            (kept,) = (folder / "qnn-programs").iterdir()
            inode = kept.stat().st_ino
            assert step((-X[0],)).outputs[-1][0][0, 0] == pytest.approx(1, abs=0.01)
        assert [path.stat().st_ino for path in kept.parent.iterdir()] == [inode]
    assert not (machine.home / "injected").exists()
    wait_for(lambda: not machine.sessions())


def test_a_remote_emulator_is_never_called_a_device(boards, project, run_pytest):
    project.makepyfile(
        f"""
        import pytest, torch
        from tests.htp.common import Counter

        def test_op(export_and_verify, qnn_device):
            assert qnn_device is None
            assert {RELU}.profile.op_cycles["aten_relu_default"] > 0

        @pytest.mark.qnn_xfail(raises=Exception, reason="anything")
        def test_state(export_and_verify):
            export_and_verify(Counter(), (torch.ones(2, 4),), precision="fp16")
        """
    )
    flags = ("--profile", "--qnn-against-emulator", "--qnn-report=report")
    result = run_pytest(f"--qnn-device={boards.add().serial}", *flags)
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines_random(
        [
            "qnn: SM8750 (v79), on the HTP emulator of ssh:board0, through ONNX Runtime and not ExecuTorch's runtime*",
            "ONNX Runtime * ran the context binary with QNN 2.* on the emulator of ssh:board0, without *",
            "skipped 1 test: ONNX Runtime cannot run a program if it has state",
            "against the emulator: 0 of 1 module differ*",
            "*on the emulator: not device latency; timed by QNN's own profile*",
        ]
    )
    assert not re.search(r"\bdevice\b(?! latency)", result.stdout.str())
    ran, refused = json.loads(Path("report/results.json").read_text())["results"]
    assert (ran["target"], ran["device"], ran["ops_checked"], ran["notes"]) == ("emulator", None, True, [])
    assert "ONNX Runtime" in ran["runtime"] and f"--qnn-device={boards.machines[0].serial}" in ran["rerun"]
    assert (ran["profile"]["iterations"], ran["profile"]["framework_ms"]) == (10, None)
    assert (refused["outcome"], refused["artifacts"]) == ("skipped", None)


def test_a_board_is_a_device_of_its_own_soc(boards, project, run_pytest):
    machine = boards.add()
    machine.pose_as("676")
    project.makepyfile(
        f"""
        import torch
        def test_op(export_and_verify, qnn_device):
            assert qnn_device.shell("echo $HOME; exit 3") == (3, "{machine.home}\\n")
            result = {RELU}
            assert (result.soc, result.target, result.device) == ("QCS9100", "device", "ssh:board0")
            assert result.profile.measured_on == "device ssh:board0, thermal unknown; timed by QNN's own profile"
        """
    )
    run_pytest("--device", machine.serial, "--profile", "--qnn-iterations=2").assert_outcomes(passed=1)


def test_times_from_the_etdump_and_from_qnn_are_not_compared(boards, project, run_pytest):
    project.makepyfile(f"import torch\ndef test_op(export_and_verify): {RELU}")
    assert run_pytest("--qnn-save-baseline=b.json", "--qnn-profile-level=1").ret == 0
    result = run_pytest("--device", boards.add().serial, "--qnn-baseline=b.json", "--qnn-profile-level=1")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*it was timed by the ETDump, and now by QNN's own profile*"])


@pytest.mark.parametrize(
    ("module", "options", "reason"),
    [
        (Counter(), {}, "it has state"),
        (torch.erf, {"allow_cpu": "aten.erf"}, r"it has ops on the CPU \(aten.erf.out\)"),
        (torch.relu, {"compiler_options": {"online_prepare": True}}, "it holds no context binary"),
        (lambda x, y: (x.relu(), y), {}, r"it has a tensor outside its context binary \(output 1\)"),
    ],
    ids=["state", "cpu", "online_prepare", "passed_through"],
)
def test_what_needs_executorch_is_refused(boards, module, options, reason):
    machine = boards.add()
    inputs = (torch.randn(2, 4), torch.ones(3))[: 2 if "output" in reason else 1]
    with pipeline_on(machine) as pipeline, pytest.raises(InputError, match=f"not run, since {reason}"):
        pipeline.export_and_verify(module, inputs, precision="fp16", **options)
    assert not list(machine.programs.iterdir())


def test_a_program_that_qnn_refuses_fails_with_qnns_words_and_no_fallback(boards, job):
    machine = boards.add()
    with target_on(machine.serial) as target:
        target.run(job, target.settings)
        (kept,) = machine.programs.iterdir()
        (partition,) = read_partitions(job.pte, job.method)
        assert kept.read_bytes() == partition.context_binary
        kept.write_bytes(bytes(kept.stat().st_size))
        with pytest.raises(ExecutionError, match=r"(?s)loading the program: .*context binary.*known-good") as caught:
            target.run(job, target.settings)
    assert "CPUExecutionProvider" not in caught.value.log


@pytest.mark.parametrize(
    ("trouble", "kind", "said"),
    [
        ("os.kill(os.getpid(), signal.SIGSEGV)", ExecutionError, "its process crashed with SIGSEGV"),
        ("time.sleep(60)", ExecutionError, "still busy after 4 s"),
        ("raise RuntimeError('SSR detected')", DeviceError, "diagnosis: the DSP restarted"),
    ],
    ids=["crash", "hang", "dsp"],
)
def test_a_failed_inference_costs_only_that_run(boards, job, trouble, kind, said):
    machine = boards.add()
    machine.at_start(ON_A_SEVEN.format(trouble))
    with target_on(machine.serial) as target:
        target.run(job, target.settings)
        sessions = machine.sessions()
        with pytest.raises(kind, match=said):
            target.run(dataclasses.replace(job, calls=[SEVENS]), dataclasses.replace(target.settings, timeout=4))
        assert target.run(job, target.settings).outputs
        assert machine.sessions() == sessions


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["cut", "frozen"])
def test_a_connection_that_is_lost_between_two_calls_is_made_again(boards, job, number):
    machine = boards.add()
    job = dataclasses.replace(job, calls=[X, (-X[0],)])
    losses = [number]
    with target_on(machine.serial, adb_timeout=5) as target:
        whole = target.run(job, target.settings)
        cutting = dataclasses.replace(job, on_calls=lambda _: losses and machine.signal_sessions(losses.pop()))
        assert identical(target.run(cutting, target.settings).outputs, whole.outputs)
    assert not losses


def test_the_run_moves_to_another_board(boards, job):
    dying, healthy = boards.add(), boards.add()
    with target_on(dying.serial, healthy.serial, adb_timeout=5) as target:
        execution = target.run(dataclasses.replace(job, on_calls=lambda _: dying.stop()), target.settings)
    assert healthy.serial in execution.runtime


def test_a_board_that_dies_in_mid_run_loses_no_finished_result(boards, project, run_pytest):
    machine = boards.add()
    machine.at_start(ON_A_SEVEN.format(f"os.kill({machine.process.pid}, 9); os.killpg(0, 9)"))
    project.makepyfile(
        """
        import pytest, torch

        @pytest.mark.parametrize("first", [1, 2, 7, 3])
        def test_op(export_and_verify, first):
            export_and_verify(torch.relu, (torch.linspace(first, -1, 12),))
        """
    )
    result = run_pytest("--device", machine.serial, "--qnn-adb-timeout=5", "--qnn-report=report")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*DeviceError: no remote emulator is left:", "*`ssh board0 true`*"])
    report = json.loads(Path("report/results.json").read_text())
    assert [(row["outcome"], row["stage"]) for row in report["results"]] == [
        *[("passed", None)] * 2,
        ("failed", "device"),
    ]
    assert not report["complete"]


def test_two_names_of_one_board_share_its_lock(boards, job):
    machine = boards.add()
    hasty = resolve_arguments({"device": "ssh:board0-again", "timeout": 0.1, "adb_timeout": 0.5})
    other = SshTarget(hasty, {"ssh:board0-again": ""})
    with target_on(machine.serial) as target, target.hold(job.soc), pytest.raises(DeviceError, match="held every"):
        other.run(job, hasty)


def test_everything_that_is_wrong_is_reported_at_once(boards):
    stranger, off, bare, old, unknown = (boards.add() for _ in range(5))
    boards.known_hosts.write_text(known := boards.known_hosts.read_text().replace(stranger.known_host, ""))
    off.stop()
    (bare.packages / "onnxruntime_qnn").unlink()
    old.pose_as("557", fastrpc=False)
    (old.home / "libQnnHtp.so").write_text("v2.37.0.250724175447")
    old.at_start(f"import onnxruntime_qnn; onnxruntime_qnn.LIB_DIR_FULL_PATH = {str(old.home)!r}")
    unknown.pose_as("1")
    (unknown.home / ".cache").touch()
    with pytest.raises(SetupError) as caught:
        target_on(*(machine.serial for machine in boards.machines), soc="SM8750")
    pytest.LineMatcher(str(caught.value).splitlines()).fnmatch_lines(
        [
            "cannot run over ssh; 9 things to fix:",
            "*board0: *Host key verification failed*`ssh board0 true`*",
            "*board1: *Connection refused*",
            "*board2: its Python 3.* cannot load onnxruntime-qnn *`python3 -m pip install onnxruntime-qnn==2.*",
            "*board3: it has QNN 2.37.0, which cannot load the programs of QNN 2.*",
            "*board3: it cannot load libcdsprpc.so*",
            "*board3: it is SM8650, not SM8750*",
            "*board3: its onnxruntime-qnn has no library for HTP v75*",
            "*board4: *is not writable on it*",
            "*board4: it reports '1', which the backend does not know*",
        ]
    )
    assert boards.known_hosts.read_text() == known


def test_the_name_of_the_remote_python_stays_text(boards):
    machine = boards.add()
    with pytest.raises(SetupError, match=r"it cannot start .*Name its Python with --qnn-remote-python"):
        target_on(machine.serial, remote_python=f"python3; touch {machine.home}/injected;")
    assert not (machine.home / "injected").exists()


def test_an_emulator_does_not_stand_in_for_a_board(boards):
    board, emulator = boards.add(), boards.add()
    board.pose_as("618")
    with pytest.raises(SetupError, match="ssh:board1 is an emulator"):
        target_on(board.serial, emulator.serial)


@pytest.mark.parametrize("name", ["ssh:", "ssh:-oProxyCommand=id", "ssh:a@-b", "ssh:a -v", "ssh:$(id)", "all,ssh:a"])
def test_a_name_that_is_no_host_is_refused(name):
    with pytest.raises(InputError, match=r"is not ssh:HOST|does not start with ssh:"):
        resolve_arguments({"device": name})


def test_the_forms_of_a_host():
    names = ("ssh:board", "ssh:a.b@board-1.lan", "ssh:me@fe80::1%eth0", "ssh://me@board:2222")
    assert resolve_arguments({"device": " ".join(names)}).device == names


def test_doctor_and_run(boards, tmp_path, capsys):
    machine = boards.add()
    flags = ["--device", machine.serial, "--remote-python", str(machine.home / "venv/bin/python")]
    assert main(["doctor", *flags]) == 0
    program = export_and_verify(nn.Linear(4, 2), X, soc="SM8750").program
    (tmp_path / "model.pte").write_bytes(program.pte)
    torch.save(X[0], tmp_path / "x.pt")
    (tmp_path / "list.txt").write_text("x.pt\n")
    files = [str(tmp_path / "model.pte"), f"--input-list={tmp_path / 'list.txt'}", f"--output={tmp_path / 'out'}"]
    assert main(["run", *files, "--profile", *flags]) == 0
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "ok    emulator of ssh:board0, SM8750: sigmoid at 8a8w is right*ONNX Runtime*",
            "ran 1 input for SM8750 on the emulator",
            "ONNX Runtime * on the emulator of ssh:board0*",
            "measured on: emulator, not device latency; timed by QNN's own profile; 10 runs after 5 warm-ups",
        ]
    )
    assert "aten_linear_default" in json.loads((tmp_path / "out/performance.json").read_text())["op_cycles"]
