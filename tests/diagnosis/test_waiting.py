"""The failure is shown before the search for advice, and a long stage says how long it will take."""

import contextlib
import re
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import Cosine, OutputMismatch, Pipeline, QuantizeError
from pytest_qnn.advice.trials import Trials
from pytest_qnn.targets.emulator import Emulator
from pytest_qnn.util.progress import Progress, Step
from tests.helpers import pasted

TOO_STRICT = {"precision": "16a8w", "check": Cosine(0.9999999)}


def block(bias=0.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32), nn.Linear(32, 32)).eval()
    model[1].bias.data.uniform_(-0.5, 0.5)[3] = bias
    return model, torch.randn(1, 16, 32)


@pytest.fixture
def pipeline(toolchain, tmp_path):
    with contextlib.closing(Pipeline("SM8750", device=(), artifacts_dir=tmp_path)) as pipeline:
        yield pipeline


def test_ctrl_c_keeps_the_failure_and_its_folder(pipeline, monkeypatch, capfd, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trials, "verify_with", interrupt)
    with pytest.raises(KeyboardInterrupt) as caught:
        pipeline.export_and_verify(*block(), **TOO_STRICT)
    assert "qnn: OutputMismatch: output 0" in capfd.readouterr().err
    assert "blame: quantization" in (tmp_path / "SM8750/error.txt").read_text()
    # pytest takes the repr of each frame's arguments before it stops.
    assert (
        sum(len(repr(value)) for entry in caught.traceback[1:] for _, value in entry.frame.getargs(var=True)) < 100_000
    )


def test_the_failure_is_printed_before_a_long_search(pipeline, monkeypatch, capfd):
    printed = []

    def slow(*_):
        time.sleep(0.5)
        printed.append(capfd.readouterr().err)
        raise TimeoutError

    monkeypatch.setattr("pytest_qnn.util.progress.FIRST_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(Trials, "verify_with", slow)
    with pytest.raises(OutputMismatch, match="untried: "):
        pipeline.export_and_verify(*block(), **TOO_STRICT)
    assert "qnn: OutputMismatch" in printed[0]


def test_a_trial_ends_at_the_announced_limit(pipeline, monkeypatch):
    run = Emulator.run
    limits = []

    def noting(self, job, settings):
        limits.append((settings.timeout, job.deadline - time.monotonic()))
        return run(self, job, settings)

    monkeypatch.setattr(Emulator, "run", noting)
    with pytest.raises(OutputMismatch, match="\ntry: "):
        pipeline.export_and_verify(*block(), precision="8a8w", check=Cosine(0.99995), timeout=100)
    timeout, left = limits[-1]
    assert left < 100 and timeout == pytest.approx(left, abs=1)


def test_the_costliest_wrong_op_is_the_headline(export_and_verify):
    def module(x, y):
        return 0.01 * F.interpolate(y, size=13) + F.interpolate(x, size=13).tanh()

    with pytest.raises(OutputMismatch) as caught:
        export_and_verify(
            module, (torch.randn(1, 4, 9, 9), torch.randn(1, 4, 7, 7)), precision="16a8w", no_diagnosis=True
        )
    assert "9, 9]" in caught.value.culprit.shapes


def test_a_bias_that_changes_its_sign_is_named_and_avoided(export_and_verify):
    with pytest.raises(QuantizeError, match=r"(?s)nothing was compiled.*changes its sign.*largest-bias-changes-sign"):
        export_and_verify(*block(8.0), precision="16a8w")
    assert export_and_verify(*block(8.0), precision="16a8w", workarounds=True).accuracy.sqnr_db > 35


class Attention(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x + 6, x.flip(-1) + 6, x)


def test_a_layer_that_is_wrong_at_fp16_is_tried_at_16_bits(export_and_verify):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), Attention(), nn.Linear(16, 4)).eval(), torch.randn(2, 4, 8, 16) * 2
    with pytest.raises(OutputMismatch, match="It changes 1 of 3 layers") as caught:
        export_and_verify(model, x, precision="fp16")
    assert pasted(caught.value)["layer_precision"] == {"0": "fp16", "1": "16a8w", "2": "fp16"}
    export_and_verify(model, x, **pasted(caught.value))


def line_for(*steps):
    return Progress(test="test_model")._line(list(steps))


def test_the_line_has_the_time_left():
    assert re.fullmatch(
        r"qnn: still lowering in test_model, after 0 s; about (89|90) s left", line_for(Step("lowering", lambda: 90))
    )
    assert "longer than estimated" in line_for(Step("lowering", lambda: 5, started=time.monotonic() - 9))
    running = Step("running", calls=10, started=time.monotonic() - 20)
    running.advance(2)
    assert re.search(r"running \(2 of 10 calls done\).*about 80 s left", line_for(running))


def test_a_run_of_over_five_minutes_names_target_calls(pipeline, monkeypatch, capfd):
    run = Emulator.run
    monkeypatch.setattr("pytest_qnn.util.progress.FIRST_AFTER_SECONDS", 0.01)
    monkeypatch.setattr(Emulator, "run", lambda *args: time.sleep(0.3) or run(*args))
    model, x = block()
    for seconds in (1, 400):
        monkeypatch.setattr("pytest_qnn.execution.estimate.Workload.call_seconds", lambda *_, each=seconds: each)
        pipeline.export_and_verify(model, x, more_inputs=[x / 2, -x], precision="16a8w", outputs_only=True)
        assert ("target_calls=N" in capfd.readouterr().err) == (seconds == 400)


def test_an_estimate_grows_with_the_module(qnn_pipeline):
    small, large = (
        qnn_pipeline.inspect(nn.Sequential(nn.Linear(width, width), nn.ReLU()), torch.randn(rows, width))
        for rows, width in ((4, 16), (512, 2048))
    )
    assert large.estimate.cpu_seconds > 5 * small.estimate.cpu_seconds > 0
    assert large.estimate.memory_bytes > small.estimate.memory_bytes
    assert "a test with one call would take about" in str(large)
