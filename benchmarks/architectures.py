"""Widely used architectures from transformers, timm and torchvision, shrunk, with seeded weights. None is changed."""

from collections.abc import Callable
from typing import Any, NamedTuple

import timm
import torch
import torchvision.models as tv
import transformers as hf
from timm.models import byobnet, efficientnet, regnet
from torch import nn

CALIBRATION_CALLS = 256

_LAYER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
_TEXT = _LAYER | {"vocab_size": 200, "max_position_embeddings": 40}
_DECODER = _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_VIT = _LAYER | {"image_size": 32, "patch_size": 8}
_T5 = {"vocab_size": 200, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "use_cache": False}
_HALVES = {"layers": 1, "attention_heads": 4, "ffn_dim": 64}
_SEQ2SEQ = {f"{half}_{key}": value for half in ("encoder", "decoder") for key, value in _HALVES.items()}
_SEQ2SEQ |= {"d_model": 32, "vocab_size": 200, "use_cache": False, "decoder_start_token_id": 1, **_TOKENS}
_WAVES = _LAYER | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "vocab_size": 32}
_WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
_WINDOWS = {"image_size": 32, "patch_size": 4, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}


class Architecture(NamedTuple):
    kind: str
    build: Callable[[], nn.Module]
    call: Callable[[], Any]
    held_back: bool = False  # it was first run when the work-arounds were finished


def text() -> dict[str, torch.Tensor]:
    mask = torch.arange(12)[None] < torch.randint(6, 12, ())
    return {"input_ids": torch.randint(3, 200, (1, 12)), "attention_mask": mask.long()}


def text_pair() -> dict[str, torch.Tensor]:
    return text() | {"decoder_input_ids": torch.randint(3, 200, (1, 6))}


def image(size: int = 32) -> Callable[[], torch.Tensor]:
    return lambda: torch.randn(1, 3, size, size)


def waveform() -> torch.Tensor:
    return torch.randn(1, 400)


def spectrogram_and_tokens() -> dict[str, torch.Tensor]:
    return {"input_features": torch.randn(1, 16, 40), "decoder_input_ids": torch.randint(3, 200, (1, 6))}


