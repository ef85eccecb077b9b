"""The on-disk cache of text embeddings."""

import hashlib
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from eovsam.checkpoint.integrity import read_cache_entry, serialize_with_checksum
from eovsam.utils.atomic_files import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)
MAX_CACHE_BYTES = 256 * 2**20  # for each encoder
BLOCK_BYTES = 4096  # a file occupies a whole number of blocks
WRITES_PER_EVICTION = 256  # each eviction lists the directory


class EmbeddingCache:
    """One encoder's embeddings, with a file per name so that processes can write concurrently.

    Beyond `MAX_CACHE_BYTES`, the least recently used entries are deleted.

    Args:
        encoder_id: Identifies the encoder's weights and settings. It names the cache directory.
    """

    def __init__(self, encoder_id: str) -> None:
        self.directory = get_cache_directory() / "text" / encoder_id
        self._write_count = 0

    def _get_entry_path(self, name: str) -> Path:
        return self.directory / hashlib.sha256(name.encode()).hexdigest()[:32]

    def _evict_entries(self) -> None:
        entries = []
        for path in self.directory.glob("[!.]*"):  # hidden files are writes in progress
            with suppress(FileNotFoundError):  # another process has just evicted it
                stat = path.stat()
                entries.append((stat.st_mtime_ns, math.ceil(stat.st_size / BLOCK_BYTES), path))
        total_bytes = 0
        for _, block_count, path in sorted(entries, reverse=True):
            total_bytes += block_count * BLOCK_BYTES
            if total_bytes > MAX_CACHE_BYTES:
                path.unlink(missing_ok=True)

    def read_embeddings(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Read cached embeddings.

        Args:
            names: The names to look up.

        Returns:
            The embeddings by name, omitting missing and corrupted entries.
        """
        entries = {name: read_cache_entry(self._get_entry_path(name)) for name in names}
        embeddings = {name: entry["rows"] for name, entry in entries.items() if entry}
        for name in embeddings:
            with suppress(OSError):  # the cache may be read-only
                os.utime(self._get_entry_path(name))  # the modification time records the last use
        return embeddings

    def write_embeddings(self, embeddings: Mapping[str, Tensor]) -> None:
        """Write cache entries atomically. A failed write is only logged.

        Args:
            embeddings: The embeddings by name.
        """
        try:
            for name, tensor in embeddings.items():
                with write_atomically(self._get_entry_path(name)) as temporary_path:
                    temporary_path.write_bytes(serialize_with_checksum({"rows": tensor}))
                if self._write_count % WRITES_PER_EVICTION == 0:
                    self._evict_entries()
                self._write_count += 1
        except OSError as error:
            logger.warning(
                "Cannot cache text embeddings (%s). Set EOVSAM_CACHE to a writable directory.",
                error,
            )
