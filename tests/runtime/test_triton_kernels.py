"""Tests of the Triton kernels and of the fallback to PyTorch, without a GPU."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from eovsam.runtime.triton_support import can_use_triton, is_triton_available

triton_kernels = pytest.importorskip("eovsam.runtime.triton_kernels")


def test_kernels_match_pytorch_on_the_interpreter():
    process = subprocess.run(
        [sys.executable, "-m", "tests.runtime.triton_checks"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("setting", "capability", "error", "expected"),
    [
        ("", (8, 0), None, True),
        ("0", (9, 0), None, False),
        ("", (7, 5), None, False),
        ("", (9, 0), RuntimeError("Failed to find C compiler"), False),
    ],
)
def test_triton_requires_a_supported_gpu_and_a_working_compiler(
    monkeypatch, caplog, setting, capability, error, expected
):
    monkeypatch.setenv("EOVSAM_TRITON", setting)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(triton_kernels, "launch_probe_kernel", Mock(side_effect=error))
    assert is_triton_available.__wrapped__(torch.device("cuda")) == expected
    assert ("Failed to find C compiler" in caplog.text) == (error is not None)


def test_cpu_tensors_do_not_use_triton():
    assert not can_use_triton(torch.ones(1))
