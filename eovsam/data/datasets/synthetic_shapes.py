"""A small generated dataset in COCO panoptic format, for training without a download."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIDE_COUNTS = {"triangle": 3, "square": 4, "disc": 32}  # the thing classes, as regular polygons
CATEGORY_NAMES = [*SIDE_COUNTS, "blue backdrop", "green backdrop"]
IMAGE_WIDTH, IMAGE_HEIGHT = 256, 192


def _generate_sample(rng: np.random.Generator) -> tuple[Image.Image, Image.Image, list[int]]:
    """Return an image, its map of 1-based segment ids, and the class index of each segment."""
    image = Image.new("RGB", (IMAGE_WIDTH, IMAGE_HEIGHT), (90, 130, 200))
    segment_map = Image.new("L", (IMAGE_WIDTH, IMAGE_HEIGHT), 1)
    horizon = int(rng.integers(IMAGE_HEIGHT // 4, 3 * IMAGE_HEIGHT // 4))
    ImageDraw.Draw(image).rectangle((0, horizon, IMAGE_WIDTH, IMAGE_HEIGHT), (70, 140, 80))
    ImageDraw.Draw(segment_map).rectangle((0, horizon, IMAGE_WIDTH, IMAGE_HEIGHT), 2)
    classes = [len(SIDE_COUNTS), len(SIDE_COUNTS) + 1]
    for column in rng.permutation(3)[: rng.integers(1, 4)].tolist():
        class_index = int(rng.integers(len(SIDE_COUNTS)))
        radius = int(rng.integers(26, 42))
        center = (column + 0.5) * IMAGE_WIDTH / 3, rng.uniform(radius, IMAGE_HEIGHT - radius)
        classes.append(class_index)
        color = (int(rng.integers(190, 256)), *rng.integers(0, 256, 2).tolist())
        rotation = rng.uniform(0, 360)
        side_count = SIDE_COUNTS[CATEGORY_NAMES[class_index]]
        for canvas, fill in ((image, color), (segment_map, len(classes))):
            ImageDraw.Draw(canvas).regular_polygon((*center, radius), side_count, rotation, fill)
    return image, segment_map, classes


def write_shapes(root: Path, split: str, image_count: int) -> None:
    """Write one split: `<split>.json`, PNGs in `<split>/`, and images in `<split>_images/`.

    Args:
        root: Output directory.
        split: Name of the split, which is also the random seed.
        image_count: Number of images.
    """
    rng = np.random.default_rng(list(split.encode()))
    image_directory = root / f"{split}_images"
    label_directory = root / split
    for directory in (image_directory, label_directory):
        directory.mkdir(parents=True, exist_ok=True)
    annotations = []
    for i in range(image_count):
        image, segment_map, classes = _generate_sample(rng)
        image.save(image_directory / f"{i}.jpg", quality=92)
        zeros = Image.new("L", segment_map.size)
        Image.merge("RGB", (segment_map, zeros, zeros)).save(label_directory / f"{i}.png")
        segments = [{"id": n + 1, "category_id": k + 1} for n, k in enumerate(classes)]
        annotations.append({"image_id": i, "file_name": f"{i}.png", "segments_info": segments})
    content = {
        "images": [{"id": i, "file_name": f"{i}.jpg"} for i in range(image_count)],
        "annotations": annotations,
        "categories": [
            {"id": k + 1, "name": name, "isthing": int(name in SIDE_COUNTS)}
            for k, name in enumerate(CATEGORY_NAMES)
        ],
    }
    (root / f"{split}.json").write_text(json.dumps(content))


def get_shapes_overrides(root: Path) -> list[str]:
    """List the config overrides that train on the `train` split and evaluate on `test`.

    Args:
        root: The directory given to `write_shapes`.

    Returns:
        Alternating keys and values.
    """
    templates = {"IMAGES": "{}_images", "LABELS": "{}.json"}
    return [
        argument
        for split in ("train", "test")
        for key, template in templates.items()
        for argument in (f"DATASETS.OWN.{split.upper()}_{key}", str(root / template.format(split)))
    ]
