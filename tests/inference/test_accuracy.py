"""Accuracy floors for lite on scikit-image's public-domain and CC0 photos.

The boxes are model-labelled, as (x0, y0, x1, y1).
"""

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from skimage import data

GROUND_TRUTH = {
    "astronaut": [
        ("person", (20, 15, 365, 512)),
        ("face", (178, 70, 272, 186)),
        ("hair", (152, 15, 302, 125)),
        ("helmet", (276, 343, 510, 512)),
        ("flag", (0, 0, 95, 500)),
    ],
    "coffee": [
        ("cup", (170, 17, 412, 306)),
        ("spoon", (325, 66, 425, 328)),
        ("saucer", (76, 66, 480, 390)),
    ],
    "chelsea": [
        ("cat", (0, 0, 390, 300)),
        ("eye", (135, 85, 210, 148)),
        ("eye", (295, 108, 346, 165)),
    ],
    "rocket": [("rocket", (308, 128, 336, 410))],
}
ABSENT_NAMES = ["giraffe", "pizza", "umbrella", "wheel", "beak", "bed", "banana", "keyboard"]
MIN_MEAN_BOX_IOU = 0.6
MAX_FALSE_POSITIVE_RATE = 0.2


@pytest.fixture(scope="module")
def images(lite):
    return {name: lite.encode(getattr(data, name)()) for name in GROUND_TRUTH}


def compute_box_iou(*boxes):
    first, second = ([[x0, y0, x1 - x0, y1 - y0]] for x0, y0, x1, y1 in boxes)
    return coco_mask.iou(first, second, [0]).item()


def test_mean_box_iou_is_above_floor(lite, images):
    ious = []
    for image_name, objects in GROUND_TRUTH.items():
        names = [f"{name}:thing" for name in dict(objects)]
        instances = lite(images[image_name], names, tasks="instance").instances
        for name, expected_box in objects:
            boxes = [instance.box for instance in instances if instance.name == name]
            ious.append(max((compute_box_iou(box, expected_box) for box in boxes), default=0))
    assert np.mean(ious) > MIN_MEAN_BOX_IOU


def test_absent_names_rarely_give_segments(lite, images):
    generator = np.random.default_rng(0)
    has_segments = [
        bool(lite(image, [name]).segments)
        for image in images.values()
        for name in generator.choice(ABSENT_NAMES, 3, replace=False).tolist()
    ]
    assert np.mean(has_segments) < MAX_FALSE_POSITIVE_RATE
