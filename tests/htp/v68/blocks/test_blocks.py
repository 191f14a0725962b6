"""Blocks that most models are made of, with random weights. They are calibrated on other inputs than they run on."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytest_qnn import NotDelegated
from pytest_qnn.cases.marks import known

TOKENS, WIDTH, HEADS = 8, 32, 4


def matmuls(soc, precision):
    too_old = precision == "16a8w" and soc.htp < 73
    return pytest.raises(NotDelegated, match="expected >= 73") if too_old else contextlib.nullcontext()


def verify(export_and_verify, module, make_inputs, **options):
    calibration = [make_inputs() for _ in range(16)]
    result = export_and_verify(module.eval(), make_inputs(), calibration=calibration, **options)
    assert (result.partitions, result.cpu_ops) == (1, ())


def tokens(count=TOKENS):
    return torch.rand(1, count, WIDTH) * 4 - 2


def split_heads(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


class InvertedResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            *(nn.Conv2d(8, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU6()),
            *(nn.Conv2d(32, 32, 3, padding=1, groups=32, bias=False), nn.BatchNorm2d(32), nn.ReLU6()),
            *(nn.Conv2d(32, 8, 1, bias=False), nn.BatchNorm2d(8)),
        )
        for _ in range(30):  # so that the norms hold real statistics
            self.body(torch.rand(4, 8, 12, 12))

    def forward(self, x):
        return x + self.body(x)


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, hidden):
        query, key, value = map(split_heads, self.project(x).chunk(3, -1))
        scores = (query @ key.transpose(-1, -2)).masked_fill(hidden, -20.0)
        return self.out((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))


class NormAndRope(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project = nn.RMSNorm(WIDTH, eps=1e-5), nn.Linear(WIDTH, WIDTH, bias=False)
        nn.init.uniform_(self.norm.weight, 0.5, 1.5)
        angles = torch.outer(torch.arange(TOKENS), 100 ** -torch.linspace(0, 1, WIDTH // HEADS // 2))
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, x):
        real, imaginary = split_heads(self.project(self.norm(x))).chunk(2, -1)
        return torch.cat([real * self.cos - imaginary * self.sin, real * self.sin + imaginary * self.cos], -1)


class CachedAttention(nn.Module):
    """One token per call. It attends to the keys and values that the calls before it left."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.keys, self.values = (nn.Buffer(split_heads(tokens()).contiguous() / 2) for _ in range(2))

    def forward(self, x, position):
        query, key, value = map(split_heads, self.project(x).chunk(3, -1))
        self.keys.index_copy_(2, position, key)
        self.values.index_copy_(2, position, value)
        return F.softmax(query @ self.keys.transpose(-1, -2), -1) @ self.values


def test_attention_with_a_mask(export_and_verify, qnn_soc, qnn_precision):
    causal = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    with matmuls(qnn_soc, qnn_precision):
        verify(export_and_verify, MaskedAttention(), lambda: (tokens(), causal))


def test_inverted_residual(export_and_verify, qnn_precision):
    verify(export_and_verify, InvertedResidual(), lambda: (torch.rand(1, 8, 12, 12),))


def test_kv_cache(export_and_verify, qnn_soc, qnn_precision):
    def step(position=None):
        return tokens(1), torch.randint(TOKENS, (1,)) if position is None else torch.tensor([position])

    with matmuls(qnn_soc, qnn_precision):
        verify(export_and_verify, CachedAttention(), step, more_inputs=[step(position) for position in (1, 2, 3)])


@pytest.mark.qnn_xfail(**known("lstm-quantized", match="aten.stack"))
def test_lstm(export_and_verify, qnn_precision):
    verify(export_and_verify, nn.LSTM(WIDTH, 16, batch_first=True), lambda: (tokens(3),))


def test_rms_norm_with_rope(export_and_verify, qnn_precision):
    verify(export_and_verify, NormAndRope(), lambda: (tokens(),))


@pytest.mark.qnn_extended
@pytest.mark.parametrize("qnn_precision", ["8a8w", "16a8w"])
def test_lstm_with_workarounds(export_and_verify, qnn_precision):
    assert export_and_verify(nn.LSTM(WIDTH, 16, batch_first=True), tokens(3), workarounds=True).workarounds
