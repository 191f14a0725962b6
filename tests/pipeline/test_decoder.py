"""`verify_decoder`, on shrunk models from transformers."""

import json

import pytest
import torch
from torch import nn

from pytest_qnn import InputError, OutputMismatch, Perplexity, Pipeline
from pytest_qnn.faults.catalogue import CATALOGUE
from pytest_qnn.graph.decoder import Decoder
from tests.helpers import on_sm8750_emulator, pasted

transformers = pytest.importorskip("transformers", reason="could not import transformers: pip install '.[models]'")
pytestmark = pytest.mark.filterwarnings("ignore")

WORDS, CONTEXT = 16, 8
SIZES = {"vocab_size": WORDS, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}


def model_of(kind, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | config, pad_token_id=0, bos_token_id=1, eos_token_id=2)
    return transformers.AutoModelForCausalLM.from_config(config)


def texts():
    """A text, and others in which each word stands at each position."""
    others = (torch.arange(WORDS)[:, None] + 3 * torch.arange(CONTEXT)) % WORDS
    return torch.tensor([3, 1, 4, 1, 5, 9, 2, 6]), others


@on_sm8750_emulator
def test_prefill_and_decode_share_an_integer_cache_that_the_record_describes(toolchain, tmp_path):
    model = model_of("llama", **HEADS).bfloat16()
    text, others = texts()
    pipeline = Pipeline("SM8750", save_programs=tmp_path)
    options = {"precision": "16a8w", "quantized_io": True, "check": Perplexity(0.05), "target_calls": 3}
    result = pipeline.verify_decoder(model, text, context=CONTEXT, prompt=3, calibration=others, **options)

    assert model.training and model.dtype == torch.bfloat16
    assert result.simulated_calls and all(layer.checked for layer in result.layers)
    assert "model.layers.0.self_attn.q_proj" in {layer.module for layer in result.layers}
    (saved,) = tmp_path.glob("*.json")
    prefill = json.loads(saved.read_text())
    (decode,) = prefill["also_verified"]
    assert (prefill["method"], decode["method"]) == ("prefill", "decode")
    assert decode["new_calls"] <= 5 - result.simulated_calls

    # An app that has only the record: it moves integers from the outputs to the inputs, and never converts them.
    past = {each["index"]: each for each in decode["scales"]["inputs"]}
    cache = {at: torch.full((1, 1, CONTEXT, 16), each["zero_point"]).to(torch.uint16) for at, each in past.items()}
    logits = []
    for record, start in [(prefill, 0), *((decode, start) for start in range(3, CONTEXT))]:
        size = record["decoder"]["tokens_per_call"]
        mask = (torch.arange(CONTEXT) >= CONTEXT - start - size)[None].int()
        cache = {at: each[:, :, size:] for at, each in cache.items()}
        inputs = (text[None, start : start + size].int(), torch.arange(start, start + size)[None].int(), mask)
        (outputs,) = pipeline.run(result.program, (*inputs, *cache.values()), method=record["method"]).outputs
        for each in record["decoder"]["cache"]:
            cache[each["input"]] = torch.cat([cache[each["input"]], outputs[each["output"]]], each["dim"])
        scale = record["scales"]["outputs"][0]
        logits.append((outputs[0].float() - scale["zero_point"]) * scale["scale"])
    wanted = model.float().eval()(text[None]).logits
    assert (torch.cat(logits, 1) - wanted).norm() < 0.03 * wanted.norm()
    pipeline.close()


class PowerOfTwo(nn.Module):
    """The backend gets a power of a scalar base wrong."""

    def forward(self, x):
        return 2.0 ** (4 * x) - 1


@pytest.mark.slow
@on_sm8750_emulator
def test_a_fault_in_one_of_six_layers_is_named(qnn_pipeline, monkeypatch):
    monkeypatch.delitem(CATALOGUE, "pow-scalar-base")
    model = model_of("llama", **HEADS, num_hidden_layers=6)
    model.model.layers[3].mlp.act_fn = PowerOfTwo()
    text, others = texts()
    rest = {"precision": "16a8w", "no_diagnosis": True}
    with pytest.raises(OutputMismatch) as caught:
        qnn_pipeline.verify_decoder(model, text, context=CONTEXT, calibration=others, **rest)
    assert (caught.value.blame, caught.value.culprit.module) == ("backend", "model.layers.3.mlp.act_fn")


