"""The opt-in switch for CUDA optimizations that have not been verified on a GPU."""

import os

import torch


def is_experimental_cuda_enabled(device: torch.device) -> bool:
    """Check whether the unverified CUDA code paths should run.

    Args:
        device: The device that the operation runs on.

    Returns:
        True if `device` is a CUDA device and EOVSAM_EXPERIMENTAL_CUDA is 1.
    """
    return device.type == "cuda" and os.environ.get("EOVSAM_EXPERIMENTAL_CUDA") == "1"
