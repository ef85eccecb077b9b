"""The example images of PASCAL-Part, from twuilliam/pascal-part-py."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.io import loadmat

from tools.lite_samples.samples import (
    Repository,
    Sample,
    list_files,
    read_file,
    read_image,
    shuffle_items,
)

# In the VOC 2012 segmentation `val` list or in the held-out `person_parts` set.
EXCLUDED_STEMS = {"2008_000700"}
OBJECT_RENAMES = {
    "aeroplane": "airplane",
    "motorbike": "motorcycle",
    "pottedplant": "potted plant",
    "tvmonitor": "monitor",
}
# A pattern for the source's part names, without their numeric suffix, for each output name.
PART_PATTERNS = {
    "head": "head|hair|[lr]ear|muzzle|beak",
    "eye": "[lr]eye",
    "ear": "[lr]ear",
    "eyebrow": "[lr]ebrow",
    "horn": "[lr]horn",
    "arm": "[lr][lu]arm",
    "hand": "[lr]hand",
    "leg": "[lr][fb]?[lu]?leg",
    "foot": "[lr]foot",
    "paw": "[lr][fb]pa",
    "hoof": "[lr][fb]ho",
    "wing": "[lr]wing",
    "tail": "tail|stern",
    "wheel": "[fb]?wheel",
    "mirror": "(left|right)mirror",
    "license plate": "[fb]liplate",
    "bottle cap": "cap",
    "flowerpot": "pot",
    "train car": "coach",
}
UNCHANGED_PARTS = (
    *("beak", "door", "engine", "hair", "handlebar", "headlight", "mouth", "muzzle"),
    *("neck", "nose", "saddle", "screen", "torso", "window"),
)
PART_PATTERNS |= {name: name for name in UNCHANGED_PARTS}
ANIMALS = {"bird", "cat", "cow", "dog", "horse", "sheep"}
# Each name is a negative unless the image has one of these objects.
NEGATIVE_UNLESS = {name: {name} for name in sorted(ANIMALS | {"airplane", "bus", "train"})} | {
    "beak": {"bird"},
    "wing": {"airplane", "bird"},
    "hoof": {"cow", "horse", "sheep"},
    "horn": {"cow", "sheep"},
    "paw": {"cat", "dog"},
    "handlebar": {"bicycle", "motorcycle"},
}


def convert_pascal_parts(repository: Repository) -> Iterator[Sample]:
    """Yield each example image, with one mask per object and one per part class of an object."""
    for path in list_files(repository, "examples"):
        stem = Path(path).stem
        if not path.endswith(".mat") or stem in EXCLUDED_STEMS:
            continue
        annotation = loadmat(io.BytesIO(read_file(repository, path)))["anno"][0, 0]
        masks = []
        for instance in annotation["objects"][0]:
            object_name = str(instance["class"][0])
            masks.append((OBJECT_RENAMES.get(object_name, object_name), instance["mask"] > 0))
            part_masks = defaultdict(list)
            for part in instance["parts"].ravel():
                label = str(part["part_name"][0]).split("_")[0]
                for name, pattern in PART_PATTERNS.items():
                    # A train's "head" is its locomotive.
                    if re.fullmatch(pattern, label) and (object_name, name) != ("train", "head"):
                        part_masks[name].append(part["mask"])
            masks += [(name, np.any(parts, axis=0)) for name, parts in part_masks.items()]
        present = {name for name, _ in masks}
        negatives = [name for name, owners in NEGATIVE_UNLESS.items() if not owners & present]
        image = read_image(repository, f"examples/{stem}.jpg")
        yield Sample(stem, image, masks, shuffle_items(negatives, stem))
