"""Export archives and their staging directory, which hold copies of the user's images."""

import shutil
import tempfile
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock

from filelock import FileLock, Timeout

from eovsam.export.result_files import RESULT_MARKER_NAME
from eovsam.server.image_sources import replace_surrogates

STAGING_DIRECTORY_NAME = ".export"
STAGING_LOCK_NAME = ".export.lock"
CHUNK_BYTES = 2**20


@contextmanager
def create_staging_directory(label_directory: Path) -> Generator[Path]:
    """Create the private directory that a dataset is written to before it is zipped.

    Args:
        label_directory: The parent directory. Processes that share it export one at a time.

    Yields:
        The empty directory, which is deleted when the block exits.
    """
    label_directory.mkdir(parents=True, exist_ok=True)
    staging_directory = label_directory / STAGING_DIRECTORY_NAME
    with FileLock(label_directory / STAGING_LOCK_NAME):
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(mode=0o700)
        try:
            yield staging_directory
        finally:
            shutil.rmtree(staging_directory)


def remove_stale_staging_directory(label_directory: Path) -> None:
    """Delete the staging directory of a process that was killed during an export.

    Args:
        label_directory: The labels directory.
    """
    if (staging_directory := label_directory / STAGING_DIRECTORY_NAME).exists():
        with suppress(Timeout), FileLock(label_directory / STAGING_LOCK_NAME, timeout=0):
            shutil.rmtree(staging_directory, ignore_errors=True)


class ExportArchive:
    """A zip file without a path, which the operating system deletes when the process ends.

    Args:
        directory: The dataset to zip. Each top-level subdirectory gets a marker file, so that its
            images are not listed as photos if the archive is extracted among them.

    Attributes:
        byte_count: The size of the zip file.
    """

    def __init__(self, directory: Path) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)
        self._lock = Lock()
        with zipfile.ZipFile(self._file, "w", strict_timestamps=False) as archive:
            for path in sorted(directory.rglob("*")):
                name = replace_surrogates(path.relative_to(directory).as_posix())
                is_text = path.suffix in (".json", ".txt")
                archive.write(path, name, zipfile.ZIP_DEFLATED if is_text else zipfile.ZIP_STORED)
                if path.parent == directory and path.is_dir():
                    archive.writestr(f"{name}/{RESULT_MARKER_NAME}", b"")
        self.byte_count = self._file.tell()

    def read_chunks(self) -> Iterator[bytes]:
        """Read the zip file. Several downloads may do so concurrently.

        Yields:
            Consecutive chunks of at most `CHUNK_BYTES`.
        """
        for offset in range(0, self.byte_count, CHUNK_BYTES):
            with self._lock:
                self._file.seek(offset)
                chunk = self._file.read(CHUNK_BYTES)
            yield chunk

    def close(self) -> None:
        """Delete the zip file."""
        self._file.close()
