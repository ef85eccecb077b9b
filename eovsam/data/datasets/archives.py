"""Fetching and unpacking the archives of a dataset. An incomplete directory is never visible."""

import gzip
import shutil
import tarfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path

from eovsam.data.datasets.download import (
    CHUNK_BYTES,
    CorruptArchiveError,
    DownloadError,
    PartialDownload,
    check_free_space,
    verify_checksum,
)
from eovsam.data.datasets.sources import Archive
from eovsam.utils.progress import track_progress

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz")


def _extract_zip(path: Path, directory: Path, description: str) -> None:
    with zipfile.ZipFile(path) as archive:
        members = [item for item in archive.infolist() if not item.filename.startswith("__MACOSX")]
        check_free_space(directory, sum(member.file_size for member in members), description)
        for member in track_progress(members, description):
            archive.extract(member, directory)  # verifies the CRC, and stays within `directory`


def _extract_tar(path: Path, directory: Path, description: str) -> None:
    with tarfile.open(path) as archive:
        members = archive.getmembers()
        assert archive.fileobj is not None
        while archive.fileobj.read(CHUNK_BYTES):  # gzip verifies its CRC at the end of the stream
            pass
        check_free_space(directory, sum(member.size for member in members), description)
        archive.extractall(directory, track_progress(members, description), filter="data")


def _merge_directory(source: Path, destination: Path) -> None:
    """Move the entries that `destination` lacks into it. Existing files are never replaced."""
    for path in source.iterdir():
        if not (destination / path.name).exists():
            path.move_into(destination)
        elif path.is_dir():
            _merge_directory(path, destination / path.name)


def _unpack_archive(archive: Archive, path: Path, directory: Path) -> None:
    """Verify the file `path`, unpack it in a staging directory, and move the result into place."""
    if archive.checksum:
        verify_checksum(path, archive.checksum)
    if not archive.name.endswith(ARCHIVE_SUFFIXES):
        path.replace(directory / archive.name)
        return
    staging_directory = directory / f".{archive.name}.unpacking"
    shutil.rmtree(staging_directory, ignore_errors=True)  # left by a killed process
    staging_directory.mkdir()
    try:
        extract = _extract_zip if archive.name.endswith(".zip") else _extract_tar
        extract(path, staging_directory, f"Unpacking {archive.name}")
        for name in archive.inner_archives:
            if (inner_path := staging_directory / name).exists():
                _extract_zip(inner_path, staging_directory, f"Unpacking {inner_path.name}")
                inner_path.unlink()
        if missing := [name for name in archive.outputs if not (staging_directory / name).exists()]:
            raise CorruptArchiveError(f"{path} does not contain {missing[0]}.")
        _merge_directory(staging_directory, directory)
    except (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise CorruptArchiveError(f"{path} is not a valid archive: {reason}.") from error
    finally:
        shutil.rmtree(staging_directory)


def _create_download(archive: Archive, root: Path) -> PartialDownload:
    return PartialDownload(archive.url, root / archive.directory / f"{archive.name}.part")


@contextmanager
def _add_download_advice(archive: Archive, root: Path) -> Generator[None]:
    try:
        yield
    except DownloadError as error:
        raise DownloadError(
            f"{error} Run the command again to resume, or get the file elsewhere and save it as "
            f"{root / archive.directory / archive.name}."
        ) from error


def _check_space_for_downloads(archives: Sequence[Archive], root: Path) -> None:
    """Check that every address works, and that each file system has room, before any download."""
    sizes_by_device: dict[int, list[tuple[PartialDownload, int]]] = defaultdict(list)
    for archive in archives:
        download = _create_download(archive, root)
        download.path.parent.mkdir(parents=True, exist_ok=True)
        with _add_download_advice(archive, root):
            size = download.fetch_remote_size()
        sizes_by_device[download.path.parent.stat().st_dev].append((download, size))
    for items in sizes_by_device.values():
        downloads, sizes = zip(*items, strict=True)
        # Compressed images unpack to about their archive's size, and one archive exists at a time.
        peak_bytes = sum(sizes) + max(sizes) - sum(item.get_local_size() for item in downloads)
        check_free_space(downloads[0].path.parent, peak_bytes, "Downloading and unpacking")


def install_archives(archives: Sequence[Archive], root: Path, should_download: bool) -> None:
    """Unpack each archive whose outputs are missing.

    An archive that the user has put in its directory is used and kept. A downloaded one is deleted
    once it is unpacked.

    Args:
        archives: The files of a dataset.
        root: The datasets root.
        should_download: Whether to download the archives that are not on disk, or to skip them.

    Raises:
        DownloadError: If an archive is unavailable.
        CorruptArchiveError: If an archive is invalid. A downloaded one is deleted.
        EovsamError: If the disk has too little free space.
    """
    remote_archives = []
    for archive in archives:
        directory = root / archive.directory
        if all((directory / name).exists() for name in archive.outputs):
            continue
        if (directory / archive.name).exists():
            _unpack_archive(archive, directory / archive.name, directory)
        elif should_download:
            remote_archives.append(archive)
    _check_space_for_downloads(remote_archives, root)
    for archive in remote_archives:
        download = _create_download(archive, root)
        with _add_download_advice(archive, root):
            download.download_file()
        try:
            _unpack_archive(archive, download.path, root / archive.directory)
        except CorruptArchiveError as error:
            download.delete_files()
            raise CorruptArchiveError(
                f"{error} It was deleted. Run the command again to download {archive.url} anew."
            ) from error
        download.delete_files()
