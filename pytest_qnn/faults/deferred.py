"""Torch, and the names that need it, imported at their first use. Listing the catalogue then does not load torch."""

from __future__ import annotations

import functools
import pkgutil
from typing import TYPE_CHECKING, Any


class _Deferred:
    """It stands for a module or a class, except in `isinstance`."""

    def __init__(self, name: str) -> None:
        self._resolve = functools.cache(lambda: pkgutil.resolve_name(name))

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._resolve(), attribute)

    def __call__(self, *args: Any) -> Any:
        return self._resolve()(*args)


__all__ = ["F", "Kind", "MatchContext", "OpView", "Range", "Tensor", "fx", "nn", "torch"]
__all__ += ["capture", "constants", "copies", "internals", "kinds", "queries"]

if TYPE_CHECKING:
    import torch
    import torch.nn.functional as F
    from torch import Tensor, fx, nn

    from pytest_qnn.compat import internals
    from pytest_qnn.faults.context import MatchContext, OpView, Range
    from pytest_qnn.graph import capture, constants, copies, kinds, queries
    from pytest_qnn.graph.kinds import Kind
else:
    torch, fx, nn, F, Tensor = map(_Deferred, ("torch", "torch.fx", "torch.nn", "torch.nn.functional", "torch:Tensor"))
    internals = _Deferred("pytest_qnn.compat.internals")
    Kind = _Deferred("pytest_qnn.graph.kinds:Kind")
    for _name in ("MatchContext", "OpView", "Range"):
        globals()[_name] = _Deferred(f"pytest_qnn.faults.context:{_name}")
    for _name in ("capture", "constants", "copies", "kinds", "queries"):
        globals()[_name] = _Deferred(f"pytest_qnn.graph.{_name}")
