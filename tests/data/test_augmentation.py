"""Geometric and color augmentations."""

import numpy as np
import pytest
from PIL import Image

from eovsam.data.augmentation import LargeScaleJitter, Reframe, jitter_color


@pytest.mark.parametrize("augmentation", [LargeScaleJitter(64), Reframe(64)])
@pytest.mark.parametrize("seed", range(12))
def test_augmentation_keeps_segment_map_aligned_with_pixels(augmentation, seed):
    rng = np.random.default_rng(seed)
    ids = (
        np.arange(1, 7, dtype=np.int32).reshape(2, 3).repeat(rng.integers(20, 70), 0).repeat(30, 1)
    )
    pixels, augmented_ids = augmentation(
        Image.fromarray((ids * 20).astype(np.uint8)).convert("RGB"), ids, rng
    )
    assert pixels.shape[:2] == augmented_ids.shape
    assert max(augmented_ids.shape) == 64
    assert (pixels[augmented_ids == 0] == 128).all()
    assert (
        pixels[augmented_ids > 0, 0] == 20 * augmented_ids[augmented_ids > 0]
    ).mean() > 0.75  # edges are interpolated


def test_large_scale_jitter_covers_scale_range_and_flips():
    image, ids = Image.new("RGB", (40, 10)), np.tile(np.arange(1, 41, dtype=np.int32), (10, 1))
    views = [
        LargeScaleJitter(64)(image, ids, np.random.default_rng(seed))[1] for seed in range(200)
    ]
    heights = [(view[:, 0] > 0).sum() for view in views]
    assert (min(heights), max(heights)) == (8, 32)
    assert 70 < sum(view[0, 0] > view[0, 20] for view in views) < 130


def test_jitter_color_keeps_gray_neutral_and_in_range():
    gray = np.full((2, 2, 3), 100, np.uint8)
    values = np.array(
        [jitter_color(gray, np.random.default_rng(seed))[0, 0] for seed in range(200)]
    )
    assert (values == values[:, :1]).all()
    assert 34 <= values.min() < 60 < 160 < values.max() <= 198
