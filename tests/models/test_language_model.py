"""DistilGPT2 decodes 16 tokens with a KV cache. docs/example-language-model.md explains this file."""

import torch
import transformers

from pytest_qnn import Agreement

NAME = "distilbert/distilgpt2"
PROMPT = "Once upon a time, in a small town by the"
CONTEXT, HEADS, HEAD_SIZE = 32, 12, 64


class Step(torch.nn.Module):
    """One token in, the next one's logits out. The cache has a fixed size, and its oldest entry makes room."""

    def __init__(self, model):
        super().__init__()
        self.body, self.head = model.transformer, model.lm_head

    def forward(self, token, position, mask, keys, values):
        x = self.body.wte(token) + self.body.wpe(position)
        new_keys, new_values = [], []
        for number, block in enumerate(self.body.h):
            q, k, v = (part.view(HEADS, 1, HEAD_SIZE) for part in block.attn.c_attn(block.ln_1(x)).chunk(3, -1))
            new_keys.append(torch.cat([keys[number, :, 1:], k], 1))
            new_values.append(torch.cat([values[number, :, 1:], v], 1))
            scores = q @ new_keys[-1].transpose(1, 2) / HEAD_SIZE**0.5 + mask
            x = x + block.attn.c_proj((scores.softmax(-1) @ new_values[-1]).view(1, -1))
            x = x + block.mlp(block.ln_2(x))
        return self.head(self.body.ln_f(x)), torch.stack(new_keys), torch.stack(new_values)


def inputs_at(position, token, keys, values):
    mask = torch.where(torch.arange(CONTEXT) < CONTEXT - 1 - position, -50.0, 0.0)
    return token, torch.tensor([position]), mask, keys, values


def greedy(inputs, outputs):
    logits, keys, values = outputs
    return inputs_at(int(inputs[1]) + 1, logits.argmax(-1), keys, values)


def test_distilgpt2(export_and_verify):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    step = Step(transformers.AutoModelForCausalLM.from_pretrained(NAME)).eval()
    tokens = tokenizer(PROMPT, return_tensors="pt").input_ids.T
    cache = torch.zeros(2, len(step.body.h), HEADS, CONTEXT, HEAD_SIZE)
    with torch.no_grad():
        for position, token in enumerate(tokens[:-1]):
            _, *cache = step(*inputs_at(position, token, *cache))

    first = inputs_at(len(tokens) - 1, tokens[-1], *cache)
    result = export_and_verify(step, first, precision="16a8w", feedback=greedy, steps=16, check=Agreement(0.85))
    print(PROMPT + tokenizer.decode([int(outputs[0].argmax()) for outputs in result.all_outputs]))
