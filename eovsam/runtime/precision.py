"""Selection of a device's precision, and the autocast and TF32 contexts that apply it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from eovsam.errors import InputError
from eovsam.runtime.cuda_graphs import GPU_LOCK
from eovsam.runtime.int8_linear import has_int8

PRECISION_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def has_native_bf16(device: torch.device) -> bool:
    """Check for hardware bf16 arithmetic.

    Args:
        device: The device to check.

    Returns:
        True for an NVIDIA GPU from Ampere on, and for a CPU on which PyTorch uses AVX512-BF16.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    has_instructions = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    # ATEN_CPU_CAPABILITY can restrict PyTorch to AVX2, with which bf16 is slow.
    return (
        device.type == "cpu"
        and has_instructions
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )


def resolve_precision(precision: str, device: torch.device) -> torch.dtype:
    """Validate a precision name and convert it to the autocast dtype.

    Args:
        precision: "auto", a key of `PRECISION_DTYPES`, or "int8", which applies only to the
            backbone's linear layers.
        device: Where the model will run.

    Returns:
        The named dtype. For "auto" and "int8": bf16 if `device` has native support for it, and
        fp32 otherwise.

    Raises:
        InputError: If `precision` is unknown or `device` does not support it.
    """
    if precision == "int8" and not (device.type == "cpu" and has_int8()):
        raise InputError(
            "precision 'int8' requires an x86 CPU with AVX2, and is unavailable on device "
            f"'{device}'."
        )
    if precision in ("auto", "int8"):
        return torch.bfloat16 if has_native_bf16(device) else torch.float32
    if precision not in PRECISION_DTYPES:
        choices = ", ".join((*PRECISION_DTYPES, "int8"))
        raise InputError(f"Unknown precision {precision!r}: choose auto, {choices}.")
    return PRECISION_DTYPES[precision]


def resolve_precision_name(precision: str, device: torch.device, allow_int8: bool = False) -> str:
    """Validate a precision name and replace "auto" by a concrete one.

    Args:
        precision: As for `resolve_precision`.
        device: Where the model will run.
        allow_int8: Let "auto" select int8 on a CPU without native bf16. With native bf16, int8
            gains little.

    Returns:
        "fp32", "bf16", "fp16" or "int8".

    Raises:
        InputError: If `precision` is unknown or `device` does not support it.
    """
    dtype = resolve_precision(precision, device)
    if precision != "auto":
        return precision
    if allow_int8 and device.type == "cpu" and dtype == torch.float32 and has_int8():
        return "int8"
    return next(name for name, value in PRECISION_DTYPES.items() if value == dtype)


def use_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Create a mixed-precision context, in which norms and residual sums stay in fp32.

    Args:
        device: The device whose operators are affected.
        dtype: The dtype of matmuls and convolutions. fp32 disables autocast.

    Returns:
        The context manager.
    """
    is_mixed = dtype != torch.float32
    device_type = "cpu" if device.type == "meta" else device.type  # meta has no autocast
    return torch.autocast(device_type, dtype if is_mixed else None, enabled=is_mixed)


@contextmanager
def disable_autocast() -> Iterator[None]:
    """Suspend a caller's autocast on every device type. It also works as a decorator."""
    with ExitStack() as stack:
        for device_type in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def configure_tf32(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Enable or disable TF32 for fp32 matmuls and convolutions, and restore the setting on exit.

    Args:
        device: Unless it is a CUDA device, the context does nothing.
        dtype: The model's autocast dtype. fp32 disables TF32; any other enables it, as the
            official release does.

    Yields:
        None, while holding `GPU_LOCK`, because the setting is process-wide.
    """
    if device.type != "cuda":
        yield
        return
    backends: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with GPU_LOCK:
        previous_precisions = [backend.fp32_precision for backend in backends]
        try:
            for backend in backends:
                backend.fp32_precision = "ieee" if dtype == torch.float32 else "tf32"
            yield
        finally:
            for backend, precision in zip(backends, previous_precisions, strict=True):
                backend.fp32_precision = precision
