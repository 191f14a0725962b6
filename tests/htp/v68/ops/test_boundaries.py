"""What a later folder holds, the versions before it refuse clearly."""

import pytest
import torch
from torch import nn

from pytest_qnn import LoweringError, NotDelegated, UnsupportedPrecision
from pytest_qnn.precision import PRECISIONS


def pointwise():
    return nn.Conv2d(64, 32, 1), torch.randn(1, 64, 4, 4)


@pytest.mark.qnn_requires(htp="<v73")
def test_16_bit_matmul_needs_v73(export_and_verify):
    with pytest.raises(NotDelegated, match="needs HTP v73 or later"):
        export_and_verify(torch.matmul, (torch.randn(2, 16, 64), torch.randn(2, 64, 16)), precision="16a8w")


@pytest.mark.qnn_requires(htp="<v73")
def test_16_bit_weights_need_v73(export_and_verify, monkeypatch):
    with pytest.raises(UnsupportedPrecision, match="needs HTP v73 or later"):
        export_and_verify(*pointwise(), precision="16a16w")
    monkeypatch.setitem(PRECISIONS, "16a16w", PRECISIONS["16a16w"]._replace(since_htp=68))
    with pytest.raises(NotDelegated, match="expected >= 73"):  # past the plugin's table, the compiler agrees
        export_and_verify(*pointwise(), precision="16a16w")


@pytest.mark.qnn_requires(htp="v68")
@pytest.mark.parametrize(("precision", "why"), [("fp16", "has no fp16"), ("16a4w_block", "needs HTP v69 or later")])
def test_fp16_and_blocks_need_v69(export_and_verify, precision, why):
    """Only the plugin says so: the emulator would run both, and the hardware has neither."""
    with pytest.raises(UnsupportedPrecision, match=why):
        export_and_verify(*pointwise(), precision=precision)


def test_a_row_beyond_vtcm_is_refused(export_and_verify, qnn_soc):
    with pytest.raises(LoweringError, match="more VTCM than this SoC has"):
        export_and_verify(lambda x: x.softmax(-1), torch.randn(1, 300_000 * qnn_soc.vtcm_mb))
