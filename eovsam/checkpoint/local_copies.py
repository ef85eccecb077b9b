"""A per-machine index from a frozen part's fingerprint to the path of its local copy."""

import hashlib
import logging
import os
from pathlib import Path

from eovsam.utils.atomic_files import get_cache_directory, write_atomically

logger = logging.getLogger(__name__)


def _get_entry_path(fingerprint: str) -> Path:
    # The fingerprint comes from a weights file, so it may not be a valid file name.
    return get_cache_directory() / "frozen" / hashlib.sha256(fingerprint.encode()).hexdigest()[:32]


def read_local_path(fingerprint: str) -> Path | None:
    """Look up where this machine last read a frozen part from.

    Args:
        fingerprint: The part's fingerprint.

    Returns:
        The recorded path, which may no longer exist, or None if there is no entry.
    """
    try:
        return Path(os.fsdecode(_get_entry_path(fingerprint).read_bytes()))
    except OSError:
        return None


def record_local_path(fingerprint: str, path: Path) -> None:
    """Record the path of a frozen part in the eovsam cache. A failed write is only logged.

    Weights files store no paths, because they are copied between machines.

    Args:
        fingerprint: The part's fingerprint.
        path: The absolute path of the file or directory that holds the part.
    """
    if read_local_path(fingerprint) == path:
        return
    try:
        with write_atomically(_get_entry_path(fingerprint)) as temporary_path:
            temporary_path.write_bytes(os.fsencode(path))
    except OSError as error:
        logger.warning("Cannot record the path %s in the cache. %s", path, error)
