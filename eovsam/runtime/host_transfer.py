"""Asynchronous device-to-host copies."""

from collections.abc import Mapping

import torch
from numpy.typing import NDArray
from torch import Tensor


class AsyncHostTransfer:
    """Copies tensors to the CPU asynchronously on the current CUDA stream.

    Construction enqueues the copies and returns. Tensors on other devices are copied synchronously.

    Args:
        tensors: The tensors to copy, by name.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._copies = {name: x.to("cpu", non_blocking=x.is_cuda) for name, x in tensors.items()}
        cuda_devices = {x.device for x in tensors.values() if x.is_cuda}
        self._events = [torch.cuda.current_stream(device).record_event() for device in cuda_devices]

    def wait(self) -> dict[str, NDArray]:
        """Block until the copies finish.

        Returns:
            One NumPy array per tensor, by name.
        """
        for event in self._events:
            event.synchronize()
        arrays = {name: x.numpy() for name, x in self._copies.items()}
        # Pinned memory is scarce and slow to allocate, so results are moved to pageable memory.
        return {name: x.copy() for name, x in arrays.items()} if self._events else arrays
