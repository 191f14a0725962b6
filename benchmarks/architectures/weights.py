"""One seeded rule that gives any module weights like trained ones.

Its constants come from three pretrained models. `python -m benchmarks.architectures.statistics` measures them, and
each figure is the median over a model's layers:

                                             DINOv2-small  distilgpt2  ResNet-18  the zoo's median model
    kurtosis of a layer's weights                 3.9         3.7         9.3       3.7
    spread of its channels' norms, as a log       0.12        0.19        0.06      0.29
    largest channel's norm, over the median       1.4         3.4         1.3       3.0
    median bias                                   0.08        0.08        3.5       0.08
    largest bias                                  2.7         1.2         4.6       2.9
    deviation of its output                       0.52        0.75        7.8       0.73
    the same, over that with random signs         1.13        1.17        1.43      1.40
    constant share of its output's power          0.48        0.50        0.49      0.45
    largest output channel, over the median       5.8         9.3         2.6       3.9
    a norm's median scale                         2.0         0.33        1.5       1.0
    spread of its scales, as a log                0.13        0.08        0.37      0.26
    largest scale, over the median                2.3         2.5         3.0       2.5
    smallest scale, over the median               0.28        0.15        0.33      0.25
    its median bias                               0.21        0.02        0.88      0.19
    its largest bias                              4.2         0.76        6.8       2.9
    the model's output: share that varies         0.78        0.03        0.06      0.52
    its SQNR with each weight off by 1%, in dB    25          48          34        37

ResNet-18 has one layer with a bias, and batch norms undo the size of its outputs, so those figures are not followed.
Embeddings take distilgpt2's deviation of 0.13, and layer scales take DINOv2's median of 0.6.

First all weights are drawn, with heavy tails. About one channel in 32 is an outlier, and a layer of under 16 has none.
An outlier's bias is 2 to 4, or up to 8 in a norm. Parameters of other kinds, such as a state's decay, keep the values
that their library gave them. Then one batch runs through the module, and each layer is fitted as the batch reaches it.
A batch norm takes its input's statistics. A linear layer or convolution is turned towards its input, and scaled.

The rule gives a typical layer, not the worst: single layers of distilgpt2 have a channel 900 times the median.
"""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map
from transformers.pytorch_utils import Conv1D

_FITTING_CALLS = 64
_DEVIATION = 0.75
_ALIGNMENT = 0.3
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d)
LINEAR_LAYERS = (nn.Linear, Conv1D, *_CONVOLUTIONS)


@torch.no_grad()
def imitate_training(module: nn.Module, call: Callable[[], Any]) -> None:
    """Replace the weights of a module in eval mode. `call` draws the inputs of one call."""
    embeddings = {id(layer.weight) for layer in module.modules() if isinstance(layer, nn.Embedding)}
    unfitted = set()
    for layer in module.modules():
        if is_norm(layer):
            _draw_norm(layer)
        elif not isinstance(layer, LINEAR_LAYERS):
            _draw_others(layer)
        elif id(layer.weight) not in embeddings:  # a tied head keeps its embedding's weights
            _draw_linear(layer)
            unfitted.add(layer)

    def fit(layer: nn.Module, args: tuple[Any, ...]) -> None:
        if layer in unfitted:
            unfitted.remove(layer)
            _align(layer, args[0])
            _fit_linear(layer, args[0])
        elif getattr(layer, "running_mean", None) is not None:
            variance, mean = torch.var_mean(args[0].transpose(0, 1).flatten(1), 1)
            layer.running_var.copy_(variance)
            layer.running_mean.copy_(mean)

    hooks = [layer.register_forward_pre_hook(fit) for layer in module.modules()]
    run(module, batch(call, _FITTING_CALLS))
    for hook in hooks:
        hook.remove()


def batch(call: Callable[[], Any], calls: int) -> Any:
    return tree_map(lambda *each: torch.cat(each), *(call() for _ in range(calls)))


def run(module: nn.Module, inputs: Any) -> Any:
    return module(**inputs) if isinstance(inputs, dict) else module(inputs)


def is_norm(layer: nn.Module) -> bool:
    return "Norm" in type(layer).__name__ and isinstance(getattr(layer, "weight", None), torch.Tensor)


def channel_dimension(layer: nn.Module) -> int:
    """The dimension of a linear layer's weight that its output channels lie along."""
    return int(isinstance(layer, Conv1D) or getattr(layer, "transposed", False))


def by_channel(layer: nn.Module, output: torch.Tensor) -> torch.Tensor:
    """A linear layer's output, with a column for each channel."""
    output = output.movedim(1, -1) if isinstance(layer, _CONVOLUTIONS) else output
    return output.reshape(-1, output.shape[-1])


