"""CelebAMask-HQ portraits, from anamikakolady/CelebAMask-Face-Parsing."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.lite_samples.samples import Repository, Sample, list_files, read_image, select_diverse

# Only this directory has ground truth: the masks under `test-public` are model predictions.
ROOT = "CelebAMask_Face_Parsing/dev-public/train"
LABEL_VALUES = {
    "face": [1, 2, 3, 4, 5, 6, 7, 10, 11, 12],
    "nose": [2],
    "glasses": [3],
    "eye": [4, 5],
    "eyebrow": [6, 7],
    "ear": [8, 9],
    "mouth": [10, 11, 12],
    "lips": [11, 12],
    "hair": [13],
    "hat": [14],
    "earring": [15],
    "necklace": [16],
    "neck": [17],
    "clothes": [18],
}
ACCESSORIES = ["glasses", "hat", "earring", "necklace"]


def convert_faces(repository: Repository, image_count: int = 30) -> Iterator[Sample]:
    """Yield `image_count` portraits that balance the accessories, with one mask per class."""
    labels_by_stem, accessories_by_stem = {}, {}
    for path in list_files(repository, f"{ROOT}/masks")[:300]:
        stem = Path(path).stem
        labels_by_stem[stem] = labels = np.asarray(read_image(repository, path))
        areas = np.bincount(labels.ravel(), minlength=19)
        accessories_by_stem[stem] = {n for n in ACCESSORIES if areas[LABEL_VALUES[n]].sum() > 200}
    for stem in select_diverse(accessories_by_stem, image_count):
        masks = {name: np.isin(labels_by_stem[stem], ids) for name, ids in LABEL_VALUES.items()}
        if masks["glasses"].any():
            # The glasses label covers the eyes and part of the eyebrows.
            del masks["eye"], masks["eyebrow"]
        image = read_image(repository, f"{ROOT}/images/{stem}.jpg")
        yield Sample(stem, image, list(masks.items()), ACCESSORIES)
