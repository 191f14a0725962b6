"""Tensors that need the 8 MB of VTCM that flagships have from v69 on. SM8350 has 4 MB."""

import pytest
import torch

from pytest_qnn.cases import Draw, cases, given


def row_with_peaks():
    """Without them every probability would round to zero."""
    row = torch.randn(1, 1_200_000)
    row[0, ::400_000] = torch.tensor([20.0, 19.0, 20.5])
    return row


@pytest.mark.qnn_requires(vtcm_mb=8)
@cases(main=given(Draw(row_with_peaks), -1).at("8a8w"))
def test_softmax_of_a_long_row(case):
    case.verify(torch.softmax)
