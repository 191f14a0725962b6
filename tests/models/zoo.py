"""Pretrained models by name, each with a function that makes its n-th input. No data set is needed."""

import math

import pytest
import torch
import torch.nn.functional as F

transformers = pytest.importorskip("transformers", reason="could not import transformers: pip install '.[models]'")

TOKENS = 16
SENTENCES = [
    "The train to the coast leaves at nine, so please be on the platform well before the doors close tonight.",
    "Heavy rain flooded the lower fields, and the farmers moved their sheep to the hill behind the old church.",
    "She compiled the program twice, read the log from top to bottom, and still could not find the bug in it.",
    "Prices rose by three percent in March, which was more than the central bank had expected a year ago today.",
    "Add the flour slowly, stir until the mixture is smooth, and bake it for forty minutes in a very hot oven.",
    "Why does the moon look larger near the horizon than it does when it stands high in the winter night sky?",
    "The home team scored in the last minute, and the crowd sang all the way back to the centre of the town.",
    "A small orchestra played in the square while the children ran between the market stalls and the fountain.",
    "Doctors advise patients to rest, drink plenty of water and call again if the fever lasts over two days.",
]
REVIEWS = [
    "A warm, funny and beautifully acted film.",
    "The plot is thin and the jokes fall flat.",
    "I would happily watch it again.",
    "Two hours of my life that I want back.",
    "The music alone is worth the ticket.",
    "Dull, loud and far too long.",
    "It starts slowly, but the ending is wonderful.",
    "Not as bad as I had feared.",
    "The actors look as bored as the audience.",
    "A small masterpiece.",
    "It is neither clever nor moving.",
]


def picture(number):
    """Coloured shapes with sharp edges over noise of every scale, normalized as for ImageNet."""
    with torch.random.fork_rng():
        torch.manual_seed(number)
        layers = [F.interpolate(torch.randn(1, 3, n, n), 224, mode="bicubic") / n**0.5 for n in (2, 7, 28, 112)]
        image = sum(layers) * 0.25 + 0.45
        rows, columns = torch.meshgrid(*[torch.arange(224)] * 2, indexing="ij")
        for y, x, radius in torch.randint(20, 200, (6, 3)):
            image = torch.where((rows - y) ** 2 + (columns - x) ** 2 < (radius / 4) ** 2, torch.rand(3, 1, 1), image)
    return {"pixel_values": (image.clamp(0, 1) - 0.45) / 0.226}


def _tokens(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return lambda number: tokenizer(SENTENCES[number], max_length=TOKENS, truncation=True, return_tensors="pt")


def resnet50():
    return transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").eval(), picture


def distilbert():
    """Its n-th input is a padded sentence. The mask adds -50, which 16 bits hold beside the attention scores."""
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def inputs(number):
        text = [*REVIEWS, *SENTENCES][number]
        tokens = tokenizer(text, max_length=TOKENS, truncation=True, padding="max_length", return_tensors="pt")
        return {"input_ids": tokens.input_ids, "attention_mask": (tokens.attention_mask[:, None, None] - 1) * 50.0}

    return transformers.AutoModelForSequenceClassification.from_pretrained(name).eval(), inputs


def dinov2():
    return transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval(), picture


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = _tokens(name)
    return transformers.AutoModel.from_pretrained(name).eval(), lambda number: {"input_ids": tokens(number).input_ids}


def gpt2_block():
    """The second block, on what the first one gives, with a causal mask."""
    name = "openai-community/gpt2"
    model, tokens = transformers.AutoModel.from_pretrained(name, attn_implementation="eager").eval(), _tokens(name)
    mask = torch.full((1, 1, TOKENS, TOKENS), -100.0).triu(1)

    def inputs(number):
        hidden = model(tokens(number).input_ids, output_hidden_states=True).hidden_states[1]
        return {"hidden_states": hidden.detach(), "attention_mask": mask}

    return model.h[1], inputs


def whisper_encoder():
    name = "openai/whisper-tiny"
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)

    def inputs(number):
        """Five seconds of a voice-like buzz whose pitch and loudness wander."""
        time = torch.arange(80_000) / 16_000
        phase = 2 * math.pi * (110 + 15 * number) * time + 8 * torch.sin(time * (3 + number))
        sound = sum(torch.sin(k * phase) / k for k in range(1, 20)) * torch.sin(time * (5 + number)).relu() / 8
        return dict(extractor(sound.numpy(), sampling_rate=16_000, return_tensors="pt"))

    return transformers.AutoModel.from_pretrained(name).encoder.eval(), inputs
