"""Tests of the blockwise bf16 attention kernel."""

import pytest
import torch
import torch.nn.functional as F

from eovsam.runtime.attention_kernels import compute_attention


@pytest.mark.parametrize("shape", [(2, 50, 50, 3), (1, 1700, 700, 2), (40, 4, 16, 2)])
def test_blockwise_attention_matches_fused_kernel(shape):
    batch_size, query_count, key_count, head_count = shape
    q, k, v = (
        torch.randn(batch_size, token_count, head_count, 32)
        for token_count in (query_count, key_count, key_count)
    )
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)))
    actual = compute_attention(q.bfloat16(), k.bfloat16(), v.bfloat16())
    assert (actual - expected.transpose(1, 2).flatten(2)).abs().max() < 0.05


def test_attention_with_overflowing_logits_selects_matching_key():
    keys = torch.eye(8)[None, :, None].repeat(1, 1, 2, 1)
    values = torch.randn(1, 8, 2, 8).bfloat16()
    queries = keys * torch.tensor([[60.0], [6000.0]])  # only the second head overflows
    actual = compute_attention(queries.bfloat16(), keys.bfloat16(), values)
    torch.testing.assert_close(actual, values.flatten(2))


def test_attention_backpropagates_to_keys():
    queries, keys, values = torch.randn(3, 1, 5, 2, 8).bfloat16()
    compute_attention(queries, keys.requires_grad_(), values).sum().backward()
    assert keys.grad.abs().sum() > 0
