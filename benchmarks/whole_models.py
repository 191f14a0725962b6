"""Whole models with seeded weights. Each maker gives a module, its inputs and a precision."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

Model = tuple[nn.Module, tuple[torch.Tensor, ...], str]


class _Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = self.norms[0](x)
        query, key, value = (
            each(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.projections[:3]
        )
        x = x + self.projections[3](F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return x + self.mlp(self.norms[1](x))


def transformer() -> Model:
    return nn.Sequential(*(_Block(128, 4) for _ in range(6))), (torch.randn(1, 16, 128),), "16a8w"


def language_model() -> Model:
    """35 M parameters, in the sizes of a two-layer SmolLM2: nearly all are in the embedding, which the head shares."""
    embedding = nn.Embedding(49152, 576)
    head = nn.Linear(576, 49152, bias=False)
    head.weight = nn.init.normal_(embedding.weight, std=0.1)
    model = nn.Sequential(embedding, _Block(576, 9), _Block(576, 9), nn.LayerNorm(576), head)
    return model, (torch.randint(49152, (1, 16), dtype=torch.int32),), "16a8w"


def _unit(inputs: int, outputs: int, kernel: int, *after: nn.Module, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=None), *after)


class _Bottleneck(nn.Module):
    def __init__(
        self, inputs: int, kernel: int, inner: int, outputs: int, excite: bool, act: type, stride: int
    ) -> None:
        super().__init__()
        squeezed = (inner // 4 + 7) // 8 * 8
        self.expand = _unit(inputs, inner, 1, act()) if inner != inputs else nn.Identity()
        self.filter = _unit(inner, inner, kernel, act(), stride=stride, groups=inner)
        gate = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(inner, squeezed, 1), nn.ReLU(), nn.Conv2d(squeezed, inner, 1)]
        self.gate = nn.Sequential(*gate, nn.Hardsigmoid()) if excite else None
        self.project = _unit(inner, outputs, 1)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.filter(self.expand(x))
        y = self.project(y * self.gate(y) if self.gate else y)
        return x + y if self.residual else y


def mobilenet_v3() -> Model:
    """MobileNetV3-Small, as in table 2 of Howard et al., "Searching for MobileNetV3", 2019."""
    rows = [(3, 16, 16, True, 2), (3, 72, 24, False, 2), (3, 88, 24, False, 1), (5, 96, 40, True, 2)]
    rows += [(5, 240, 40, True, 1)] * 2 + [(5, 120, 48, True, 1), (5, 144, 48, True, 1), (5, 288, 96, True, 2)]
    rows += [(5, 576, 96, True, 1)] * 2
    layers = [_unit(3, 16, 3, nn.Hardswish(), stride=2)]
    for number, (kernel, inner, outputs, excite, stride) in enumerate(rows):
        inputs = rows[number - 1][2] if number else 16
        layers.append(
            _Bottleneck(inputs, kernel, inner, outputs, excite, nn.ReLU if number < 3 else nn.Hardswish, stride)
        )
    layers += [_unit(96, 576, 1, nn.Hardswish()), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(576, 1024), nn.Hardswish(), nn.Linear(1024, 1000))
    with torch.no_grad():
        model(torch.randn(4, 3, 224, 224))  # so that the norms hold real statistics
    return model, (torch.randn(1, 3, 224, 224),), "8a8w"


class _Link(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x).sigmoid() * 0.05


def chain(ops: int) -> Model:
    return nn.Sequential(*(_Link(16, 16) for _ in range(ops // 4))), (torch.randn(4, 16),), "16a8w"


MAKERS: dict[str, Callable[[], Model]] = {
    "transformer": transformer,
    "mobilenet_v3": mobilenet_v3,
    "language_model": language_model,
    **{f"chain_{ops}": functools.partial(chain, ops) for ops in (100, 300, 1000)},
}


def make(name: str) -> Model:
    torch.manual_seed(0)
    module, inputs, precision = MAKERS[name]()
    return module.eval(), inputs, precision
