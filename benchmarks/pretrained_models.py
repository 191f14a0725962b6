"""Ten pretrained models, each whole, with real inputs and a check of its task.

The pictures are crops of photographs that scikit-image ships. The speech is spoken by `espeak-ng`, which must be on the
PATH.
"""

import io
import subprocess
import wave
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.signal
import timm
import torch
import torch.nn.functional as F
import transformers
from transformers.modeling_outputs import BaseModelOutput

from pytest_qnn import Agreement, Metric
from tests.models.test_image_classifier import pictures
from tests.models.zoo import REVIEWS, SENTENCES

JUDGED = 8
CALIBRATING = 16
_RATE = 16_000
_NAMES = ["Anna", "London", "Siemens", "Peter Olsen", "the Red Cross", "Brazil", "Marie Curie"]
_TEXTS = [*SENTENCES, *REVIEWS]


class Pretrained(NamedTuple):
    module: torch.nn.Module
    calls: list[Any]  # the first `JUDGED` are judged, and the others calibrate
    precision: str
    check: Agreement | Metric
    inputs: str  # in words
    advised: bool = True  # False: no search follows a failure, since each of its trials would take many minutes


def _pictures(side: int = 224) -> list[torch.Tensor]:
    crops = [*pictures(JUDGED, seed=0), *pictures(CALIBRATING, seed=1)]
    return [F.interpolate(crop, side, mode="bilinear") for crop in crops]


def _paragraphs(name: str, tokens: int) -> list[dict[str, torch.Tensor]]:
    """Texts of different lengths, padded or cut to this many tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    options = {"max_length": tokens, "truncation": True, "padding": "max_length", "return_token_type_ids": False}
    calls = []
    for number in range(JUDGED + CALIBRATING):
        parts = range(number, number + 1 + (number * 5 + 3) % (tokens // 16))
        text = " ".join(f"{_NAMES[at % len(_NAMES)]} wrote: {_TEXTS[(7 * at + number) % len(_TEXTS)]}" for at in parts)
        calls.append(dict(tokenizer(text, return_tensors="pt", **options)))
    return calls


def _speech(number: int, seconds: int) -> torch.Tensor:
    text = " ".join(SENTENCES[(number + at) % len(SENTENCES)] for at in range(6))
    voice = ["-s", str(140 + 2 * number), "-p", str(30 + 7 * number % 40)]
    spoken = subprocess.run(["espeak-ng", "--stdout", *voice, text], capture_output=True, check=True).stdout
    with wave.open(io.BytesIO(spoken)) as file:
        samples = np.frombuffer(file.readframes(seconds * file.getframerate()), np.int16)
        return torch.tensor(scipy.signal.resample_poly(samples / 2**15, _RATE, file.getframerate())).float()


def _lowest_cosine(embed: Callable[[tuple[torch.Tensor, ...]], torch.Tensor]) -> Metric:
    def cosine(outputs: list[Any], floats: list[Any]) -> float:
        pairs = zip(map(embed, outputs), map(embed, floats), strict=True)
        return min(float(F.cosine_similarity(*pair, dim=-1).min()) for pair in pairs)

    return Metric(cosine, at_least=0.99)


def _same_tokens(model: Any, prompt: list[int]) -> Metric:
    """The share of 16 steps at which the float decoder picks the same token from the target's encoding."""

    def logits(encoding: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return model(encoder_outputs=BaseModelOutput(encoding), decoder_input_ids=tokens).logits

    paths: dict[int, torch.Tensor] = {}

    def same_tokens(outputs: list[Any], floats: list[Any]) -> float:
        hits = []
        with torch.no_grad():
            for call, (got, want) in enumerate(zip(outputs, floats, strict=True)):
                tokens = paths.get(call, torch.tensor([prompt]))
                while tokens.shape[1] < len(prompt) + 16:
                    paths[call] = tokens = torch.cat([tokens, logits(want[0], tokens)[:, -1:].argmax(-1)], 1)
                hits.append((logits(got[0], tokens[:, :-1]).argmax(-1) == tokens[:, 1:])[:, len(prompt) - 1 :])
        return float(torch.cat(hits).float().mean())

    return Metric(same_tokens, at_least=0.9)


def resnet_50() -> Pretrained:
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return Pretrained(model, _pictures(), "8a8w", Agreement(0.85), "224 x 224")


def mobilenet_v3() -> Pretrained:
    model = timm.create_model("mobilenetv3_large_100.ra_in1k", pretrained=True)
    return Pretrained(model, _pictures(), "16a8w", Agreement(0.85), "224 x 224")


def dinov2_small() -> Pretrained:
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    return Pretrained(model, _pictures(), "16a8w", _lowest_cosine(lambda outputs: outputs[1]), "224 x 224")


def vit_base() -> Pretrained:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return Pretrained(model, _pictures(), "16a8w", Agreement(0.85), "224 x 224")


def detr() -> Pretrained:
    model = transformers.AutoModelForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Pretrained(model, _pictures(320), "fp16", Agreement(0.95), "320 x 320")


def minilm() -> Pretrained:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    check = _lowest_cosine(lambda outputs: outputs[0].mean(1))
    return Pretrained(
        transformers.AutoModel.from_pretrained(name), _paragraphs(name, 128), "16a8w", check, "128 tokens"
    )


def bert_base() -> Pretrained:
    name = "dslim/bert-base-NER"
    model = transformers.AutoModelForTokenClassification.from_pretrained(name)
    return Pretrained(model, _paragraphs(name, 128), "16a8w", Agreement(0.98), "128 tokens")


def t5_small_encoder() -> Pretrained:
    name = "google-t5/t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    return Pretrained(model.encoder, _paragraphs(name, 64), "16a8w", _same_tokens(model, [0]), "64 tokens")


def whisper_tiny_encoder() -> Pretrained:
    name = "openai/whisper-tiny"
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name).eval()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
    sounds = [_speech(number, 30).numpy() for number in range(JUDGED + CALIBRATING)]
    calls = [extractor(sound, sampling_rate=_RATE, return_tensors="pt").input_features for sound in sounds]
    words = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = transformers.AutoTokenizer.from_pretrained(name).convert_tokens_to_ids(words)
    return Pretrained(model.model.encoder, calls, "16a8w", _same_tokens(model, prompt), "30 s", advised=False)


def wav2vec2_base() -> Pretrained:
    model = transformers.AutoModelForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    sounds = [_speech(number, 2)[None] for number in range(JUDGED + CALIBRATING)]
    calls = [F.layer_norm(sound, sound.shape) for sound in sounds]
    return Pretrained(model, calls, "fp16", Agreement(0.95), "2 s", advised=False)


MODELS = {
    "ResNet-50": resnet_50,
    "MobileNetV3-Large": mobilenet_v3,
    "DINOv2-small": dinov2_small,
    "ViT-base": vit_base,
    "DETR": detr,
    "all-MiniLM-L6-v2": minilm,
    "BERT-base": bert_base,
    "T5-small-encoder": t5_small_encoder,
    "whisper-tiny-encoder": whisper_tiny_encoder,
    "wav2vec2-base": wav2vec2_base,
}
