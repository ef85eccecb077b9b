"""Tests of image and mask resizing."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data

from eovsam.inference.resizing import ImageGeometry, resize_image, resize_region


@pytest.mark.parametrize("size", [16, 123, 416, 1152])
def test_resize_image_torch_matches_pillow_within_rounding(size):
    image = Image.fromarray(data.chelsea())
    actual = resize_image(image, size, use_pillow=False).numpy()
    expected = resize_image(image, size, use_pillow=True).numpy()
    assert np.abs(actual.astype(int) - expected).max() <= 2
    assert (actual == expected).mean() > 0.9


def test_resize_region_matches_bilinear_interpolation():
    logits = torch.randn(9, 7) - 1
    expected = (F.interpolate(logits[None, None], (50, 61), mode="bilinear")[0, 0] > 0).numpy()
    region = resize_region(logits, ImageGeometry(50, 61))
    assert (expected[region.window] == region.crop).all()
    assert expected.sum() == region.area
