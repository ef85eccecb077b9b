"""Tests of extending and trimming a mask, with a model whose predictions are arbitrary."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from eovsam.errors import InputError
from eovsam.server.annotation.refinement import RefinementRequest, refine_mask
from tests.server.helpers import encode_mask

SIZE = 30, 40  # height and width


def refine_with_predictions(predict_mask, mask, point):
    executor = SimpleNamespace(
        segmenter=SimpleNamespace(select=None),
        encode_image=lambda _: SimpleNamespace(original=Image.new("L", SIZE[::-1])),
        run_on_model_thread=lambda *_, **__: SimpleNamespace(segment_map=predict_mask()),
    )
    is_positive = not mask[point[::-1]]
    request = RefinementRequest(mask=encode_mask(mask), point=point, is_positive=is_positive)
    return coco_mask.decode(refine_mask(executor, None, request).rle).astype(bool)


def test_click_changes_its_pixel_and_only_in_one_direction():
    generator = np.random.default_rng(0)

    def draw_mask():
        return generator.random(SIZE) < generator.choice([0, 0.3, 0.7, 1])

    for _ in range(100):
        mask = generator.random(SIZE) < 0.6
        x, y = generator.integers(SIZE[::-1]).tolist()
        is_changed = refine_with_predictions(draw_mask, mask, (x, y)) != mask
        assert is_changed[y, x]
        assert (mask[is_changed] == mask[y, x]).all()


def test_extension_does_not_refill_distant_erased_pixels():
    predicted, mask = np.zeros((2, *SIZE), bool)
    predicted[5:25, 5:35] = mask[5:25, 5:25] = True
    mask[10:15, 10:15] = False
    expected = predicted.copy()
    expected[10:15, 10:15] = False
    assert np.array_equal(refine_with_predictions(lambda: predicted, mask, (30, 10)), expected)


def test_trim_leaves_no_specks_inside_removed_region():
    mask, predicted = np.ones(SIZE, bool), np.ones(SIZE, bool)
    predicted[:, 20:] = False
    expected = predicted.copy()
    predicted[10, 30] = True
    assert np.array_equal(refine_with_predictions(lambda: predicted, mask, (25, 5)), expected)


def test_trim_of_last_pixel_is_refused():
    mask = np.zeros(SIZE, bool)
    mask[3, 4] = True
    with pytest.raises(InputError, match="Delete it instead"):
        refine_with_predictions(lambda: mask, mask, (4, 3))
