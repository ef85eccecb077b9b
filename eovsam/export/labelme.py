"""Writer for the labelme format: a JSON file of polygons next to each image."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from scipy import ndimage

from eovsam.export.labeled_images import IMAGE_DIRECTORY_NAME, LabeledImage, write_items
from eovsam.export.polygons import trace_polygon

LABELME_VERSION = "7.9.1"  # the release whose file format is written
SIMPLIFICATION_TOLERANCE_PIXELS = 0.8  # an exact outline has too many vertices to edit


def _build_shapes(item: LabeledImage) -> Iterator[dict[str, Any]]:
    """Yield a polygon per connected component, larger objects first: labelme paints in order."""
    for segment in sorted(item.segments, key=lambda segment: -segment.whole_area):
        region = item.result.region(segment)
        components = ndimage.label(region.crop, np.ones((3, 3)))[0]
        for component_id, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
            mask = components[rows, columns] == component_id
            offset = region.left + columns.start, region.top + rows.start
            yield {
                "label": item.result.class_names[segment.class_index],
                "points": (trace_polygon(mask, SIMPLIFICATION_TOLERANCE_PIXELS) + offset).tolist(),
                "group_id": segment.id,
                "description": "",
                "shape_type": "polygon",
                "flags": {},
                "mask": None,
                "score": segment.score,
            }


def write_labelme(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write the images and their JSON files to `images/`, and the class names to `labels.txt`.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: Unused; labelme identifies classes by name.
    """

    def write_item(item: LabeledImage) -> None:
        width, height = item.size
        content: dict[str, Any] = {
            "version": LABELME_VERSION,
            "flags": {},
            "shapes": list(_build_shapes(item)),
            "imagePath": PurePosixPath(item.copy_image(directory)).name,
            "imageData": None,
            "imageHeight": height,
            "imageWidth": width,
        }
        path = item.create_output_path(directory / IMAGE_DIRECTORY_NAME, ".json")
        path.write_text(json.dumps(content), encoding="ascii")

    for item, _ in write_items(write_item, items):
        class_names = item.result.class_names
    lines = "".join(f"{name}\n" for name in dict.fromkeys(class_names))
    (directory / "labels.txt").write_text(lines, encoding="utf-8", errors="backslashreplace")
