"""Further forms of known faults: the same fault in another spelling, direction or precision than its example's."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn, randn


def written(write):
    def module(x):
        y = x * 2
        write(y)
        return y

    return lambda: (module, randn(4, 6))


class SpelledOutNorm(nn.Module):
    """As transformers has it. A pass fuses these ops."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))


class TimesAMatrix(nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = nn.Parameter(matrix)

    def forward(self, x):
        return x @ self.matrix


def hadamard():
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return torch.kron(pair, torch.kron(pair, pair)) / 8**0.5


def hadamard_convolution():
    layer = nn.Conv2d(8, 8, 1, bias=False)
    layer.weight.data = hadamard()[..., None, None]
    return layer, randn(1, 8, 4, 4)


def ranked():
    return torch.randperm(72).view(3, 4, 6) / 10


# By name: the fault's id, a precision, and a function that is like an entry's `example`.
SIBLINGS = {
    "adaptive_max_pool1d": ("adaptive-max-pool-uneven", "fp16", lambda: (F.adaptive_max_pool1d, randn(1, 4, 8), 3)),
    "adaptive_max_pool1d_even": ("one-dim-stays-float", "16a8w", lambda: (F.adaptive_max_pool1d, randn(1, 4, 8), 2)),
    "alias": ("other-spelling", "16a8w", lambda: (lambda x: torch.concatenate([x, x.negative()], -1), randn(4, 8))),
    "all": ("any-of-numbers", "fp16", lambda: (torch.all, torch.tensor([[1.0, 0.0], [0.5, 1.0], [1.0, -1.0]]), 1)),
    "argsort": ("sort-indices", "fp16", lambda: (torch.argsort, ranked())),
    "cast_at_16_bits": ("cast-float-to-integer", "16a8w", lambda: (torch.Tensor.int, torch.tensor([-3.7, 0.4, 9.2]))),
    "conv_transpose1d": (
        "conv-transpose-output-padding",
        "fp16",
        lambda: (nn.ConvTranspose1d(4, 4, 3, 2, 1, output_padding=1, groups=4), randn(1, 4, 8)),
    ),
    "conv_used_twice": (
        "linear-used-twice",
        "16a8w",
        lambda: (nn.Sequential(*[nn.Conv2d(4, 4, 1)] * 2), randn(1, 4, 8, 8)),
    ),
    "elu_in_place": (
        "other-spelling",
        "8a8w",
        lambda: (nn.Sequential(nn.Linear(8, 8), nn.ELU(inplace=True)), randn(4, 8)),
    ),
    "gru_both_ways": (
        "lstm-quantized",
        "16a8w",
        lambda: (nn.GRU(4, 8, batch_first=True, bidirectional=True), randn(1, 3, 4), randn(2, 1, 8)),
    ),
    "gru_cell": ("lstm-quantized", "16a8w", lambda: (nn.GRUCell(8, 4), randn(2, 8))),
    "hadamard_convolution": ("hadamard-8-bits", "8a8w", hadamard_convolution),
    "hadamard_matmul": ("hadamard-8-bits", "8a8w", lambda: (TimesAMatrix(hadamard()), randn(4, 8))),
    "instance_norm3d": (
        "instance-norm-other-ranks",
        "16a8w",
        lambda: (nn.InstanceNorm3d(4, affine=True), randn(1, 4, 4, 4, 4)),
    ),
    "lstm_cell": ("lstm-quantized", "16a8w", lambda: (nn.LSTMCell(8, 4), randn(2, 8))),
    "min_indices_alone": ("max-method-with-indices", "8a8w", lambda: (lambda x: x.min(1).indices, ranked())),
    "mT_after_an_op": ("t-function", "16a8w", lambda: (lambda x: (x * 2).mT, randn(2, 4, 8))),
    "pixel_shuffle": ("pixel-unshuffle-rank-5", "fp16", lambda: (F.pixel_shuffle, randn(2, 4, 4, 4, 4), 2)),
    "qwen3_norm": ("rms-norm-many-rows", "8a8w", lambda: (SpelledOutNorm(), randn(1, 12, 4, 8))),
    "rms_norm_16_rows": ("rms-norm-many-rows", "fp16", lambda: (nn.RMSNorm(8, eps=1e-5), randn(1, 16, 4, 8))),
    "rnn_of_two_layers": (
        "lstm-quantized",
        "16a8w",
        lambda: (nn.RNN(8, 4, num_layers=2, bias=False, bidirectional=True), randn(2, 3, 8)),
    ),
    "select_filled": ("select-assignment", "fp16", written(lambda y: y[:, 0].fill_(1.0))),
    "sin": ("cos-large-angle", "fp16", lambda: (torch.sin, torch.rand(4, 16) * 500)),
    "slice_in_place": ("slice-assignment", "16a8w", written(lambda y: y[:, :2].sigmoid_())),
    "sub_in_place": ("alpha-in-place", "fp16", written(partial(torch.Tensor.sub_, other=torch.arange(6.0), alpha=2))),
    "topk_changed_in_place": (
        "sort-indices",
        "16a8w",
        lambda: (lambda x: ((top := x.topk(2)).values.mul_(2), top.indices), ranked()),
    ),
    "triu_in_place": ("other-spelling", "fp16", written(torch.Tensor.triu_)),
    "vstack": ("stack-by-direction", "16a8w", lambda: (lambda x, y: torch.vstack([x, y]), randn(4, 8), randn(8))),
}
