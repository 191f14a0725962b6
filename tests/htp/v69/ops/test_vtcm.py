"""Tensors that need the 8 MB of VTCM that flagships have from v69 on. SM8350 has 4 MB."""

import pytest
import torch

from tests.htp.cases import cases, given, randn


@pytest.mark.qnn_requires(vtcm_mb=8)
@cases(main=given(randn(1, 1_200_000), -1).at("8a8w"))
def test_softmax_of_a_long_row(case):
    case.verify(torch.softmax)
