"""A causal model from transformers as a module of fixed shapes: the past goes in, and the new keys and values come out.

The past is right-aligned, as a left-padded batch has it, so the model's own code makes its masks and sliding windows.
"""

from __future__ import annotations

import copy
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from pytest_qnn.errors import InputError, summarize
from pytest_qnn.graph.eager import same_outputs
from pytest_qnn.graph.tensors import Tensors

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_SLOTS = -2  # the dim of a key or a value that counts the tokens
_MOSTLY_CONSTANT = 4  # the power of a mean, over that of the variation around it
_BY_HAND = "Write its step as a module that takes and returns its state, and test that with feedback= and steps=."
_USAGE = (
    "Start with zeros in attention_mask and in each past input. For each call, put the tokens in input_ids and their "
    "positions, counted from 0, in any position_ids. Drop the first tokens_per_call entries of attention_mask, and "
    "append as many ones. After the call, append each new key or value to its past input along dim, and keep the last "
    "slots, as many as the next call's input has. Their dims are batch, heads, slots and a head's size. A text can "
    "have up to context tokens. The program is wrong beyond that, so start again with a shorter text."
)


class Decoder:
    """The module to lower, and the way from one of its calls to the next."""

    def __init__(self, model: Any, context: int) -> None:
        if not (isinstance(model, nn.Module) and hasattr(model, "config") and hasattr(model, "get_input_embeddings")):
            raise InputError(
                f"verify_decoder takes a causal model from transformers, not a {type(model).__name__}. {_BY_HAND}"
            )
        self._name = type(model).__name__
        self.context = context
        self.module = _in_float32(model)
        self.vocabulary = len(self.module.get_input_embeddings().weight)
        self._shapes = self._shapes_of_the_cache()
        takes = inspect.signature(model.forward).parameters
        self._plain_names = ["input_ids", *["position_ids"] * ("position_ids" in takes), "attention_mask"]
        layers = range(len(self._shapes) // 2)
        self._cache_names = [f"{part}_{layer}" for layer in layers for part in ("key", "value")]
        tokens = torch.randint(self.vocabulary, (context,), generator=torch.Generator().manual_seed(0))
        wanted = self._call_as_it_comes(tokens).logits
        _swap_layers(self.module, context)
        self.module.forward = types.MethodType(_step, self.module)
        self._refuse_other_logits(tokens, wanted)

    @property
    def cache_inputs(self) -> range:
        return range(len(self._plain_names), len(self._plain_names) + len(self._shapes))

    def keywords(self, call: Tensors) -> dict[str, torch.Tensor]:
        return dict(zip([*self._plain_names, *(f"past_{name}" for name in self._cache_names)], call, strict=True))

    def first_call(self, tokens: torch.Tensor) -> Tensors:
        empty = [torch.zeros(*shape[:_SLOTS], self.context, shape[-1]) for shape in self._shapes]
        return self._call(tokens, torch.zeros(1, self.context, dtype=torch.int32), empty)

    def next_call(self, call: Tensors, outputs: Tensors, text: torch.Tensor, size: int) -> Tensors:
        """The call that feeds the next `size` tokens of the text, after one that has given these outputs."""
        mask, *past = call[self.cache_inputs.start - 1 :]
        start = int(mask.sum())
        cache = [torch.cat(pair, _SLOTS) for pair in zip(past, outputs[1:], strict=True)]
        return self._call(text[start : start + size], mask, cache)

    def in_float(self, text: torch.Tensor, sizes: Sequence[int]) -> Iterator[tuple[Tensors, Tensors]]:
        """Feed the text to the float module, in calls of these sizes. Yield each call with its outputs."""
        call: Tensors = ()
        outputs: Tensors = ()
        for size in sizes:
            call = self.next_call(call, outputs, text, size) if call else self.first_call(text[:size])
            with torch.no_grad():
                outputs = self.module(**self.keywords(call))
            yield call, outputs

    def centre_the_head(self, text: torch.Tensor) -> None:
        """If the head's input is mostly a constant on this text, as GPT-2's is, let a bias stand for that constant.

        Otherwise it multiplies the rounding of the head's weights. The logits in float stay the same on any text.
        """
        head = self.module.get_output_embeddings()
        if type(head) is not nn.Linear or len(text) < 2:
            return
        seen: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, x: seen.append(x[0].flatten(0, -2))):
            next(self.in_float(text, [len(text)]))
        for variance, centre in (torch.var_mean(x, 0) for x in seen[:1]):
            if centre.square().sum() > _MOSTLY_CONSTANT * variance.sum():
                path = next(path for path, layer in self.module.named_modules() if layer is head)
                self.module.set_submodule(path, _CentredLinear(head, centre))

    def describe(self, size: int) -> dict[str, Any]:
        """What an app must know of the method that takes `size` tokens in a call."""
        cache = [{"input": at, "output": number, "dim": _SLOTS} for number, at in enumerate(self.cache_inputs, 1)]
        names = ["logits", *(f"new_{name}" for name in self._cache_names)]
        config = self.module.config
        model = {"model": config.name_or_path or self._name, "eos_token_id": getattr(config, "eos_token_id", None)}
        sizes = {"context": self.context, "tokens_per_call": size}
        return {**model, **sizes, "outputs": names, "cache": cache, "usage": _USAGE}

    def texts(self, given: Any, what: str) -> Iterator[torch.Tensor]:
        """Each sequence of token ids in a tensor, a list or a tokenizer's result, without its padding."""
        mask = None
        if isinstance(given, Mapping) and "input_ids" in given:
            given, mask = given["input_ids"], given.get("attention_mask")
        if isinstance(given, str | bytes) or not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
            raise InputError(f"{what} must be token ids, such as tokenizer(text).input_ids, not {given!r:.40}.")
        items = list(given)
        if not all(isinstance(item, int) or getattr(item, "ndim", None) == 0 for item in items):
            for number, item in enumerate(items):
                row = item if mask is None else {"input_ids": item, "attention_mask": mask[number]}
                yield from self.texts(row, what)
            return
        text = torch.as_tensor(items)
        if items and (text.is_floating_point() or text.min() < 0 or text.max() >= self.vocabulary):
            raise InputError(f"{what} must be integers from 0 to {self.vocabulary - 1}. Use the model's tokenizer.")
        yield (text if mask is None else text[torch.as_tensor(mask).bool()]).long()

    def _call(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Sequence[torch.Tensor]) -> Tensors:
        size = len(tokens)
        plain = {
            "input_ids": tokens[None],
            "position_ids": torch.arange(size)[None] + mask.sum(),
            "attention_mask": torch.cat([mask[:, size:], mask.new_ones(1, size)], 1),
        }
        past = (each[..., size:, :].contiguous() for each in cache)
        return *(plain[name].int() for name in self._plain_names), *past

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"verify_decoder cannot handle {self._name}: {reason}. {_BY_HAND}")

    def _call_as_it_comes(self, tokens: torch.Tensor) -> Any:
        try:
            with torch.no_grad():
                return self.module(input_ids=tokens[None], use_cache=True, return_dict=True)
        except Exception as error:
            raise InputError(
                f"{self._name} fails on {len(tokens)} tokens in plain PyTorch: {summarize(error)}. Pass a causal "
                "language model, and a context that is no longer than it was made for."
            ) from error

    def _shapes_of_the_cache(self) -> list[torch.Size]:
        from transformers import Cache

        if getattr(self.module.config, "is_encoder_decoder", False):
            raise self._refusal("it is an encoder-decoder, whose cache also holds the encoder's keys and values")
        output = self._call_as_it_comes(torch.zeros(2, dtype=torch.long))
        if "logits" not in output:
            raise InputError(f"{self._name} returns no logits. Load the model with AutoModelForCausalLM.")
        cache: Any = next((each for each in output.values() if isinstance(each, Cache)), None)
        if not getattr(cache, "layers", None):
            raise self._refusal("it returns no cache with keys and values for each layer")
        for number, layer in enumerate(cache.layers):
            if type(layer).__name__ not in _PLAIN_LAYERS or layer.keys is None:
                kind = type(layer).__name__
                raise self._refusal(f"layer {number} of its cache is a {kind}, which is not just keys and values")
        return [each.shape for layer in cache.layers for each in (layer.keys, layer.values)]

    def _refuse_other_logits(self, tokens: torch.Tensor, wanted: torch.Tensor) -> None:
        """Compare with the model's own pass over a whole context, with the cache empty, in use and full."""
        sizes = [1, 1, self.context - 3, 1] if self.context > 3 else [1] * self.context
        try:
            logits = [outputs[0] for _, outputs in self.in_float(tokens, sizes)]
        except Exception as error:
            raise self._refusal(f"it fails with a cache of a fixed size ({summarize(error, lines=1)})") from error
        if not same_outputs(logits, wanted.split(sizes, 1)):
            raise self._refusal("with a cache of a fixed size, it gives other logits than it does for the whole text")


