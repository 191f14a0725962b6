"""Refusing a module in training mode, unless that changes nothing. The module that ships is in eval mode."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pytest_qnn.errors import InputError
from pytest_qnn.graph.capture import run_eagerly
from pytest_qnn.graph.copies import modules_of, private_copy
from pytest_qnn.graph.inputs import Signature
from pytest_qnn.graph.storage import picked
from pytest_qnn.graph.tensors import Tensors

_CALLS_COMPARED = 16
_SAME = 1e-4  # in eval mode, PyTorch's attention layers take a fused path that rounds otherwise


def refuse_training_mode(
    model: Any, signature: Signature, calls: Sequence[Tensors], shared: Sequence[torch.Tensor]
) -> None:
    own = modules_of(model)
    if own and not any(each.training for module in own for each in module.modules()):
        return
    numbers = range(len(calls))
    calls = picked(calls, sorted({*numbers[:_CALLS_COMPARED], *numbers[-4:]}))
    shipped = private_copy(model)
    for module in modules_of(shipped):
        with contextlib.suppress(NotImplementedError):  # an exported module has no modes
            module.eval()
    with torch.random.fork_rng(devices=[]), _evaluating() as switched:
        wanted = run_eagerly(shipped, signature, calls, shared)
    if not (own or switched):
        return
    with torch.random.fork_rng(devices=[]):
        given = run_eagerly(model, signature, calls, shared)
    if not all(
        len(one) == len(other) and all(map(_is_same, one, other)) for one, other in zip(given, wanted, strict=True)
    ):
        raise InputError("the module is in training mode, and gives another result in eval mode. Call .eval() on it.")


@contextlib.contextmanager
def _evaluating() -> Iterator[list[torch.nn.Module]]:
    """Each module that is called meanwhile is in eval mode, however a function reaches it. It yields those switched."""
    switched: list[torch.nn.Module] = []

    def switch(module: torch.nn.Module, _: object) -> None:
        if module.training:
            switched.append(module)
            module.training = False

    try:
        with register_module_forward_pre_hook(switch):
            yield switched
    finally:
        for module in switched:
            module.training = True


def _is_same(one: object, other: object) -> bool:
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor)):
        return type(one) is type(other)
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    one, other = (x.double().nan_to_num(0, 0, 0) for x in (one, other))
    return bool((one - other).norm() <= _SAME * other.norm())
