"""Tests of the shared layers against their PyTorch equivalents."""

import torch

from eovsam.modeling.layers import Attention, GroupNorm


def test_attention_matches_multihead_attention():
    layer, reference = Attention(32, 4), torch.nn.MultiheadAttention(32, 4, batch_first=True)
    reference.load_state_dict(layer.state_dict())
    (query, key, value), bias = torch.randn(3, 2, 5, 32), torch.randn(2, 4, 5, 5)
    torch.testing.assert_close(layer(query, key, value), reference(query, key, value)[0])
    expected = reference(
        query, key, value, attn_mask=bias.flatten(0, 1), average_attn_weights=False
    )
    queries, key_value = layer.project_query(query), layer.project_key_value(key, value)
    torch.testing.assert_close(layer.attend_with_bias(queries, key_value, bias), expected)


def test_group_norm_cuda_path_matches_pytorch_output_and_gradients():
    norm, x = GroupNorm(4, 12), (30 + torch.randn(2, 12, 5, 7)).requires_grad_()
    for parameter in norm.parameters():
        parameter.data.normal_()
    actual, expected = (
        (y := function(x), *torch.autograd.grad(y.sin().sum(), (x, *norm.parameters())))
        for function in (norm.normalize_from_channel_moments, norm)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
