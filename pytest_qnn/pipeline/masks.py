"""Holding a program's masks to 0 and 1, since a work-around has made it wrong for other values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from torch.fx import GraphModule

from pytest_qnn.errors import InputError
from pytest_qnn.graph.capture import Captured
from pytest_qnn.graph.inputs import input_names, is_binary
from pytest_qnn.graph.tensors import Tensors

_MASKS = "qnn_masks"


def masks_of(module: object, captured: Captured | None = None) -> dict[int, str]:
    """The name of each input that a work-around takes for a mask, by its position.

    The work-around may be one of `captured`, or one that `apply_workarounds` has made in `module`.
    """
    masks = dict(module.meta.get(_MASKS, {})) if isinstance(module, GraphModule) else {}
    if captured:
        names = input_names(captured.model, captured.signature)
        masks |= {position: names[position] for position in captured.masks}
    return masks


def graph_with_its_masks(captured: Captured) -> GraphModule:
    """The captured graph, from which `masks_of` gives its masks back."""
    captured.graph.meta[_MASKS] = masks_of(captured.model, captured)
    return captured.graph


def check_masks(masks: Mapping[int, str], calls: Iterable[Tensors]) -> None:
    """Refuse a call in which a mask holds another value than 0 and 1."""
    if not masks:
        return
    for number, call in enumerate(calls):
        for position, tensor in enumerate(call):
            if position in masks and not is_binary(tensor):
                value = tensor[(tensor != 0) & (tensor != 1)][0].item()
                raise InputError(
                    f"input {position} ({masks[position]}) holds {value:g} in call {number}, and the program is right "
                    "only for 0 and 1 there, since a work-around takes that input for a mask. Pass only 0 and 1. If "
                    "the model needs other values, make the program again with such values in its first inputs."
                )
