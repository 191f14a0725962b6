"""Turning what a module takes and returns into flat tensors, and refusing what HTP would mangle."""

from __future__ import annotations

import copy
import gc
import inspect
import itertools
import logging
import re
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from pytest_qnn.compat.internals import pytree
from pytest_qnn.errors import InputError, summarize
from pytest_qnn.graph.storage import DiskBackedCalls
from pytest_qnn.graph.tensors import Tensors, dense_copy, describe

_INT32 = torch.iinfo(torch.int32)
_SCALARS = (type(None), bool, int, float, str, torch.SymInt, torch.SymFloat, torch.SymBool)

_FOR_SEVERAL_SIZES = """
To ship several sizes, lower one method for each size into one program, with the qnn_pipeline fixture:
  sizes = {"small": small_inputs, "large": large_inputs}
  prepared = {name: qnn_pipeline.prepare(model, x) for name, x in sizes.items()}
  quantized = {name: qnn_pipeline.quantize(prepared[name], calibration[name]) for name in sizes}
  program = qnn_pipeline.lower(quantized, sizes)
  for name, x in sizes.items():
      qnn_pipeline.verify(program, model, x, method=name)"""


class Signature:
    """The structure of a call. Tensors become the program's inputs; everything else is compiled in."""

    def __init__(
        self, inputs: Any, kwargs: Mapping[str, Any] | None = None, in_floats: Callable[[Tensors], Tensors] = tuple
    ) -> None:
        """`in_floats` dequantizes the tensors of a call, for a program that takes some as integers."""
        self._in_floats = in_floats
        if not isinstance(kwargs, Mapping | None):
            raise InputError(
                f"kwargs must be a dict, not {type(kwargs).__name__}. Pass several inputs in one tuple: (x, y)."
            )
        if isinstance(inputs, Mapping):
            inputs, kwargs = (), {**inputs, **(kwargs or {})}
        self._args = _as_args(inputs)
        self._kwargs = dict(kwargs or {})
        paths, self._structure = pytree.tree_flatten_with_path((self._args, self._kwargs))
        self._leaves = [leaf for _, leaf in paths]
        self._paths = [_name(path) for path, _ in paths]
        self.notes: list[str] = []
        for name, leaf in zip(self._paths, self._leaves, strict=True):
            if isinstance(leaf, torch.Tensor) or not _holds_tensors(leaf):
                continue
            if not callable(leaf):
                raise InputError(
                    f"{name} is a {type(leaf).__name__} that holds tensors, which would be compiled in as constants. "
                    "Pass them in a tuple or a dict, or call torch.export.register_dataclass on its class."
                )
            self.notes.append(f"{name} is a {type(leaf).__name__}, and its tensors were compiled in as constants")
        self._positions = [index for index, leaf in enumerate(self._leaves) if isinstance(leaf, torch.Tensor)]
        self.names = [self._paths[index] for index in self._positions]
        if not self._positions:
            raise InputError("the inputs hold no tensor. Pass a tuple of tensors, such as (torch.randn(1, 8),).")
        self.example = self._checked([self._leaves[position] for position in self._positions], "")

    def private(self) -> Signature:
        """One with its own copies of the objects among the inputs, which a call may change, as it fills a cache."""
        other = copy.copy(self)
        try:
            other._leaves = [x if callable(x) or isinstance(x, torch.Tensor) else _copied(x) for x in self._leaves]
        except Exception as error:
            raise InputError(f"an input cannot be copied ({summarize(error)}). Give it a __deepcopy__.") from error
        return other

    def unflatten(self, tensors: Iterable[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        leaves = list(self._leaves)
        for position, tensor in zip(self._positions, tensors, strict=True):
            leaves[position] = tensor
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return args, kwargs

    def flatten(self, batch: Any, what: str, *, same_shapes: bool) -> Tensors:
        """Another call's tensors. A batch is a tensor, a sequence of arguments, or a mapping of keywords."""
        return self._fitted(self._tensors_of(batch, what), what, same_shapes)

    def _tensors_of(self, batch: Any, what: str) -> Tensors:
        if isinstance(batch, Mapping) and not (len(self._args) == 1 and isinstance(self._args[0], Mapping)):
            if unknown := [name for name in batch if name not in self._kwargs]:
                raise InputError(
                    f"{what} has the key {unknown[0]!r}, which is no keyword of the inputs ({', '.join(self.names)}). "
                    "Drop labels and other extras from it, and give positional inputs as a tuple."
                )
            args = self._args
            kwargs = self._kwargs | dict(batch)
        else:
            args = (batch,) if isinstance(batch, Mapping) else _as_args(batch)
            kwargs = self._kwargs
        by_path = {_name(path): leaf for path, leaf in pytree.tree_flatten_with_path((args, kwargs))[0]}
        # A dict's keys may come in another order than in the inputs.
        leaves = [by_path[path] for path in (self._paths if by_path.keys() == set(self._paths) else by_path)]
        if len(leaves) != len(self._leaves) or any(not isinstance(leaves[i], torch.Tensor) for i in self._positions):
            raise InputError(
                f"{what} holds {len(leaves)} values, and must be laid out like the inputs, which hold "
                f"{len(self._leaves)} (tensors: {', '.join(self.names)}). Drop labels and other extras from it."
            )
        for position, (leaf, original) in enumerate(zip(leaves, self._leaves, strict=True)):
            if position not in self._positions and leaf is not original and not np.array_equal(leaf, original):
                raise InputError(f"{what} has {leaf!r} where {original!r} was compiled in. Pass it as a tensor.")
        return tuple(leaves[position] for position in self._positions)

    def _fitted(self, tensors: Tensors, what: str, same_shapes: bool) -> Tensors:
        tensors = self._checked(tensors, f" of {what}")
        for name, tensor, example in zip(self.names, tensors, self.example, strict=True):
            if tensor.dtype != example.dtype or (same_shapes and tensor.shape != example.shape):
                raise InputError(
                    f"{name} of {what} is {describe(tensor)}, but the program is compiled for {describe(example)}. "
                    "Give every batch that form (for a DataLoader, a batch_size of at least that, and drop_last=True)."
                    + (_FOR_SEVERAL_SIZES if tensor.dtype == example.dtype else "")
                )
        return tensors

    def calls(self, more: Iterable[Any] | None, *, same_shapes: bool) -> Sequence[Tensors]:
        more = () if more is None else more
        if not _is_several(more):
            raise InputError("more_inputs must be an iterable of calls. For a single one, pass [inputs].")
        later = (self.flatten(call, f"more_inputs[{i}]", same_shapes=same_shapes) for i, call in enumerate(more))
        return DiskBackedCalls(itertools.chain([self.example], later))

    def fed_back(self, values: Any, *, same_shapes: bool) -> Tensors:
        """The next call's tensors, from what `feedback` returned: flat, or laid out like the inputs."""
        what = "what feedback returned"
        if isinstance(values, Mapping):
            return self.flatten(values, what, same_shapes=same_shapes)
        tensors = tuple(leaf for leaf in pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor))
        if len(tensors) != len(self.example):
            raise InputError(
                f"{what} holds {len(tensors)} tensors, and the module takes {len(self.example)} "
                f"({', '.join(self.names)}). Return all of the next call's tensors, in that order."
            )
        return self._fitted(tensors, what, same_shapes)

    def calibration(self, batches: Iterable[Any], keywords: Sequence[str], *, same_shapes: bool) -> Iterator[Tensors]:
        """The batches, flattened and checked one at a time."""
        if not _is_several(batches):
            raise InputError("calibration must be an iterable of batches. For a single batch, pass [batch].")
        labelled = isinstance(batches, torch.utils.data.DataLoader)
        for index, batch in enumerate(map(as_tensors, batches)):
            what = f"calibration batch {index}"
            tensors = inputs_among(batch, self.names, keywords, what, extras=labelled) or self._tensors_of(batch, what)
            for piece in in_the_examples_size(tensors, self.example) if same_shapes else [tensors]:
                yield self.finite(self._fitted(piece, what, same_shapes), what)

    def keywords(self, model: object) -> tuple[str, ...]:
        """The name of each input tensor as an argument of `model`. Empty unless each is an argument by itself."""
        try:
            names = list(inspect.signature(getattr(model, "forward", model)).parameters)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            names = []
        given = [*zip(names, self._args, strict=False), *self._kwargs.items()]
        found = tuple(name for name, value in given if isinstance(value, torch.Tensor))
        return found if len(found) == len(self.example) else ()

    def finite(self, tensors: Tensors, what: str) -> Tensors:
        for name, tensor in zip(self.names, tensors, strict=True):
            if tensor.is_floating_point() and not tensor.isfinite().all():
                raise InputError(f"{name} of {what} holds NaN or inf, which has no quantized range. Remove them.")
        return tensors

    def dynamic_dims(self, model: Callable[..., Any], dynamic_shapes: Any) -> tuple[Any, ...] | None:
        """`torch.export`'s `dynamic_shapes`, given for the model's own arguments, as one entry per tensor."""
        if dynamic_shapes is None:
            return None
        try:
            if isinstance(dynamic_shapes, Mapping):
                names = list(inspect.signature(getattr(model, "forward", model)).parameters)[: len(self._args)]
                if unknown := set(dynamic_shapes) - {*names, *self._kwargs}:
                    raise ValueError(f"there is no argument {', '.join(sorted(map(str, unknown)))}")
                dynamic_shapes = [dynamic_shapes.get(name) for name in (*names, *self._kwargs)]
            return tuple(_dims([*self._args, *self._kwargs.values()], dynamic_shapes))
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(
                f"dynamic_shapes does not mirror the inputs ({error}). Give one entry per argument."
            ) from None

    def _checked(self, tensors: Sequence[torch.Tensor], suffix: str) -> Tensors:
        tensors = self._in_floats(tuple(tensors))
        for name, tensor in zip(self.names, tensors, strict=True):
            check_tensor(name + suffix, tensor)
        return tuple(map(dense_copy, tensors))


def inputs_to_lower(module: Any, inputs: Any) -> Any:
    """The inputs of a module that is lowered as it is, checked, and in the tuples that ExecuTorch wants."""
    if isinstance(module, Mapping):
        by_method = inputs if isinstance(inputs, Mapping) else dict.fromkeys(module, inputs)
        return {name: inputs_to_lower(each, by_method.get(name)) for name, each in module.items()}
    if isinstance(module, torch.export.ExportedProgram):
        return inputs
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"cannot lower a {type(module).__name__} as it is. Wrap it in an nn.Module, or prepare() it.")
    signature = Signature(_as_args(inputs))
    return signature.unflatten(signature.example)[0]


