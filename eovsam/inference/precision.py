"""The numeric precision context in which inference runs."""

from collections.abc import Generator
from contextlib import contextmanager

import torch

from eovsam.runtime.precision import configure_tf32, use_autocast


@contextmanager
def use_inference_precision(
    device: torch.device, dtype: torch.dtype, mixed: bool = True
) -> Generator[None]:
    """Set TF32 and autocast for a model that runs in `dtype`.

    Args:
        device: The model's device.
        dtype: The model's compute dtype.
        mixed: Whether to autocast to `dtype`, as the network needs. Pass False for
            post-processing, which runs in float32.

    Yields:
        None, while the precision settings are active.
    """
    with configure_tf32(device, dtype), use_autocast(device, dtype if mixed else torch.float32):
        yield
