"""Writing and checking the result files of one image, without overwriting a user's edits."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from eovsam.errors import InputError
from eovsam.export import label_images
from eovsam.export.edited_maps import compress_map
from eovsam.export.file_names import append_suffix
from eovsam.export.geotiff import Georeference
from eovsam.structures.result import Result
from eovsam.structures.segments import Instance, Segment
from eovsam.utils.atomic_files import write_atomically

MAP_DIRECTORY_NAMES = ("labels", "segments")
OVERLAY_DIRECTORY_NAME, BLURRED_DIRECTORY_NAME = "overlays", "blurred"
VISUALIZATION_DIRECTORY_NAMES = (OVERLAY_DIRECTORY_NAME, BLURRED_DIRECTORY_NAME)
RESULT_MARKER_NAME = ".eovsam-results"  # excludes each of these directories from input discovery
JSON_PREFIX, JSON_SUFFIX = b'{"origin"', b"]}"
MAX_WRITE_SECONDS = 60  # upper bound on the time to write all files of one result


@dataclass(frozen=True)
class ResultOrigin:
    """The inputs of a result. It has no path or timestamp, so directories can be moved.

    Attributes:
        image: The input file's name.
        sha256: Digest of the input file's content.
        settings: Digest of the model, classes and options.
    """

    image: str
    sha256: str
    settings: str

    def matches_metadata(self, metadata: dict[str, Any]) -> bool:
        """Check whether an existing result is up to date.

        Args:
            metadata: The content of the result's JSON file.

        Returns:
            Whether its `sha256` and `settings` equal these.
        """
        origin = metadata["origin"]
        return (origin.get("sha256"), origin.get("settings")) == (self.sha256, self.settings)


def _compute_metadata_checksum(metadata: dict[str, Any]) -> int:
    body = {key: value for key, value in metadata.items() if key != "origin"}
    return zlib.crc32(json.dumps(body, sort_keys=True).encode())


def is_metadata_edited(metadata: dict[str, Any]) -> bool:
    """Check a result's JSON file for manual edits.

    Args:
        metadata: The content of the file.

    Returns:
        Whether anything outside `origin` differs from what was written.
    """
    return metadata["origin"].get("checksum") != _compute_metadata_checksum(metadata)


def _describe_original(result: Result, georeference: Georeference | None) -> dict[str, Any]:
    """Record the unedited result, which later corrections are compared with."""
    assert result.labels is not None and result.segment_map is not None
    return {
        "labels": compress_map(result.labels),
        "ids": compress_map(result.segment_map),
        "classes": [[segment.id, segment.class_index] for segment in result.segments or ()],
        "orientation": georeference.orientation if georeference else None,
    }


def build_result_metadata(
    result: Result,
    origin: ResultOrigin,
    category_ids: Sequence[int] | None,
    is_georeferenced: bool = False,
) -> dict[str, Any]:
    """Build the content of a result's JSON file.

    Args:
        result: A result with the semantic task.
        origin: The result's inputs.
        category_ids: The id of each class in the user's class file, if it has ids.
        is_georeferenced: Whether the result also has GeoTIFF maps.

    Returns:
        A JSON-serializable dict, with a checksum under `origin` that reveals manual edits.
    """

    def build_entry(item: Segment | Instance) -> dict[str, Any]:
        category = {"category_id": category_ids[item.class_index]} if category_ids else {}
        return asdict(item) | category

    assert result.labels is not None
    is_present = np.zeros(len(result.class_names) + 1, bool)  # the last element is for label -1
    is_present[result.labels] = True
    metadata = {
        "width": result.labels.shape[1],
        "height": result.labels.shape[0],
        "georeferenced": is_georeferenced,
        "classes": result.class_names,
        "classes_present": np.flatnonzero(is_present[:-1]).tolist(),
        "segments": list(map(build_entry, result.segments or ())),
    }
    if result.instances is not None:
        metadata["instances"] = list(map(build_entry, result.instances))
    checksum = _compute_metadata_checksum(metadata)
    return {"origin": asdict(origin) | {"checksum": checksum}} | metadata


def write_bytes(path: Path, data: bytes) -> None:
    """Write a file atomically, creating its parent directories.

    Args:
        path: Output file.
        data: Its content.
    """
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)


def create_result_directories(output_directory: Path, names: Sequence[str]) -> None:
    """Create subdirectories that contain the result marker.

    An existing directory gets no marker, because it may contain the user's input images.

    Args:
        output_directory: The parent directory.
        names: The subdirectories' names.
    """
    for directory in (output_directory / name for name in names):
        if not directory.exists():
            write_bytes(directory / RESULT_MARKER_NAME, b"")


@dataclass(frozen=True)
class ResultFiles:
    """The paths of the result of one image or video frame.

    Attributes:
        label_path: PNG of class indices.
        segment_map_path: PNG of segment ids.
        label_geotiff_path: GeoTIFF of class indices, written only for a georeferenced image.
        segment_geotiff_path: GeoTIFF of segment ids, likewise.
        metadata_path: JSON file. It is written first, so that a rerun after a crash recognizes the
            other files as eovsam's.
    """

    label_path: Path
    segment_map_path: Path
    label_geotiff_path: Path
    segment_geotiff_path: Path
    metadata_path: Path

    @staticmethod
    def from_stem(output_directory: Path, stem: Path) -> ResultFiles:
        """Name the files of one result.

        Args:
            output_directory: The job's output directory.
            stem: Relative path without a suffix.

        Returns:
            Paths under `labels/` and `segments/`.
        """
        label_stem = output_directory / "labels" / stem
        segment_stem = output_directory / "segments" / stem
        return ResultFiles(
            append_suffix(label_stem, ".png"),
            append_suffix(segment_stem, ".png"),
            append_suffix(label_stem, ".tif"),
            append_suffix(segment_stem, ".tif"),
            append_suffix(segment_stem, ".json"),
        )

    @property
    def map_paths(self) -> tuple[Path, ...]:
        """The two PNG paths, then the two GeoTIFF paths."""
        return (
            self.label_path,
            self.segment_map_path,
            self.label_geotiff_path,
            self.segment_geotiff_path,
        )

    def read_metadata(self) -> dict[str, Any] | None:
        """Read the JSON file.

        Returns:
            Its content, or None if it is missing, invalid, or not an eovsam result.
        """
        try:
            metadata = json.loads(self.metadata_path.read_bytes())
        except OSError, ValueError:
            return None
        match metadata:
            case {"origin": {"settings": _}}:
                return metadata
        return None

    def is_metadata_corrupt(self) -> bool:
        """Distinguish an interrupted write of the JSON file from a syntax error in a manual edit.

        Returns:
            Whether the file is empty, zeroed or truncated.
        """
        if not self.metadata_path.exists() or self.read_metadata():
            return False
        data = self.metadata_path.read_bytes().strip()
        has_prefix = JSON_PREFIX.startswith(data[: len(JSON_PREFIX)])
        is_truncated = has_prefix and not data.endswith(JSON_SUFFIX)
        return is_truncated or b"\0" * 8 in data or not data.strip(b"\0")

    def find_user_files(self) -> list[Path]:
        """List the files that the user has edited or created, which are never overwritten.

        Returns:
            The existing paths that are neither unmodified nor corrupt.
        """
        metadata = self.read_metadata()
        map_paths = [
            path
            for path in self.map_paths
            if path.exists() and not label_images.is_corrupt_output(path)
        ]
        if metadata and "checksum" not in metadata["origin"]:  # only timestamps can reveal edits
            latest_write_time = self.metadata_path.stat().st_mtime + MAX_WRITE_SECONDS
            return [path for path in map_paths if path.stat().st_mtime > latest_write_time]
        user_paths = [path for path in map_paths if not label_images.is_unmodified(path)]
        if metadata:
            if is_metadata_edited(metadata):
                user_paths.append(self.metadata_path)
        elif self.metadata_path.exists() and not self.is_metadata_corrupt():
            user_paths.append(self.metadata_path)
        return user_paths

    def delete_files(self) -> None:
        """Delete all of the files that exist."""
        for path in (*self.map_paths, self.metadata_path):
            path.unlink(missing_ok=True)

    def write_result(
        self, result: Result, metadata: dict[str, Any], georeference: Georeference | None = None
    ) -> dict[str, Any]:
        """Write every file except those that `find_user_files` lists.

        Args:
            result: A result with the semantic and panoptic tasks.
            metadata: The output of `build_result_metadata`.
            georeference: If given, GeoTIFF maps are written too.

        Returns:
            The content of the JSON file: `metadata`, or the user's edited version.

        Raises:
            InputError: If a user's file is invalid or belongs to a different result.
        """
        assert result.labels is not None and result.segment_map is not None
        class_count = len(result.class_names)
        id_count = max((segment.id for segment in result.segments or ()), default=0) + 1
        contents = {
            self.label_path: label_images.encode_png(result.labels, class_count),
            self.segment_map_path: label_images.encode_png(result.segment_map, id_count),
        }
        if georeference:
            encode_geotiff = georeference.encode_geotiff
            contents[self.label_geotiff_path] = encode_geotiff(result.labels, class_count, -1)
            contents[self.segment_geotiff_path] = encode_geotiff(result.segment_map, id_count, 0)
        origin = metadata["origin"] | {
            "file_checksums": list(map(zlib.crc32, contents.values())),  # in `map_paths` order
            "original": _describe_original(result, georeference),
        }
        metadata = metadata | {"origin": origin}
        text = json.dumps(metadata, ensure_ascii=False)
        contents = {self.metadata_path: text.encode(errors="backslashreplace")} | contents
        user_paths = self.find_user_files()
        existing_metadata = self.read_metadata()
        self._check_user_files(user_paths, existing_metadata, metadata)
        for path in self.map_paths:
            if path not in user_paths:
                path.unlink(missing_ok=True)  # a crash must not leave a stale map with a new JSON
        for path, data in contents.items():
            if path not in user_paths:
                write_bytes(path, data)
        if existing_metadata and self.metadata_path in user_paths:
            return existing_metadata
        return metadata

    def _check_user_files(
        self,
        user_paths: list[Path],
        existing_metadata: dict[str, Any] | None,
        metadata: dict[str, Any],
    ) -> None:
        """Raise unless each user file is valid and belongs to the result that is being written."""
        origin = ResultOrigin(*(metadata["origin"][field.name] for field in fields(ResultOrigin)))
        for path in user_paths:
            if path == self.metadata_path:
                if not existing_metadata:
                    raise InputError(f"{path} is no longer valid JSON. Fix it or delete it.")
            elif not label_images.is_intact(path):
                raise InputError(f"{path} is not an image. Delete it to have it written again.")
            if existing_metadata and not origin.matches_metadata(existing_metadata):
                raise InputError(f"{path} was changed after eovsam wrote it. Move it elsewhere.")
            if not existing_metadata and path == self.segment_map_path:
                raise InputError(
                    f"{path} was changed, and {self.metadata_path}, which defines its segment ids, "
                    "is missing or corrupt. Move it elsewhere."
                )

    def parse_segments(self, metadata: dict[str, Any]) -> list[Segment]:
        """Validate and parse the segment list, which the user may have edited.

        Args:
            metadata: The content of the JSON file.

        Returns:
            The segments.

        Raises:
            InputError: If `classes` or `segments` is malformed.
        """
        field_names = {field.name for field in fields(Segment)}
        try:
            segments = [
                Segment(**{name: entry[name] for name in field_names & entry.keys()})
                for entry in metadata["segments"]
            ]
            class_indices = range(len(metadata["classes"]))
            if any(segment.class_index not in class_indices for segment in segments):
                raise IndexError
        except (AttributeError, LookupError, TypeError) as error:
            raise InputError(
                f"{self.metadata_path} does not list classes and segments as eovsam writes them. "
                "Fix it or delete it."
            ) from error
        return segments