@pytest.mark.slow
@on_sm8750_emulator
def test_the_advice_finds_the_layer_that_needs_more_than_four_bits(qnn_pipeline):
    model = model_of("llama", **HEADS)
    with torch.no_grad():  # the same function, but with one weight in each block far above the others
        model.model.norm.weight[::16] /= 30
        model.lm_head.weight[:, ::16] *= 30
    text, others = texts()
    options = {"context": CONTEXT, "calibration": others, "precision": "16a4w_block", "block_size": 16}
    with pytest.raises(OutputMismatch, match="blame: quantization") as caught:
        qnn_pipeline.verify_decoder(model, text, **options)
    assert pasted(caught.value) == {"layer_precision": {"lm_head": "16a8w"}}
    assert qnn_pipeline.verify_decoder(model, text, **options, **pasted(caught.value)).precision == "16a4w_block"


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("gpt2", {"n_head": 2}),
        ("mistral", {**HEADS, "sliding_window": 3}),
        ("gemma3_text", {**HEADS, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}),
        ("bloom", {"n_head": 2}),
    ],
)
def test_steps_give_the_models_own_logits(kind, config):
    model = model_of(kind, **config).eval()
    text, _ = texts()
    logits = [outputs[0] for _, outputs in Decoder(model, CONTEXT).in_float(text, [2, 2, 1, 1, 1, 1])]
    torch.testing.assert_close(torch.cat(logits, 1), model(text[None]).logits)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: model_of("mamba"), "MambaForCausalLM: layer 0 of its cache is a .*not just keys and values"),
        (lambda: model_of("llama", **HEADS).model, "AutoModelForCausalLM"),
        (lambda: model_of("gpt2", n_head=2, n_positions=4), "fails on 8 tokens"),
        (lambda: nn.Linear(4, 4), "from transformers, not a Linear"),
        (lambda: transformers.T5Model(transformers.T5Config(**SIZES, d_ff=8)), "encoder-decoder"),
    ],
)
def test_a_model_that_it_cannot_handle_is_refused_with_the_reason(make, reason):
    with pytest.raises(InputError, match=reason):
        Decoder(make(), CONTEXT)


def test_a_constant_before_the_head_does_not_multiply_the_rounding_of_its_weights():
    model = model_of("gpt2", n_head=2).eval()
    model.transformer.ln_f.bias.data[0] = 100
    decoder = Decoder(model, CONTEXT)
    text, others = texts()
    decoder.centre_the_head(others[0])
    decoder.module.lm_head.weight = nn.Parameter(model.lm_head.weight + 1e-3 * torch.randn(WORDS, 32))
    ((_, outputs),) = decoder.in_float(text, [CONTEXT])
    assert (outputs[0] - model(text[None]).logits).abs().max() < 0.05  # it is 0.2 with the constant


def test_tokens_come_in_any_usual_form():
    decoder = Decoder(model_of("gpt2", n_head=2), CONTEXT)
    padded = {"input_ids": torch.tensor([[0, 4, 5]]), "attention_mask": torch.tensor([[0, 1, 1]])}
    for given in ([4, 5], [[4, 5]], torch.tensor([[4, 5]]), torch.tensor([4, 5]).numpy(), padded, iter([padded])):
        assert [each.tolist() for each in decoder.texts(given, "tokens")] == [[4, 5]]
    for given in ("a text", ["a text"], [4, WORDS], [-1], [0.5], 3):
        with pytest.raises(InputError, match="tokens must be"):
            list(decoder.texts(given, "tokens"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 4}, "there are 8 tokens"),
        ({"context": 8, "prompt": 7}, "at least 9"),
        ({"context": 8, "prompt": 4, "calibration": [[1, 2]]}, "no sequence of at least 4"),
        ({"context": 8.0}, "must be integers"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(qnn_pipeline, options, message):
    with pytest.raises(InputError, match=message):
        qnn_pipeline.verify_decoder(model_of("gpt2", n_head=2), texts()[0], **options)


def test_perplexity_is_a_ratio_to_floats_and_keeps_the_floors_of_a_model_that_only_guesses():
    labels = torch.tensor([0, 1, 2])
    sure = nn.functional.one_hot(torch.tensor([0, 1, 2, 3]), 4)[None] * 9.0
    check = Perplexity(0.05).of(labels, sure[0, :3])
    assert check.show(check.measure([(sure,)], [(sure,)])) == "100.0% of float's perplexity"
    assert check.measure([(sure * 0,)], [(sure,)]) == pytest.approx(-4, rel=1e-3)
    assert check.reads(0) and not Perplexity(0.05).of(labels, torch.zeros(3, 4)).reads(0)


def test_perplexity_is_refused_without_a_decoder(export_and_verify):
    with pytest.raises(InputError, match="verify_decoder"):
        export_and_verify(nn.Linear(4, 4), torch.randn(2, 4), check=Perplexity(0.05))
