"""Networks that set no floor, and ways to have the real compiler lower one of their ops wrongly."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import GraphModule, Node

from pytest_qnn.graph import queries

aten = torch.ops.aten


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.pool = nn.Conv2d(3, 12, 3, padding=1), nn.MaxPool2d(2)
        self.low, self.bend = nn.Conv2d(12, 12, 3, padding=2, dilation=2), nn.LeakyReLU(0.15)
        self.up, self.head = nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(12, 4, 1)

    def forward(self, image):
        x = self.stem(image)
        return self.head(x + 0.2 * self.up(self.bend(self.low(self.pool(x))))).mean(-1)


class Attender(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.value = nn.LayerNorm(24), nn.Linear(24, 24), nn.Linear(24, 24)
        self.weigh, self.head = nn.Softmax(-1), nn.Linear(24, 5)

    def forward(self, tokens):
        x = self.norm(tokens)
        weights = self.weigh(self.query(x) @ x.transpose(1, 2) * 0.4)
        return self.head((tokens + 0.25 * (weights @ self.value(x))).mean(1))


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.smooth = nn.Conv1d(2, 16, 5, stride=2), nn.Conv1d(16, 16, 3, padding=1, groups=16)
        self.gate, self.limit, self.head = nn.Sigmoid(), nn.Hardtanh(-0.6, 0.9), nn.Linear(16, 3)

    def forward(self, sound):
        x = self.frames(sound)
        gated = self.limit(x) * self.gate(self.smooth(x) * 3)
        return self.head((x - 0.3 * gated).amax(-1))


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.item, self.head = nn.Linear(20, 40), nn.Linear(20, 40), nn.Linear(40, 8)

    def forward(self, features):
        user, item = self.user(features[:, :20]), self.item(features[:, 20:])
        return self.head(user + 0.1 * F.relu(user * item))


NETWORKS = {
    "segmenter": (Segmenter, (1, 3, 20, 20)),
    "attender": (Attender, (1, 14, 24)),
    "listener": (Listener, (1, 2, 96)),
    "ranker": (Ranker, (24, 40)),
}
Change = Callable[[Node, GraphModule], object]


def make(name):
    network, shape = NETWORKS[name]
    return network().eval(), torch.randn(shape)


def argument(position, value) -> Change:
    def change(node, _):
        names = [each.name for each in node.target._schema.arguments]
        given = queries.arguments(node) | {names[position]: value}
        node.args = tuple(given[name] for name in names[: max(position + 1, len(node.args))])

    return change


def another(op) -> Change:
    return lambda node, _: setattr(node, "target", op)


def stored(position, spoil, *, scales=False) -> Change:
    """Spoil a weight or a bias in place; with `scales`, what multiplies it if it is quantized."""

    def change(node, graph):
        source = node.args[position]
        if queries.is_dequantize(source):
            if scales and isinstance(scale := source.args[1], float):  # per tensor
                return source.update_arg(1, float(spoil(torch.tensor([scale]))))
            source = source.args[1] if scales else source.args[0]
        return spoil(queries.attribute(graph, source).detach())

    return change


def gain(factor, channels=slice(None)) -> Change:
    return stored(1, lambda x: x[channels].mul_(factor), scales=True)


def swapped_channels(x):
    x[[1, 2]] = x[[2, 1]]


class Mutant(NamedTuple):
    network: str
    precision: str
    op: str
    layer: str
    change: Change
    quantized_as: str = ""  # if the quantizer puts another op in its place


MUTANTS = {
    "conv_gain_1_percent": Mutant("segmenter", "fp16", "conv2d", "low", gain(1.01)),
    "conv_one_bias_dropped": Mutant("segmenter", "16a8w", "conv2d", "low", stored(2, lambda x: x[5].zero_())),
    "conv_kernel_mirrored": Mutant("segmenter", "8a8w", "conv2d", "low", stored(1, lambda x: x[3].copy_(x[3].flip(2)))),
    "conv_one_tap_dropped": Mutant("segmenter", "16a8w", "conv2d", "low", stored(1, lambda x: x[:, 0, 0, 0].zero_())),
    "pool_averages": Mutant("segmenter", "8a8w", "max_pool2d", "pool", another(aten.avg_pool2d.default)),
    "slope_of_a_tenth": Mutant("segmenter", "16a8w", "leaky_relu", "bend", gain(0.1 / 0.15), "prelu"),
    "slope_at_fp16": Mutant("segmenter", "fp16", "leaky_relu", "bend", argument(1, 0.17)),
    "corners_aligned": Mutant("segmenter", "8a8w", "upsample_bilinear2d", "up", argument(2, True)),
    "norm_eps": Mutant("attender", "fp16", "layer_norm", "norm", argument(4, 0.02)),
    "norm_eps_at_16_bits": Mutant("attender", "16a8w", "layer_norm", "norm", argument(4, 0.03)),
    "softmax_down_columns": Mutant("attender", "8a8w", "softmax", "weigh", argument(1, 1)),
    "value_channels_swapped": Mutant("attender", "8a8w", "linear", "value", stored(1, swapped_channels)),
    "query_one_channel_gain": Mutant("attender", "16a8w", "linear", "query", gain(1.1, 7)),
    "query_bias_dropped": Mutant("attender", "fp16", "linear", "query", stored(2, torch.Tensor.zero_)),
    "depthwise_one_channel": Mutant("listener", "8a8w", "conv1d", "smooth", gain(1.3, 4)),
    "depthwise_shifted": Mutant("listener", "fp16", "conv1d", "smooth", stored(1, lambda x: x[9].copy_(x[9].roll(1)))),
    "gate_is_hard": Mutant("listener", "16a8w", "sigmoid", "gate", another(aten.hardsigmoid.default)),
    "gate_is_hard_at_fp16": Mutant("listener", "fp16", "sigmoid", "gate", another(aten.hardsigmoid.default)),
    "limit_too_low": Mutant("listener", "8a8w", "hardtanh", "limit", argument(2, 0.8)),
    "limit_at_fp16": Mutant("listener", "fp16", "hardtanh", "limit", argument(1, -0.58)),
    "item_gain_4_percent": Mutant("ranker", "8a8w", "linear", "item", gain(1.04)),
    "item_gain_at_16_bits": Mutant("ranker", "16a8w", "linear", "item", gain(1.008)),
    "item_one_weight_dropped": Mutant("ranker", "fp16", "linear", "item", stored(1, lambda x: x[11, 3].zero_())),
    "item_one_input_ignored": Mutant("ranker", "8a8w", "linear", "item", stored(1, lambda x: x[:, 19].zero_())),
}
