"""For a linear with block weights, the compiler reads past the end of the scales that it is given."""

import ctypes

import pytest
import torch

from pytest_qnn import SetupError
from pytest_qnn.cases.marks import known
from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


@pytest.mark.parametrize("qnn_precision", ["16a4w_block"])
@pytest.mark.qnn_xfail(**known("block-weights-dirty-heap"))
def test_the_stock_lowering_on_a_dirty_heap(qnn_pipeline, qnn_precision):
    model, inputs = torch.nn.Linear(64, 32), (torch.randn(16, 64),)
    quantized = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs), [inputs])
    from executorch.backends.qualcomm.builders.node_visitor import NodeVisitor
    from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn

    unpadded = NodeVisitor.make_qnn_per_block_config

    def recipe(specs):
        NodeVisitor.make_qnn_per_block_config = unpadded  # this runs in the child that lowers
        ctypes.CDLL(None).mallopt(-6, 0x80)  # M_PERTURB: fresh memory is filled with 0x7f, which reads as 3e38
        return to_edge_transform_and_lower_to_qnn(quantized, inputs, specs)

    qnn_pipeline.verify(qnn_pipeline.lower_with(recipe), model, inputs, quantized=quantized)


@pytest.mark.parametrize(
    ("qnn_precision", "layers"), [("16a4w_block", None), ("16a8w", {"0": "16a4w_block"})], ids=["whole", "one-layer"]
)
def test_a_verdict_does_not_depend_on_what_the_heap_holds(export_and_verify, qnn_precision, layers, request):
    request.addfinalizer(lambda: ctypes.CDLL(None).mallopt(-6, 0))
    ctypes.CDLL(None).mallopt(-6, 0x80)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32))
    result = export_and_verify(model, torch.randn(16, 64), layer_precision=layers, no_cache=True)
    assert result.accuracy.backend_sqnr_db > 33


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("_BUILDS_ENCODING", "renamed", "it lacks NodeVisitor.renamed"),
        ("_BUILDS_ENCODING", "make_qnn_per_channel_config", "never called"),
        ("_SCALES", "renamed", "gives no renamed"),
    ],
    ids=["gone", "unused", "another-layout"],
)
def test_a_patch_that_cannot_be_applied_fails_only_block_weights(export_and_verify, monkeypatch, name, value, problem):
    monkeypatch.setattr(f"pytest_qnn.compat.lowering.{name}", value)
    model = torch.nn.Sequential(torch.nn.Linear(64, 32, bias=False))
    x = torch.randn(16, 64)
    with pytest.raises(SetupError, match=f"block weights.*could not be applied.*{problem}"):
        export_and_verify(model, x, precision="16a8w", layer_precision={"0": "16a4w_block"}, no_cache=True)
    export_and_verify(model, x, precision="16a4w", no_cache=True, outputs_only=True)
