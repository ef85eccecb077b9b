"""Recursive search for image files in a directory."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from eovsam.errors import InputError

# DNG cannot be decoded. It is listed so that such files cause an error instead of being skipped.
IMAGE_SUFFIX_PATTERN = re.compile(
    r"\.(jpe?g|jpe|jfif|jp2|j2k|png|bmp|gif|tiff?|webp|avif|p[pgbn]m|hei[cf]|hif|dng)", re.I
)


def raise_directory_error(error: OSError) -> None:
    """Report an unreadable directory as an input error.

    Args:
        error: The error from listing the directory.

    Raises:
        InputError: Always.
    """
    raise InputError(f"Cannot read the directory {error.filename}: {error.strerror}") from error


def find_image_files(
    directory: Path,
    skip_marker: str = "",
    on_error: Callable[[OSError], None] = raise_directory_error,
) -> list[Path]:
    """List the image files under a directory, following symbolic links and skipping hidden names.

    Args:
        directory: Root of the search.
        skip_marker: Subdirectories that contain a file of this name are skipped.
        on_error: Called for each directory that cannot be listed.

    Returns:
        Sorted paths, relative to `directory`.

    Raises:
        InputError: If `directory` is not a directory.
    """
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    paths: list[Path] = []
    visited = set()
    for parent, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        relative_parent = Path(parent).relative_to(directory)
        resolved_parent = Path(parent).resolve()
        if resolved_parent in visited or (skip_marker in names and relative_parent.parts):
            subdirectories.clear()
            continue
        visited.add(resolved_parent)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [relative_parent / name for name in names if not name.startswith(".")]
    return sorted(path for path in paths if IMAGE_SUFFIX_PATTERN.fullmatch(path.suffix))
