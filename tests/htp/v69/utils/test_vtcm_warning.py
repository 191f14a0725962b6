"""The partitioner's warning about an fp16 dilated convolution that may not fit in VTCM."""

import pytest
import torch
from torch import nn

WARNING = "bytes of VTCM for its weights and the receptive field"


@pytest.mark.qnn_requires(fp16=True)
@pytest.mark.parametrize(
    ("dilation", "groups", "warns"),
    [(24, 1, True), (1, 1, False), (2, 1, False), (24, 2, False)],
    ids=["too_wide", "not_dilated", "fits", "grouped"],
)
def test_it_warns_only_for_the_problem_shape(export_and_verify, qnn_soc, dilation, groups, warns):
    channels = 256 * qnn_soc.vtcm_mb  # at a dilation of 24, one output pixel sees 49 x 49 x 2 bytes of each
    model = nn.Conv2d(channels, 2, 3, padding=dilation, dilation=dilation, groups=groups)
    nn.init.normal_(model.weight)  # small weights meet a fault of their own: test_conv2d[wide_dilation]
    program = export_and_verify(model, torch.randn(1, channels, 2, 2), precision="fp16").program
    assert (WARNING in program.log) == warns
