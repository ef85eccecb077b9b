"""Writer for Ultralytics' segmentation format: a text file per image, with one polygon per line."""

import json
import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from eovsam.export.labeled_images import IMAGE_DIRECTORY_NAME, LabeledImage, write_items
from eovsam.export.polygons import trace_polygon

VALIDATION_FRACTION = 0.2
SPLIT_SEED = 0


def split_images(names: Iterable[str]) -> dict[str, list[str]]:
    """Assign each image to a split by its name alone, so that adding images reassigns none.

    A split that would be empty takes one image from the other, and a single image is in both.

    Args:
        names: Image file names.

    Returns:
        The sorted names for "train" and "val".
    """
    sort_keys = {name: random.Random(f"{SPLIT_SEED}:{name}").random() for name in names}
    shuffled = sorted(sort_keys, key=sort_keys.__getitem__)
    if len(shuffled) == 1:
        return {"train": shuffled, "val": shuffled}
    val_count = sum(key < VALIDATION_FRACTION for key in sort_keys.values())
    val_count = min(max(val_count, 1), len(shuffled) - 1)
    return {"train": sorted(shuffled[val_count:]), "val": sorted(shuffled[:val_count])}


def write_yolo(
    items: Iterable[LabeledImage], directory: Path, category_ids: Sequence[int] | None
) -> None:
    """Write `images/`, `labels/`, `train.txt`, `val.txt` and `data.yaml`.

    Args:
        items: The images and their results.
        directory: An empty output directory.
        category_ids: Unused; YOLO identifies classes by index.
    """

    def write_item(item: LabeledImage) -> str:
        label_path = item.create_output_path(directory / "labels", ".txt")
        with open(label_path, "w", encoding="ascii") as file:
            for segment in item.segments:
                region = item.result.region(segment)
                points = (trace_polygon(region.crop) + region.box[:2]) / item.size
                coordinates = (f"{value:.6f}" for value in points.ravel().tolist())
                print(segment.class_index, *coordinates, file=file)
        return item.copy_image(directory)

    # Ultralytics finds an image's labels by replacing the last `images` in its path.
    image_names = []
    for item, image_name in write_items(write_item, items, reserved_name=IMAGE_DIRECTORY_NAME):
        image_names.append(image_name)
        class_names = item.result.class_names
    for split, names in split_images(image_names).items():
        # Ultralytics resolves "./" against the directory of the list file.
        lines = (f"./{IMAGE_DIRECTORY_NAME}/{name}\n" for name in names)
        (directory / f"{split}.txt").write_text("".join(lines), encoding="utf-8")
    names_json = json.dumps(class_names, ensure_ascii=False)  # JSON is valid YAML
    config = f"train: train.txt\nval: val.txt\nnames: {names_json}\n"
    (directory / "data.yaml").write_text(config, encoding="utf-8", errors="backslashreplace")
