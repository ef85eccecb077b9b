"""Unique, length-limited names for output files."""

import hashlib
import itertools
import os
from pathlib import Path

MAX_NAME_BYTES = 255


def append_suffix(stem: Path, suffix: str) -> Path:
    """Append text to a file name, within the file system's length limit.

    Args:
        stem: Path whose name is extended. Any dots in it are preserved.
        suffix: ASCII text to append.

    Returns:
        The new path. A name that would be too long is truncated and made unique by a hash.
    """
    name = os.fsencode(stem.name)
    if len(name) + len(suffix) <= MAX_NAME_BYTES:
        return stem.with_name(stem.name + suffix)
    prefix = name[:200].decode(errors="ignore")
    return stem.with_name(f"{prefix}-{hashlib.sha256(name).hexdigest()[:16]}{suffix}")


def normalize_stem(stem: Path) -> str:
    """Compute a comparison key for a stem, since some file systems are case-insensitive.

    Args:
        stem: Relative path without a suffix.

    Returns:
        The lowercase POSIX path.
    """
    return stem.as_posix().lower()


class StemAllocator:
    """Assigns each image an output stem that is unique, ignoring case."""

    def __init__(self) -> None:
        self._used_keys: set[str] = set()

    def allocate_stem(self, *preferred_stems: Path) -> Path:
        """Reserve an unused stem.

        Args:
            *preferred_stems: Candidates, in order of preference.

        Returns:
            The first unused candidate, or else the last with `-2`, `-3`, ... appended.
        """
        fallbacks = (append_suffix(preferred_stems[-1], f"-{n}") for n in itertools.count(2))
        candidates = itertools.chain(preferred_stems, fallbacks)
        stem = next(stem for stem in candidates if normalize_stem(stem) not in self._used_keys)
        self._used_keys.add(normalize_stem(stem))
        return stem
