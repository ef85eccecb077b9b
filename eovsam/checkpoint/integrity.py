"""Checksums that detect corruption which keeps a file's size, as after a crash or a bad copy."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from eovsam.errors import WeightsError
from eovsam.utils.atomic_files import get_cache_directory, write_atomically
from eovsam.utils.state_dict import StateDict

# The checksum is a tensor because safetensors writes metadata keys in a nondeterministic order.
CHECKSUM_KEY = "eovsam_crc32"
MIN_CACHED_VERIFICATION_BYTES = 2**26  # smaller files are verified at every load
PUBLISHED_SHA256_DIGESTS = (
    "717ee1cf425396945fb38dbc6977262e115daf80230db4f5cf657004732ebda4",  # eovsam.pth
    "9999e2341ceef5e136daa386eecb55cb414446a00ac2b55eb2dfd2f7c3cf8c9e",  # sam3.pt
    "bace44df72e750bc8555ea6979cc19d1a87e12ade89582edfe090513d5d6aab9",  # C-RADIOv4-H
)


def _compute_checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of every key, shape and value. Files store it, so it must never change."""
    crc = 0
    for key, tensor in sorted(tensors.items()):
        crc = zlib.crc32(json.dumps([key, list(tensor.shape)]).encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.flatten().contiguous().view(torch.uint8).numpy().data, crc)
    return crc


def build_checksum_error(path: Path) -> WeightsError:
    """Build the error that reports a checksum mismatch.

    Args:
        path: The corrupted file.

    Returns:
        The error, for the caller to raise.
    """
    return WeightsError(
        f"{path} is corrupted: it does not match its checksum. Delete it, and download or copy it "
        "again."
    )


def serialize_with_checksum(
    tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> bytes:
    """Serialize tensors as safetensors, adding their checksum under `CHECKSUM_KEY`.

    Args:
        tensors: Tensors by key, on any device.
        metadata: The safetensors metadata. The checksum does not cover it.

    Returns:
        The file content.
    """
    tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    return save(tensors | {CHECKSUM_KEY: torch.tensor(_compute_checksum(tensors))}, metadata)


def verify_and_strip_checksum(tensors: StateDict) -> StateDict | None:
    """Verify the checksum that `serialize_with_checksum` added, and remove it.

    Args:
        tensors: All tensors of a file.

    Returns:
        The other tensors, or None if the checksum is missing or does not match.
    """
    payload = {key: tensor for key, tensor in tensors.items() if key != CHECKSUM_KEY}
    if CHECKSUM_KEY in tensors and tensors[CHECKSUM_KEY].tolist() == _compute_checksum(payload):
        return payload
    return None


def read_cache_entry(path: Path) -> StateDict | None:
    """Read a cache file whose content came from `serialize_with_checksum`.

    Args:
        path: The cache file.

    Returns:
        Its tensors, or None if the file is missing or corrupted.
    """
    try:
        return verify_and_strip_checksum(load(path.read_bytes()))
    except OSError, SafetensorError:
        return None


def _compute_sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_hub_sha256(path: Path) -> str | None:
    """Return the SHA-256 of a file in the Hugging Face cache, which names each blob by its hash.

    huggingface_hub has no offline equivalent: `hf_hub_download` checks only the size of an HTTP
    download, and `verify_repo_checksums` requests the expected hashes from the hub at every call.
    """
    target = path.readlink() if path.is_symlink() else path
    is_blob = target.parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", target.name)
    return target.name if is_blob else None


def _is_archive_intact(path: Path) -> bool:
    """Check the CRCs of the zip archive that `torch.save` wrote, which `torch.load` ignores."""
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        # Every CRC is 0 if the file was saved with `save.compute_crc32` disabled.
        if not any(member.CRC for member in archive.infolist()) or archive.testzip() is None:
            return True
    # A published file is valid even if `zipfile` rejects its archive structure.
    return _compute_sha256(path) in PUBLISHED_SHA256_DIGESTS


def verify_external_file(path: Path, is_archive: bool = False) -> None:
    """Verify a file without an eovsam checksum against its hub SHA-256, or else its zip CRCs.

    A file that has neither is accepted. A large file that passes gets a marker in the eovsam cache,
    and is not read again until its size or modification time changes.

    Args:
        path: The weights file.
        is_archive: Whether `torch.save` wrote it.

    Raises:
        WeightsError: If the file is corrupted.
    """
    expected_sha256 = _get_hub_sha256(path)
    if not expected_sha256 and not is_archive:
        return
    stat = path.stat()
    cache_key = repr((path.resolve(), stat.st_size, stat.st_mtime_ns)).encode()
    marker_path = get_cache_directory() / "checked" / hashlib.sha256(cache_key).hexdigest()[:32]
    if marker_path.exists():
        return
    is_intact = (
        _compute_sha256(path) == expected_sha256 if expected_sha256 else _is_archive_intact(path)
    )
    if not is_intact:
        raise build_checksum_error(path.resolve())
    if stat.st_size >= MIN_CACHED_VERIFICATION_BYTES:
        # If the marker cannot be written, the next load verifies the file again.
        with suppress(OSError), write_atomically(marker_path) as temporary_path:
            temporary_path.touch()
