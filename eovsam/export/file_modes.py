"""Permissions of the files that show an input's pixels: never wider than the input's."""

import os
import stat
from pathlib import Path
from typing import BinaryIO

DEFAULT_FILE_MODE = 0o666  # as `open` uses; the umask is applied to it


def get_copy_mode(source_path: Path) -> int:
    """Get the mode for a file that is derived from another.

    Args:
        source_path: The input file. It need not exist, as for a result from another machine.

    Returns:
        Its read and write permission bits, or `DEFAULT_FILE_MODE` if it does not exist.
    """
    # On Windows, a mode only sets the read-only attribute, which would prevent a later replacement.
    if os.name == "nt" or not source_path.is_file():
        return DEFAULT_FILE_MODE
    return stat.S_IMODE(source_path.stat().st_mode) & DEFAULT_FILE_MODE


def create_file(path: Path, mode: int) -> BinaryIO:
    """Create a file that has its final permissions before any content is written.

    Args:
        path: A path that does not exist.
        mode: The permission bits. The umask is applied to them.

    Returns:
        The file, open for reading and writing even if `mode` is read-only.
    """
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))
