"""Conversion of masks to polygons."""

import numpy as np
import pytest
import shapely
from pycocotools import mask as coco_mask
from skimage import draw
from skimage.measure import points_in_poly

from eovsam.export.polygons import trace_polygon
from eovsam.structures.rle import encode_rle_from_crop


@pytest.mark.parametrize("seed", range(20))
def test_polygon_and_rle_reproduce_random_mask(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random(rng.integers(1, 14, 2)) < rng.uniform(0.2, 1)
    mask[0, 0] = True
    centers = np.argwhere(np.ones_like(mask))[:, ::-1] + (0.501, 0.5023)  # not on a bridge
    assert (points_in_poly(centers, trace_polygon(mask)).reshape(mask.shape) == mask).all()
    padding = rng.integers(2, size=(2, 2))
    full_mask = np.pad(mask, padding)
    expected = coco_mask.encode(np.asfortranarray(full_mask))["counts"].decode()
    assert (
        encode_rle_from_crop(mask, padding[1, 0], padding[0, 0], *full_mask.shape)["counts"]
        == expected
    )


def test_polygon_simplification_stays_within_tolerance():
    mask = np.zeros((200, 300), bool)
    mask[draw.ellipse(100, 150, 70, 120, rotation=0.3)] = True
    exact, simplified = trace_polygon(mask), trace_polygon(mask, 0.8)
    assert len(simplified) < len(exact) / 3
    assert shapely.LinearRing(exact).hausdorff_distance(shapely.LinearRing(simplified)) <= 0.8