def _outliers(channels: int) -> torch.Tensor:
    return torch.randperm(channels)[: (channels + 16) // 32]


def _heavy_tailed(shape: torch.Size, dimension: int) -> torch.Tensor:
    """Weights with a deviation near 1, whose channels along that dimension are uneven."""
    scales = (0.15 * torch.randn(shape[dimension])).exp()
    scales[_outliers(len(scales))] = 3
    values = torch.distributions.StudentT(7).sample(shape) * math.sqrt(5 / 7)
    return (values.movedim(dimension, -1) * scales).movedim(-1, dimension)


def _biases(like: torch.Tensor, deviation: float) -> torch.Tensor:
    values = deviation * torch.randn(like.numel())
    large = _outliers(len(values))
    values[large] = values[large].sign() * (2 + 2 * torch.rand(len(large)))
    return values.view_as(like)


def _set_weight(layer: nn.Module, weight: torch.Tensor) -> None:
    if nn.utils.parametrize.is_parametrized(layer, "weight"):
        layer.weight = weight.contiguous()
    else:
        layer.weight.copy_(weight)


def _draw_linear(layer: nn.Module) -> None:
    shape, dimension = layer.weight.shape, channel_dimension(layer)
    _set_weight(layer, _heavy_tailed(shape, dimension) * _DEVIATION / math.sqrt(shape.numel() / shape[dimension]))
    if layer.bias is not None:
        layer.bias.copy_(_biases(layer.bias, 0.12))


def _draw_norm(norm: nn.Module) -> None:
    typical = 2 ** (2 * torch.rand(()) - 1)
    scales = (0.25 * torch.randn(norm.weight.numel())).exp()
    scales[_outliers(len(scales))] = 0.25
    scales[_outliers(len(scales))] = 2.5
    adds_one = "RMSNorm" in type(norm).__name__ and not norm.weight.any()  # as Gemma's does
    norm.weight.copy_(typical * scales.view_as(norm.weight) - int(adds_one))
    if getattr(norm, "bias", None) is not None:
        norm.bias.copy_(typical * _biases(norm.bias, 0.3))


def _draw_others(layer: nn.Module) -> None:
    """Draw the tensors that a layer holds itself, which only their names tell apart."""
    for name, tensor in layer.named_parameters(recurse=False):
        if not tensor.requires_grad or not tensor.numel():
            continue
        if isinstance(layer, nn.Embedding) or re.search("token|embed|pos_[hw]|table|probe", name):
            tensor.copy_(_heavy_tailed(tensor.shape, -1) * tensor.std().clamp(0.13, 1))
        elif re.search("gamma|lambda", name) or "LayerScale" in type(layer).__name__:
            tensor.copy_(0.6 * (0.25 * torch.randn_like(tensor)).exp())
        elif re.search("weight|proj$", name) and tensor.dim() > 1:
            tensor.copy_(_heavy_tailed(tensor.shape, -2) * _DEVIATION / math.sqrt(tensor.shape[-1]))
        elif "bias" in name and not tensor.any():
            tensor.copy_(_biases(tensor, 0.12))
    for name, codebook in layer.named_buffers(recurse=False):
        if name.startswith("embed") and not codebook.any():
            codebook.copy_(_heavy_tailed(codebook.shape, -1) * 0.13)


def response(layer: nn.Module, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """A linear layer's output by channel, with this weight and no bias."""
    if isinstance(layer, nn.Linear | Conv1D):
        return by_channel(layer, x @ weight.movedim(channel_dimension(layer), 1))
    if not layer.transposed:
        return by_channel(layer, layer._conv_forward(x, weight, None))
    geometry = layer.stride, layer.padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups
    return by_channel(layer, torch.convolution(x, weight, None, *geometry))


def _align(layer: nn.Module, x: torch.Tensor) -> None:
    """Turn each channel's weights towards the directions in which calls differ, as gradients do.

    Random weights pass noise as readily as signal, so that a stack of them is more chaotic than any trained model.
    """
    weight = layer.weight.detach().requires_grad_()
    with torch.enable_grad():
        output = response(layer, x, weight)
        by_call = output.reshape(math.gcd(len(output), _FITTING_CALLS), -1)
        (gradient,) = torch.autograd.grad(by_call.var(0, correction=0).sum(), weight)
    within = [each for each in range(weight.dim()) if each != channel_dimension(layer)]
    turned = F.normalize(weight, dim=within) + _ALIGNMENT * F.normalize(gradient, dim=within)
    _set_weight(layer, F.normalize(turned, dim=within) * weight.norm(2, within, keepdim=True))


def _fit_linear(layer: nn.Module, x: torch.Tensor) -> None:
    """Scale the weights to give a typical deviation, and let the bias take away what is too much of a constant."""
    variance, mean = torch.var_mean(response(layer, x, layer.weight), 0, correction=0)
    deviation, constant = variance.mean().sqrt(), mean.square().mean().sqrt()
    if deviation <= 1e-3 * constant or not deviation:  # its input is a constant, such as a learned query
        return
    _set_weight(layer, layer.weight * _DEVIATION / deviation)
    if layer.bias is not None and constant > deviation:
        layer.bias -= mean * (1 - deviation / constant) * _DEVIATION / deviation
