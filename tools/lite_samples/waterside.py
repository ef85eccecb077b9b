"""ATLANTIS training images, from smhassanerfani/atlantis."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tools.lite_samples.samples import (
    Repository,
    Sample,
    list_files,
    read_file,
    read_image,
    select_diverse,
    shuffle_items,
)

# "-" marks classes without a plain, unambiguous name.
RENAMES = {
    "background": "-",
    "glaciers": "glacier",
    "offshore platform": "oil rig",
    "river delta": "-",
    "shoreline": "shore",
    "terrain": "-",
    "water well": "well",
}
WATER = {"canal", "fjord", "flood", "hot spring", "lake", "puddle", "rapids", "reservoir", "river"}
WATER |= {"sea", "swimming pool", "waterfall"}
# The mask of each key also covers these classes.
HYPONYMS = {
    "boat": {"ship"},
    "river": {"rapids"},
    "vegetation": {"cypress tree", "mangrove", "marsh"},
    "water": WATER,
}
# "water" is dropped with these classes, whose masks mix water with other surfaces.
PARTLY_WATER = {"culvert", "ditch", "marsh", "spillway", "well", "wetland"}
# One present member excludes the whole group from the negatives.
RELATED_GROUPS = [
    {*WATER, *PARTLY_WATER, "water", "shore"} - {"well", "culvert", "spillway"},
    {"boat", "ship", "oil rig"},
    {"breakwater", "bridge", "culvert", "dam", "levee", "pier", "spillway", "wall"},
    {"building", "lighthouse", "wall", "water tower"},
    {"bus", "car", "truck"},
    {"cypress tree", "mangrove", "marsh", "vegetation", "wetland"},
    {"culvert", "pipeline"},
    {"glacier", "snow"},
    {"cliff", "waterfall", "fjord", "shore"},
    {"road", "sidewalk", "bridge"},
]
OFTEN_UNLABELED = {"fence", "person", "pole", "shore", "sky", "vegetation", "wall", "water"}


def convert_waterside(repository: Repository, image_count: int = 130) -> Iterator[Sample]:
    """Yield `image_count` images that balance the classes, with one mask per class."""
    label_ids = json.loads(read_file(repository, "adk/waterbody_extractor/labels_ID.json"))
    names = [label.replace("_", " ") for label in sorted(label_ids, key=label_ids.__getitem__)]
    names = [RENAMES.get(name, name) for name in names]
    names_by_path = {}
    for path in shuffle_items(list_files(repository, "atlantis/masks/train"))[:2000]:
        areas = np.bincount(np.asarray(read_image(repository, path))[::4, ::4].ravel())
        fractions = areas / areas.sum()
        if fractions[0] < 0.15:
            names_by_path[path] = {names[i] for i in np.flatnonzero(fractions > 0.002)} - {"-"}
    for path in select_diverse(names_by_path, image_count):
        labels = np.asarray(read_image(repository, path))
        present = {names[value] for value in np.unique(labels)} - {"-"}
        present |= {name for name, kinds in HYPONYMS.items() if present & kinds}
        masks = [
            (name, np.isin(names, [name, *HYPONYMS.get(name, ())])[labels])
            for name in sorted(present)
            if name != "water" or not present & PARTLY_WATER
        ]
        related = (group for group in RELATED_GROUPS if present & group)
        excluded = OFTEN_UNLABELED.union(present, *related)
        # Draw negatives from the classes that occur in the most similar scenes.
        neighbors = sorted(
            names_by_path.values(), key=lambda other: -len(other & present) / len(other | present)
        )
        counts = Counter(name for other in neighbors[:300] for name in sorted(other - excluded))
        negatives = shuffle_items([name for name, _ in counts.most_common(20)], path)
        image_path = path.replace("/masks/", "/images/").replace(".png", ".jpg")
        yield Sample(Path(path).stem, read_image(repository, image_path), masks, negatives)
