"""Image classifiers and backbones."""

import timm
import torchvision.models as tv
from timm.models import byobnet, efficientnet, regnet
from torch import nn

from benchmarks.architectures.common import VIT, from_timm, from_transformers, image_model

_WINDOWS = {"image_size": 32, "patch_size": 4, "embed_dim": 16, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
_CNN = "convolutional"
_PLAIN = "vision transformer"
_WINDOWED = "vision transformer with windows"


def mobilenet_v3() -> nn.Module:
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


def _fastvit() -> nn.Module:
    """With its branches merged, as it is shipped."""
    stages = {"layers": (1, 1), "embed_dims": (16, 32), "mlp_ratios": (3, 3), "token_mixers": ("repmixer", "attention")}
    return timm.models.FastVit(**stages, num_classes=10, inference_mode=True)


ARCHITECTURES = {
    "ViT": image_model(_PLAIN, from_transformers("ViTForImageClassification", VIT, num_labels=10)),
    "DINOv2": image_model(_PLAIN, from_transformers("Dinov2Model", VIT)),
    "SigLIP-vision": image_model(_PLAIN, from_transformers("SiglipVisionModel", VIT)),
    "DeiT": image_model(_PLAIN, from_timm("deit_tiny_distilled_patch16_224", img_size=48, embed_dim=48, depth=1), 48),
    "BEiT": image_model(_PLAIN, from_transformers("BeitModel", VIT, use_relative_position_bias=True)),
    "Swin": image_model(_WINDOWED, from_transformers("SwinModel", _WINDOWS)),
    "Swin-torchvision": image_model(
        _WINDOWED, lambda: tv.SwinTransformer([4, 4], 16, [2], [2], [4, 4], num_classes=10)
    ),
    "Swin-v2": image_model(_WINDOWED, from_transformers("Swinv2Model", _WINDOWS)),
    "MLP-Mixer": image_model(
        "vision MLP", lambda: timm.models.MlpMixer(10, img_size=32, patch_size=8, num_blocks=1, embed_dim=32)
    ),
    "ResNet": image_model(_CNN, from_timm("resnet26", layers=(1, 1, 1, 1), channels=(8, 16, 16, 32)), 64),
    "MobileNetV2": image_model(_CNN, lambda: tv.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [6, 24, 2, 2]])),
    "MobileNetV3": image_model(_CNN, mobilenet_v3),
    "EfficientNet": image_model(_CNN, _efficientnet),
    "ConvNeXt": image_model(_CNN, from_timm("convnext_tiny", depths=(1, 1, 1, 1), dims=(16, 16, 32, 32)), 64),
    "DenseNet": image_model(_CNN, lambda: tv.DenseNet(8, (2, 2), 16, num_classes=10)),
    "ShuffleNetV2": image_model(_CNN, lambda: tv.ShuffleNetV2([2, 1, 1], [8, 16, 32, 32, 64], 10), 64),
    "RepVGG": image_model(_CNN, _repvgg),
    "RegNet": image_model(_CNN, _regnet, 64),
    "FastViT": image_model("convolutional with attention", _fastvit),
}
