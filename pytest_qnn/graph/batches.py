"""Calibration data as users have it: a DataLoader with labels and larger batches, or NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pytest_qnn.compat.internals import pytree
from pytest_qnn.graph.tensors import Tensors


def as_tensors(batch: Any) -> Any:
    """NumPy's default float is float64, which here only stands for float32."""

    def convert(array: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.tensor(array.astype(np.float32) if array.dtype == np.float64 else array.copy())

    if isinstance(batch, Mapping):
        batch = dict(batch)
    return pytree.tree_map_only(np.ndarray, convert, batch)


def inputs_among(batch: Any, example: Tensors, keywords: Sequence[str], *, extras: bool) -> Tensors | None:
    """The batch's tensors that are the module's inputs, if that is beyond doubt. `extras` lets it hold labels too."""
    if isinstance(batch, Mapping) and keywords and all(isinstance(batch.get(name), torch.Tensor) for name in keywords):
        named = tuple(batch[name] for name in keywords)
        fits = all(_is_like(x, like) or _is_like(x[None], like) for x, like in zip(named, example, strict=True))
        return named if fits and (extras or len(batch) == len(keywords)) else None
    tensors = [leaf for leaf in pytree.tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
    if not extras:
        return None
    if not isinstance(batch, Mapping):
        first = tuple(tensors[: len(example)])
        return first if len(first) == len(example) and all(map(_is_like, first, example)) else None
    fitting = [[tensor for tensor in tensors if _is_like(tensor, wanted)] for wanted in example]
    chosen = tuple(each[0] for each in fitting if len(each) == 1)
    return chosen if len(set(map(id, chosen))) == len(example) else None


def in_the_examples_size(batch: Tensors, example: Tensors) -> Iterator[Tensors]:
    """A larger batch in pieces, of which the last overlaps the one before; a single sample with a batch dim added."""
    batch = tuple(x[None] if (1, *x.shape) == like.shape else x for x, like in zip(batch, example, strict=True))
    larger = {
        (len(x), len(like))
        for x, like in zip(batch, example, strict=True)
        if x.shape != like.shape and _is_like(x, like)
    }
    if len(larger) != 1 or (sizes := larger.pop())[0] < sizes[1]:
        yield batch
        return
    given, wanted = sizes
    for start in (min(start, given - wanted) for start in range(0, given, wanted)):
        yield tuple(
            x if x.shape == like.shape else x[start : start + wanted] for x, like in zip(batch, example, strict=True)
        )


def _is_like(tensor: torch.Tensor, example: torch.Tensor) -> bool:
    """Whether the two differ at most in their batch size."""
    same_rank = tensor.dim() == example.dim() > 0
    return tensor.dtype == example.dtype and (
        (same_rank and tensor.shape[1:] == example.shape[1:]) or tensor.shape == example.shape
    )
