"""Read the small COCO-format sample sets that the scoring tools use."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from eovsam.data.datasets.segmentation import to_rle
from eovsam.structures.rle import Rle

type BinaryMask = NDArray[np.bool_]


class SampleImage(NamedTuple):
    """One image of a sample set.

    Attributes:
        path: The image file.
        instances: The instance masks of each class that is in the image.
        absent_names: The classes that are known not to be in the image.
    """

    path: Path
    instances: dict[str, list[Rle]]
    absent_names: list[str]

    def decode_class_mask(self, name: str) -> BinaryMask:
        """Return the union [H, W] of the instances of the class `name`."""
        return coco_mask.decode(coco_mask.merge(self.instances[name])).astype(bool)


def read_sample_set(directory: Path) -> tuple[list[SampleImage], list[str]]:
    """Read a sample set.

    Args:
        directory: Contains `images/` and a COCO `instances.json`. An image entry may list absent
            classes in `neg_category_ids`, as in LVIS.

    Returns:
        The images and the class names, both in file order.
    """
    content = json.loads((directory / "instances.json").read_bytes())
    names = {category["id"]: category["name"] for category in content["categories"]}
    entries = {entry["id"]: entry for entry in content["images"]}
    images = {
        image_id: SampleImage(
            directory / "images" / Path(entry["file_name"]).name,
            instances={},
            absent_names=[names[category_id] for category_id in entry.get("neg_category_ids", ())],
        )
        for image_id, entry in entries.items()
    }
    for annotation in content["annotations"]:
        entry = entries[annotation["image_id"]]
        rle = to_rle(annotation["segmentation"], entry["height"], entry["width"])
        images[entry["id"]].instances.setdefault(names[annotation["category_id"]], []).append(rle)
    return list(images.values()), list(names.values())


def compute_iou(predicted: BinaryMask, ground_truth: BinaryMask) -> float:
    """Return the IoU of two [H, W] masks, at least one of which is not empty."""
    return float((predicted & ground_truth).sum() / (predicted | ground_truth).sum())
