"""Readers for COCO panoptic (JSON and a PNG of segment ids per image) and COCO instances (JSON)."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from eovsam.data.dataset import (
    INSTANCE_TASKS,
    PANOPTIC_TASKS,
    Annotation,
    Dataset,
    find_unique_values,
)
from eovsam.data.datasets.file_resolver import FileResolver
from eovsam.data.datasets.segmentation import parse_polygons, to_rle
from eovsam.data.io.images import check_image_size, read_label_values
from eovsam.errors import InputError
from eovsam.structures.class_names import normalize_whitespace
from eovsam.structures.rle import Rle
from eovsam.structures.vocabulary import (
    Vocabulary,
    load_builtin_vocabulary,
    parse_coco_categories,
    parse_integer,
)
from eovsam.utils.logging import warn_once

DATUMARO_LICENSES = [{"name": "", "id": 0, "url": ""}]  # in every file that Datumaro or CVAT writes
VOCABULARIES_WITH_SYNONYMS = ("coco_panoptic", "ade20k_150", "ade20k_instance")


@dataclass(frozen=True, slots=True)
class PanopticRecord:
    """A `DatasetRecord` in COCO panoptic format.

    Attributes:
        image_path: Image file.
        label_path: PNG of segment ids.
        segments: [segments, 3] rows of (id in the PNG, class index, is crowd).
        things_only: Whether stuff is present in the image but labeled void.
    """

    image_path: Path
    label_path: Path
    segments: NDArray[np.int64]
    things_only: bool = False

    def load_annotation(self) -> Annotation:
        """Return the PNG's segments, renumbered in the order of `segments`."""
        unique_ids, inverse = find_unique_values(read_label_values(self.label_path))
        stored_ids, classes, is_crowd = self.segments.T
        id_mapping = {0: 0} | {id_: i + 1 for i, id_ in enumerate(stored_ids.tolist())}
        if unlisted_ids := set(unique_ids.tolist()) - id_mapping.keys():
            raise InputError(
                f"{self.label_path} has segment id {min(unlisted_ids)}, which its JSON annotation "
                "does not list."
            )
        segment_ids = np.array([id_mapping[id_] for id_ in unique_ids.tolist()], np.int32)
        return Annotation(segment_ids[inverse], classes, is_crowd > 0, self.things_only)


@dataclass(frozen=True, slots=True)
class InstanceRecord:
    """A `DatasetRecord` in COCO instance format.

    Attributes:
        image_path: Image file.
        shape: The image's (height, width).
        objects: A (class index, is crowd, COCO `segmentation`) tuple per instance.
    """

    image_path: Path
    shape: tuple[int, int]
    objects: list[tuple[int, bool, Any]]

    def _select_objects(self, rles: list[Rle]) -> list[int]:
        """Return the indices of the objects that have pixels and do not repeat an earlier one."""
        first_indices: dict[tuple[int, bool, str], int] = {}
        for index, ((class_index, is_crowd, _), rle) in enumerate(
            zip(self.objects, rles, strict=True)
        ):
            if coco_mask.area(rle):
                first_indices.setdefault((class_index, is_crowd, os.fsdecode(rle["counts"])), index)
        if skipped_count := len(rles) - len(first_indices):
            warn_once(
                f"Skipping {skipped_count} of the {len(rles)} objects of {self.image_path}: each "
                "covers no pixel, or repeats another object."
            )
        return list(first_indices.values())

    def load_annotation(self) -> Annotation:
        """Return the distinct masks as segments. Where masks overlap, the smaller is on top."""
        segment_map = np.zeros(self.shape, np.int32, order="F")
        try:
            all_rles = [to_rle(segmentation, *self.shape) for _, _, segmentation in self.objects]
            indices = self._select_objects(all_rles)
            rles = [all_rles[i] for i in indices]
            for i in sorted(range(len(rles)), key=lambda i: -int(coco_mask.area(rles[i]))):
                mask = coco_mask.decode(rles[i])
                if np.count_nonzero(mask) != coco_mask.area(rles[i]):
                    raise ValueError(f"the RLE counts do not sum to the image area, {mask.size}")
                np.copyto(segment_map, i + 1, where=mask.view(bool))
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"A mask of {self.image_path} cannot be read: {error}") from error
        classes = np.array([self.objects[i][0] for i in indices], np.int64)
        is_crowd = np.array([self.objects[i][1] for i in indices], bool)
        return Annotation(np.ascontiguousarray(segment_map), classes, is_crowd, full_masks=rles)


