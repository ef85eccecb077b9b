"""Detection of the cases in which the kernels of `triton_kernels` can replace PyTorch's."""

import logging
import os
from functools import cache

import torch
from torch import Tensor

from eovsam.runtime.experimental import is_experimental_cuda_enabled

logger = logging.getLogger(__name__)
MIN_COMPUTE_CAPABILITY = (8, 0)  # Triton's minimum, and the first with TF32 and bf16


@cache
def is_triton_available(device: torch.device) -> bool:
    """Check that Triton can compile and launch a kernel, which requires a C compiler.

    Args:
        device: A CUDA device.

    Returns:
        False if EOVSAM_TRITON is 0, the GPU is not an NVIDIA one from Ampere on, or a probe
        kernel fails, which logs a warning.
    """
    if (
        os.environ.get("EOVSAM_TRITON") == "0"
        or torch.version.hip
        or torch.cuda.get_device_capability(device) < MIN_COMPUTE_CAPABILITY
    ):
        return False
    try:
        from eovsam.runtime.triton_kernels import launch_probe_kernel

        launch_probe_kernel(device)
    except Exception as error:  # ImportError, or any error of Triton or of the C compiler
        logger.warning(
            "Triton is unavailable, so inference is slower. Install triton and a C compiler, or "
            "set EOVSAM_TRITON=0 to disable this warning. %s",
            error,
        )
        return False
    return True


def can_use_triton(tensor: Tensor) -> bool:
    """Decide whether a Triton kernel may process a tensor.

    Args:
        tensor: The kernel's main input.

    Returns:
        True for a tensor on a supported GPU with EOVSAM_EXPERIMENTAL_CUDA=1, unless autograd or a
        tracer records the operation.
    """
    return (
        not torch.compiler.is_compiling()
        and is_experimental_cuda_enabled(tensor.device)
        and not tensor.requires_grad
        and type(tensor) is Tensor  # a fake tensor has no memory
        and is_triton_available(tensor.device)
    )
