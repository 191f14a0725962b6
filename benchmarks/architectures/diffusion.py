"""Stable Diffusion's U-Net with two levels, written from its description."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.architectures.common import (
    Architecture,
)

_WIDTH = 32


def _norm_and_conv(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.GroupNorm(8, before), nn.SiLU(), nn.Conv2d(before, after, 3, padding=1))


class _Residual(nn.Module):
    def __init__(self, before: int) -> None:
        super().__init__()
        self.first, self.second = _norm_and_conv(before, _WIDTH), _norm_and_conv(_WIDTH, _WIDTH)
        self.time = nn.Sequential(nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
        self.shortcut = nn.Identity() if before == _WIDTH else nn.Conv2d(before, _WIDTH, 1)

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return self.shortcut(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class _Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.out = nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.query, self.key, self.value = (nn.Linear(_WIDTH, _WIDTH, bias=False) for _ in range(3))

    def forward(self, x: torch.Tensor, context: torch.Tensor | None = None) -> torch.Tensor:
        normed = self.norm(x)
        context = normed if context is None else context
        projected = self.query(normed), self.key(context), self.value(context)
        heads = F.scaled_dot_product_attention(*(each.unflatten(2, (4, -1)).transpose(1, 2) for each in projected))
        return x + self.out(heads.transpose(1, 2).flatten(2))


class _Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.into = nn.Sequential(nn.GroupNorm(8, _WIDTH), nn.Conv2d(_WIDTH, _WIDTH, 1))
        self.attention, self.cross_attention = _Attention(), _Attention()
        self.up = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 4 * _WIDTH))
        self.down, self.out = nn.Linear(2 * _WIDTH, _WIDTH), nn.Conv2d(_WIDTH, _WIDTH, 1)

    def forward(self, x: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        tokens = self.cross_attention(self.attention(self.into(x).flatten(2).transpose(1, 2)), prompt)
        value, gate = self.up(tokens).chunk(2, -1)
        tokens = tokens + self.down(value * F.gelu(gate))
        return x + self.out(tokens.transpose(1, 2).reshape(x.shape))


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", 10000 ** -(torch.arange(_WIDTH // 2) / (_WIDTH // 2)))
        self.time = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH))
        self.into, self.out = nn.Conv2d(4, _WIDTH, 3, padding=1), _norm_and_conv(_WIDTH, 4)
        self.down, self.middle, self.up = _Residual(_WIDTH), _Transformer(), _Residual(2 * _WIDTH)
        self.downsample = nn.Conv2d(_WIDTH, _WIDTH, 3, 2, 1)
        self.upsample = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1))

    def forward(self, latents: torch.Tensor, timestep: torch.Tensor, prompt: torch.Tensor) -> torch.Tensor:
        angles = timestep[:, None] * self.frequencies
        time = self.time(torch.cat([angles.cos(), angles.sin()], 1))
        skip = self.down(self.into(latents), time)
        coarse = self.middle(self.downsample(skip), prompt)
        return self.out(self.up(torch.cat([self.upsample(coarse), skip], 1), time))


def _step() -> dict[str, torch.Tensor]:
    timestep = torch.randint(1000, (1,)).float()
    return {"latents": torch.randn(1, 4, 8, 8), "timestep": timestep, "prompt": torch.randn(1, 6, _WIDTH)}


ARCHITECTURES = {"Diffusion-UNet": Architecture("diffusion", _UNet, _step)}
