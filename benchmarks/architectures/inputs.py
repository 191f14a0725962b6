"""Random inputs. Each function draws one call's, from torch's generator."""

import torch
import torch.nn.functional as F


def text() -> dict[str, torch.Tensor]:
    mask = torch.arange(12)[None] < torch.randint(6, 12, ())
    return {"input_ids": torch.randint(3, 200, (1, 12)), "attention_mask": mask.long()}


def text_pair() -> dict[str, torch.Tensor]:
    return text() | decoder_tokens()


def decoder_tokens() -> dict[str, torch.Tensor]:
    return {"decoder_input_ids": torch.randint(3, 200, (1, 6))}


def picture(height: int, width: int, channels: int = 3) -> torch.Tensor:
    """Noise of every scale, as in a photograph, with a variance near 1. White noise pools to a constant."""
    coarse = [F.interpolate(torch.randn(1, channels, n, n), (height, width), mode="bilinear") for n in (1, 2, 4, 8)]
    return (sum(coarse) + torch.randn(1, channels, height, width)) / 2


def clip(frames: int, size: int) -> torch.Tensor:
    """A picture that pans by a pixel in each frame, as (1, frames, 3, size, size)."""
    scene = picture(size, size + frames)
    return torch.stack([scene[..., frame : frame + size] for frame in range(frames)], 1)


def spectrogram(rows: int, columns: int) -> torch.Tensor:
    return picture(rows, columns, channels=1)[0]


def waveform(samples: int = 400) -> torch.Tensor:
    return torch.randn(1, samples)


def picture_and_point(size: int) -> dict[str, torch.Tensor]:
    prompt = {"input_points": torch.rand(1, 1, 1, 2) * size, "input_labels": torch.randint(2, (1, 1, 1))}
    return {"pixel_values": picture(size, size), **prompt}
