"""The architectures that are held back from the work on faults. Do not read on if you do that work.

They are `random.Random(0).sample(names, 15)` of the sorted names of the 35 architectures that were added together.
"""

import timm
import torch
import torch.nn.functional as F
import transformers as hf
from timm.models import byobnet, efficientnet, mobilevit
from torch import nn

from benchmarks.architectures import inputs
from benchmarks.architectures.common import (
    DECODER,
    HALVES,
    LAYER,
    VIT,
    Architecture,
    Method,
    from_transformers,
    image_model,
    text_model,
)


def _sam_2() -> nn.Module:
    stages = {
        "blocks_per_stage": [1, 1, 2],
        "embed_dim_per_stage": [8, 16, 32],
        "num_attention_heads_per_stage": [1, 1, 2],
    }
    windows = {"window_size_per_stage": [4, 4, 2], "global_attention_blocks": [3], "num_query_pool_stages": 2}
    backbone = hf.Sam2HieraDetConfig(hidden_size=8, image_size=[64, 64], mlp_ratio=2.0, **stages, **windows)
    neck = {"backbone_channel_list": [32, 16, 8], "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
    return from_transformers(
        "Sam2Model",
        vision_config={"backbone_config": backbone, "fpn_hidden_size": 32, "fpn_top_down_levels": [1, 2], **neck},
        prompt_encoder_config={"hidden_size": 32, "image_size": 64},
        mask_decoder_config=LAYER | {"mlp_dim": 64, "iou_head_hidden_dim": 32},
    )()


def _midas() -> nn.Module:
    neck = {"backbone_out_indices": [0, 1], "reassemble_factors": [2, 1], "neck_hidden_sizes": [16, 32]}
    return from_transformers("DPTForDepthEstimation", VIT, neck, num_hidden_layers=2, fusion_hidden_size=16)()


def _rt_detr() -> nn.Module:
    backbone = hf.RTDetrResNetConfig(
        embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], layer_type="basic", out_indices=[2]
    )
    encoder = {"encoder_hidden_dim": 32, "encoder_in_channels": [32], "feat_strides": [8], "encode_proj_layers": [0]}
    decoder = {"d_model": 32, "decoder_in_channels": [32], "num_feature_levels": 1, "num_queries": 4, "num_labels": 5}
    model = from_transformers(
        "RTDetrForObjectDetection",
        HALVES,
        encoder,
        decoder,
        backbone_config=backbone,
        freeze_backbone_batch_norms=False,
    )()
    return _Detections(model)


class _Detections(nn.Module):
    """Leaves out the outputs that only training reads."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        found = self.model(pixels)
        return found.logits, found.pred_boxes


def _vitpose() -> nn.Module:
    backbone = hf.VitPoseBackboneConfig(**LAYER, image_size=[32, 24], patch_size=[8, 8], mlp_ratio=2, out_indices=[1])
    return from_transformers("VitPoseForPoseEstimation", backbone_config=backbone, num_labels=5)()


def _pp_ocr() -> nn.Module:
    steps = [(3, 1, False), (3, 1, False), (3, [2, 1], False), (3, [1, 2], False), (5, [2, 1], True)]
    blocks = [[[kernel, 16, 16, stride, excited]] for kernel, stride, excited in steps]
    backbone = hf.PPLCNetV3Config(block_configs=blocks, conv_symmetric_num=1, out_indices=[5])
    head = {"hidden_size": 32, "depth": 1, "num_attention_heads": 4, "head_out_channels": 40}
    return from_transformers("PPOCRV5MobileRecForTextRecognition", head, backbone_config=backbone)()


def _mobilenet_v4() -> nn.Module:
    stages = [["er_r1_k3_s2_e2_c16"], ["uir_r1_a3_k5_s2_e3_c32", "mqa_r1_k3_h4_s1_v2_d8_c32", "uir_r1_a3_k0_s1_e2_c32"]]
    options = {
        "stem_size": 16,
        "num_features": 64,
        "head_bias": False,
        "head_norm": True,
        "layer_scale_init_value": 1e-5,
    }
    return timm.models.MobileNetV3(efficientnet.decode_arch_def(stages), num_classes=10, **options)


def _mobilevit() -> nn.Module:
    blocks = mobilevit._mobilevit_block(1, 16, 2, transformer_dim=32, transformer_depth=1, patch_size=2, br=2.0)
    stages = (mobilevit._inverted_residual_block(1, 16, 1, br=2.0), blocks)
    stem = {"stem_chs": 16, "stem_type": "3x3", "stem_pool": ""}
    return byobnet.ByobNet(byobnet.ByoModelCfg(stages, downsample="", act_layer="silu", num_features=64, **stem), 10)


class _RealEsrgan(nn.Module):
    """The compact network of Real-ESRGAN's general model, written from its description."""

    def __init__(self) -> None:
        super().__init__()
        body = [layer for before in (3, 16, 16) for layer in (nn.Conv2d(before, 16, 3, padding=1), nn.PReLU(16))]
        self.detail = nn.Sequential(*body, nn.Conv2d(16, 48, 3, padding=1), nn.PixelShuffle(4))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.detail(x) + F.interpolate(x, scale_factor=4)