def check_tensor(name: str, tensor: torch.Tensor) -> None:
    """Refuse the tensors for which the stack gives garbage or crashes."""
    if tensor.dtype == torch.float64:
        raise InputError(f"{name} is float64, which HTP turns into garbage. Convert it with .float().")
    if tensor.dtype == torch.bfloat16:
        raise InputError(f"{name} is bfloat16, which HTP does not have. Convert it, and the module, with .float().")
    if tensor.is_complex() or tensor.layout != torch.strided or tensor.device.type != "cpu":
        raise InputError(f"{name} is not a real, dense CPU tensor. Use view_as_real(), to_dense() or cpu() on it.")
    if tensor.numel() == 0:
        raise InputError(f"{name} is empty ({describe(tensor)}), which crashes the QNN compiler. Give it elements.")
    if tensor.dtype == torch.int64 and (tensor.min() < _INT32.min or tensor.max() > _INT32.max):
        raise InputError(f"{name} holds int64 values beyond the int32 range, which wrap on HTP. Keep them within it.")


def output_leaves(output: Any) -> list[Any]:
    """The tensors and Python scalars in whatever a module returns, in order."""
    leaves = []
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, (torch.Tensor, *_SCALARS)):
            leaves.append(leaf)
        elif isinstance(leaf, Mapping):
            leaves += output_leaves(list(leaf.values()))
        elif hasattr(leaf, "__dict__") and not callable(leaf):  # a dataclass, or a Hugging Face cache
            leaves += [item for item in output_leaves(list(vars(leaf).values())) if isinstance(item, torch.Tensor)]
        elif not isinstance(leaf, torch.dtype | torch.device | type):
            raise InputError(f"the module returns a {type(leaf).__name__}. Return tensors, in tuples, lists or dicts.")
    return leaves


