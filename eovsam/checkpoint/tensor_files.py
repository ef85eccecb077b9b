"""Memory-mapped, verified reading of safetensors and PyTorch files, and safetensors writing."""

import argparse
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from eovsam.checkpoint.integrity import (
    CHECKSUM_KEY,
    build_checksum_error,
    serialize_with_checksum,
    verify_and_strip_checksum,
    verify_external_file,
)
from eovsam.errors import WeightsError
from eovsam.utils.atomic_files import write_atomically
from eovsam.utils.state_dict import StateDict, select_by_prefix

DDP_KEY_PREFIX = "module."


def _build_read_error(path: Path, error: Exception) -> WeightsError:
    return WeightsError(
        f"{path} is truncated or is not a weights file. Download or copy it again. "
        f"({str(error).splitlines()[0] if str(error) else type(error).__name__})"
    )


def write_safetensors(path: Path, tensors: StateDict, metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically, with a checksum that `read_safetensors` verifies.

    Args:
        path: The output file. Missing parent directories are created.
        tensors: Tensors by key, on any device.
        metadata: The safetensors metadata.

    Raises:
        OSError: If the file cannot be written.
    """
    with write_atomically(path, durable=True) as temporary_path:
        temporary_path.write_bytes(serialize_with_checksum(tensors, metadata))


def read_safetensors(path: Path) -> tuple[StateDict, dict[str, str]]:
    """Memory-map and verify a safetensors file.

    Args:
        path: The file, with any suffix.

    Returns:
        The tensors, without the checksum, and the metadata.

    Raises:
        WeightsError: If the file is truncated or corrupted, or is not safetensors.
    """
    try:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            tensors, metadata = {key: file.get_tensor(key) for key in keys}, file.metadata() or {}
    except SafetensorError as error:
        raise _build_read_error(path, error) from error
    if CHECKSUM_KEY not in tensors:
        verify_external_file(path)
        return tensors, metadata
    verified_tensors = verify_and_strip_checksum(tensors)
    if verified_tensors is None:
        raise build_checksum_error(path)
    return verified_tensors, metadata


def read_torch_file(path: Path) -> Any:
    """Memory-map and verify a `torch.save` file, with `weights_only` so that no code in it runs.

    Args:
        path: The file.

    Returns:
        The saved object, with its tensors on the CPU.

    Raises:
        WeightsError: If the file is truncated or corrupted, or pickles arbitrary objects.
    """
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # C-RADIO's `args`
            content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    except pickle.UnpicklingError as error:
        raise WeightsError(
            f"{path} contains Python objects other than tensors, which are not safe to load. "
            "Save only its state dict."
        ) from error
    except (RuntimeError, OSError, EOFError) as error:
        raise _build_read_error(path, error) from error
    verify_external_file(path, is_archive=True)
    return content


def read_tensors(path: Path) -> StateDict:
    """Memory-map the state dict in a file or directory.

    Args:
        path: A safetensors file, a directory of safetensors shards, or a PyTorch file whose state
            dict is at the top level or under `model` or `state_dict`.

    Returns:
        The tensors by key, without the `module.` prefix that DistributedDataParallel adds.

    Raises:
        WeightsError: If a file is unreadable or corrupted, or has no state dict.
    """
    tensors = _read_state_dict(path)
    if all(key.startswith(DDP_KEY_PREFIX) for key in tensors):
        return select_by_prefix(tensors, DDP_KEY_PREFIX)
    return tensors


def _read_state_dict(path: Path) -> StateDict:
    if path.is_dir():
        shards = sorted(path.glob("*.safetensors"))
        return {
            key: tensor for shard in shards for key, tensor in read_safetensors(shard)[0].items()
        }
    if path.suffix == ".safetensors":
        return read_safetensors(path)[0]
    content = read_torch_file(path)
    if isinstance(content, dict):
        content = content.get("model", content.get("state_dict", content))
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and torch.is_tensor(value) for key, value in content.items()
    ):
        raise WeightsError(f"{path} is not a checkpoint: it contains no state dict.")
    return content
