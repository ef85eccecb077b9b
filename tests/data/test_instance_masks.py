"""Tests of instance masks and mosaics."""

import numpy as np
import pytest
from PIL import Image

from eovsam.data.dataset import Annotation
from eovsam.data.instance_masks import build_mosaic, resize_annotation


def build_sample(seed):
    """Return vertical stripes of random size, in which the red channel encodes the class."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(60, 200, 2)
    segment_map = np.tile(np.arange(width, dtype=np.int32) * 4 // width + 1, (height, 1))
    classes = rng.permutation(4)
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[..., 0] = 60 * classes[segment_map - 1]
    return Image.fromarray(pixels), Annotation(segment_map, classes, np.zeros(4, bool))


@pytest.mark.parametrize("seed", range(3))
def test_mosaic_masks_align_with_pixels(seed):
    mosaic, instances = build_mosaic([build_sample(4 * seed + i) for i in range(4)], 128)
    assert mosaic.size == (128, 96)
    assert (instances.masks.sum(0) == 1).all()
    expected = 60 * instances.labels[instances.masks.argmax(0)]
    assert (np.asarray(mosaic)[..., 0] == expected).mean() > 0.9


def test_resize_drops_unnamed_and_cropped_segments():
    segment_map = np.tile(np.array([1, 2, 3, 4], np.int32), (2, 1))
    annotation = Annotation(segment_map, np.array([5, -1, 6, 7]), np.zeros(4, bool))
    instances = resize_annotation(annotation, 2, 2)
    assert instances.labels.tolist() == [6]
    assert instances.masks.tolist() == [[[False, True], [False, True]]]
