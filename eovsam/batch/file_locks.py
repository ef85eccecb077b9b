"""File locks that coordinate the workers of an output directory.

The operating system releases a worker's locks when its process is killed.
"""

import hashlib
import os
import time
import uuid
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from eovsam.batch.inputs import InputFile
from eovsam.errors import InputError

POLL_INTERVAL_SECONDS = 0.1


def _try_acquire_lock(path: Path) -> FileLock | None:
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    return lock


def _delete_lock(lock: FileLock) -> None:
    """Release `lock` and delete its file.

    Two workers may then lock different inodes of this path. That is harmless, because both see
    that the input is complete.
    """
    lock.release()
    with suppress(OSError):  # Windows cannot delete a file that another worker has open
        Path(lock.lock_file).unlink()


class WorkerLocks:
    """The locks of one worker, as a context manager that releases them on exit.

    There are three types: one lock for the directory, one per input, and one `*.worker` lock per
    registered worker.

    Args:
        output_directory: The job's output directory. If it is read-only, the directory lock and
            registration are skipped.
    """

    def __init__(self, output_directory: Path) -> None:
        self._lock_directory = output_directory / ".eovsam-workers"
        self._is_read_only = output_directory.exists() and not os.access(output_directory, os.W_OK)
        self._input_locks: dict[InputFile, FileLock] = {}
        self._worker_lock: FileLock | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        for file in list(self._input_locks):
            self.release_input(file)
        if self._worker_lock and error_type:
            self._worker_lock.release()  # the remaining file marks the job as interrupted
        elif self._worker_lock:
            _delete_lock(self._worker_lock)

    def lock_output_directory(self) -> AbstractContextManager:
        """Create the lock that serializes operations on the entire output directory.

        Returns:
            A context manager that blocks until it has acquired the lock.
        """
        return nullcontext() if self._is_read_only else FileLock(self._lock_directory / "turn")

    def has_other_workers(self, settings_digest: str) -> bool:
        """Look for other workers' lock files. The caller must hold the directory lock.

        Args:
            settings_digest: This worker's `ModelSetup.settings_digest`.

        Returns:
            Whether another worker is running or was interrupted.

        Raises:
            InputError: A running worker has a different `settings_digest`.
        """
        lock_paths = list(self._lock_directory.glob("*.worker"))
        for path in (path for path in lock_paths if not path.name.startswith(settings_digest)):
            if (lock := _try_acquire_lock(path)) is None:
                raise InputError(
                    f"A job with other settings is writing to {self._lock_directory.parent}. "
                    "Choose another --output, or run both with the same options, including "
                    "--precision."
                )
            lock.release()
        return bool(lock_paths)

    def register_worker(self, settings_digest: str) -> None:
        """Create this worker's lock file, and delete those of interrupted workers.

        The caller must hold the directory lock.

        Args:
            settings_digest: This worker's `ModelSetup.settings_digest`.
        """
        if self._is_read_only:
            return
        for path in self._lock_directory.glob("*.worker"):
            if lock := _try_acquire_lock(path):
                _delete_lock(lock)
        lock_name = f"{settings_digest}-{uuid.uuid4().hex}.worker"
        self._worker_lock = _try_acquire_lock(self._lock_directory / lock_name)

    def try_acquire_input(self, file: InputFile) -> bool:
        """Lock an input without blocking.

        After acquiring it, inspect its results again: another worker may have just written them.

        Args:
            file: The input to lock.

        Returns:
            False if another worker holds the lock.
        """
        lock_name = hashlib.sha256(os.fsencode(file.stem.as_posix())).hexdigest()[:32]
        if lock := _try_acquire_lock(self._lock_directory / lock_name):
            self._input_locks[file] = lock
        return lock is not None

    def release_input(self, file: InputFile) -> None:
        """Unlock an input, if this worker holds its lock.

        Args:
            file: The input to unlock.
        """
        if lock := self._input_locks.pop(file, None):
            _delete_lock(lock)

    def wait_for_input(self, file: InputFile) -> None:
        """Block until the worker that holds an input's lock releases it or exits.

        Args:
            file: The input to wait for. It is unlocked on return.
        """
        while not self.try_acquire_input(file):
            time.sleep(POLL_INTERVAL_SECONDS)
        self.release_input(file)
