"""Tests of the oneDNN matmul and the fused GELU layer."""

import pytest
import torch
import torch.nn.functional as F

from eovsam.runtime.packed_linear import GeluLinear, matmul_transposed


@pytest.mark.parametrize("expected_call_count", [1, 10**6])
def test_matmul_transposed_with_noncontiguous_inputs_matches_matmul(expected_call_count):
    left, right = torch.randn(40, 70), torch.randn(40, 9)
    actual = matmul_transposed(left.T, right.T, expected_call_count)
    torch.testing.assert_close(actual, left.T @ right)


def test_gelu_linear_matches_unfused_layers():
    linear, x = torch.nn.Linear(8, 16).requires_grad_(False), torch.randn(2, 3, 8)
    torch.testing.assert_close(GeluLinear(linear)(x), F.gelu(linear(x)), atol=1e-3, rtol=0)
