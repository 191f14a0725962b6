"""A healthy network with one faulty op planted at its start, in its middle or at its end."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.faulty import FAULTS

PLACES = ("start", "middle", "end")
INDEX = (torch.arange(8).view(8, 1) + torch.tensor([0, 3, 5])).remainder(8).expand(1, 4, 8, 3).contiguous()
MIXING = (torch.eye(4) - 0.4).view(4, 4, 1, 1)

# Each takes values in (0, 1), in the shape (1, 4, 8, 8).
OPS = {
    "pow": lambda x: 2.0 ** (x * 4 - 1),
    "nearest": lambda x: F.interpolate(x, size=(11, 11), mode="nearest"),
    "ceil_mode": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    "cat": lambda x: torch.cat([F.conv2d(x, MIXING), torch.full(x.shape, 0.5)], 1).view(1, 4, 16, 8),
    "pad": lambda x: F.pad(x, (1, 1, 1, 1), value=4.5),
    "scatter": lambda x: x.scatter(3, INDEX, 0.5),
    "log": lambda x: torch.log(x * 4 + 0.1),
    "log2": lambda x: torch.log2(x * 4 + 0.1),
    "log10": lambda x: torch.log10(x * 4 + 0.1),
    "slice_scatter": lambda x: (x * 0.1).slice_scatter(x[:, :, :4] * 6 - 3, 2, 1, 5),
}
CASES = [
    (name, precision, place) for name, fault in FAULTS.items() for precision in fault.precisions for place in PLACES
]


class Faulty(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x, image):
        # A scattered value goes wrong only in a tensor that is an input of the graph.
        return x + OPS["scatter"](image) if self.name == "scatter" else OPS[self.name](x)


class Network(nn.Sequential):
    def forward(self, image):
        x = image
        for layer in self:
            x = layer(x, image) if isinstance(layer, Faulty) else layer(x)
        return x


def _block():
    conv = nn.Conv2d(4, 4, 3, padding=1, bias=False)
    conv.weight.data *= 5
    conv.weight.data -= conv.weight.data.mean((1, 2, 3), keepdim=True)  # so that an offset does not saturate it
    return nn.Sequential(conv, nn.Sigmoid())


def network(name, place):
    layers = [_block(), _block()]
    layers.insert(PLACES.index(place), Faulty(name))
    return Network(*layers).eval(), (torch.rand(1, 4, 8, 8),)
