"""Atomic writes, which leave no partial file after a kill or a full disk, and the cache path."""

import os
import re
import shutil
import time
import uuid
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from eovsam.errors import EovsamError, InputError


class WriteError(EovsamError, OSError):
    """A write failed. `filename` is the destination path, never a temporary path."""

    def __str__(self) -> str:
        return f"Cannot write {self.filename}: {self.strerror}"


def get_cache_directory() -> Path:
    """Get the directory of eovsam's caches, without creating it.

    Returns:
        `$EOVSAM_CACHE` if set, else `$XDG_CACHE_HOME/eovsam`, else `~/.cache/eovsam`.
    """
    cache_root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("EOVSAM_CACHE") or Path(cache_root) / "eovsam")


@contextmanager
def _wrap_write_errors(path: Path) -> Generator[None]:
    """Make the exceptions raised in the block name the destination `path`."""
    try:
        yield
    except EovsamError:
        raise
    except OSError as error:
        reason = error.strerror or str(error)
        if error.filename and not re.search(r"\.(partial|unfinished)", str(error.filename)):
            reason += f" ({error.filename})"  # a parent directory, or the source of a copy
        raise WriteError(error.errno, reason, str(path)) from error
    except Exception as error:  # some libraries report a full disk with a custom exception type
        error.add_note(f"While writing {path}")
        raise


@contextmanager
def write_atomically(path: Path, durable: bool = False) -> Generator[Path]:
    """Write a file under a temporary name, and rename it to `path` if the block succeeds.

    Args:
        path: Destination file. Missing parent directories are created.
        durable: Call `fsync` before the rename, so that the content survives a power failure.

    Yields:
        The temporary path to write to.

    Raises:
        WriteError: The block or the rename raised `OSError`.
    """
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    with _wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            if durable:
                with open(temporary_path, "r+b") as file:  # fsync needs write access on Windows
                    os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def _get_staging_directory(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")


def recover_group_write(path: Path) -> None:
    """Commit or roll back a `write_group_atomically` call that was interrupted at any step.

    Afterwards, either all old entries or all new entries are present.

    Args:
        path: The path given to `write_group_atomically`.
    """
    staging_directory = _get_staging_directory(path)
    if not staging_directory.exists():
        return
    old_directory, ready_directory = staging_directory / "old", staging_directory / "ready"
    source_directory = ready_directory if ready_directory.exists() else old_directory
    for entry in sorted(source_directory.glob("*")):
        if not path.with_name(entry.name).exists(follow_symlinks=False):
            entry.rename(path.with_name(entry.name))
    with suppress(OSError):  # the next call retries the cleanup
        if old_directory.exists():
            # Deleted before `ready`, so that a partially deleted backup is never restored.
            shutil.rmtree(old_directory)
        shutil.rmtree(staging_directory)


@contextmanager
def write_group_atomically(path: Path) -> Generator[Path]:
    """Write a file or directory and any sibling entries as one transaction.

    If the block succeeds, each staged entry replaces the entry of the same name in `path.parent`.
    Old entries are moved to a backup first, because Windows cannot rename onto a directory, and
    are deleted last.

    Args:
        path: Destination file or directory.

    Yields:
        The staging path for `path`. Write sibling entries into its parent directory.

    Raises:
        WriteError: The block or a rename raised `OSError`.
    """
    staging_directory = _get_staging_directory(path)
    new_directory, old_directory = staging_directory / "new", staging_directory / "old"
    with _wrap_write_errors(path):
        recover_group_write(path)
        try:
            new_directory.mkdir(parents=True)
            old_directory.mkdir()
            yield new_directory / path.name
            for entry in new_directory.iterdir():
                if path.with_name(entry.name).exists(follow_symlinks=False):
                    path.with_name(entry.name).rename(old_directory / entry.name)
            new_directory.rename(staging_directory / "ready")
        finally:
            recover_group_write(path)


@contextmanager
def write_directory_atomically(path: Path, replace: bool = False) -> Generator[Path]:
    """Fill a staging directory, and rename it to `path` if the block succeeds.

    Args:
        path: Destination directory.
        replace: Allow replacing a non-empty directory.

    Yields:
        The empty staging directory.

    Raises:
        InputError: `path` is not empty and `replace` is false.
        WriteError: The block or a rename raised `OSError`.
    """
    resolved_path = path.resolve()  # so that a symlink to another disk is preserved
    recover_group_write(resolved_path)
    if not replace and path.exists() and any(path.iterdir()):
        raise InputError(f"{path} is not empty. Specify a new or empty directory.")
    with write_group_atomically(resolved_path) as staging_directory:
        staging_directory.mkdir()
        yield staging_directory


def remove_temporary_files(directory: Path, min_age_seconds: float = 0) -> None:
    """Delete the temporary files of `write_atomically` calls whose process was killed.

    Args:
        directory: Directory to clean, non-recursively.
        min_age_seconds: Keep files modified more recently than this.
    """
    for path in directory.glob(".*.partial"):
        with suppress(FileNotFoundError):  # a running job has just renamed it
            if time.time() - path.stat().st_mtime >= min_age_seconds:
                path.unlink()
