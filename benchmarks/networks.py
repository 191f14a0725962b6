"""Small networks that each hide one op that HTP gets wrong, and their healthy twins."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, SIZE = 8, 8
PLACES = ("start", "middle", "end")
HEADS = ("pooling", "residual", "softmax", "argmax")


class Op(nn.Module):
    """A function of a feature map and of the layers that it is given."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Pair(NamedTuple):
    op: str
    precision: str
    faulty: Callable[[], nn.Module]
    healthy: Callable[[], nn.Module]


def ops(op, precision, faulty, healthy, *layers):
    return Pair(op, precision, *(lambda f=f: Op(f, *(make() for make in layers)) for f in (faulty, healthy)))


def varied(norm):
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor += torch.rand_like(tensor) * 0.6
    return norm


def scale_and_shift(x, norm):
    return x * norm.weight.view(-1, 1, 1) + norm.bias.view(-1, 1, 1)


def rows():
    return nn.Linear(SIZE, SIZE)


def halves(x):
    return x.view(2, WIDTH // 2, SIZE, SIZE)


def spread(x):
    return torch.cat([x, x * 0.5], 1).view(1, WIDTH, SIZE // 2, SIZE)


LAST, FIRST = torch.tensor([-1, -3, 0, -8, 2, -2, 5, -4]), torch.tensor([7, 5, 0, 0, 2, 6, 5, 4])
PAIRS = {
    "adaptive_max": ops(
        "adaptive_max_pool2d", "8a8w", lambda x: F.adaptive_max_pool2d(x, 3), lambda x: F.adaptive_max_pool2d(x, 4)
    ),
    "batch_norm": ops("batch_norm", "16a8w", lambda x, n: n(x), scale_and_shift, lambda: varied(nn.BatchNorm2d(WIDTH))),
    "batch_statistics": Pair(
        "batch_norm",
        "8a8w",
        lambda: nn.BatchNorm2d(WIDTH, track_running_stats=False),
        lambda: Op(scale_and_shift, varied(nn.BatchNorm2d(WIDTH))),
    ),
    "batch_norm_eps": ops(
        "batch_norm", "fp16", lambda x, n: n(x), scale_and_shift, lambda: varied(nn.BatchNorm2d(WIDTH, eps=0.5))
    ),
    "bilinear": ops(
        "upsample_bilinear2d",
        "16a8w",
        lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
        lambda x: F.interpolate(x, size=(13, 13), mode="bilinear"),
    ),
    "ceil_mode": ops(
        "avg_pool2d", "fp16", lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), lambda x: F.avg_pool2d(x, 3, 2, 1)
    ),
    "crop": ops("pad", "8a8w", lambda x: F.pad(x, (-1, -1, -1, -1)), lambda x: x[..., 1:-1, 1:-1]),
    # Beside a convolution, the channels are the last dim.
    "cumsum": ops("cumsum", "8a8w", lambda x: (x - 1).cumsum(-1), lambda x: (x - 1).cumsum(1)),
    "group_norm": ops(
        "group_norm",
        "fp16",
        lambda x, norm: norm(x.view(2, WIDTH, -1)).view_as(x),
        lambda x, norm: norm(x),
        lambda: varied(nn.GroupNorm(2, WIDTH)),
    ),
    "instance_norm": Pair(
        "instance_norm",
        "fp16",
        lambda: varied(nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True)),
        lambda: Op(scale_and_shift, varied(nn.InstanceNorm2d(WIDTH, affine=True))),
    ),
    "log": ops("log", "16a8w", lambda x: (x + 0.1).log(), lambda x: (x + 0.1).sqrt()),
    "max": ops("max", "16a8w", lambda x: spread(halves(x).max(1).values), lambda x: spread(halves(x).amax(1))),
    "nearest_down": ops(
        "upsample_nearest2d", "fp16", lambda x: F.interpolate(x, size=(5, 5)), lambda x: x[..., ::2, ::2]
    ),
    "nearest_up": ops(
        "upsample_nearest2d",
        "8a8w",
        lambda x: F.interpolate(x, size=(13, 13)),
        lambda x: F.interpolate(x, scale_factor=2)[..., :13, :13],
    ),
    "negative_index": ops("index", "16a8w", lambda x: x[0][LAST][None], lambda x: x[0][FIRST][None]),
    "pad_value": ops(
        "pad", "8a8w", lambda x: F.pad(x, (1, 1, 1, 1), value=9.5), lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect")
    ),
    "power": ops("pow", "8a8w", lambda x: 2.0 ** (x - 1), lambda x: ((x - 1) * math.log(2)).exp()),
    "prelu": ops(
        "prelu",
        "fp16",
        lambda x, p: p(halves(x - 0.5)).view_as(x),
        lambda x, p: (halves(x - 0.5).relu() - p.weight.view(-1, 1, 1) * halves(0.5 - x).relu()).view_as(x),
        lambda: varied(nn.PReLU(WIDTH // 2)),
    ),
    "shared_linear": ops(
        "linear", "8a8w", lambda x, a, b: a(a(x * 4).relu()), lambda x, a, b: b(a(x * 4).relu()), rows, rows
    ),
    "tanh_after_linear": ops(
        "tanh",
        "fp16",
        lambda x, a: a(x * 0.1).tanh(),
        lambda x, a: F.gelu(a(x)),
        lambda: nn.Linear(SIZE, SIZE, bias=False),
    ),
}
# Each fault stands in each place, and the heads take turns.
NETWORKS = [(*case, head) for case, head in zip(itertools.product(PAIRS, PLACES), itertools.cycle(HEADS))]


def block():
    conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, varied(nn.BatchNorm2d(WIDTH)), nn.ReLU())


class Network(nn.Module):
    def __init__(self, suspect, place, head):
        super().__init__()
        self.place, self.head, self.suspect = PLACES.index(place), head, suspect
        self.blocks, self.classes = nn.ModuleList([block(), block()]), nn.Linear(WIDTH, 10)
        self.skip, self.merge = nn.Conv2d(WIDTH, WIDTH, 1), nn.Conv2d(WIDTH, WIDTH, 1)

    def forward(self, image):
        x = image
        for layer in [*self.blocks[: self.place], self.suspect, *self.blocks[self.place :]]:
            x = layer(x)
        if self.head == "residual":
            return self.skip(image) + 0.05 * self.merge(x).mean((2, 3), keepdim=True)
        scores = self.classes(F.adaptive_avg_pool2d(x, 1).flatten(1))
        return scores.softmax(-1) if self.head == "softmax" else scores.argmax(-1) if self.head == "argmax" else scores


def make(name, place, head, *, faulty):
    pair = PAIRS[name]
    network = Network((pair.faulty if faulty else pair.healthy)(), place, head)
    return network.eval(), torch.rand(1, WIDTH, SIZE, SIZE) * 2
