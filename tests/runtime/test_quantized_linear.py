"""Tests of the accuracy of the int8 linear layer."""

import os
import subprocess
import sys

import pytest
import torch

from eovsam.runtime.int8_linear import Int8Linear, Int8Weights, has_int8

requires_int8 = pytest.mark.skipif(not has_int8(), reason="no int8 kernels on this CPU")


@torch.no_grad()
def compute_max_relative_error(linear, x):
    """Return the largest per-token relative error of the quantized layer."""
    quantized = Int8Linear(Int8Weights.from_float(linear.weight.data), linear.bias, torch.float32)
    actual, expected = quantized(x), linear(x)
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@requires_int8
def test_quantization_error_is_independent_of_other_tokens():
    x = torch.randn(2, 16, 384)
    x[0, 0] *= 1000
    x[1, 1] = 0
    x[1, 2] += 5
    assert compute_max_relative_error(torch.nn.Linear(384, 512), x) < 0.02


@requires_int8
def test_int8_error_with_outlier_channel_is_small():
    linear, x = torch.nn.Linear(384, 512), torch.randn(16, 384)
    x[:, 7], linear.weight.data[:, 7] = 100, 0
    # Without the rotation, the quantization step would be 100 / 127 standard deviations of the
    # other channels, and the error 0.23.
    assert compute_max_relative_error(linear, x) < 0.1


@requires_int8
def test_int8_matmul_without_vnni_does_not_saturate():
    """Each token equals a weight row, so the largest inputs multiply the largest weights."""
    program = (
        "import torch; from eovsam.runtime.int8_linear import *; torch.manual_seed(0); "
        "w = torch.randn(64, 384); "
        "y = Int8Linear(Int8Weights.from_float(w), 0 * w[:, 0], w.dtype)(w); "
        "print(has_vnni(), (y.diagonal() / w.square().sum(1) - 1).abs().max().item())"
    )
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment)
    has_vnni, error = output.split()
    assert has_vnni == b"False"
    assert float(error) < 0.005
