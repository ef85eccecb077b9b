"""Git access and the COCO instance writer shared by every conversion."""

import io
import json
import random
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as mask_utils

MAX_SIDE = 512
MAX_NEGATIVE_COUNT = 12
SEED = 0


@dataclass
class Sample:
    """One labelled image.

    Attributes:
        stem: Output file name without its extension.
        image: The RGB image, at any size.
        masks: Pairs of a category name and a boolean mask covering the whole image.
        negatives: Names that are absent from the image, most useful first.
    """

    stem: str
    image: Image.Image
    masks: list[tuple[str, np.ndarray]]
    negatives: list[str]


class Repository(NamedTuple):
    """One commit of a git repository, which may be bare."""

    directory: Path
    commit: str


def list_files(repository: Repository, prefix: str = ".") -> list[str]:
    """Return the sorted paths under `prefix`."""
    arguments = "ls-tree", "-rz", "--name-only", repository.commit, prefix
    output = subprocess.check_output(["git", "-C", repository.directory, *arguments], text=True)
    return sorted(output.split("\0")[:-1])


def read_file(repository: Repository, path: str) -> bytes:
    """Return the contents of `path`."""
    arguments = "cat-file", "blob", f"{repository.commit}:{path}"
    return subprocess.check_output(["git", "-C", repository.directory, *arguments])


def read_image(repository: Repository, path: str) -> Image.Image:
    """Open the image at `path`."""
    return Image.open(io.BytesIO(read_file(repository, path)))


def shuffle_items[T](items: Iterable[T], seed: int | str = SEED) -> list[T]:
    """Return `items` in a pseudo-random order determined by `seed`."""
    result = list(items)
    random.Random(seed).shuffle(result)
    return result


def select_diverse(names_by_key: dict[str, set[str]], count: int) -> list[str]:
    """Greedily select `count` keys, preferring those with the least selected names."""
    weights = {name: 1.0 for names in names_by_key.values() for name in names}
    remaining = {key: sorted(names) for key, names in names_by_key.items()}
    selected: list[str] = []
    while remaining and len(selected) < count:
        key = max(remaining, key=lambda key: sum(map(weights.__getitem__, remaining[key])))
        selected.append(key)
        for name in remaining.pop(key):
            weights[name] *= 0.7
    return selected


def write_dataset(samples: Iterable[Sample], output_directory: Path) -> None:
    """Write `samples`, shuffled, as `images/*.jpg` and `instances.json`."""
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    records = []
    for sample in samples:
        image = sample.image.convert("RGB")
        image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.LANCZOS)
        encoded = []
        for name, mask in sample.masks:
            resized = Image.fromarray(mask).resize(image.size, Image.Resampling.NEAREST)
            rle = mask_utils.encode(np.asfortranarray(resized, dtype=np.uint8))
            if mask_utils.area(rle):
                encoded.append((name, rle))
        if encoded:
            image.save(output_directory / "images" / f"{sample.stem}.jpg", quality=88)
            records.append((sample.stem, image.size, encoded, sample.negatives))
    names = sorted({name for _, _, encoded, _ in records for name, _ in encoded})
    category_ids = {name: index for index, name in enumerate(names, 1)}
    images = []
    annotations: list[dict[str, object]] = []
    for image_id, (stem, size, encoded, negatives) in enumerate(shuffle_items(records), 1):
        absent = category_ids.keys() - {name for name, _ in encoded}
        negative_ids = [category_ids[name] for name in dict.fromkeys(negatives) if name in absent]
        images.append(
            {
                "id": image_id,
                "file_name": f"{stem}.jpg",
                "width": size[0],
                "height": size[1],
                "neg_category_ids": sorted(negative_ids[:MAX_NEGATIVE_COUNT]),
            }
        )
        for name, rle in encoded:
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[name],
                    "segmentation": {"size": rle["size"], "counts": rle["counts"].decode()},
                    "area": int(mask_utils.area(rle)),
                    "bbox": mask_utils.toBbox(rle).tolist(),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": index, "name": name} for name, index in category_ids.items()]
    dataset = {"images": images, "annotations": annotations, "categories": categories}
    (output_directory / "instances.json").write_text(json.dumps(dataset))
