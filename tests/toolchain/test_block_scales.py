"""For a linear with block weights, the compiler reads past the end of the scales that it is given."""

import ctypes

import pytest
import torch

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
