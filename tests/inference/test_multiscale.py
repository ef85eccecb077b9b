"""Tests of multiscale inference."""

import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam import Segmenter
from eovsam.errors import InputError
from eovsam.inference.multiscale import MAX_PARENT_CROPS, compute_grid_crops, compute_parent_crops
from tests.inference.helpers import assert_result_consistent


def test_grid_crops_overlap_and_cover_image():
    expected = [(0, 0, 60, 30), (0, 20, 60, 50), (40, 0, 100, 30), (40, 20, 100, 50)]
    assert compute_grid_crops(100, 50) == expected
    assert compute_grid_crops(1, 1) == [(0, 0, 1, 1)]


def test_parent_crops_skip_large_and_covered_objects():
    boxes = [(0, 0, 500, 500), (100, 100, 200, 300), (150, 150, 250, 290), (990, 0, 1000, 10)]
    assert compute_parent_crops(boxes, 1000, 800) == [(20, 70, 280, 330), (850, 0, 1000, 150)]


def test_parent_crops_are_limited_and_inside_image():
    corners = np.random.default_rng(0).integers((0, 0), (1900, 100), (50, 2)).tolist()
    crops = compute_parent_crops([(x, y, x + 20, y + 20) for x, y in corners], 2000, 120)
    assert 0 < len(crops) <= MAX_PARENT_CROPS
    assert all(0 <= x0 < x1 <= 2000 and 0 <= y0 < y1 <= 120 for x0, y0, x1, y1 in crops)


def test_multiscale_finds_small_face_once(lite):
    """At size 160 the face, which is centered on (385, 143), is smaller than one patch."""
    image = Image.new("RGB", (1000, 500), "gray")
    image.paste(Image.fromarray(data.astronaut()).resize((330, 330)), (240, 65))
    segmenter = Segmenter(lite.predictor.copy_with_size(160))
    result = segmenter(image, "face", multiscale=True)
    assert_result_consistent(result)
    assert segmenter(image, "face").segments == []
    # Several crops contain the face. The neck below it may be a separate, weaker object.
    (face,) = [segment for segment in result.segments if segment.whole_box[1] < 130]
    assert face.score == max(segment.score for segment in result.segments)
    assert result.labels[143, 385] == 0
    assert face.box == pytest.approx((355, 108, 417, 178), abs=20)


def test_multiscale_with_exhaustive_raises(lite):
    with pytest.raises(InputError, match="multiscale"):
        lite(data.coffee(), "cup", exhaustive=True, multiscale=True)