class _CocoIdIndex[Value]:
    """A mapping from COCO ids to values, in which `7`, `7.0` and `"7"` are the same id."""

    def __init__(self, entity_name: str, entries: Iterable[tuple[Any, Value]]) -> None:
        self.entity_name = entity_name
        self.entries: dict[str, Value] = {}
        for id_, value in entries:
            if self._normalize_id(id_) in self.entries:
                raise ValueError(f"the {entity_name} id {id_!r} is listed twice")
            self.entries[self._normalize_id(id_)] = value

    @staticmethod
    def _normalize_id(id_: Any) -> str:
        return str(id_).removesuffix(".0")

    def __getitem__(self, id_: Any) -> Value:
        try:
            return self.entries[self._normalize_id(id_)]
        except KeyError:
            raise ValueError(
                f"an annotation has the {self.entity_name} id {id_!r}, which is not listed"
            ) from None


def _is_crowd(entry: dict[str, Any]) -> bool:
    return parse_integer(entry.get("iscrowd") or 0) != 0


def _build_panoptic_record(
    entry: dict[str, Any],
    image_path: Path,
    label_files: FileResolver,
    class_indices: _CocoIdIndex[int],
) -> PanopticRecord:
    rows = [
        (segment["id"], class_indices[segment["category_id"]], _is_crowd(segment))
        for segment in entry["segments_info"]
    ]
    rows += [(segment["id"], -1, False) for segment in entry.get("unnamed_segments", ())]
    segments = np.array(rows, np.int64).reshape(-1, 3)
    things_only = entry.get("labels") == "things_only"
    label_path = label_files.resolve_path(entry["file_name"])
    return PanopticRecord(image_path, label_path, segments, things_only)


def _uses_iscrowd_for_rle(content: dict[str, Any]) -> bool:
    """Return whether `iscrowd` marks RLE masks, as in CVAT, and not groups of objects."""
    entries = content["annotations"]
    return (
        content.get("licenses") == DATUMARO_LICENSES
        or any("occluded" in (entry.get("attributes") or ()) for entry in entries)
        or all(map(_is_crowd, entries))
    )


def _build_empty_record(image: dict[str, Any], image_files: FileResolver) -> InstanceRecord:
    height, width = parse_integer(image["height"]), parse_integer(image["width"])
    check_image_size(width, height, f"image {image['id']}")
    return InstanceRecord(image_files.resolve_path(image["file_name"]), (height, width), [])


def _parse_segmentation(entry: dict[str, Any], shape: tuple[int, int]) -> Any:
    """Return an annotation's RLE as it is, or its validated polygons."""
    segmentation = entry.get("segmentation")
    try:
        if not segmentation:
            raise ValueError("it has no mask in `segmentation`; a box is not enough")
        return (
            parse_polygons(segmentation, *shape) if isinstance(segmentation, list) else segmentation
        )
    except ValueError as error:
        raise ValueError(f"in annotation {entry.get('id')}, {error}") from error


def _build_instance_records(
    content: dict[str, Any], image_files: FileResolver, class_indices: _CocoIdIndex[int]
) -> list[InstanceRecord]:
    records = _CocoIdIndex(
        "image",
        ((image["id"], _build_empty_record(image, image_files)) for image in content["images"]),
    )
    has_crowds = not _uses_iscrowd_for_rle(content)
    for entry in content["annotations"]:
        record = records[entry["image_id"]]
        segmentation = _parse_segmentation(entry, record.shape)
        is_crowd = has_crowds and _is_crowd(entry)
        record.objects.append((class_indices[entry["category_id"]], is_crowd, segmentation))
    return list(records.entries.values())


