"""Detecting the user's corrections to a stored result, and reading the result with them."""

import hashlib
import itertools
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eovsam.data.io.images import read_label_values
from eovsam.errors import InputError
from eovsam.export import label_images
from eovsam.export.corrections import apply_corrections
from eovsam.export.edited_maps import decompress_map, read_edited_map
from eovsam.export.geotiff import Georeference
from eovsam.export.result_files import ResultFiles, is_metadata_edited, write_bytes
from eovsam.structures.result import Result


def find_changed_files(result_files: ResultFiles, metadata: dict[str, Any]) -> list[Path]:
    """List the files that differ from those first written, without decoding any image.

    Args:
        result_files: The result's paths.
        metadata: The content of its JSON file.

    Returns:
        The edited files, and any label maps that `update_label_maps` has rewritten.
    """
    checksums = metadata["origin"].get("file_checksums", ())
    paths = [
        path
        for path, checksum in itertools.zip_longest(result_files.map_paths, checksums)
        if path.exists() and zlib.crc32(path.read_bytes()) != checksum
    ]
    return [*paths, result_files.metadata_path] if is_metadata_edited(metadata) else paths


def _find_corrected_files(result_files: ResultFiles, metadata: dict[str, Any]) -> list[Path]:
    changed_paths = find_changed_files(result_files, metadata)
    return [path for path in changed_paths if not label_images.is_unmodified(path)]


def compute_corrections_digest(result_files: ResultFiles, metadata: dict[str, Any]) -> str:
    """Hash the user's corrections, so that outputs built from them can be checked for staleness.

    Args:
        result_files: The result's paths.
        metadata: The content of its JSON file.

    Returns:
        A hexadecimal SHA-256, or an empty string if no file was edited.
    """
    contents = [path.read_bytes() for path in _find_corrected_files(result_files, metadata)]
    return hashlib.sha256(b"".join(contents)).hexdigest() if contents else ""


def _read_corrections(
    result_files: ResultFiles, metadata: dict[str, Any], result: Result
) -> Result:
    """Add the original maps, with the user's edits, to a result that has only segments."""
    try:
        original, shape = metadata["origin"]["original"], (metadata["height"], metadata["width"])
        labels, segment_map = (decompress_map(original[key], *shape) for key in ("labels", "ids"))
        original_classes, orientation = dict(original["classes"]), original["orientation"]
    except (LookupError, TypeError, ValueError, zlib.error) as error:
        raise InputError(
            f"`origin`, `width` or `height` was changed in {result_files.metadata_path}. Undo "
            "that, or delete the file."
        ) from error
    segment_maps, label_maps = [], []
    for path in _find_corrected_files(result_files, metadata):
        map_orientation = orientation if path.suffix == ".tif" else None
        if path in (result_files.label_path, result_files.label_geotiff_path):
            class_count = len(result.class_names)
            label_maps.append(read_edited_map(path, shape, class_count, True, map_orientation))
        elif path != result_files.metadata_path:
            id_count = max(original_classes, default=0) + 1
            segment_maps.append(read_edited_map(path, shape, id_count, False, map_orientation))
    result = replace(result, labels=labels, segment_map=segment_map)
    try:
        return apply_corrections(result, original_classes, segment_maps, label_maps)
    except InputError as error:
        raise InputError(f"In the corrections to {result_files.metadata_path}, {error}") from error


def read_result(
    result_files: ResultFiles, class_is_thing: tuple[bool, ...], image: Image.Image | None = None
) -> Result:
    """Read back the files that `ResultFiles.write_result` wrote, with the user's corrections.

    Args:
        result_files: The result's paths.
        class_is_thing: Whether each class is a thing.
        image: The source image, for drawing.

    Returns:
        The result, without instances. It has `labels` if `image` is given or a file has changed.

    Raises:
        InputError: If a file is missing or invalid.
    """
    metadata = result_files.read_metadata() or {}
    segments = result_files.parse_segments(metadata)
    result = Result(
        tuple(metadata["classes"]), segments=segments, class_is_thing=class_is_thing, image=image
    )
    if find_changed_files(result_files, metadata):
        return _read_corrections(result_files, metadata, result)
    labels = None
    if image is not None:
        labels = read_label_values(result_files.label_path)
        labels[labels >= len(result.class_names)] = -1
    segment_map = read_label_values(result_files.segment_map_path)
    return replace(result, labels=labels, segment_map=segment_map)


def find_stale_label_maps(result_files: ResultFiles, result: Result) -> list[Path]:
    """List the label maps that lack corrections which were made in another file.

    Args:
        result_files: The result's paths.
        result: The output of `read_result`, with `labels`.

    Returns:
        The paths that differ from `result.labels`, except those that the user has edited.
    """
    assert result.labels is not None
    metadata, paths = result_files.read_metadata() or {}, []
    for path in (result_files.label_path, result_files.label_geotiff_path):
        if label_images.is_unmodified(path):
            orientation = metadata["origin"]["original"]["orientation"]
            labels = read_edited_map(
                path,
                result.labels.shape,
                len(result.class_names),
                is_label_map=True,
                orientation=orientation if path.suffix == ".tif" else None,
            )
            if not np.array_equal(labels, result.labels):
                paths.append(path)
    return paths


def update_label_maps(result_files: ResultFiles, result: Result) -> None:
    """Rewrite the files that `find_stale_label_maps` lists, because `labels/` is a dataset too.

    Args:
        result_files: The result's paths.
        result: The output of `read_result`, with `labels`.
    """
    metadata = result_files.read_metadata()
    if not metadata or not find_changed_files(result_files, metadata):
        return
    assert result.labels is not None
    class_count = len(result.class_names)
    for path in find_stale_label_maps(result_files, result):
        if path == result_files.label_path:
            write_bytes(path, label_images.encode_png(result.labels, class_count))
        elif georeference := Georeference.from_file(path, None):
            orientation = metadata["origin"]["original"]["orientation"]
            georeference = replace(georeference, orientation=orientation)
            write_bytes(path, georeference.encode_geotiff(result.labels, class_count, -1))