def _vae_decoder() -> nn.Module:
    """Janus has the decoder of latent diffusion's autoencoder."""
    from transformers.models.janus.modeling_janus import JanusVQVAEDecoder

    return JanusVQVAEDecoder(
        hf.JanusVQVAEConfig(latent_channels=4, base_channels=32, channel_multiplier=[2, 1], num_res_blocks=0)
    )


def _dit() -> nn.Module:
    """The diffusion transformer that makes Qwen2.5-Omni's spectrograms."""
    from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import Qwen2_5OmniToken2WavDiTModel as Model

    sizes = {
        "head_dim": 8,
        "emb_dim": 16,
        "num_embeds": 64,
        "mel_dim": 16,
        "block_size": 4,
        "look_backward_layers": [0],
    }
    speaker = {"enc_emb_dim": 8, "enc_dim": 8, "enc_channels": [16] * 3, "enc_kernel_sizes": [5, 3, 1]}
    speaker |= {"enc_dilations": [1, 2, 1], "enc_attention_channels": 8, "enc_se_channels": 8}
    return Method(Model(Model.config_class(**LAYER, **sizes, **speaker)), apply_cfg=False)


def _dit_step() -> dict[str, torch.Tensor]:
    voice = {"condition_vector": inputs.spectrogram(12, 16), "speaker_embedding": torch.randn(1, 1, 8).repeat(1, 12, 1)}
    step = {"quantized_code": torch.randint(64, (1, 6)), "time_step": torch.rand(1)}
    return {"hidden_states": torch.randn(1, 12, 16), **voice, **step}


def _small_picture() -> torch.Tensor:
    return inputs.picture(8, 8).sigmoid()


ARCHITECTURES = {
    "Gemma-3": text_model(
        "decoder",
        "Gemma3ForCausalLM",
        DECODER,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=4,
        query_pre_attn_scalar=8,
    ),
    "Mamba": Architecture(
        "text decoder, state-space",
        from_transformers(
            "MambaForCausalLM", vocab_size=200, hidden_size=32, state_size=8, num_hidden_layers=1, use_cache=False
        ),
        inputs.text,
    ),
    "RecurrentGemma": text_model(
        "decoder, hybrid",
        "RecurrentGemmaForCausalLM",
        DECODER,
        num_hidden_layers=2,
        block_types=["recurrent", "attention"],
        attention_window_size=8,
    ),
    "MobileNetV4": image_model("convolutional with attention", _mobilenet_v4),
    "MobileViT": image_model("convolutional with attention", _mobilevit),
    "RT-DETR": image_model("detector", _rt_detr),
    "ViTPose": Architecture("pose", _vitpose, lambda: inputs.picture(32, 24)),
    "PP-OCRv5": Architecture("text recognizer", _pp_ocr, lambda: inputs.picture(24, 48)),
    "SAM-2": Architecture("promptable segmenter", _sam_2, lambda: inputs.picture_and_point(64)),
    "MiDaS": image_model("depth", _midas),
    "Swin2SR": Architecture(
        "super-resolution",
        from_transformers(
            "Swin2SRForImageSuperResolution",
            image_size=8,
            embed_dim=16,
            depths=[2],
            num_heads=[2],
            window_size=4,
            upsampler="pixelshuffledirect",
        ),
        _small_picture,
    ),
    "Real-ESRGAN": Architecture("super-resolution", _RealEsrgan, _small_picture),
    "HiFi-GAN": Architecture(
        "vocoder",
        from_transformers(
            "SpeechT5HifiGan",
            {
                "model_in_dim": 16,
                "upsample_initial_channel": 32,
                "upsample_rates": [4, 4],
                "upsample_kernel_sizes": [8, 8],
            },
            resblock_kernel_sizes=[3, 7],
            resblock_dilation_sizes=[[1, 3], [1, 3]],
        ),
        lambda: inputs.spectrogram(8, 16),
    ),
    "DiT": Architecture("diffusion", _dit, _dit_step),
    "VAE-decoder": Architecture("diffusion", _vae_decoder, lambda: torch.randn(1, 4, 4, 4)),
}
