"""The speed-ups for large graphs leave the program as it is, and the limits of size hold."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.networks import Op
from pytest_qnn import InputError, OutputMismatch, Pipeline
from pytest_qnn.compat import retracing
from pytest_qnn.toolchain import size
from pytest_qnn.toolchain.compile_pool import Lowering
from pytest_qnn.toolchain.isolate import Child
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator
# Each gives work to a pass, or to a round of decomposing, that is skipped for most graphs.
BUSY = {
    "view": lambda x: x.flatten(1).t().relu(),
    "mixed_types": lambda x: x * (x > 0),
    "memory_format": lambda x: x.transpose(1, 2).contiguous().sigmoid(),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
}


@pytest.mark.parametrize("name", BUSY)
def test_the_program_is_the_one_that_the_stock_path_compiles(toolchain, name):
    x = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
    precision = "fp16" if name == "mixed_types" else "8a8w"
    found = []
    for off in (False, True):
        with contextlib.closing(Pipeline("SM8750", device=(), no_cache=True, no_speedups=off)) as pipeline:
            result = pipeline.export_and_verify(Op(BUSY[name]), x, precision=precision, outputs_only=True)
        found.append([result.program.delegated_ops, len(result.program.pte), result.outputs[0].tolist()])
    assert found[0] == found[1]


def test_a_remembered_signature_follows_each_change(toolchain):
    signature = torch.export.export(nn.Linear(2, 2), (torch.ones(2),)).graph_signature

    def names_after_each_change(_):
        seen = [list(signature.inputs_to_parameters)]
        signature.replace_all_uses("p_bias", "renamed")
        seen.append(list(signature.inputs_to_parameters))
        del signature.input_specs[0]
        return [*seen, list(signature.inputs_to_parameters)]

    with contextlib.closing(Child(names_after_each_change, retracing.patch_child)) as child:
        assert child.call(None, 60)[0] == [["p_weight", "p_bias"], ["p_weight", "renamed"], ["renamed"]]


def test_too_many_ops_are_refused_before_any_lowering(export_and_verify, monkeypatch):
    monkeypatch.setattr(size, "MOST_OPS", 3)
    monkeypatch.delattr(Lowering, "result")
    with pytest.raises(InputError, match="has 4 ops, and the limit is 3"):
        export_and_verify(lambda x: x.relu().sigmoid().neg().tanh(), torch.randn(8), no_cache=True)


def test_too_many_weights_are_refused_before_the_export(export_and_verify):
    with pytest.raises(InputError, match="has 2,500,050,000 weights, and the limit is 2,000,000,000"):
        export_and_verify(nn.Linear(50_000, 50_000, device="meta"), torch.randn(1, 50_000))


@pytest.mark.parametrize(
    ("ordinary", "given", "limit"),
    [
        ({}, {}, 600),
        ({"_ORDINARY_OPS": 1}, {}, 1200),
        ({"_ORDINARY_WEIGHTS": 24}, {}, 1800),
        ({"_ORDINARY_OPS": 1}, {"timeout": 600}, 600),
    ],
)
def test_only_the_default_timeout_grows_with_the_graph(export_and_verify, monkeypatch, ordinary, given, limit):
    for name, value in ordinary.items():
        monkeypatch.setattr(size, name, value)
    limits = []
    result = Lowering.result
    monkeypatch.setattr(Lowering, "result", lambda self: limits.append(self.timeout) or result(self))
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    export_and_verify(model, torch.randn(4, 8), precision="fp16", no_cache=True, outputs_only=True, **given)
    assert limits == [limit]


def test_a_diagnosis_says_what_it_does_and_for_how_long(toolchain, monkeypatch, capfd):
    monkeypatch.setattr("pytest_qnn.util.progress.FIRST_AFTER_SECONDS", 0.01)
    with contextlib.closing(Pipeline("SM8750", device=(), no_cache=True)) as pipeline, pytest.raises(OutputMismatch):
        pipeline.export_and_verify(lambda x: (2.0**x).sigmoid(), torch.linspace(-1, 2, 8))
    assert re.search(r"qnn: still looking into the failure.*; the search ends within \d+ s", capfd.readouterr().err)
