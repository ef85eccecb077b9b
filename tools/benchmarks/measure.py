"""Time and memory measurement on a CPU or a GPU."""

import os
import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

# One benchmark result, as written to the JSON file.
type BenchmarkRow = dict[str, Any]

REPORTED_INSTRUCTION_SETS = "avx2", "avx512_f", "avx512_vnni", "avx512_bf16", "amx_bf16"


def get_timestamp_ms(device: torch.device) -> float:
    """Synchronize a device and read the wall clock.

    Args:
        device: The device whose pending work must finish first.

    Returns:
        A monotonic timestamp, in milliseconds.
    """
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * time.perf_counter()


def measure_median_ms(
    function: Callable[[], object],
    device: torch.device,
    run_count: int,
    is_warm: bool = False,
    gpu_warmup_count: int = 13,
) -> float:
    """Measure the median latency of a function.

    Args:
        function: The function to time.
        device: The device that it runs on.
        run_count: The number of timed calls.
        is_warm: Skip the single warm-up call on a CPU.
        gpu_warmup_count: The number of warm-up calls on a GPU, which capture the CUDA graphs.

    Returns:
        The median wall time, in milliseconds.
    """
    for _ in range(gpu_warmup_count if device.type == "cuda" else not is_warm):
        function()
    durations = []
    for _ in range(run_count):
        start = get_timestamp_ms(device)
        function()
        durations.append(get_timestamp_ms(device) - start)
    return round(statistics.median(durations), 1)


def _read_process_status_gb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e9


def measure_peak_memory_gb(function: Callable[[], object], device: torch.device) -> float | None:
    """Measure the peak memory of one call.

    Args:
        function: The function to call.
        device: The device that it runs on.

    Returns:
        On a GPU, PyTorch's peak allocation in GB. On a Linux CPU, the growth of the resident set.
        Elsewhere, None, without calling `function`.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        function()
        return round(torch.cuda.max_memory_allocated(device) / 1e9, 2)
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak resident set size
    except OSError:
        return None
    initial_gb = _read_process_status_gb("VmRSS")
    function()
    return round(_read_process_status_gb("VmHWM") - initial_gb, 2)


def describe_environment(device: torch.device) -> BenchmarkRow:
    """Describe the hardware and software under test.

    Args:
        device: The benchmarked device.

    Returns:
        The device name, CPU instruction sets, thread count and PyTorch version.
    """
    is_gpu = device.type == "cuda"
    device_name = torch.cuda.get_device_name(device) if is_gpu else f"{platform.machine()} CPU"
    capabilities = torch.cpu.get_capabilities()
    instruction_sets = [name for name in REPORTED_INSTRUCTION_SETS if capabilities.get(name)]
    isa_limit = os.environ.get("ONEDNN_MAX_CPU_ISA")
    return {
        "device": device_name,
        "instructions": f"limited to {isa_limit}" if isa_limit else instruction_sets,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
