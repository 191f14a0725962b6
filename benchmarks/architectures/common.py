"""What the families share: the description of an architecture, small configurations, and builders."""

from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import transformers as hf
from torch import nn

from benchmarks.architectures import inputs

Builder = Callable[[], nn.Module]

LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
TEXT = LAYER | {"vocab_size": 200, "max_position_embeddings": 40}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VIT = LAYER | {"image_size": 32, "patch_size": 8}
_HALF = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
HALVES = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in _HALF.items()}
SEQ2SEQ = HALVES | {"d_model": 32, "vocab_size": 200, "use_cache": False, "decoder_start_token_id": 1, **TOKENS}


class Architecture(NamedTuple):
    kind: str
    build: Builder
    call: Callable[[], Any]  # draws the inputs of one call: a tensor, or keyword arguments


class Method(nn.Module):
    """Calls a model in the way that is shipped, where that is not its `forward` with the default arguments."""

    def __init__(self, model: nn.Module, name: str = "forward", **fixed: Any) -> None:
        super().__init__()
        self.model, self.name, self.fixed = model, name, fixed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.model, self.name)(*args, **kwargs, **self.fixed)


def from_transformers(model: str, *configurations: dict[str, Any], **more: Any) -> Builder:
    def build() -> nn.Module:
        kind = getattr(hf, model)
        return kind(kind.config_class(**{key: each[key] for each in (*configurations, more) for key in each}))

    return build


def from_timm(name: str, **options: Any) -> Builder:
    return lambda: timm.create_model(name, num_classes=10, **options)


def text_model(kind: str, model: str, *configurations: dict[str, Any], **more: Any) -> Architecture:
    call = inputs.text_pair if kind == "encoder-decoder" else inputs.text
    return Architecture(f"text {kind}", from_transformers(model, *configurations, **more), call)


def image_model(kind: str, build: Builder, size: int = 32) -> Architecture:
    return Architecture(kind, build, lambda: inputs.picture(size, size))
