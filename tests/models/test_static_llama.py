"""ExecuTorch's own static Llama, with its recipe for SmolLM2. docs/examples.md explains this file."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PACKAGE = "executorch.examples.qualcomm.oss_scripts.llama"
NAME, LAYERS, CONTEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", 2, 16
RENAMED = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn": "attention"}
RENAMED |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "mlp": "feed_forward"}
RENAMED |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3", **{f"{x}_proj": f"w{x}" for x in "qkvo"}}


def imported(name):
    """The package's __init__ needs torchtune, which the model and the recipe do not."""
    sys.modules.setdefault(PACKAGE, importlib.util.module_from_spec(importlib.util.find_spec(PACKAGE)))
    return importlib.import_module(f"{PACKAGE}.{name}")


def static_llama():
    """As ExecuTorch's llama.py builds it: with the R3 rotation, and convolutions for its linear layers."""
    from executorch.backends.qualcomm.utils.utils import convert_linear_to_conv2d
    from executorch.examples.models.llama.model_args import ModelArgs

    args = ModelArgs(dim=576, hidden_dim=1536, n_layers=LAYERS, n_heads=9, n_kv_heads=3, vocab_size=49152)
    vars(args).update(rope_freq_base=1e5, use_kv_cache=True, max_context_len=CONTEXT, enable_r3=True)
    model = imported("model.static_llama").LlamaModel(args)
    weights = AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=LAYERS, dtype=torch.float32).state_dict()
    for old, new in RENAMED.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    model.load_state_dict(weights)
    for layer in model.layers:
        layer.attention.prepare_attention_conv()
        layer.feed_forward.prepare_feedforward_conv()
    return convert_linear_to_conv2d(model).eval()


def call(text, position, keys, values):
    """The inputs of one step. The cache fills from the left, and the new token has the mask's last place."""
    mask = torch.zeros(1, 1, 1, CONTEXT).index_fill(-1, torch.arange(position, CONTEXT - 1), -255)
    return text[None, position, None], mask, torch.tensor([[position]], dtype=torch.int32), *keys, *values


def first_call(text):
    keys, values = torch.zeros(LAYERS, 1, 3, 64, CONTEXT - 1), torch.zeros(LAYERS, 1, 3, CONTEXT - 1, 64)
    return call(text, 0, keys, values)


def next_call(text, inputs, outputs):
    """Write the new keys and values into the cache, as Qualcomm's runner does."""
    slot = inputs[2][0].long()
    keys = (past.index_copy(3, slot, new) for past, new in zip(inputs[3:], outputs[1 : 1 + LAYERS], strict=False))
    values = (past.index_copy(2, slot, new) for past, new in zip(inputs[-LAYERS:], outputs[-LAYERS:], strict=True))
    return call(text, int(slot) + 1, keys, values)


@torch.no_grad()
def calls(model, text):
    yield (inputs := first_call(text))
    for _ in text[1:]:
        logits, keys, values = model(*inputs)
        yield (inputs := next_call(text, inputs, (logits, *keys, *values)))


@pytest.mark.filterwarnings("ignore")
def test_static_llama(export_and_verify):
    recipe = imported("static_llm_quant_recipe").Smollm2QuantRecipe
    model = static_llama()
    tokens = AutoTokenizer.from_pretrained(NAME)(Path(__file__).with_name("text.txt").read_text()).input_ids
    text, *others = torch.tensor(tokens, dtype=torch.int32).split(CONTEXT)
    result = export_and_verify(
        model,
        first_call(text),
        feedback=lambda inputs, outputs: next_call(text, inputs, outputs),
        steps=CONTEXT,
        calibration=(inputs for each in others for inputs in calls(model, each)),
        precision="16a8w",
        quantizer=lambda quantizer: quantizer.set_recipe(recipe().recipe),
        quantized_io={*(f"inputs[{3 + at}]" for at in range(2 * LAYERS)), *range(1 + 2 * LAYERS)},
    )
    assert all(layer.checked for layer in result.layers)