def _hf(model: str, *configurations: dict[str, Any], **more: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        kind = getattr(hf, model)
        return kind(kind.config_class(**{key: each[key] for each in (*configurations, more) for key in each}))

    return build


def _timm(name: str, **options: Any) -> Callable[[], nn.Module]:
    return lambda: timm.create_model(name, num_classes=10, **options)


def _mobilenet_v3() -> nn.Module:
    blocks = [(16, 3, 16, 16, True, "RE", 2), (16, 3, 48, 24, False, "RE", 2), (24, 5, 72, 24, True, "HS", 1)]
    return tv.MobileNetV3([tv.mobilenetv3.InvertedResidualConfig(*each, 1, 1.0) for each in blocks], 64, 10)


def _efficientnet() -> nn.Module:
    blocks = efficientnet.decode_arch_def([["ds_r1_k3_s1_e1_c16_se0.25"], ["ir_r2_k5_s2_e4_c24_se0.25"]])
    return efficientnet.EfficientNet(blocks, 10, num_features=64, stem_size=16, pad_type="same", act_layer=nn.SiLU)


def _regnet() -> nn.Module:
    return regnet.RegNet(regnet.RegNetCfg(w0=8, wa=12, wm=2, group_size=8, depth=5, se_ratio=0.25), num_classes=10)


def _repvgg() -> nn.Module:
    blocks = tuple(byobnet.ByoBlockCfg(type="rep", d=depth, c=width) for depth, width in ((1, 16), (2, 32)))
    return byobnet.ByobNet(byobnet.ByoModelCfg(blocks=blocks, stem_type="rep", stem_chs=16), num_classes=10)


def _lraspp() -> nn.Module:
    backbone = tv._utils.IntermediateLayerGetter(_mobilenet_v3().features, {"1": "low", "4": "high"})
    return tv.segmentation.LRASPP(backbone, 16, 144, 5, 32)


def _detr() -> nn.Module:
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"])
    halves = {key: value for key, value in _SEQ2SEQ.items() if "coder_" in key and "token" not in key}
    return _hf("DetrForObjectDetection", halves, backbone_config=backbone, d_model=32, num_queries=8, num_labels=5)()


def _text(kind: str, model: str, *configurations: dict[str, Any], held_back: bool = False, **more: Any) -> Architecture:
    call = text_pair if kind == "encoder-decoder" else text
    return Architecture(f"text {kind}", _hf(model, *configurations, **more), call, held_back)


def _vision(kind: str, build: Callable[[], nn.Module], size: int = 32, *, held_back: bool = False) -> Architecture:
    return Architecture(kind, build, image(size), held_back)


_CNN = "convolutional"
_PLAIN = "vision transformer"
_WINDOWED = "vision transformer with windows"
ZOO = {
    "BERT": _text("encoder", "BertModel", _TEXT),
    "RoBERTa": _text("encoder", "RobertaForSequenceClassification", _TEXT),
    "DistilBERT": _text("encoder", "DistilBertModel", vocab_size=200, dim=32, hidden_dim=64, n_layers=1, n_heads=4),
    "ALBERT": _text("encoder", "AlbertModel", _TEXT, embedding_size=16, num_hidden_layers=2),
    "DeBERTa-v2": _text("encoder", "DebertaV2Model", _TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]),
    "CLIP-text": _text("encoder", "CLIPTextModel", _TEXT, _TOKENS),
    "T5-encoder": _text("encoder", "T5EncoderModel", _T5),
    "MPNet": _text("encoder", "MPNetModel", _TEXT, held_back=True),
    "ELECTRA": _text("encoder", "ElectraForTokenClassification", _TEXT, embedding_size=16, held_back=True),
    "GPT-2": _text(
        "decoder", "GPT2LMHeadModel", _TOKENS, vocab_size=200, n_embd=32, n_layer=1, n_head=4, use_cache=False
    ),
    "Llama": _text("decoder", "LlamaForCausalLM", _DECODER),
    "Qwen3": _text("decoder", "Qwen3ForCausalLM", _DECODER),
    "Gemma-2": _text("decoder", "Gemma2ForCausalLM", _DECODER, sliding_window=4),
    "OPT": _text("decoder", "OPTForCausalLM", _TEXT, ffn_dim=64, word_embed_proj_dim=32, use_cache=False),
    "GPT-NeoX": _text("decoder", "GPTNeoXForCausalLM", _TEXT, use_cache=False),
    "Phi-3": _text("decoder", "Phi3ForCausalLM", _DECODER, _TOKENS, held_back=True),
    "BLOOM": _text(
        "decoder", "BloomForCausalLM", vocab_size=200, hidden_size=32, n_layer=1, use_cache=False, held_back=True
    ),
    "T5": _text("encoder-decoder", "T5ForConditionalGeneration", _T5),
    "BART": _text("encoder-decoder", "BartModel", _SEQ2SEQ, max_position_embeddings=40, held_back=True),
    "ViT": _vision(_PLAIN, _hf("ViTForImageClassification", _VIT, num_labels=10)),
    "DINOv2": _vision(_PLAIN, _hf("Dinov2Model", _VIT)),
    "SigLIP-vision": _vision(_PLAIN, _hf("SiglipVisionModel", _VIT)),
    "DeiT": _vision(_PLAIN, _timm("deit_tiny_distilled_patch16_224", img_size=48, embed_dim=48, depth=1), 48),
    "BEiT": _vision(_PLAIN, _hf("BeitModel", _VIT, use_relative_position_bias=True), held_back=True),
    "Swin": _vision(_WINDOWED, _hf("SwinModel", _WINDOWS)),
    "Swin-torchvision": _vision(_WINDOWED, lambda: tv.SwinTransformer([4, 4], 16, [2], [2], [4, 4], num_classes=10)),
    "Swin-v2": _vision(_WINDOWED, _hf("Swinv2Model", _WINDOWS), held_back=True),
    "MLP-Mixer": _vision(
        "vision MLP", lambda: timm.models.MlpMixer(10, img_size=32, patch_size=8, num_blocks=1, embed_dim=32)
    ),
    "ResNet": _vision(_CNN, _timm("resnet26", layers=(1, 1, 1, 1), channels=(8, 16, 16, 32)), 64),
    "MobileNetV2": _vision(_CNN, lambda: tv.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2]])),
    "MobileNetV3": _vision(_CNN, _mobilenet_v3),
    "EfficientNet": _vision(_CNN, _efficientnet),
    "ConvNeXt": _vision(_CNN, _timm("convnext_tiny", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)), 64),
    "DenseNet": _vision(_CNN, lambda: tv.DenseNet(8, (2, 2), 16, num_classes=10)),
    "ShuffleNetV2": _vision(_CNN, lambda: tv.ShuffleNetV2([2, 1, 1], [8, 16, 32, 32, 64], 10), 64),
    "RepVGG": _vision(_CNN, _repvgg),
    "RegNet": _vision(_CNN, _regnet, 64, held_back=True),
    "YOLOS": _vision(
        "detector", _hf("YolosForObjectDetection", _VIT, image_size=[32, 32], num_detection_tokens=4, num_labels=5)
    ),
    "DETR": _vision("detector", _detr),
    "LR-ASPP": _vision("segmenter", _lraspp, 64),
    "SegFormer": _vision(
        "segmenter",
        _hf(
            "SegformerForSemanticSegmentation",
            {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]},
            {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]},
            decoder_hidden_size=32,
            num_labels=5,
        ),
        held_back=True,
    ),
    "wav2vec2": Architecture("speech", _hf("Wav2Vec2ForCTC", _WAVES), waveform),
    "Whisper": Architecture(
        "speech",
        _hf("WhisperModel", _SEQ2SEQ, num_mel_bins=16, max_source_positions=20, max_target_positions=20),
        spectrogram_and_tokens,
    ),
    "WavLM": Architecture("speech", _hf("WavLMModel", _WAVES, num_buckets=16), waveform, held_back=True),
    "AST": Architecture(
        "speech",
        _hf("ASTForAudioClassification", _LAYER, max_length=36, num_mel_bins=26, num_labels=10),
        lambda: torch.randn(1, 36, 26),
    ),
}


def make(name: str) -> tuple[nn.Module, Any, list[Any]]:
    """The module, its inputs, and other calls to calibrate on."""
    torch.manual_seed(0)
    _, build, call, _ = ZOO[name]
    module = build().eval()
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm2d)]
    # As after training, no branch is switched off by a weight of zeros, and a norm knows its input's statistics.
    with torch.no_grad():
        for linear in (each for each in module.modules() if isinstance(each, nn.Linear) and not each.weight.any()):
            linear.reset_parameters()
        for norm in norms:
            norm.train().momentum = None
            norm.weight.uniform_(0.5, 1.5)
        if norms:
            module(torch.cat([call() for _ in range(16)]))
    return module.eval(), call(), [call() for _ in range(CALIBRATION_CALLS)]
