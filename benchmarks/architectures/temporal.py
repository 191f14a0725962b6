"""Video classifiers, and forecasters of time series."""

import torch
import torchvision.models as tv
from torch import nn

from benchmarks.architectures import inputs
from benchmarks.architectures.common import (
    VIT,
    Architecture,
    from_transformers,
)

_SERIES = {"num_input_channels": 3, "context_length": 32, "patch_length": 8, "patch_stride": 8, "prediction_length": 8}


def _r2plus1d() -> nn.Module:
    """torchvision fixes the widths of its four stages, so this is its stem and two of its blocks."""
    video = tv.video.resnet
    shortcut = nn.Sequential(nn.Conv3d(64, 16, 1, 2, bias=False), nn.BatchNorm3d(16))
    blocks = [video.BasicBlock(64, 16, video.Conv2Plus1D, 2, shortcut), video.BasicBlock(16, 16, video.Conv2Plus1D)]
    return nn.Sequential(video.R2Plus1dStem(), *blocks, nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(16, 10))


def _series() -> torch.Tensor:
    """Three random walks."""
    return torch.randn(1, 32, 3).cumsum(1)


ARCHITECTURES = {
    "VideoMAE": Architecture(
        "video",
        from_transformers("VideoMAEForVideoClassification", VIT, image_size=16, num_frames=4, num_labels=10),
        lambda: inputs.clip(4, 16),
    ),
    "R2Plus1D": Architecture("video", _r2plus1d, lambda: inputs.clip(4, 16).transpose(1, 2).contiguous()),
    "PatchTST": Architecture(
        "time series",
        from_transformers("PatchTSTForPrediction", _SERIES, d_model=32, ffn_dim=64, num_hidden_layers=1),
        _series,
    ),
    "PatchTSMixer": Architecture(
        "time series",
        from_transformers("PatchTSMixerForPrediction", _SERIES, d_model=16, num_layers=1, mode="mix_channel"),
        _series,
    ),
}