def _holds_tensors(value: object) -> bool:
    """At any depth, in attributes, slots, containers and closures. Classes and modules are not entered."""
    seen = set()
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            return True
        if id(value) in seen or isinstance(value, type | types.ModuleType | logging.Logger):
            continue
        seen.add(id(value))
        if isinstance(value, types.FunctionType):
            pending += value.__closure__ or ()
        else:
            pending += value.ravel().tolist() if isinstance(value, np.ndarray) else gc.get_referents(value)
    return False


def _copied(value: object) -> object:
    """A bare `object()` is a sentinel, and only its identity counts."""
    return value if type(value) is object or isinstance(value, types.ModuleType) else copy.deepcopy(value)


def _is_several(calls: Any) -> bool:
    """A tensor and a mapping are iterable too, but each is the inputs of a single call."""
    return hasattr(calls, "__iter__") and not isinstance(calls, torch.Tensor | Mapping)


def _as_args(inputs: Any) -> tuple[Any, ...]:
    if isinstance(inputs, torch.Tensor):
        return (inputs,)
    if isinstance(inputs, tuple | list):
        return tuple(inputs)
    raise InputError(f"inputs must be a tuple of arguments, not {type(inputs).__name__}. Write (torch.as_tensor(x),).")


def _name(path: tuple[Any, ...]) -> str:
    return ("inputs" if path[0].idx == 0 else "kwargs") + pytree.keystr(path[1:])


def _dims(value: Any, dims: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield dims
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _dims(item, dims and dims[key])
    elif isinstance(value, tuple | list):
        for item, item_dims in zip(value, dims or [None] * len(value), strict=True):
            yield from _dims(item, item_dims)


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
    given, wanted = larger.pop() if len(larger) == 1 else (0, 1)
    if given < wanted:
        yield batch
        return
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


def input_names(model: object, signature: Signature) -> tuple[str, ...]:
    """Each input tensor's name: that of the model's argument if it has one, and else its place among the inputs."""
    return signature.keywords(model) or tuple(signature.names)


def mask_inputs(model: object, signature: Signature) -> tuple[int, ...]:
    """The positions of the inputs that are boolean, or that are named as masks and hold only 0 and 1 in the example.

    A work-around may take these to hold only 0 and 1 in every call.
    """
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
