"""A long run of the emulator is spread over the cores, and cached."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn

from pytest_qnn import OutputMismatch, Pipeline, Sqnr
from pytest_qnn.graph.tensors import identical
from pytest_qnn.targets import emulator
from pytest_qnn.targets.emulator import Emulator
from tests.htp.common import Counter


@pytest.fixture
def runs(monkeypatch):
    """The jobs that the emulator really runs. Each counts as long."""
    monkeypatch.setattr(emulator, "_CACHED_FROM_SECONDS", 0)
    run, jobs = Emulator._run, []
    monkeypatch.setattr(Emulator, "_run", lambda *args: jobs.append(args[1]) or run(*args))
    return jobs


@pytest.fixture
def pipeline(toolchain, tmp_path):
    with contextlib.closing(Pipeline("SM8750", device=(), cache_dir=tmp_path / "cache")) as pipeline:
        yield pipeline


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), nn.Sigmoid(), nn.Linear(16, 4)).eval(), torch.randn(4, 16)


def test_a_changed_check_only_judges_again(pipeline, runs):
    first = pipeline.export_and_verify(*model())
    runs.clear()
    again = pipeline.export_and_verify(*model(), check=Sqnr(15))
    assert not runs and again.outputs[0].equal(first.outputs[0]) and all(layer.checked for layer in again.layers)
    with pytest.raises(OutputMismatch):
        pipeline.export_and_verify(*model(), check=Sqnr(90), no_diagnosis=True)


def test_other_inputs_and_another_cpu_run_again(pipeline, runs, monkeypatch):
    module, x = model()
    options = {"calibration": [x], "outputs_only": True}
    pipeline.export_and_verify(module, x, **options)
    runs.clear()
    assert pipeline.export_and_verify(module, x.flip(0), **options).program.cached and runs
    runs.clear()
    monkeypatch.setattr(emulator, "_host_cpu", lambda: "another")
    pipeline.export_and_verify(module, x, **options)
    assert runs


@pytest.mark.parametrize("setting", ["no_cache", "profile"])
def test_some_runs_are_never_cached(pipeline, runs, setting):
    for _ in range(2):
        runs.clear()
        pipeline.export_and_verify(*model(), **{setting: True})
    assert runs


def test_the_run_that_asks_whether_a_mismatch_repeats_is_real(pipeline, runs):
    for _ in range(2):
        runs.clear()
        with pytest.raises(OutputMismatch):
            pipeline.export_and_verify(lambda x: (2.0**x).sigmoid(), torch.linspace(-1, 2, 8))
    assert any(job.fresh_process for job in runs)


def test_a_damaged_entry_is_run_again(pipeline, runs, tmp_path):
    first = pipeline.export_and_verify(*model(), outputs_only=True)
    for path in (tmp_path / "cache").iterdir():
        data = bytearray(path.read_bytes())
        if b"outputs" in data.partition(b"\n")[0]:
            data[-40] ^= 0x40
            path.write_bytes(data)
    runs.clear()
    assert pipeline.export_and_verify(*model(), outputs_only=True).outputs[0].equal(first.outputs[0]) and runs


def test_a_short_run_is_not_cached(pipeline, tmp_path):
    pipeline.export_and_verify(*model(), outputs_only=True)
    assert len(list((tmp_path / "cache").iterdir())) == 1


@pytest.mark.parametrize(("module", "children"), [(nn.Linear(4, 4), 3), (Counter(), 1)], ids=["plain", "state"])
def test_calls_are_spread_over_the_free_cores_unless_they_share_state(pipeline, monkeypatch, module, children):
    first, *more = torch.randn(7, 2, 4)
    options = {"more_inputs": more, "precision": "16a8w", "outputs_only": True, "no_cache": True}
    in_a_row = pipeline.export_and_verify(module, first, **options)
    run, child, made = Emulator.run, emulator.Child, []
    monkeypatch.setattr(emulator, "free_cores", lambda: 3)
    monkeypatch.setattr(emulator, "Child", lambda serve: made.append(serve) or child(serve))

    def as_if_slow(self, job, settings):
        return run(self, dataclasses.replace(job, call_seconds=5 * (len(job.calls) == 7)), settings)

    monkeypatch.setattr(Emulator, "run", as_if_slow)
    assert identical(pipeline.export_and_verify(module, first, **options).all_outputs, in_a_row.all_outputs)
    assert len(made) == children
