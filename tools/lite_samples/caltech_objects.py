"""Caltech-101 outlines, from jaimearroyo7/Animal_Recognition, lopezm94/Simple-Image-Classifier."""

import io
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from scipy.io import loadmat

from tools.lite_samples.samples import (
    Repository,
    Sample,
    list_files,
    read_file,
    read_image,
    shuffle_items,
)

RENAMES = {"binocular": "binoculars", "brontosaurus": "dinosaur", "cellphone": "cell phone"}
EXCLUDED_CLASSES = {"airplanes", "car_side"}
# Images with a faulty outline or a second, unlabelled instance, as a model judged from thumbnails.
EXCLUDED_STEMS = {
    "binocular_0019",
    "brontosaurus_0022",
    "ceiling_fan_0015",
    "cellphone_0054",
    "cellphone_0056",
    "dolphin_0048",
    "elephant_0037",
    "flamingo_0025",
}


def convert_caltech_objects(
    animal_repository: Repository, object_repository: Repository, images_per_class: int = 4
) -> Iterator[Sample]:
    """Yield up to `images_per_class` images of each class, with one outlined object each."""
    sources = defaultdict(list)
    for repository, prefix in [
        (animal_repository, "imatges_animals"),
        (object_repository, "PrCategories_imatges"),
    ]:
        for path in list_files(repository, prefix):
            label = Path(path).parent.name
            if path.endswith(".mat") and label not in EXCLUDED_CLASSES:
                sources[RENAMES.get(label, label.replace("_", " "))].append((repository, path))
    for name, entries in sources.items():
        for repository, path in shuffle_items(entries)[:images_per_class]:
            stem = f"{Path(path).parent.name}_{Path(path).stem[-4:]}"
            if stem in EXCLUDED_STEMS:
                continue
            annotation = loadmat(io.BytesIO(read_file(repository, path)))
            image_path = path.replace("annotation_", "image_").replace(".mat", ".jpg")
            image = read_image(repository, image_path)
            # The outline is relative to the box; both are 1-based.
            top, _, left, _ = annotation["box_coord"][0].tolist()
            points = annotation["obj_contour"].T + np.array([left - 1, top - 1])
            mask = Image.new("1", image.size)
            ImageDraw.Draw(mask).polygon(points.ravel().tolist(), fill=1)
            yield Sample(stem, image, [(name, np.asarray(mask))], shuffle_items(sources, stem))
