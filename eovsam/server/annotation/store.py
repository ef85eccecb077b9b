"""The labels directory. Each write is an atomic read-modify-write under a file lock."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable, Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock

from eovsam.errors import EovsamError, InputError
from eovsam.export.file_names import append_suffix
from eovsam.server.annotation.class_list import ProjectClasses
from eovsam.server.annotation.image_repository import encode_image_key
from eovsam.server.annotation.schemas import (
    AnnotationUpdate,
    FrozenModel,
    ImageAnnotations,
    ImageFingerprint,
    ProjectSettings,
)
from eovsam.utils.atomic_files import WriteError, write_atomically

MAX_EDIT_IDS = 256


def _read_json[Content: FrozenModel](path: Path, schema: type[Content]) -> Content:
    """Return defaults for a missing file. Raise for an invalid one, so it is never overwritten."""
    try:
        content = json.loads(path.read_bytes())
        current_format = schema.model_fields["format"].default
        if content["format"] > current_format:
            raise EovsamError(
                f"{path} has format {content['format']}, but this version reads format "
                f"{current_format}. Upgrade eovsam."
            )
        # Each format so far has only added fields that have defaults.
        return schema.model_validate(content | {"format": current_format})
    except FileNotFoundError:
        return schema()
    except OSError as error:
        raise EovsamError(f"Cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged. Repair it, or move it away to start over.") from error


def _write_json(path: Path, content: FrozenModel) -> None:
    with write_atomically(path, durable=True) as temporary_path:
        temporary_path.write_text(content.model_dump_json(indent=1), encoding="utf-8")


class AnnotationStore:
    """The JSON files of one annotation project.

    Args:
        directory: The labels directory. It is created at the first write.

    Attributes:
        project_id: A hash of the resolved directory path, which identifies the project to browsers.

    Raises:
        InputError: If `directory` is not writable, or cannot be created.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory.resolve()
        self.project_id = hashlib.sha256(os.fsencode(self.directory)).hexdigest()[:16]
        self._settings_path = self.directory / "project.json"
        ancestors = self.directory, *self.directory.parents
        existing_ancestor = next(path for path in ancestors if path.exists())
        if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
            raise InputError(f"Cannot write labels to {directory}. Specify another with --labels.")

    @contextmanager
    def _lock_directory(self) -> Generator[None]:
        """Exclude other threads, and other `eovsam app` processes that use this directory."""
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / ".lock"):
                yield
        except OSError as error:
            raise WriteError(error.errno, error.strerror, str(self.directory)) from error

    def _get_annotation_path(self, relative_path: Path) -> Path:
        return append_suffix(self.directory / "photos" / relative_path, ".json")

    def load_settings(self) -> ProjectSettings:
        """Read `project.json`.

        Returns:
            Its content, or the defaults if it does not exist.

        Raises:
            EovsamError: If the file is unreadable, invalid, or of a newer format.
        """
        return _read_json(self._settings_path, ProjectSettings)

    def update_classes(self, transform: Callable[[ProjectClasses], ProjectClasses]) -> None:
        """Replace the class list atomically.

        Args:
            transform: Maps the latest class list to the new one. It runs under the lock.

        Raises:
            EovsamError: If `project.json` cannot be read or written.
        """
        with self._lock_directory():
            settings = self.load_settings()
            classes = transform(settings.classes)
            _write_json(self._settings_path, settings.model_copy(update={"classes": classes}))

    def set_threshold(self, threshold: float) -> None:
        """Store the score threshold with which the page opens.

        Args:
            threshold: A value in [0, 1].

        Raises:
            EovsamError: If `project.json` cannot be read or written.
        """
        with self._lock_directory():
            settings = self.load_settings().model_copy(update={"threshold": threshold})
            _write_json(self._settings_path, settings)

    def load_annotations(self, relative_path: Path) -> ImageAnnotations:
        """Read an image's annotation file.

        Args:
            relative_path: The image's path within the image directory.

        Returns:
            The annotations, which are empty if the file does not exist.

        Raises:
            EovsamError: If the file is unreadable, invalid, or of a newer format.
        """
        return _read_json(self._get_annotation_path(relative_path), ImageAnnotations)

    def save_annotations(self, relative_path: Path, update: AnnotationUpdate) -> ImageAnnotations:
        """Compare and swap: write an update, unless it is stale or was already written.

        Args:
            relative_path: The image's path within the image directory.
            update: The client's update.

        Returns:
            The latest annotations. Their `edit_ids` tell whether the update is among them.

        Raises:
            EovsamError: If the file cannot be read or written.
        """
        with self._lock_directory():
            current = self.load_annotations(relative_path)
            if update.base_revision != current.revision or update.edit_id in current.edit_ids:
                return current
            annotations = ImageAnnotations(
                revision=current.revision + 1,
                edit_ids=(*current.edit_ids, update.edit_id)[-MAX_EDIT_IDS:],
                photo=update.photo,
                checked=update.checked,
                objects=update.objects,
            )
            _write_json(self._get_annotation_path(relative_path), annotations)
        return annotations

    def read_fingerprints(self) -> dict[Path, tuple[ImageFingerprint | None, float]]:
        """List the annotated images, including those that no longer exist.

        Returns:
            By image path: its stored fingerprint, which is None if the annotation file is invalid,
            and the time at which that file was saved.
        """
        root = self.directory / "photos"
        fingerprints: dict[Path, tuple[ImageFingerprint | None, float]] = {}
        for path in sorted(root.rglob("*.json")):
            relative_path = path.relative_to(root).with_suffix("")
            try:
                content = json.loads(path.read_bytes())
                if content["checked"] or content["objects"]:
                    fingerprint = ImageFingerprint.model_validate(content["photo"])
                    fingerprints[relative_path] = fingerprint, path.stat().st_mtime
            except OSError, ValueError, TypeError, KeyError:
                if path.is_file():
                    fingerprints[relative_path] = None, 0
        return fingerprints

    def move_annotations(self, find_moves: Callable[[], dict[Path, Path]]) -> None:
        """Assign annotation files to other image paths, and update the examples that refer to them.

        A file that is in the way is renamed, never overwritten. So every step leaves all
        annotations under some path, where `read_fingerprints` finds them after a crash.

        Args:
            find_moves: Returns the new image path for each old one. It runs under the lock.

        Raises:
            EovsamError: If a file cannot be renamed or written.
        """
        with self._lock_directory():
            moves, settings = find_moves(), self.load_settings()
            evicted_paths = {}
            for path in moves.values():
                if self._get_annotation_path(path).exists():
                    evicted_paths[path] = append_suffix(
                        path.with_suffix(""), f"-{secrets.token_hex(4)}{path.suffix}"
                    )
                    self._rename_annotations(path, evicted_paths[path])
            for old_path, new_path in moves.items():
                self._rename_annotations(evicted_paths.get(old_path, old_path), new_path)
            new_keys = {
                encode_image_key(old_path): encode_image_key(new_path)
                for old_path, new_path in (evicted_paths | moves).items()
            }
            content = settings.model_dump()
            for entry in content["classes"]:
                for example in entry["examples"]:
                    example["photo"] = new_keys.get(example["photo"], example["photo"])
            _write_json(self._settings_path, ProjectSettings.model_validate(content))

    def _rename_annotations(self, old_path: Path, new_path: Path) -> None:
        destination = self._get_annotation_path(new_path)
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._get_annotation_path(old_path).rename(destination)

    def read_status(self, relative_path: Path) -> Literal["new", "edited", "checked"]:
        """Read an image's annotation status. It skips mask validation, to list many images fast.

        Args:
            relative_path: The image's path within the image directory.

        Returns:
            The status. An invalid file counts as "edited"; opening the image reports the error.
        """
        try:
            content = json.loads(self._get_annotation_path(relative_path).read_bytes())
            return "checked" if content["checked"] else "edited" if content["objects"] else "new"
        except FileNotFoundError:
            return "new"
        except OSError, ValueError, TypeError, KeyError:
            return "edited"
