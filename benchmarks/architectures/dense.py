"""Models that predict for each place in an image: detectors, segmenters, depth and super-resolution."""

import torchvision.models as tv
import transformers as hf
from torch import nn

from benchmarks.architectures import inputs, yolo
from benchmarks.architectures.classifiers import mobilenet_v3
from benchmarks.architectures.common import HALVES, LAYER, VIT, Architecture, from_transformers, image_model


def _lraspp() -> nn.Module:
    backbone = tv._utils.IntermediateLayerGetter(mobilenet_v3().features, {"1": "low", "4": "high"})
    return tv.segmentation.LRASPP(backbone, 16, 144, 5, 32)


def _detr() -> nn.Module:
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"])
    return from_transformers(
        "DetrForObjectDetection", HALVES, backbone_config=backbone, d_model=32, num_queries=8, num_labels=5
    )()


def _sam() -> nn.Module:
    vision = VIT | {"num_hidden_layers": 2, "global_attn_indexes": [1], "window_size": 2, "mlp_dim": 64}
    return from_transformers(
        "SamModel",
        vision_config=vision | {"output_channels": 32, "num_pos_feats": 16},
        prompt_encoder_config={"hidden_size": 32, "image_size": 32, "patch_size": 8},
        mask_decoder_config=LAYER | {"mlp_dim": 64, "iou_head_hidden_dim": 32},
    )()


def _depth_anything() -> nn.Module:
    backbone = hf.Dinov2Config(**VIT | {"num_hidden_layers": 2}, out_indices=[1, 2], reshape_hidden_states=False)
    neck = {"reassemble_hidden_size": 32, "reassemble_factors": [2, 1], "neck_hidden_sizes": [16, 32]}
    head = {"fusion_hidden_size": 16, "head_hidden_size": 16, "patch_size": 8}
    return from_transformers("DepthAnythingForDepthEstimation", neck, head, backbone_config=backbone)()


def _quicksrnet() -> nn.Module:
    """Written from its paper: plain convolutions whose results are clipped to [0, 1], and a pixel shuffle."""
    pairs = [(nn.Conv2d(a, b, 3, padding=1), nn.Hardtanh(0, 1)) for a, b in ((3, 16), (16, 16), (16, 16), (16, 12))]
    return nn.Sequential(*(layer for pair in pairs for layer in pair), nn.PixelShuffle(2))


ARCHITECTURES = {
    "YOLOS": image_model(
        "detector",
        from_transformers("YolosForObjectDetection", VIT, image_size=[32, 32], num_detection_tokens=4, num_labels=5),
    ),
    "DETR": image_model("detector", _detr),
    "YOLOv5": image_model("detector", yolo.YoloV5),
    "YOLOv8": image_model("detector", yolo.YoloV8),
    "LR-ASPP": image_model("segmenter", _lraspp, 64),
    "SegFormer": image_model(
        "segmenter",
        from_transformers(
            "SegformerForSemanticSegmentation",
            {"num_encoder_blocks": 2, "depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32]},
            {"patch_sizes": [7, 3], "strides": [4, 2], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]},
            decoder_hidden_size=32,
            num_labels=5,
        ),
    ),
    "SAM": Architecture("promptable segmenter", _sam, lambda: inputs.picture_and_point(32)),
    "Depth-Anything": image_model("depth", _depth_anything),
    "QuickSRNet": Architecture("super-resolution", _quicksrnet, lambda: inputs.picture(16, 16).sigmoid()),
}
