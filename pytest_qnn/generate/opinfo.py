"""PyTorch's own OpInfo samples, read from the installed torch, for the ops that the backend takes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from pytest_qnn.cases.values import Call
from pytest_qnn.compat.internals import op_infos, pytree
from pytest_qnn.compat.quiet import quiet
from pytest_qnn.toolchain.inventory import decomposed_ops, registered_ops

# torch.export takes these apart into ops of the backend, or calls them by another name.
_COMPOSITE = """adaptive_avg_pool1d avg_pool1d batch_norm chunk clamp_max clamp_min conv1d conv2d conv3d
conv_transpose1d conv_transpose2d conv_transpose3d expand_as flatten grid_sample group_norm index_copy interpolate
layer_norm leaky_relu masked_fill max_pool1d max_pool2d max_pool3d movedim narrow normalize relu6 reshape roll rsub
scaled_dot_product_attention split square t tile transpose unflatten"""
# In a model, all their tensors but the first are weights.
_LAYERS = re.compile(r"conv|linear$|(batch|group|instance|layer|rms)_norm|prelu|embedding$")
# They have no reference.
_RANDOM = ("empty", "empty_strided", "rand", "rand_like", "randn", "randn_like")


@functools.cache
def samples() -> dict[str, Call]:
    """Return the samples that have tensors with elements and a finite result, by op name and sample number."""
    names = {op.split(".")[1].removesuffix("_copy").strip("_") for op in registered_ops() + decomposed_ops()}
    names = (names | set(_COMPOSITE.split())) - set(_RANDOM)
    found = dict[str, Call]()
    with quiet(), torch.no_grad():
        for info in op_infos():
            if info.name.rpartition(".")[2] in names and not info.name.startswith("masked."):
                given = info.sample_inputs("cpu", torch.float32) if info.supports_dtype(torch.float32, "cpu") else []
                calls = {f"{info.full_name}:{number}": _call(info, sample) for number, sample in enumerate(given)}
                found |= {name: call for name, call in calls.items() if call}
    return found


def in_turns(names: Iterable[str], seed: int) -> list[str]:
    """One sample of each op, then another of each, so that a short search meets every op."""
    by_op = defaultdict(list)
    draw = random.Random(seed)
    for name in names:
        by_op[name.rpartition(":")[0]].append(name)
    shuffled = [draw.sample(some, len(some)) for some in by_op.values()]
    return [name for turn in itertools.zip_longest(*shuffled) for name in turn if name]


def _call(info: Any, sample: Any) -> Call | None:
    given = (sample.input, *sample.args), sample.kwargs
    with contextlib.suppress(Exception):
        # Rounding an input must not be what changes a result.
        args, kwargs = pytree.tree_map_only(torch.Tensor, _representable, given)
        copies, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        inputs, outputs = (_tensors(each) for each in ((args, kwargs), info.op(*copies, **keywords)))
        if inputs and outputs and all(x.numel() and x.isfinite().all() for x in inputs + outputs):
            if _LAYERS.search(info.name):
                weights, keywords = pytree.tree_map_only(torch.Tensor, torch.clone, (args[1:], kwargs))
                return Call(lambda x: info.op(x, *weights, **keywords), args[:1], {})
            return Call(lambda *args, **kwargs: info.op(*args, **kwargs), args, kwargs)
    return None


def _representable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().half().float() if tensor.dtype == torch.float32 else tensor.detach()


def _tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
