"""Speech models, and the decoders of audio codecs."""

import torch
from torch import nn

from benchmarks.architectures import inputs
from benchmarks.architectures.common import (
    LAYER,
    SEQ2SEQ,
    Architecture,
    Method,
    from_transformers,
)

_WAVES = LAYER | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "vocab_size": 32}
_WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
_SEANET = {"hidden_size": 32, "num_filters": 8, "upsampling_ratios": [4, 2], "codebook_size": 64}


def _codes() -> torch.Tensor:
    return torch.randint(64, (1, 2, 6))


class _EncodecDecoder(Method):
    def forward(self, codes: torch.Tensor) -> torch.Tensor:
        return super().forward(codes[None]).audio_values  # the first dimension counts chunks


def _no_padding(_: torch.Tensor) -> int:
    return 0


def _encodec() -> nn.Module:
    """torch.export refuses paddings that are worked out in tensors, so here they are the same amounts as integers."""
    model = from_transformers("EncodecModel", _SEANET, sampling_rate=800, target_bandwidths=[2.0], num_lstm_layers=1)()
    for layer in model.decoder.modules():
        if type(layer).__name__ == "EncodecConv1d":
            layer.padding_total = int(layer._buffers.pop("padding_total"))
            layer._get_extra_padding_for_conv1d = _no_padding  # a stride of 1 needs none
    return _EncodecDecoder(model, "decode", audio_scales=[None])


def _mimi() -> nn.Module:
    codebooks = {"num_quantizers": 2, "codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    model = from_transformers("MimiModel", LAYER, _SEANET, codebooks, num_key_value_heads=4, upsample_groups=32)()
    return Method(model, "decode")


def _dac() -> nn.Module:
    sizes = {"encoder_hidden_size": 8, "decoder_hidden_size": 32, "downsampling_ratios": [4]}
    return Method(from_transformers("DacModel", sizes, n_codebooks=2, codebook_size=64)(), "decode")


ARCHITECTURES = {
    "wav2vec2": Architecture("speech", from_transformers("Wav2Vec2ForCTC", _WAVES), inputs.waveform),
    "Whisper": Architecture(
        "speech",
        from_transformers("WhisperModel", SEQ2SEQ, num_mel_bins=16, max_source_positions=20, max_target_positions=20),
        lambda: {"input_features": inputs.spectrogram(16, 40), **inputs.decoder_tokens()},
    ),
    "WavLM": Architecture("speech", from_transformers("WavLMModel", _WAVES, num_buckets=16), inputs.waveform),
    "AST": Architecture(
        "speech",
        from_transformers("ASTForAudioClassification", LAYER, max_length=36, num_mel_bins=26, num_labels=10),
        lambda: inputs.spectrogram(36, 26),
    ),
    "Moonshine": Architecture(
        "speech",
        from_transformers(
            "MoonshineForConditionalGeneration",
            {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 200, "use_cache": False},
            {"encoder_num_hidden_layers": 1, "encoder_num_attention_heads": 4},
            {"decoder_num_hidden_layers": 1, "decoder_num_attention_heads": 4},
        ),
        lambda: {"input_values": inputs.waveform(4000), **inputs.decoder_tokens()},
    ),
    "EnCodec": Architecture("audio codec", _encodec, _codes),
    "Mimi": Architecture("audio codec", _mimi, _codes),
    "DAC": Architecture("audio codec", _dac, lambda: {"audio_codes": _codes()}),
}
