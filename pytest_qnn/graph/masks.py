"""The inputs that are masks, which a work-around may take to hold only 0 and 1."""

from __future__ import annotations

import re

import torch

from pytest_qnn.graph.inputs import Signature


def input_names(model: object, signature: Signature) -> tuple[str, ...]:
    """Each input tensor's name: that of the model's argument if it has one, and else its place among the inputs."""
    return signature.keywords(model) or tuple(signature.names)


def mask_inputs(model: object, signature: Signature) -> tuple[int, ...]:
    """The positions of the inputs that are boolean, or that are named as masks and hold only 0 and 1 in the example."""
    named = zip(input_names(model, signature), signature.example, strict=True)
    return tuple(
        position
        for position, (name, tensor) in enumerate(named)
        if tensor.dtype == torch.bool or (_is_named_as_a_mask(name) and is_binary(tensor))
    )


def is_binary(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _is_named_as_a_mask(name: str) -> bool:
    """True for `attention_mask` and `padMask`, and false for `masked_ids` and `mask_positions`."""
    return bool(re.search(r"masks?[\W\d_]*$", name, re.IGNORECASE))
