"""Inspection of existing results: which are up to date, and which may be replaced."""

import hashlib
import json
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from eovsam.batch.inputs import InputFile
from eovsam.batch.lazy_model import ModelSetup
from eovsam.batch.overlays import (
    OverlayRenderer,
    find_conflicting_visualization,
    remove_visualizations,
)
from eovsam.batch.summary import ClassCounts
from eovsam.errors import InputError
from eovsam.export import corrected_results, label_images
from eovsam.export.geotiff import can_write_geotiff
from eovsam.export.result_files import ResultFiles, ResultOrigin, write_bytes

HIGH_RECALL_HINT = (
    " --blur implies --high-recall; to use results from a run without it, add --no-high-recall."
)


class InputDigestCache:
    """Caches the SHA-256 of each input, so that a rerun hashes only modified or copied files.

    Args:
        output_directory: The directory that stores the cache. A corrupt cache is ignored.
    """

    def __init__(self, output_directory: Path) -> None:
        self._path = output_directory / "segments" / ".eovsam-digests"
        self._entries: dict[str, list[str]] = {}  # stem -> [stat key, SHA-256]
        self._is_dirty = False
        with suppress(OSError, ValueError, TypeError):
            self._entries = dict(json.loads(self._path.read_bytes()))

    def get_digest(self, file: InputFile) -> str:
        """Get an input's hash, reading the file only if its inode, size or timestamps changed.

        Args:
            file: The input.

        Returns:
            The hexadecimal SHA-256 of its content.

        Raises:
            InputError: The input is unreadable or not a regular file.
        """
        try:
            status = file.path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise InputError(f"Cannot read {file.path}: it is not a regular file.")
            # ctime is included because tools can restore the mtime, but cannot set the ctime.
            stat_key = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            match self._entries.get(file.stem.as_posix()):
                case [cached_key, digest] if cached_key == stat_key:
                    return digest
            with open(file.path, "rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
        except OSError as error:
            raise InputError(f"Cannot read {file.path}: {error.strerror}") from error
        self._entries[file.stem.as_posix()] = [stat_key, digest]
        self._is_dirty = True
        return digest

    def save_cache(self) -> None:
        """Write the cache if it changed and `segments/` exists. Write errors are ignored."""
        if self._is_dirty and self._path.parent.exists():
            with suppress(OSError):
                write_bytes(self._path, json.dumps(self._entries.copy()).encode())


@dataclass
class ExistingResult:
    """The state of one input's output files. The defaults describe an input without any.

    Attributes:
        is_up_to_date: All maps and JSON files are intact, and match the input and the settings.
        stale_visualizations: Subdirectories whose visualization must be drawn or deleted.
        has_stale_label_maps: A label map lacks corrections that were made in another file.
        corrections_digest: A hash of the user's corrections, or "" if there are none.
        is_outdated: A result exists for other settings or other input content.
        has_other_classes: An outdated result has a different class list.
        conflicting_path: An output path that holds a file that eovsam did not write.
        class_counts: The class counts of the results that match the input and the settings.
        version: The value of `get_result_version` before the files were read.
    """

    is_up_to_date: bool = False
    stale_visualizations: Sequence[str] = ()
    has_stale_label_maps: bool = False
    corrections_digest: str = ""
    is_outdated: bool = False
    has_other_classes: bool = False
    conflicting_path: Path | None = None
    class_counts: ClassCounts = field(default_factory=ClassCounts)
    version: tuple[int, int] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the input needs neither inference nor drawing."""
        return self.is_up_to_date and not (self.stale_visualizations or self.has_stale_label_maps)

    def add_stored_result(
        self, result_files: ResultFiles, metadata: dict[str, Any], class_is_thing: tuple[bool, ...]
    ) -> None:
        """Record the classes and the corrections of one image or frame.

        Args:
            result_files: The paths of an up-to-date result.
            metadata: The parsed result JSON.
            class_is_thing: Whether each class is a thing.

        Raises:
            InputError: A correction is invalid.
        """
        if not corrected_results.find_changed_files(result_files, metadata):
            segments = result_files.parse_segments(metadata)
            self.class_counts.add_result(segments, metadata["classes_present"])
            return
        # Hashed before reading, so that a concurrent edit leaves the visualizations stale.
        if digest := corrected_results.compute_corrections_digest(result_files, metadata):
            text = f"{self.corrections_digest} {digest}"
            self.corrections_digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        result = corrected_results.read_result(result_files, class_is_thing)
        assert result.labels is not None
        label_classes = np.unique(result.labels[result.labels >= 0]).tolist()
        self.class_counts.add_result(result.segments or (), label_classes)
        if corrected_results.find_stale_label_maps(result_files, result):
            self.has_stale_label_maps = True


def get_result_version(file: InputFile) -> tuple[int, int] | None:
    """Get a value that changes whenever an input's result is deleted or rewritten.

    Args:
        file: The input.

    Returns:
        The inode and ctime of its result JSON, or None if there is none.
    """
    with suppress(OSError):
        status = file.result_files.metadata_path.stat()
        return status.st_ino, status.st_ctime_ns
    return None


def has_intact_maps(result_files: ResultFiles, metadata: dict[str, Any]) -> bool:
    """Check the label map and the segment map of one image or frame.

    Args:
        result_files: The result's paths.
        metadata: The parsed result JSON.

    Returns:
        Whether the PNGs are intact, and also the GeoTIFFs if the input is georeferenced and
        rasterio is installed.
    """
    map_paths = [result_files.label_path, result_files.segment_map_path]
    if metadata.get("georeferenced") and can_write_geotiff():
        map_paths += [result_files.label_geotiff_path, result_files.segment_geotiff_path]
    return all(map(label_images.is_intact, map_paths))


def _get_frame_count_path(video: InputFile) -> Path:
    return video.result_files.metadata_path.with_name(".eovsam-frames")


def save_frame_count(video: InputFile, frame_count: int) -> None:
    """Mark a video as fully segmented. Call this after every frame's result is written.

    Args:
        video: The input video.
        frame_count: Its number of frames.
    """
    write_bytes(_get_frame_count_path(video), b"%d" % frame_count)


def _has_frame_count(video: InputFile, frame_count: int) -> bool:
    with suppress(OSError):
        return _get_frame_count_path(video).read_bytes() == b"%d" % frame_count
    return False


def _find_conflicting_file(result_files: ResultFiles) -> Path | None:
    """Return a file that eovsam did not write, among outputs that have no valid result JSON."""
    if result_files.is_metadata_corrupt() or any(
        map(label_images.is_unmodified, result_files.map_paths)
    ):
        return None
    paths = [*result_files.map_paths, result_files.metadata_path]
    return next((path for path in paths if path.is_file() and path.stat().st_size), None)


def inspect_result(
    file: InputFile, setup: ModelSetup, renderer: OverlayRenderer, digests: InputDigestCache
) -> ExistingResult:
    """Compare an input's existing output files with what this job would write.

    An input without a result is not hashed here, so that its hashing can overlap with inference.

    Args:
        file: The input.
        setup: The job's settings and classes.
        renderer: The job's drawing options.
        digests: The cache of input hashes.

    Returns:
        The state of the output files.

    Raises:
        InputError: The input is unreadable, or a result has invalid edits.
    """
    settings_digest, class_names = setup.settings_digest, list(setup.vocabulary.labels)
    all_result_files = file.list_result_files()
    state = ExistingResult(
        version=get_result_version(file),
        is_up_to_date=not file.is_video or _has_frame_count(file, len(all_result_files)),
    )
    for result_files in all_result_files:
        metadata = result_files.read_metadata()
        if metadata is None:
            state.is_up_to_date = False
            if not state.conflicting_path:
                state.conflicting_path = _find_conflicting_file(result_files)
        elif metadata["origin"]["settings"] != settings_digest:
            state.is_up_to_date = False
            state.is_outdated = True
            state.has_other_classes |= metadata.get("classes") != class_names
        elif not ResultOrigin(
            file.path.name, digests.get_digest(file), settings_digest
        ).matches_metadata(metadata):
            state.is_up_to_date = False
            state.is_outdated = True
        elif metadata.get("classes") != class_names:
            raise InputError(
                f"The classes in {result_files.metadata_path} were edited. Delete the file."
            )
        elif has_intact_maps(result_files, metadata):
            state.add_stored_result(result_files, metadata, setup.class_is_thing)
        else:
            state.is_up_to_date = False
    state.stale_visualizations = renderer.subdirectories
    if state.is_up_to_date:
        state.stale_visualizations = renderer.find_stale_visualizations(
            file, state.corrections_digest, has_objects=bool(state.class_counts.images)
        )
    if not state.conflicting_path:
        state.conflicting_path = find_conflicting_visualization(file, state.stale_visualizations)
    return state


def find_edited_file(file: InputFile) -> Path | None:
    """Find a result file that the user has edited.

    Args:
        file: The input whose results are checked.

    Returns:
        The first edited map or JSON file, if any.
    """
    edited_paths = (
        path for result_files in file.list_result_files() for path in result_files.find_user_files()
    )
    return next(edited_paths, None)


def _find_results_of_other_inputs(files: Sequence[InputFile]) -> Iterator[ResultFiles]:
    """Yield the results whose input is not in `files`; for a video, only the first frame's."""
    output_directory = files[0].output_directory
    job_json_paths = {file.result_files.metadata_path for file in files}
    for directory, _, names in (output_directory / "segments").walk():
        is_video = directory.suffix == ".mp4" and "000000.json" in names
        for name in ["000000.json"] if is_video else names:
            if name.endswith(".json") and (path := directory / name) not in job_json_paths:
                stem = path.relative_to(output_directory / "segments").with_suffix("")
                yield ResultFiles.from_stem(output_directory, stem)


def check_class_list_consistent(files: Sequence[InputFile], class_names: Sequence[str]) -> None:
    """Check that a class index will have one meaning in `labels/`, which is read as a dataset.

    Args:
        files: The job's inputs.
        class_names: The job's class list.

    Raises:
        InputError: The result of an input that is not in `files` has a different class list.
    """
    for result_files in _find_results_of_other_inputs(files):
        metadata = result_files.read_metadata()
        if metadata and metadata.get("classes") != list(class_names):
            raise InputError(
                f"{result_files.label_path} uses another class list, and its image is not an "
                "input of this run. Choose another --output, or include its image and add "
                "--overwrite."
            )


def check_no_conflict(conflicting_path: Path | None) -> None:
    """Stop the job if an output path holds a user's file.

    Args:
        conflicting_path: That path, or None if there is no conflict.

    Raises:
        InputError: `conflicting_path` is not None.
    """
    if conflicting_path:
        raise InputError(
            f"{conflicting_path} was not written by eovsam, or was edited. Move it, or choose "
            "another --output."
        )


def check_replaceable(
    states: dict[InputFile, ExistingResult], overwrite: bool, high_recall: bool = False
) -> None:
    """Check all inputs before anything is deleted, so that no output is left partially replaced.

    Args:
        states: The result of `inspect_result` for each input.
        overwrite: The `--overwrite` flag.
        high_recall: The job has `--high-recall`, which the error messages then explain.

    Raises:
        InputError: An output path holds a user's file, a result is outdated and `overwrite` is
            false, or an edited result would become outdated.
    """
    hint = HIGH_RECALL_HINT if high_recall else ""
    for file, state in states.items():
        check_no_conflict(state.conflicting_path)
        if state.is_outdated and not overwrite:
            raise InputError(
                f"{file.result_files.label_path} already exists, from other settings, another "
                f"release of eovsam or another version of {file.path}. Choose another --output, "
                f"or add --overwrite.{hint}"
            )
    is_class_list_changed = any(state.has_other_classes for state in states.values())
    for file, state in states.items():
        if (state.is_outdated or is_class_list_changed) and (path := find_edited_file(file)):
            raise InputError(
                f"{path} was changed after eovsam wrote it. Move it, or choose another "
                f"--output.{hint}"
            )


def remove_results(file: InputFile) -> None:
    """Delete an input's visualizations, and those of its results that the user has not edited.

    Frames are deleted last to first, so that the next run detects what a killed process left.

    Args:
        file: The input.
    """
    remove_visualizations(file)
    if file.is_video:
        _get_frame_count_path(file).unlink(missing_ok=True)
    for result_files in reversed(file.list_result_files()):
        if not result_files.find_user_files():
            result_files.delete_files()
