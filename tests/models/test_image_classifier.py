"""ResNet-18, quantized: is it still good at its task? docs/examples.md explains this file."""

import skimage.data
import torch
import transformers

from pytest_qnn import Agreement

NAME = "microsoft/resnet-18"


def pictures(count, seed):
    """Random crops of four photographs that scikit-image ships. Use your own validation set here."""
    photos = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()]
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    generator = torch.Generator().manual_seed(seed)
    for number in range(count):
        photo = (torch.tensor(photos[number % len(photos)]) / 255 - mean) / std
        side = min(photo.shape[:2]) * 7 // 8
        top, left = (int(torch.randint(size - side, (), generator=generator)) for size in photo.shape[:2])
        crop = photo[top : top + side, left : left + side].permute(2, 0, 1)[None]
        yield torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True).contiguous()


def test_resnet18(export_and_verify):
    model = transformers.AutoModelForImageClassification.from_pretrained(NAME).eval()
    validation = pictures(40, seed=0)
    export_and_verify(
        model,
        next(validation),
        more_inputs=validation,
        calibration=pictures(16, seed=1),
        precision="16a8w",
        layer_precision={"resnet.embedder": "fp16"},
        check=Agreement(0.9),
        target_calls=4,
    )
