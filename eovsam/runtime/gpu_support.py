"""Detection of GPUs that the installed PyTorch build has no kernels for."""

import re

import torch


def _is_code_compatible(architecture: str, capability: tuple[int, int]) -> bool:
    """Return whether code for an architecture such as "sm_86" runs on a compute capability."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)[a-z]?", architecture)
    if match is None:  # an AMD architecture, which has no compute capability to compare
        return True
    code_capability = int(match[2]), int(match[3])
    is_ptx = match[1] == "compute"  # the driver compiles PTX for any later GPU
    return code_capability <= capability and (is_ptx or code_capability[0] == capability[0])


def find_gpu_support_error(device: torch.device) -> str | None:
    """Check that PyTorch has kernels for a GPU, without creating a CUDA context on it.

    Args:
        device: An existing CUDA device.

    Returns:
        A message with the cause and the fix, or None if the GPU is supported.
    """
    architectures = torch.cuda.get_arch_list()
    if not architectures:  # a source build need not record them
        return None
    major, minor = capability = torch.cuda.get_device_capability(device)
    if any(_is_code_compatible(architecture, capability) for architecture in architectures):
        return None
    return (
        f"PyTorch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)} "
        f"(sm_{major}{minor}), only for {', '.join(architectures)}. Install a PyTorch build for "
        "this GPU from pytorch.org; the CUDA 12.6 build supports V100 and GTX 10 cards."
    )
