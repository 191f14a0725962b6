"""SmolLM2 with prefill and decode in one program. docs/examples.md explains this file."""

import torch
import transformers

from pytest_qnn import Agreement

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, PROMPT, CONTEXT = 2, 8, 32
TEXTS = [
    "The train to the coast leaves at nine, so please be on the platform well before the doors close tonight.",
    "Heavy rain flooded the lower fields, and the farmers moved their sheep to the hill behind the old church.",
    "She compiled the program twice, read the log from top to bottom, and still could not find the bug in it.",
    "Why does the moon look larger near the horizon than it does when it stands high in the winter night sky?",
]


class Decoder(torch.nn.Module):
    """Methods share no state, so the static cache's tensors go in and out. Without them, it starts empty."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, position=None, keys=None, values=None):
        config = self.model.config
        cache = transformers.StaticCache(config=config, max_cache_len=CONTEXT)
        cache.early_initialization(1, config.num_key_value_heads, config.head_dim, torch.float32, "cpu")
        for number, layer in enumerate(cache.layers if keys is not None else ()):
            layer.keys, layer.values = keys[number, None].clone(), values[number, None].clone()
            layer.cumulative_length = position.clone()
        logits = self.model(tokens, cache=cache, logits_to_keep=1).logits
        return logits, *(torch.cat([getattr(layer, part) for layer in cache.layers]) for part in ("keys", "values"))


def greedy(inputs, outputs):
    logits, keys, values = outputs
    position = inputs[1] + 1 if inputs[1:] else torch.tensor([PROMPT])
    return logits.argmax(-1), position, keys, values


@torch.no_grad()
def steps_of(decoder, text):
    """The inputs of each decoding step, as the decoder reads the text to the end of its context."""
    inputs = (text[:, :PROMPT],)
    for position in range(PROMPT, CONTEXT):
        inputs = (text[:, position, None], *greedy(inputs, decoder(*inputs))[1:])
        yield inputs


def test_smollm2(qnn_pipeline):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=LAYERS, dtype=torch.float32)
    decoder = Decoder(model).eval()
    judged, *others = (tokenizer(f"{text} {text}", return_tensors="pt").input_ids for text in TEXTS)

    inputs = {"prefill": (judged[:, :PROMPT],), "decode": next(steps_of(decoder, judged))}
    calibration = {
        "prefill": [text[:, start : start + PROMPT] for text in others for start in (0, 8, 16)],
        "decode": [step for text in others for step in steps_of(decoder, text)],
    }
    quantized = {
        name: qnn_pipeline.quantize(
            qnn_pipeline.prepare(decoder, inputs[name], precision="16a8w", workarounds=True), calibration[name]
        )
        for name in inputs
    }
    program = qnn_pipeline.lower(quantized, inputs)

    prefill = qnn_pipeline.verify(program, decoder, inputs["prefill"], method="prefill")
    first = greedy(inputs["prefill"], prefill.outputs)
    decode = qnn_pipeline.verify(
        program, decoder, first, method="decode", feedback=greedy, steps=16, check=Agreement(0.85)
    )
    assert not program.cpu_ops and all(layer.checked for layer in (*prefill.layers, *decode.layers))
    print(f"{len(program.pte) / 1e6:.0f} MB:", tokenizer.decode([int(each[0].argmax()) for each in decode.all_outputs]))
