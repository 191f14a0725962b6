"""aten.upsample_nearest2d.vec, cut out of the model with the inputs there. Run: pytest reproducer.py --qnn-soc=SM8750"""

from math import inf, nan  # noqa: F401
from pathlib import Path

import torch
from torch import device  # noqa: F401


def test_upsample_nearest2d(export_and_verify):
    class Op(torch.nn.Module):
        def forward(self, x0):
            upsample_nearest2d = torch.ops.aten.upsample_nearest2d.vec(x0, [13, 13], None)
            return (upsample_nearest2d,)

    module, (inputs, weights) = Op(), torch.load(Path(__file__).with_suffix(".pt"), weights_only=True)
    for name, tensor in weights.items():
        module.register_parameter(name, torch.nn.Parameter(tensor, requires_grad=False))
    export_and_verify(module, inputs, precision='8a8w')
