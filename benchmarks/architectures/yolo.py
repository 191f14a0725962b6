"""Two YOLO detectors, written from their descriptions, with the decoding of boxes that an export includes."""

import torch
import torch.nn.functional as F
import torchvision.ops as tv_ops
from torch import nn

_CLASSES = 5
_STRIDES = (4, 8)


def _conv(before: int, after: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    return tv_ops.Conv2dNormActivation(before, after, kernel, stride, activation_layer=nn.SiLU)


def _cells(features: torch.Tensor) -> torch.Tensor:
    """The column and row of each cell, as (2, cells)."""
    rows, columns = torch.meshgrid(*(torch.arange(n, dtype=features.dtype) for n in features.shape[2:]), indexing="ij")
    return torch.stack([columns, rows]).flatten(1)


class _C3(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        half = after // 2
        self.main, self.bypass, self.join = _conv(before, half), _conv(before, half), _conv(after, after)
        self.bottleneck = nn.Sequential(_conv(half, half), _conv(half, half, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        main = self.main(x)
        return self.join(torch.cat([main + self.bottleneck(main), self.bypass(x)], 1))


class _C2f(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        half = after // 2
        self.split, self.join = _conv(before, after), _conv(3 * half, after)
        self.bottleneck = nn.Sequential(_conv(half, half, 3), _conv(half, half, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        bypass, main = self.split(x).chunk(2, 1)
        return self.join(torch.cat([bypass, main, main + self.bottleneck(main)], 1))


class _Pyramid(nn.Module):
    """The backbone, its pyramid of max pools, and a neck that goes from the coarse level to the fine one."""

    def __init__(self, block: type[nn.Module]) -> None:
        super().__init__()
        self.fine = nn.Sequential(_conv(3, 8, 3, 2), _conv(8, 16, 3, 2), block(16, 16))
        self.coarse = nn.Sequential(_conv(16, 32, 3, 2), _conv(32, 16))
        self.pool, self.join = nn.MaxPool2d(5, 1, 2), _conv(64, 16)
        self.upsample, self.neck = nn.Upsample(scale_factor=2), block(32, 16)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        fine = self.fine(x)
        pooled = [self.coarse(fine)]
        for _ in range(3):
            pooled.append(self.pool(pooled[-1]))
        coarse = self.join(torch.cat(pooled, 1))
        return self.neck(torch.cat([self.upsample(coarse), fine], 1)), coarse


class YoloV5(nn.Module):
    """Returns a row for each anchor: its box in pixels, its objectness and its classes' scores."""

    def __init__(self) -> None:
        super().__init__()
        self.pyramid = _Pyramid(_C3)
        self.heads = nn.ModuleList(nn.Conv2d(16, 3 * (5 + _CLASSES), 1) for _ in _STRIDES)
        self.register_buffer("anchors", torch.tensor([[1.25, 1.5], [2, 3.75], [4, 3]])[:, None])  # in cells

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = []
        for features, head, stride in zip(self.pyramid(x), self.heads, _STRIDES, strict=True):
            raw = head(features).view(len(x), 3, 5 + _CLASSES, -1).transpose(2, 3)
            centre, size, scores = raw.sigmoid().split([2, 2, 1 + _CLASSES], -1)
            centre = (centre * 2 + (_cells(features).T - 0.5)) * stride
            size = (size * 2) ** 2 * (self.anchors * stride)
            rows.append(torch.cat([centre, size, scores], -1).flatten(1, 2))
        return torch.cat(rows, 1)


class YoloV8(nn.Module):
    """Returns a column for each cell: its box in pixels, from a distribution for each side, and its scores."""

    bins = 16

    def __init__(self) -> None:
        super().__init__()
        self.pyramid = _Pyramid(_C2f)
        self.sides, self.classes = (
            nn.ModuleList(nn.Sequential(_conv(16, 16, 3), nn.Conv2d(16, width, 1)) for _ in _STRIDES)
            for width in (4 * self.bins, _CLASSES)
        )
        self.register_buffer("distances", torch.arange(float(self.bins)).view(1, -1, 1, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = self.pyramid(x)
        sides, classes = (
            torch.cat([head(level).flatten(2) for head, level in zip(heads, levels, strict=True)], 2)
            for heads in (self.sides, self.classes)
        )
        cells = [_cells(level) + 0.5 for level in levels]
        strides = torch.cat([torch.full_like(each[:1], n) for each, n in zip(cells, _STRIDES, strict=True)], 1)
        odds = sides.view(len(x), 4, self.bins, -1).transpose(1, 2).softmax(1)
        before, after = F.conv2d(odds, self.distances)[:, 0].chunk(2, 1)
        centres = torch.cat(cells, 1)
        first, last = centres - before, centres + after
        return torch.cat([torch.cat([(first + last) / 2, last - first], 1) * strides, classes.sigmoid()], 1)
