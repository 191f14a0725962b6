"""Calibration data as users have it: a DataLoader with labels and larger batches, or NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import InputError
from pytest_qnn.graph.tensors import Tensors


def as_tensors(batch: Any) -> Any:
    """NumPy's default float is float64, which here only stands for float32."""

    def convert(array: np.ndarray[Any, Any]) -> torch.Tensor:
        return torch.tensor(array.astype(np.float32) if array.dtype == np.float64 else array.copy())

    if isinstance(batch, Mapping):
        batch = dict(batch)
    return pytree.tree_map_only(np.ndarray, convert, batch)


def inputs_among(
    batch: Any, paths: Sequence[str], keywords: Sequence[str], what: str, *, extras: bool
) -> Tensors | None:
    """The batch's tensors that are the module's inputs: a mapping's by name, and a sequence's by position.

    `paths` and `keywords` name the inputs, as `Signature` does. `extras` lets the batch hold labels too. None leaves
    the batch to be read like any other call.
    """
    if isinstance(batch, Mapping) and keywords and all(isinstance(batch.get(name), torch.Tensor) for name in keywords):
        return tuple(batch[name] for name in keywords) if extras or len(batch) == len(keywords) else None
    if not extras:
        return None
    arguments = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
    leaves = pytree.tree_flatten_with_path(arguments)[0]
    by_path = {f"inputs{pytree.keystr(path)}": leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
    if all(path in by_path for path in paths):
        return tuple(by_path[path] for path in paths)
    if not arguments or not isinstance(named := arguments[0], Mapping):
        return tuple(by_path.values())[: len(paths)] if len(by_path) >= len(paths) else None
    if keywords and all(isinstance(named.get(name), torch.Tensor) for name in keywords):
        return tuple(named[name] for name in keywords)
    if set(named) < set(keywords):  # the other keywords keep the example's values
        return None
    raise InputError(
        f"{what} has the keys {', '.join(map(str, named))}, and the module takes {', '.join(keywords or paths)}. "
        "Give the keys those names, or make each batch a tuple that starts with the inputs."
    )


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
