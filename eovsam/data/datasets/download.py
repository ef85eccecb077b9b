"""Resumable HTTP downloads, with checks of the free disk space and of the checksum."""

import hashlib
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import httpx2

from eovsam.errors import EovsamError
from eovsam.utils.progress import console, create_byte_progress

TIMEOUT_SECONDS = 60
RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 16)
TRANSIENT_STATUS_CODES = (408, 429, 500, 502, 503, 504)
CHUNK_BYTES = 1 << 20


class DownloadError(EovsamError):
    """A file cannot be downloaded."""


class CorruptArchiveError(EovsamError):
    """A downloaded file is truncated or corrupt, or is not the expected file."""


def check_free_space(directory: Path, required_bytes: int, purpose: str) -> None:
    """Check that a file system has enough free space.

    Args:
        directory: An existing directory on the file system.
        required_bytes: The space that is needed.
        purpose: The start of the error message, such as "Unpacking a.zip".

    Raises:
        EovsamError: If less space is free.
    """
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise EovsamError(
            f"{purpose} needs {required_bytes / 1e9:.2f} GB, but {directory} has "
            f"{free_bytes / 1e9:.2f} GB free. Free some space, or set DETECTRON2_DATASETS."
        )


def verify_checksum(path: Path, checksum: str) -> None:
    """Compare a file's digest with the published one.

    Args:
        path: The file.
        checksum: "algorithm:hexadecimal digest".

    Raises:
        CorruptArchiveError: If the digests differ.
    """
    algorithm, expected = checksum.split(":")
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with create_byte_progress() as bar, bar.open(path, "rb", description="Verifying") as file:
        while chunk := file.read(CHUNK_BYTES):
            digest.update(chunk)
    if (actual := digest.hexdigest()) != expected:
        raise CorruptArchiveError(f"{path} has the {algorithm} digest {actual}, not {expected}.")


class PartialDownload:
    """A download into a file, which continues from the bytes that the file already has.

    Args:
        url: The address.
        path: The local file. A sibling file stores the remote version that its bytes are from.
    """

    def __init__(self, url: str, path: Path) -> None:
        self.url, self.path = url, path
        self._validator_path = path.with_name(f"{path.name}.version")

    def get_local_size(self) -> int:
        """Return the number of bytes that have been received."""
        return self.path.stat().st_size if self.path.exists() else 0

    def delete_files(self) -> None:
        """Discard the received bytes."""
        self.path.unlink(missing_ok=True)
        self._validator_path.unlink(missing_ok=True)

    def _run_with_retries[Output](self, request: Callable[[httpx2.Client], Output]) -> Output:
        """Repeat `request` after transient errors. An attempt that adds bytes resets the count."""
        failure_count, max_size = 0, self.get_local_size()
        headers = {"Accept-Encoding": "identity"}  # byte ranges must refer to the stored file
        with httpx2.Client(
            headers=headers, timeout=TIMEOUT_SECONDS, follow_redirects=True
        ) as client:
            while True:
                try:
                    return request(client)
                except httpx2.HTTPStatusError as error:
                    reason = f"HTTP {error.response.status_code} {error.response.reason_phrase}"
                    is_transient = error.response.status_code in TRANSIENT_STATUS_CODES
                except httpx2.RequestError as error:
                    reason, is_transient = str(error) or type(error).__name__, True
                if self.get_local_size() > max_size:
                    failure_count, max_size = 0, self.get_local_size()
                if not is_transient or failure_count == len(RETRY_DELAYS_SECONDS):
                    raise DownloadError(f"Cannot download {self.url}: {reason.rstrip('.')}.")
                console.print(f"Retrying {self.url}: {reason}")
                time.sleep(RETRY_DELAYS_SECONDS[failure_count])
                failure_count += 1

    def fetch_remote_size(self) -> int:
        """Ask the server for the file's size.

        Returns:
            The size in bytes, or 0 if the server does not state it.

        Raises:
            DownloadError: If the file is unavailable.
        """

        def request_size(client: httpx2.Client) -> int:
            with client.stream("GET", self.url) as response:  # some servers refuse HEAD
                return int(response.raise_for_status().headers.get("Content-Length", 0))

        return self._run_with_retries(request_size)

    def _request_remaining_bytes(self, client: httpx2.Client) -> None:
        offset = self.get_local_size()
        headers = {"Range": f"bytes={offset}-"} if offset else {}
        validator = self._validator_path.read_text() if self._validator_path.exists() else ""
        if offset and validator:  # the server then sends the whole file if it has changed
            headers["If-Range"] = validator
        with client.stream("GET", self.url, headers=headers) as response:
            if offset and response.status_code == httpx2.codes.RANGE_NOT_SATISFIABLE:
                return  # the file is complete
            if response.raise_for_status().status_code != httpx2.codes.PARTIAL_CONTENT:
                offset = 0
            length = int(response.headers.get("Content-Length", 0))
            with open(self.path, "ab" if offset else "wb") as file, create_byte_progress() as bar:
                etag = response.headers.get("ETag", "")
                if not etag.startswith('"'):  # If-Range does not accept a weak ETag
                    etag = response.headers.get("Last-Modified", "")
                self._validator_path.write_text(etag)
                total = offset + length if length else None
                task = bar.add_task(self.url.rpartition("/")[2], total=total, completed=offset)
                for chunk in response.iter_bytes():
                    bar.advance(task, file.write(chunk))

    def download_file(self) -> None:
        """Download the rest of the file, or all of it if the server cannot resume.

        Raises:
            DownloadError: If the file is unavailable. The received bytes are kept.
        """
        self._run_with_retries(self._request_remaining_bytes)