def _step(model: Any, **inputs: torch.Tensor) -> Tensors:
    from transformers import DynamicCache

    past = [inputs.pop(name) for name in list(inputs) if name.startswith("past_")]
    new: dict[int, Tensors] = {}

    class Past(DynamicCache):
        def update(self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
            new[layer_idx] = key_states, value_states
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    cache: Any = Past()
    for keys, values in zip(past[::2], past[1::2], strict=True):
        cache.layers.append(layer := cache.layer_class_to_replicate())
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
    forward = type(model).forward
    name = "cache" if "cache" in inspect.signature(forward).parameters else "past_key_values"
    logits = forward(model, **inputs, **{name: cache}, use_cache=True, return_dict=True).logits
    return logits, *(each for number in range(len(cache.layers)) for each in new[number])


def _in_float32(model: nn.Module) -> Any:
    """A copy in eval mode. It shares the weights that are float32 already."""
    memo = {
        id(x): nn.Parameter(x.detach().float(), requires_grad=False)
        for x in model.parameters()
        if x.is_floating_point()
    }
    return copy.deepcopy(model, memo).float().eval()


def _swap_layers(model: nn.Module, context: int) -> None:
    """Swap the layers that would quantize badly for equal ones."""
    for path, layer in list(model.named_modules()):
        if type(layer).__name__.endswith("RotaryEmbedding"):
            model.set_submodule(path, _RotaryTables(layer, context))
        elif type(layer).__name__ == "Conv1D":  # GPT-2's linear layer, whose weight the quantizer takes for an input
            weight = layer.get_parameter("weight")
            linear = nn.Linear(len(weight), len(weight.T), device="meta").eval()
            linear.weight = nn.Parameter(weight.T.contiguous(), requires_grad=False)
            linear.bias = layer.get_parameter("bias")
            model.set_submodule(path, linear)


class _CentredLinear(nn.Module):
    def __init__(self, linear: nn.Linear, centre: torch.Tensor) -> None:
        super().__init__()
        self.eval()
        self.weight = linear.weight
        self.centre = nn.Buffer(centre)
        self.bias = nn.Parameter(linear(centre).detach(), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x - self.centre, self.weight, self.bias)


class _RotaryTables(nn.Module):
    """Looks up a position's cosines and sines. An angle grows with the position, past any range that was calibrated."""

    def __init__(self, rotary: nn.Module, context: int) -> None:
        super().__init__()
        self.eval()
        self._compute = rotary.forward
        self._context = context
        self._names: dict[str, list[str]] = {}  # of the tables, by the other arguments, such as a kind of layer

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Tensors:
        key = repr((args, kwargs))
        if key not in self._names:
            tables = self._compute(x, torch.arange(self._context)[None], *args, **kwargs)
            self._names[key] = [f"table_{len(self._names)}_{number}" for number in range(len(tables))]
            for name, table in zip(self._names[key], tables, strict=True):
                self.register_buffer(name, table[0].contiguous())
        return tuple(nn.functional.embedding(position_ids, getattr(self, name)) for name in self._names[key])
