"""Tensors as raw bytes, the form in which runners read and write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

Tensors = tuple[torch.Tensor, ...]


class RawTensor(NamedTuple):
    data: bytes
    dtype: str
    shape: Sequence[int]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> RawTensor:
        flat = dense_copy(tensor).reshape(-1)
        return cls(flat.view(torch.uint8).numpy().tobytes(), dtype_name(tensor), tuple(tensor.shape))

    def tensor(self) -> torch.Tensor:
        dtype = getattr(torch, self.dtype)
        if not self.data:
            return torch.empty(tuple(self.shape), dtype=dtype)
        return torch.frombuffer(bytearray(self.data), dtype=dtype).reshape(tuple(self.shape))


def identical(one: Sequence[Tensors], other: Sequence[Tensors]) -> bool:
    """Bit for bit, so that a NaN equals itself."""
    calls = zip(one, other, strict=False)
    return len(one) == len(other) and all([*map(RawTensor.of, a)] == [*map(RawTensor.of, b)] for a, b in calls)


def dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy with standard strides. `contiguous()` would keep odd strides on dimensions of size 1."""
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def describe(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor)}{list(tensor.shape)}"
