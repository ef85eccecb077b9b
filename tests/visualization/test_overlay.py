"""Colors and options of overlays."""

import colorsys

import numpy as np
import pytest
from PIL import Image

from eovsam.visualization.colors import get_class_color, get_object_color
from tests.synthetic_data import build_synthetic_result

GRASS = Image.new("RGB", (400, 300), (70, 140, 50))
MASKS = np.zeros((3, 300, 400), bool)
MASKS[0, 100:280, 20:150] = MASKS[1, 100:280, 200:330] = MASKS[2, :80, 200:] = True
RESULT = build_synthetic_result(
    ["dog", "sky"], zip((2, 9, 4), (0, 0, 1), MASKS, strict=True), GRASS, stuff=[1]
)


def find_changed_pixels(a, b):
    return (np.asarray(a) != np.asarray(b)).any(2)


def test_overlay_colors_things_by_id_and_stuff_by_class():
    tint = 2 * np.asarray(RESULT.draw(), float) - GRASS.convert("L").getpixel((0, 0))
    colors = get_object_color(2), get_object_color(9), get_class_color(1)
    for mask, color in zip(MASKS, colors, strict=True):
        assert np.median(tint[mask], 0) == pytest.approx(color, abs=2)


def test_colors_are_distinct_and_not_green():
    colors = [*map(get_object_color, range(1, 101)), *map(get_class_color, range(100))]
    assert len(set(colors)) == 200
    assert not any(60 < 360 * colorsys.rgb_to_hsv(*color)[0] < 170 for color in colors)


def test_overlay_options_change_only_their_areas():
    plain = RESULT.draw(legend=False)
    legend = find_changed_pixels(RESULT.draw(), plain)
    assert legend[:20, :40].all()
    assert legend.sum() == legend[:60, :120].sum()
    assert RESULT.draw(boxes=True).getpixel((20, 200)) == get_object_color(2)
    scores = find_changed_pixels(RESULT.draw(scores=True, legend=False), plain)
    assert all(scores[mask].any() for mask in MASKS)
    assert not scores[~MASKS.any(0)].any()
