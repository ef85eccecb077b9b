"""The eovsam weights format: safetensors with the trained tensors, and the spec as JSON metadata.

In format 3, the metadata key `eovsam` holds {"format", "spec", "trainer"}. The tensors are
`model.*`, `extra.*`, a checksum and, in a training checkpoint, `optimizer.*`. Changing any of these
requires a new format version and a migration.

Format 2 has no `dense_head` in its architecture, which means a model without one.
Format 1 also has no checksum and no `extra.*`, and its spec has paths instead of `local_names`.
`FrozenParts` accepts both.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from eovsam.checkpoint.tensor_files import read_safetensors, write_safetensors
from eovsam.errors import WeightsError
from eovsam.modeling.spec import ModelSpec
from eovsam.utils.state_dict import StateDict, select_by_prefix

FORMAT_VERSION = 3
HEADER_BLOCK_BYTES = 2**18


@dataclass(frozen=True)
class Checkpoint:
    """The content of a weights file or training checkpoint.

    Attributes:
        spec: The architecture, training classes and frozen models.
        model: The trained tensors.
        optimizer: The optimizer state, keyed by `<parameter name>/<state name>`.
        trainer: The step count, seed and loss scale of a training checkpoint.
        extra: The tensors of modules that a custom meta-architecture adds.
    """

    spec: ModelSpec
    model: StateDict
    optimizer: StateDict = field(default_factory=dict)
    trainer: dict[str, Any] | None = None
    extra: StateDict = field(default_factory=dict)


def _serialize_header(checkpoint: Checkpoint) -> str:
    spec = checkpoint.spec.model_dump()
    return json.dumps({"format": FORMAT_VERSION, "spec": spec, "trainer": checkpoint.trainer})


def save_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    """Write a checkpoint atomically, in the current format.

    Args:
        checkpoint: The content to save.
        path: The output file.

    Raises:
        OSError: If the file cannot be written.
    """
    groups = {
        "model": checkpoint.model,
        "optimizer": checkpoint.optimizer,
        "extra": checkpoint.extra,
    }
    tensors = {
        f"{name}.{key}": tensor for name, group in groups.items() for key, tensor in group.items()
    }
    write_safetensors(path, tensors, {"eovsam": _serialize_header(checkpoint)})


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a file in format 1, 2 or 3.

    Args:
        path: The safetensors file.

    Returns:
        The checkpoint, with memory-mapped tensors.

    Raises:
        WeightsError: If the file is corrupted, was not saved by eovsam, or has a newer format.
    """
    tensors, metadata = read_safetensors(path)
    if "eovsam" not in metadata:
        raise WeightsError(f"{path} was not saved by eovsam: it has no model spec.")
    return _parse_checkpoint(metadata["eovsam"], tensors, path)


def convert_checkpoint_to_state_dict(checkpoint: Checkpoint) -> StateDict:
    """Flatten a checkpoint for checkpointers that save only tensors, such as detectron2's.

    Args:
        checkpoint: The checkpoint. Its optimizer state is omitted.

    Returns:
        `model.*`, `extra.*`, and the JSON header as the uint8 tensor `eovsam`.
    """
    header = _serialize_header(checkpoint).encode()
    # Pad to a fixed size: when loading, detectron2 skips a tensor whose shape has changed.
    header += b" " * (-len(header) % HEADER_BLOCK_BYTES)
    tensors = {f"model.{key}": tensor for key, tensor in checkpoint.model.items()}
    tensors |= {f"extra.{key}": tensor for key, tensor in checkpoint.extra.items()}
    return tensors | {"eovsam": torch.frombuffer(bytearray(header), dtype=torch.uint8)}


def convert_state_dict_to_checkpoint(state_dict: StateDict, path: Path) -> Checkpoint | None:
    """Invert `convert_checkpoint_to_state_dict`.

    Args:
        state_dict: The tensors of a file.
        path: That file, for error messages.

    Returns:
        The checkpoint, or None if `state_dict` has no `eovsam` header.

    Raises:
        WeightsError: If the header is invalid or has a newer format, or a key is unknown.
    """
    if "eovsam" not in state_dict:
        return None
    tensors = dict(state_dict)
    return _parse_checkpoint(tensors.pop("eovsam").numpy().tobytes(), tensors, path)


def _parse_checkpoint(header_json: str | bytes, tensors: StateDict, path: Path) -> Checkpoint:
    try:
        header = json.loads(header_json)
        if header["format"] > FORMAT_VERSION:
            raise WeightsError(
                f"{path} has format {header['format']}, but the newest supported format is "
                f"{FORMAT_VERSION}. Upgrade eovsam to read it."
            )
        spec = ModelSpec.model_validate(header["spec"])
    except (ValueError, KeyError, TypeError) as error:
        raise WeightsError(
            f"{path} has a spec that this version of eovsam cannot read: {error}"
        ) from error
    unknown_keys = [
        key for key in tensors if not key.startswith(("model.", "optimizer.", "extra."))
    ]
    if unknown_keys:
        raise WeightsError(
            f"{path} has unknown tensors, such as {unknown_keys[0]}. Download or copy it again."
        )
    return Checkpoint(
        spec,
        select_by_prefix(tensors, "model."),
        select_by_prefix(tensors, "optimizer."),
        header["trainer"],
        select_by_prefix(tensors, "extra."),
    )
