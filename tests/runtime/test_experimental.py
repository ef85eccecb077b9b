"""Tests of the opt-in switch for unverified CUDA code paths."""

import pytest
import torch

from eovsam.runtime.experimental import is_experimental_cuda_enabled


@pytest.mark.parametrize(
    ("device", "value", "expected"),
    [("cuda", None, False), ("cuda", "0", False), ("cuda:1", "1", True), ("cpu", "1", False)],
)
def test_experimental_paths_require_cuda_and_opt_in(monkeypatch, device, value, expected):
    monkeypatch.delenv("EOVSAM_EXPERIMENTAL_CUDA", raising=False)
    if value:
        monkeypatch.setenv("EOVSAM_EXPERIMENTAL_CUDA", value)
    assert is_experimental_cuda_enabled(torch.device(device)) == expected
