"""For block weights, the compiler reads heap memory that it never wrote."""

import ctypes

import pytest
import torch

from pytest_qnn.cases.marks import known
from tests.helpers import on_sm8750_emulator

pytestmark = [on_sm8750_emulator, pytest.mark.parametrize("qnn_precision", ["16a4w_block"])]


def dirty_the_heap(on=True):
    """glibc then fills what it hands out with 0x7f, which reads as a float of 3e38."""
    ctypes.CDLL(None).mallopt(-6, 0x80 * on)


@pytest.mark.qnn_xfail(**known("block-weights-dirty-heap"))
def test_the_stock_lowering_on_a_dirty_heap(qnn_pipeline, qnn_precision):
    model, inputs = torch.nn.Linear(64, 32), (torch.randn(16, 64),)
    quantized = qnn_pipeline.quantize(qnn_pipeline.prepare(model, inputs), [inputs])

    def recipe(specs):
        from executorch.backends.qualcomm.utils.utils import to_edge_transform_and_lower_to_qnn

        dirty_the_heap()
        return to_edge_transform_and_lower_to_qnn(quantized, inputs, specs)

    qnn_pipeline.verify(qnn_pipeline.lower_with(recipe), model, inputs, quantized=quantized)


def test_a_verdict_does_not_depend_on_what_the_process_did_before(export_and_verify, qnn_precision, request):
    request.addfinalizer(lambda: dirty_the_heap(False))
    dirty_the_heap()
    result = export_and_verify(torch.nn.Linear(64, 32), torch.randn(16, 64), no_cache=True)
    assert result.accuracy.backend_sqnr_db > 33
