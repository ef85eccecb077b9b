"""Writers for the COCO panoptic and instance formats.

The annotations are written twice. `annotations.json` has the user's category ids and class names.
`annotations/<task>_default.json` is for Datumaro, CVAT's importer, which requires that path and a
sibling `images/`, treats the id 0 as unlabeled, and rejects duplicate image or class names.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from eovsam.export.label_images import encode_ids_as_rgb
from eovsam.export.labeled_images import LabeledImage, write_items
from eovsam.structures.segments import Instance, Segment

CVAT_SUBSET_NAME = "default"  # CVAT's name for a dataset without splits
CocoEntry = dict[str, Any]


class _CocoJsonWriter:
    """Streams a COCO JSON file image by image, since a large job's masks do not fit in memory."""

    def __init__(self, file: TextIO, category_ids: Sequence[int] | None) -> None:
        self.file = file
        self.category_ids = category_ids
        self.images: list[CocoEntry] = []
        self.annotation_count = 0
        file.write('{"info": {"description": "Model-labelled with eovsam"}, "annotations": [')

    def _get_category_id(self, class_index: int) -> int:
        return self.category_ids[class_index] if self.category_ids else class_index + 1

    def _map_category_ids(self, entry: CocoEntry) -> CocoEntry:
        if "segments_info" in entry:
            segments = list(map(self._map_category_ids, entry["segments_info"]))
            return entry | {"segments_info": segments}
        return entry | {"category_id": self._get_category_id(entry["category_id"])}

    def add_image(self, item: LabeledImage, copy_name: str, entries: Iterable[CocoEntry]) -> None:
        """Write one image's annotations.

        Args:
            item: The image.
            copy_name: The path of its copy, relative to `images/`.
            entries: Its annotations, with class indices as their `category_id`.
        """
        image_id = len(self.images) + 1
        width, height = item.size
        self.images.append(
            {
                "id": image_id,
                "file_name": copy_name,
                "source_file_name": item.relative_path.as_posix(),
                "width": width,
                "height": height,
            }
        )
        for entry in entries:
            self.file.write(",\n" if self.annotation_count else "\n")
            self.annotation_count += 1
            ids = {"id": self.annotation_count, "image_id": image_id}
            self.file.write(json.dumps(ids | self._map_category_ids(entry)))

    def write_footer(self, class_names: Sequence[str], is_thing: Sequence[bool]) -> None:
        """Write the `images` and `categories` lists, which complete the JSON.

        Args:
            class_names: The name of each class.
            is_thing: Whether each class is a thing.
        """
        categories = [
            {"id": self._get_category_id(index), "name": name, "isthing": int(is_thing[index])}
            for index, name in enumerate(class_names)
        ]
        self.file.write(f'],\n"images": {json.dumps(self.images)},\n')
        self.file.write(f'"categories": {json.dumps(categories)}}}')


def _make_ids_positive(ids: Sequence[int] | None) -> Sequence[int] | None:
    if not ids or (min_id := min(ids)) > 0:
        return ids
    return [id_ - min_id + 1 for id_ in ids]


def _make_names_unique(names: Iterable[str]) -> list[str]:
    unique_names: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in unique_names:
            name = f"{name} ({index})"
        unique_names[name] = None
    return list(unique_names)


def _build_segment_entry(segment: Segment | Instance) -> CocoEntry:
    left, top, right, bottom = segment.box
    return {
        "category_id": segment.class_index,
        "bbox": [left, top, right - left, bottom - top],
        "area": segment.area,
        "iscrowd": 0,
        "score": segment.score,
    }


def _write_coco(
    items: Iterable[LabeledImage],
    directory: Path,
    category_ids: Sequence[int] | None,
    task: str,
    build_entries: Callable[[LabeledImage], list[CocoEntry]],
) -> None:
    cvat_stem = f"{task}_{CVAT_SUBSET_NAME}"

    def write_item(item: LabeledImage) -> tuple[str, list[CocoEntry]]:
        return item.copy_image(directory), build_entries(item)

    def prefix_file_name(entry: CocoEntry) -> CocoEntry:
        """Share the panoptic PNGs: each JSON's paths are relative to the directory of its stem."""
        if "file_name" not in entry:
            return entry
        return entry | {"file_name": f"{cvat_stem}/{entry['file_name']}"}

    (directory / "annotations").mkdir()
    with (
        open(directory / "annotations.json", "w", encoding="ascii") as user_file,
        open(directory / "annotations" / f"{cvat_stem}.json", "w", encoding="ascii") as cvat_file,
    ):
        user_writer = _CocoJsonWriter(user_file, category_ids)
        cvat_writer = _CocoJsonWriter(cvat_file, _make_ids_positive(category_ids))
        # If images/default exists, Datumaro looks for every image there.
        for item, (copy_name, entries) in write_items(write_item, items, CVAT_SUBSET_NAME):
            user_writer.add_image(item, copy_name, map(prefix_file_name, entries))
            cvat_writer.add_image(item, copy_name, entries)
        class_names, is_thing = item.result.class_names, item.result.class_is_thing
        user_writer.write_footer(class_names, is_thing)
        cvat_writer.write_footer(_make_names_unique(class_names), is_thing)


def write_coco_panoptic(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write a COCO panoptic dataset, with copies of the images.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: The id of each class. If None, ids count from 1.
    """

    def build_entries(item: LabeledImage) -> list[CocoEntry]:
        assert item.result.segment_map is not None
        png_directory = directory / "annotations" / f"panoptic_{CVAT_SUBSET_NAME}"
        path = item.create_output_path(png_directory, ".png")
        encode_ids_as_rgb(item.result.segment_map).save(path, compress_level=3)
        entries = [
            {"id": segment.id} | _build_segment_entry(segment)
            for segment in item.segments
            if segment.area  # a fully occluded segment is not in the PNG
        ]
        return [{"file_name": f"{item.stem.as_posix()}.png", "segments_info": entries}]

    _write_coco(items, directory, category_ids, "panoptic", build_entries)


def write_coco_instances(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write a COCO instance dataset, with each segment's full mask as an RLE.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: The id of each class. If None, ids count from 1.
    """

    def build_entries(item: LabeledImage) -> list[CocoEntry]:
        return [
            _build_segment_entry(instance) | {"segmentation": instance.rle}
            for instance in map(item.result.to_instance, item.segments)
        ]

    _write_coco(items, directory, category_ids, "instances", build_entries)
