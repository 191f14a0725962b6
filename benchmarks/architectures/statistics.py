"""Compare the zoo's weights with those of three pretrained models: `python -m benchmarks.architectures.statistics`."""

import copy
import math
from collections import defaultdict
from statistics import median
from typing import Any, NamedTuple

import skimage.data
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils._pytree import tree_leaves

from benchmarks.architectures import ZOO, build, weights
from tests.models.zoo import SENTENCES


class Health(NamedTuple):
    """Each figure is that of a model's worst output."""

    varying: float  # the share of the output's power that changes from call to call
    steadiness_db: float  # the median call's SQNR when each weight is off by a random 1%


@torch.no_grad()
def health(module: nn.Module, batch: Any) -> Health:
    def outputs(module: nn.Module) -> list[torch.Tensor]:
        return [each.flatten(1) for each in tree_leaves(weights.run(module, batch)) if each is not None]

    noisy, generator = copy.deepcopy(module), torch.Generator().manual_seed(0)
    for weight in noisy.parameters():
        if weight.dim() > 1:
            weight *= 1 + 0.01 * torch.randn(weight.shape, generator=generator)
    exact = outputs(module)
    varying = [each.var(0, correction=0).mean() / each.square().mean() for each in exact]
    errors = [
        ((a - b).square().sum(1) / a.square().sum(1)).nanmedian() for a, b in zip(exact, outputs(noisy), strict=True)
    ]
    return Health(float(torch.stack(varying).min()), -10 * math.log10(torch.stack(errors).max()))


@torch.no_grad()
def layer_figures(module: nn.Module, batch: Any) -> dict[str, float]:
    """The median of each figure over the module's layers."""
    found = defaultdict(list)

    def measure(layer: nn.Module, args: Any, output: torch.Tensor) -> None:
        kind = "norm" if weights.is_norm(layer) else "layer"
        if kind == "norm":
            scales = layer.weight.abs()
            low, high = scales.log().quantile(torch.tensor([0.16, 0.84]))
            figures = {"median scale": scales.median(), "spread": (high - low) / 2}
            figures["smallest scale"] = scales.min() / scales.median()
        else:
            rows = layer.weight.movedim(weights.channel_dimension(layer), 0).flatten(1)
            rows = rows[rows.norm(dim=1) > 1e-3 * rows.norm(dim=1).median()]  # training leaves some channels dead
            scales, output = rows.square().mean(1).sqrt(), weights.by_channel(layer, output)
            figures = {"kurtosis": (rows / scales[:, None]).pow(4).mean(), "spread": scales.log().std(correction=0)}
            figures["output's deviation"] = output.var(0, correction=0).mean().sqrt()
            figures["constant share"] = output.mean(0).square().mean() / output.square().mean()
            shuffled = weights.response(layer, args[0], layer.weight * torch.randn_like(layer.weight).sign())
            figures["alignment"] = figures["output's deviation"] / shuffled.var(0, correction=0).mean().sqrt()
            sizes = output.square().mean(0).sqrt()
            figures["largest output channel"] = sizes.max() / sizes.median()
        figures["largest scale"] = scales.max() / scales.median()
        if getattr(layer, "bias", None) is not None:
            figures |= {"median bias": layer.bias.abs().median(), "largest bias": layer.bias.abs().max()}
        for name, figure in figures.items():
            if figure.isfinite():
                found[f"{kind}: {name}"].append(float(figure))

    layers = [each for each in module.modules() if weights.is_norm(each) or isinstance(each, weights.LINEAR_LAYERS)]
    hooks = [layer.register_forward_hook(measure) for layer in layers]
    weights.run(module, batch)
    for hook in hooks:
        hook.remove()
    return {name: median(figures) for name, figures in found.items()}


def pretrained() -> dict[str, tuple[nn.Module, Any]]:
    """Each model with a batch of eight: parts of photographs, or sentences."""
    photos = [getattr(skimage.data, name)() for name in ("astronaut", "coffee", "chelsea", "rocket")]
    parts = [photo[y : y + 250, x : x + 250] for photo in photos for y, x in ((0, 0), (50, 200))]
    pictures = torch.stack([torch.tensor(part).permute(2, 0, 1) / 255 for part in parts])
    pictures = (F.interpolate(pictures, 112, mode="area") - 0.45) / 0.225
    tokenizer = hf.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokens = tokenizer(SENTENCES[:8], max_length=12, truncation=True, return_tensors="pt").input_ids
    return {
        "DINOv2-small": (hf.AutoModel.from_pretrained("facebook/dinov2-small"), pictures),
        "distilgpt2": (hf.AutoModel.from_pretrained("distilbert/distilgpt2", use_cache=False), tokens),
        "ResNet-18": (timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), pictures),
    }


def main() -> None:
    real = {name: layer_figures(*each) | health(*each)._asdict() for name, each in pretrained().items()}
    models = ((build(name), weights.batch(architecture.call, 16)) for name, architecture in ZOO.items())
    zoo = [layer_figures(*each) | health(*each)._asdict() for each in models]
    print(f"{'':30}", *(f"{name:>12}" for name in (*real, "zoo: least", "median", "most")))
    for figure in sorted(real["ResNet-18"]):
        ours = [each[figure] for each in zoo if figure in each]
        row = [*(each[figure] for each in real.values()), min(ours), median(ours), max(ours)]
        print(f"{figure:30}", *(f"{each:12.2f}" for each in row))


if __name__ == "__main__":
    main()
