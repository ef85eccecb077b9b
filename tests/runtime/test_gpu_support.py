"""Selection of a device when PyTorch lacks kernels for the GPU, with a mock GPU."""

import pytest
import torch

from eovsam.errors import InputError
from eovsam.inference.predictors.base import resolve_device
from eovsam.runtime.gpu_support import find_gpu_support_error

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]


def mock_gpu(monkeypatch, capability, architectures=CUDA_13_ARCHITECTURES):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Mock GPU")


@pytest.mark.parametrize(
    ("capability", "architectures", "is_supported"),
    [
        ((6, 1), CUDA_13_ARCHITECTURES, False),  # GTX 1080
        ((7, 0), CUDA_13_ARCHITECTURES, False),  # V100
        ((7, 5), CUDA_13_ARCHITECTURES, True),
        ((8, 9), CUDA_13_ARCHITECTURES, True),
        ((10, 3), CUDA_13_ARCHITECTURES, True),
        ((12, 0), ["sm_70", "sm_90a"], False),
        ((12, 0), ["sm_90", "compute_90"], True),
        ((9, 4), ["gfx90a", "gfx942"], True),
    ],
)
def test_find_gpu_support_error_follows_cuda_compatibility_rules(
    monkeypatch, capability, architectures, is_supported
):
    mock_gpu(monkeypatch, capability, architectures)
    assert (find_gpu_support_error(torch.device("cuda")) is None) == is_supported


def test_unsupported_gpu_is_rejected_if_named_and_skipped_by_default(monkeypatch):
    mock_gpu(monkeypatch, (7, 0))
    with pytest.raises(InputError, match=r"no kernels for Mock GPU \(sm_70\)"):
        resolve_device("cuda")
    with pytest.warns(UserWarning, match="no kernels.*Running on the CPU"):
        assert resolve_device(None) == torch.device("cpu")
