"""Reductions with device-specific implementations. None synchronizes a GPU with the host."""

import torch
from torch import Tensor


def compute_row_argmax(values: Tensor) -> Tensor:
    """Compute `values.argmax(1)`. On a CPU it uses NumPy's, which unlike PyTorch's is vectorized.

    Args:
        values: [rows, columns].

    Returns:
        [rows], int64. Ties resolve to the lowest index.
    """
    return torch.from_numpy(values.numpy().argmax(1)) if values.is_cpu else values.argmax(1)


def count_values(values: Tensor, length: int) -> Tensor:
    """Compute a histogram of integers, like `torch.bincount`.

    Args:
        values: Integers in [0, length), of any shape.
        length: The number of bins.

    Returns:
        [length], int64.
    """
    if values.is_cuda:
        return torch.histc(values, length, 0, length).long()
    return values.flatten().bincount(minlength=length)


def select_required_indices(is_needed: Tensor) -> Tensor:
    """Select a superset of the indices at which `is_needed` is true.

    Args:
        is_needed: [N], bool.

    Returns:
        Exactly those indices, except on CUDA, where all N are returned: processing the extra rows
        costs less than a host synchronization. An exported graph also gets all N.
    """
    if is_needed.is_cuda or torch.compiler.is_exporting():
        return torch.arange(is_needed.shape[0], device=is_needed.device)
    return is_needed.nonzero()[:, 0]