def _build_panoptic_records(
    content: dict[str, Any],
    image_files: FileResolver,
    label_files: FileResolver,
    class_indices: _CocoIdIndex[int],
) -> list[PanopticRecord]:
    image_paths = _CocoIdIndex(
        "image",
        (
            (image["id"], image_files.resolve_path(image["file_name"]))
            for image in content["images"]
        ),
    )
    records = [
        _build_panoptic_record(entry, image_paths[entry["image_id"]], label_files, class_indices)
        for entry in content["annotations"]
    ]
    if unlabeled := set(image_paths.entries.values()) - {record.image_path for record in records}:
        warn_once(
            f"Skipping {len(unlabeled)} image(s) with no annotation, such as {min(unlabeled)}."
        )
    return records


def _find_panoptic_directory(json_path: Path) -> Path:
    candidates = json_path.with_suffix(""), json_path.absolute().parent.parent / json_path.stem
    return next(filter(Path.is_dir, candidates), candidates[0])


def read_coco(
    json_path: Path, image_directory: Path, label_directory: Path | None = None
) -> Dataset:
    """Read a COCO panoptic or instance dataset.

    Besides the standard keys, a panoptic annotation may have `unnamed_segments` (stuff with a mask
    but no category) and `"labels": "things_only"` (its stuff is labeled void).

    Args:
        json_path: Annotation file.
        image_directory: Root of the images.
        label_directory: Root of the panoptic PNGs. By default, `json_path` without its
            suffix, or the directory of that name one level up, as in detectron2's layout.

    Returns:
        The dataset, whose records decode their masks lazily.

    Raises:
        InputError: If the file is unreadable or is not valid COCO JSON.
    """
    try:
        content = json.loads(json_path.read_bytes())
        if not isinstance(content, dict):
            raise ValueError("it is not a COCO JSON object. From Label Studio, export as COCO.")
        if "shapes" in content:
            raise ValueError("it is a labelme file. Give the directory that contains these files.")
        entries: Sequence[dict[str, Any]] = content["annotations"]
        is_panoptic = bool(entries) and "segments_info" in entries[0]
        vocabulary = _add_builtin_synonyms(parse_coco_categories(content["categories"], entries))
        class_indices = _CocoIdIndex(
            "category", ((id_, k) for k, id_ in enumerate(vocabulary.ids or ()))
        )
        image_files = FileResolver(image_directory)
        if not is_panoptic:
            things = replace(vocabulary, is_thing=(True,) * len(vocabulary))
            instance_records = _build_instance_records(content, image_files, class_indices)
            image_ids = {
                record.image_path: image["id"]
                for record, image in zip(instance_records, content["images"], strict=True)
            }
            return Dataset(things, instance_records, INSTANCE_TASKS, image_ids)
        if None in vocabulary.is_thing:
            raise KeyError("isthing")
        label_files = FileResolver(label_directory or _find_panoptic_directory(json_path))
        records = _build_panoptic_records(content, image_files, label_files, class_indices)
        image_ids = {
            record.image_path: entry["image_id"]
            for record, entry in zip(records, content["annotations"], strict=True)
        }
        return Dataset(vocabulary, records, PANOPTIC_TASKS, image_ids)
    except KeyError as error:
        raise InputError(f"{json_path} is not COCO JSON: the key {error} is missing.") from error
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"Cannot read {json_path}: {error}") from error


def _add_builtin_synonyms(vocabulary: Vocabulary) -> Vocabulary:
    """Add the published synonyms if the categories are exactly those of COCO or ADE20K."""
    for builtin in map(load_builtin_vocabulary, VOCABULARIES_WITH_SYNONYMS):
        if vocabulary.labels == tuple(map(normalize_whitespace, builtin.labels)):
            return replace(vocabulary, synonyms=builtin.synonyms)
    return vocabulary
