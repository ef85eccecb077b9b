"""A disk cache of backbone features, so that each augmented view is encoded only once."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor

from eovsam.checkpoint.integrity import read_cache_entry, serialize_with_checksum
from eovsam.structures.predictions import Features
from eovsam.utils.atomic_files import remove_temporary_files, write_atomically
from eovsam.utils.state_dict import StateDict

logger = logging.getLogger(__name__)
ENTRY_GLOB = "[0-9a-f]" * 32 + ".safetensors"  # other files are neither counted nor evicted


def _update_mtime(path: Path) -> None:
    """Record a use of the entry at `path` in its modification time."""
    now_ns = time.time_ns()  # has a finer resolution than the file system's clock
    with suppress(OSError):  # the entry was just evicted, or is read-only
        os.utime(path, ns=(now_ns, now_ns))


class FeatureCache:
    """A size-limited, lazily filled cache that any number of processes and runs can use at once.

    When full, it evicts entries that no process has used since this instance was created, least
    recently used first. When none remain it stops inserting: training visits the views in shuffled
    epochs, for which a fixed subset gives the highest hit rate. After an I/O error it logs a
    warning and becomes read-only.

    Args:
        directory: Where the entries are stored. It is created if missing.
        backbone_id: Identifies the backbone's weights and precision. An entry's key is a hash of
            this and the image.
        max_bytes: The limit on the total size of the entries.
    """

    def __init__(self, directory: Path, backbone_id: str, max_bytes: int) -> None:
        self.directory = directory
        self.backbone_id = backbone_id
        self.max_bytes = max_bytes
        self._total_bytes_path = directory / ".bytes"  # accessed only under the lock
        self._evictable_entries: list[tuple[int, Path]] = []  # (mtime_ns, path), oldest last
        self._is_writable = True
        with self._disable_on_error(), self._create_lock():
            remove_temporary_files(directory, min_age_seconds=3600)
            stats = self._stat_entries()
            self._evictable_entries = sorted(
                ((stat.st_mtime_ns, path) for path, stat in stats.items()), reverse=True
            )
            self._reserve_space(sum(stat.st_size for stat in stats.values()), 0)

    def __call__(self, images: Tensor, extract_features: Callable[[Tensor], Features]) -> Features:
        """Read each image's features, computing and storing those that are missing.

        Args:
            images: [B, 3, H, W], uint8.
            extract_features: Called at most once, on the images that miss the cache.

        Returns:
            The features of all B images, on the CPU and in bf16 for hits and misses alike.
        """
        paths = [self._get_entry_path(image) for image in images.cpu()]
        entries = {i: entry for i, path in enumerate(paths) if (entry := read_cache_entry(path))}
        for i in entries:
            _update_mtime(paths[i])
        missing_indices = [i for i in range(len(paths)) if i not in entries]
        if missing_indices:
            features = extract_features(images[missing_indices])
            for i, f_sam, f_siglip in zip(missing_indices, *features, strict=True):
                entries[i] = {"sam": f_sam.bfloat16().cpu(), "siglip": f_siglip.bfloat16().cpu()}
                if self._is_writable:
                    self._write_entry(paths[i], entries[i])
        return Features(
            *(torch.stack([entries[i][key] for i in range(len(paths))]) for key in Features._fields)
        )

    def load_entry(self, image: Tensor, key: str, compute: Callable[[], StateDict]) -> StateDict:
        """Read any tensors that derive from an image's features, computing them if missing.

        Args:
            image: The uint8 pixels, on the CPU.
            key: Identifies everything else that the tensors depend on, apart from the backbone.
            compute: Returns the tensors, contiguous and on the CPU.

        Returns:
            The stored or computed tensors.
        """
        path = self._get_entry_path(image, key)
        if entry := read_cache_entry(path):
            _update_mtime(path)
            return entry
        entry = compute()
        if self._is_writable:
            self._write_entry(path, entry)
        return entry

    def _get_entry_path(self, image: Tensor, key: str = "") -> Path:
        digest = hashlib.sha256(f"{self.backbone_id}{key}{tuple(image.shape)}".encode())
        digest.update(image.contiguous().numpy())
        return self.directory / f"{digest.hexdigest()[:32]}.safetensors"

    def _create_lock(self) -> FileLock:
        self.directory.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory / ".lock", timeout=60)

    @contextmanager
    def _disable_on_error(self) -> Iterator[None]:
        """Suppress an `OSError`, log it, and disable further writes."""
        try:
            yield
        except OSError as error:
            logger.warning("Disabling writes to the feature cache %s: %s", self.directory, error)
            self._is_writable = False

    def _stat_entries(self) -> dict[Path, os.stat_result]:
        return {path: path.stat() for path in self.directory.glob(ENTRY_GLOB)}

    def _read_total_bytes(self) -> int:
        try:
            return int(self._total_bytes_path.read_bytes())
        except FileNotFoundError, ValueError:  # for example, the directory was emptied
            return sum(stat.st_size for stat in self._stat_entries().values())

    def _reserve_space(self, total_bytes: int, required_bytes: int) -> bool:
        """Evict entries until `required_bytes` more fit, and return whether they do.

        The total on disk is updated before the entry is written, so a killed process can only
        cause an overestimate. The caller must hold the lock.
        """
        while total_bytes + required_bytes > self.max_bytes and self._evictable_entries:
            initial_mtime_ns, path = self._evictable_entries.pop()
            # On Windows, deleting a file that is being read raises PermissionError.
            with suppress(FileNotFoundError, PermissionError):
                stat = path.stat()
                if stat.st_mtime_ns == initial_mtime_ns:
                    path.unlink()
                    total_bytes -= stat.st_size
        has_space = total_bytes + required_bytes <= self.max_bytes
        if has_space:
            total_bytes += required_bytes
        self._total_bytes_path.write_text(str(total_bytes))
        return has_space

    def _write_entry(self, path: Path, entry: StateDict) -> None:
        content = serialize_with_checksum(entry)
        with self._disable_on_error(), self._create_lock():
            total_bytes = self._read_total_bytes()
            # An existing file is corrupt, or was just written by another process.
            with suppress(FileNotFoundError):
                size_bytes = path.stat().st_size
                path.unlink()
                total_bytes -= size_bytes
            if self._reserve_space(total_bytes, len(content)):
                with write_atomically(path) as temporary_path:
                    temporary_path.write_bytes(content)
                _update_mtime(path)
