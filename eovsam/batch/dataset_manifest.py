"""The list of the files that eovsam wrote to a dataset, so that it never deletes any other file."""

import hashlib
import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from eovsam.errors import InputError
from eovsam.export.labeled_images import IMAGE_DIRECTORY_NAME
from eovsam.export.result_files import RESULT_MARKER_NAME
from eovsam.utils.atomic_files import recover_group_write

MANIFEST_VERSION = 2  # version 1 has no `version` key, and one hash of all files in `contents`
VERSION_1_IGNORED_SUFFIXES = (".cache", ".npy")


class FileRecord(NamedTuple):
    """The state of a file when it was written.

    Attributes:
        size: Its size in bytes.
        mtime_ns: Its modification time. The file is hashed again only if this or `size` differs.
        sha256: The hash of its content.
    """

    size: int
    mtime_ns: int
    sha256: str

    @staticmethod
    def from_file(path: Path) -> FileRecord:
        """Record a file.

        Args:
            path: A regular file, or a symlink, which is not followed.

        Returns:
            Its current state.
        """
        status, digest = path.lstat(), ""
        if not path.is_symlink():
            with open(path, "rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()
        return FileRecord(status.st_size, status.st_mtime_ns, digest)

    def matches_file(self, path: Path) -> bool:
        """Check a file against this record.

        Args:
            path: The recorded path.

        Returns:
            Whether it exists and has the recorded content.
        """
        if not (path.is_symlink() or path.is_file()):
            return False
        status = path.lstat()
        is_untouched = (status.st_size, status.st_mtime_ns) == (self.size, self.mtime_ns)
        return is_untouched or FileRecord.from_file(path).sha256 == self.sha256


def record_files(directory: Path) -> dict[str, FileRecord]:
    """Record every file of a newly written dataset.

    Args:
        directory: The dataset directory.

    Returns:
        The records, by relative POSIX path.
    """
    return {
        path.relative_to(directory).as_posix(): FileRecord.from_file(path)
        for path in sorted(directory.rglob("*"))
        if path.is_file()
    }


def _build_edit_error(path: Path) -> InputError:
    return InputError(
        f"{path} was changed after eovsam wrote it. Move the dataset, or choose another --output."
    )


def _migrate_version_1(content: dict[str, Any], directory: Path) -> dict[str, FileRecord]:
    """List the files that the `contents` hash covers. Images contributed only their size to it."""
    digest, records = hashlib.sha256(), {}
    for path in sorted(directory.rglob("*"), key=lambda path: path.parts):
        if path.name.startswith(".") or path.suffix in VERSION_1_IGNORED_SUFFIXES:
            continue
        name = path.relative_to(directory).as_posix()
        digest.update(os.fsencode(name))
        if path.is_file(follow_symlinks=False):
            is_image = name.startswith(f"{IMAGE_DIRECTORY_NAME}/") and path.suffix != ".json"
            digest.update(b"%d" % path.stat().st_size if is_image else path.read_bytes())
        if not path.is_dir(follow_symlinks=False):
            records[name] = FileRecord.from_file(path)
    if digest.hexdigest() != content["contents"]:
        raise _build_edit_error(directory)
    return records


@dataclass(frozen=True)
class DatasetManifest:
    """The sources and the files of an exported dataset.

    Attributes:
        settings: The `ModelSetup.settings_digest` of the exported results.
        sources: A hash of the results, or None if the dataset must be written again.
        images: The output stems of the exported inputs.
        files: The files that eovsam wrote, by relative POSIX path.
    """

    settings: str
    sources: str | None
    images: list[str]
    files: dict[str, FileRecord]

    @staticmethod
    def from_directory(directory: Path) -> DatasetManifest | None:
        """Read a dataset's manifest, after completing any interrupted replacement of the dataset.

        Args:
            directory: The dataset directory.

        Returns:
            The manifest, or None if the directory is absent or empty.

        Raises:
            InputError: The directory has files, but no valid manifest.
        """
        recover_group_write(directory.resolve())
        if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
            return None
        try:
            content = json.loads((directory / RESULT_MARKER_NAME).read_bytes())
            if "version" not in content:
                files = _migrate_version_1(content, directory)
                return DatasetManifest(content["settings"], None, content["images"], files)
            if content["version"] != MANIFEST_VERSION:
                raise InputError(f"{directory} is from a newer eovsam. Choose another --output.")
            files = {name: FileRecord(*values) for name, values in content["files"].items()}
            return DatasetManifest(
                content["settings"], content["sources"], content["images"], files
            )
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{directory} was not written by eovsam. Choose another --output."
            ) from error

    def write_manifest(self, directory: Path) -> None:
        """Store the manifest in its dataset.

        Args:
            directory: The dataset directory.
        """
        text = json.dumps({"version": MANIFEST_VERSION} | asdict(self))
        (directory / RESULT_MARKER_NAME).write_text(text, encoding="ascii")

    def check_unmodified(self, directory: Path) -> None:
        """Check the files that eovsam wrote. Any other file is ignored.

        Args:
            directory: The dataset directory.

        Raises:
            InputError: One was edited or deleted.
        """
        for name, record in self.files.items():
            if not record.matches_file(directory / name):
                raise _build_edit_error(directory / name)


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination, follow_symlinks=False)
    except OSError, NotImplementedError:  # FAT and some network file systems have no hard links
        source.copy(destination, follow_symlinks=False, preserve_metadata=True)


def carry_over_user_files(
    manifest: DatasetManifest, directory: Path, staging_directory: Path
) -> None:
    """Add to a dataset's replacement everything that eovsam did not write, and keep the modes.

    The existing dataset is not changed, so an interruption loses nothing.

    Args:
        manifest: The manifest of the existing dataset.
        directory: The existing dataset.
        staging_directory: Its complete replacement.

    Raises:
        InputError: The replacement has a file at the path of a user's file.
        OSError: A subdirectory cannot be listed.
    """

    def raise_error(error: OSError) -> None:
        raise error

    generated_paths = {directory / name for name in (*manifest.files, RESULT_MARKER_NAME)}
    generated_directories = {parent for path in generated_paths for parent in path.parents}
    # Bottom-up, so that a directory gets its mode after it is filled.
    for parent, _, names in directory.walk(top_down=False, on_error=raise_error):
        new_parent = staging_directory / parent.relative_to(directory)
        for name in names:
            path, new_path = parent / name, new_parent / name
            if path not in generated_paths:
                if new_path.exists(follow_symlinks=False):
                    raise InputError(
                        f"{path} was not written by eovsam, but the dataset needs its name."
                    )
                new_parent.mkdir(parents=True, exist_ok=True)
                _link_or_copy(path, new_path)
            elif new_path.is_file():
                new_path.chmod(new_path.stat().st_mode & path.lstat().st_mode)
        if parent not in generated_directories:
            new_parent.mkdir(parents=True, exist_ok=True)
        if new_parent.is_dir():
            shutil.copymode(parent, new_parent)
