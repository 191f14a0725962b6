"""A program with work-arounds, on the emulator, with inputs that its test did not have."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import on_sm8750_emulator

pytestmark = on_sm8750_emulator


def test_integers_that_were_0_or_1(qnn_pipeline):
    def module(a, b):
        return a % 16, a * b, a.bool().int() + 1

    torch.manual_seed(0)
    small, wide = torch.randint(2, (2, 4, 8)).int(), torch.randint(-(2**15), 2**15, (2, 4, 8)).int()
    program = qnn_pipeline.export_and_verify(module, tuple(small), precision="fp16", workarounds=True).program
    assert all(map(torch.equal, qnn_pipeline.run(program, tuple(wide)).outputs[0], module(*wide)))


@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_at_fp16_that_had_small_scores_and_no_padding(qnn_pipeline, is_causal):
    def module(q, k, v, *mask):
        return F.scaled_dot_product_attention(q, k, v, *mask, is_causal=is_causal)

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    shown, padded = ([] if is_causal else [mask.bool()] for mask in (torch.ones(8, 8), torch.ones(8, 8).tril(-2)))
    result = qnn_pipeline.export_and_verify(module, (q / 4, k / 4, v, *shown), precision="fp16", workarounds=True)
    other = (q * 3, k * 3, v, *padded)
    torch.testing.assert_close(qnn_pipeline.run(result.program, other).outputs[0][0], module(*other), atol=0.05, rtol=0)


@pytest.mark.parametrize("shape", [(8, 4), (3, 8, 16), (8, 2, 2)], ids=str)
def test_a_lookup_whose_test_never_had_the_last_row(qnn_pipeline, shape):
    def module(table, rows):
        return table[:, rows] if shape[0] == 3 else table[rows]

    torch.manual_seed(0)
    table, rows = torch.randn(shape).clamp(-1, 1), torch.arange(64) % 7
    program = qnn_pipeline.export_and_verify(module, (table, rows), precision="16a8w", workarounds=True).program
    other = (table, rows + 1)
    want = module(*other)
    torch.testing.assert_close(qnn_pipeline.run(program, other).outputs[0][0], want, atol=0.01, rtol=0)
