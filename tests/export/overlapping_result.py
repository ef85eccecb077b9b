"""A synthetic result in which a shirt overlaps a person, and the sky has a hole and two parts."""

import numpy as np
from PIL import Image

from tests.synthetic_data import build_synthetic_result

IMAGE = Image.fromarray(np.random.default_rng(0).integers(1, 256, (40, 60, 3), np.uint8))
PERSON_MASK, SHIRT_MASK, SKY_MASK = MASKS = np.zeros((3, 40, 60), bool)
PERSON_MASK[5:35, 10:30] = SHIRT_MASK[10:20, 10:30] = SKY_MASK[:, 40:] = SKY_MASK[:4, :8] = True
SKY_MASK[10:20, 45:55] = False
SEGMENT_IDS = 3, 7, 300


def build_overlapping_result(*class_names):
    """Build the result with other names for its three classes."""
    objects = zip(SEGMENT_IDS, range(3), MASKS, strict=True)
    return build_synthetic_result(class_names, objects, IMAGE, stuff=[2])


OVERLAPPING_RESULT = build_overlapping_result("person", "shirt", "sky")
