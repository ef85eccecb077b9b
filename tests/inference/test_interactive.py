"""Tests of interactive segmentation from points and boxes."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from skimage import data

from eovsam.errors import InputError
from tests.inference.helpers import assert_result_consistent

DISC, SQUARE = (30, 40, 150, 160), (250, 90, 350, 190)


def draw_shapes(mode, background_color, disc_color, square_color):
    image = Image.new(mode, (400, 240), background_color)
    ImageDraw.Draw(image).ellipse(DISC, disc_color)
    ImageDraw.Draw(image).rectangle(SQUARE, square_color)
    return image


def compute_iou(result, shape_id):
    actual, expected = result.segment_map > 0, np.asarray(draw_shapes("L", 0, 1, 2)) == shape_id
    return (actual & expected).sum() / (actual | expected).sum()


@pytest.fixture(scope="module")
def shapes_image(lite):
    return lite.encode(draw_shapes("RGB", "#d8d8c8", "#c02020", "#2040b0"))


@pytest.mark.parametrize(
    ("prompt", "shape_id"),
    [
        ({"points": [(90, 100)]}, 1),
        ({"points": (300, 140)}, 2),
        ({"box": DISC}, 1),
        ({"box": (350, 190, 250, 90)}, 2),
        ({"points": np.array([[300, 140]]), "negative_points": [(90, 100)]}, 2),
    ],
)
def test_select_returns_prompted_shape(lite, shapes_image, prompt, shape_id):
    result = lite.select(shapes_image, **prompt)
    assert [s.name for s in result.segments] == ["object"]
    assert compute_iou(result, shape_id) > 0.85
    assert_result_consistent(result)


@pytest.mark.parametrize("prompt", [{"points": [(90, 100)]}, {"box": DISC}])
def test_select_without_sam2_decoder_uses_query_masks(lite, shapes_image, monkeypatch, prompt):
    monkeypatch.setattr(lite.predictor.runner, "sam2_decoder", None)
    assert compute_iou(lite.select(shapes_image, **prompt), 1) > 0.85


def test_select_with_classes_assigns_best_name(lite):
    image = lite.encode(data.coffee())
    for prompt, name in (
        ({"box": (170, 15, 412, 305)}, "cup"),
        ({"points": [(360, 285)]}, "spoon"),
    ):
        (segment,) = lite.select(image, classes="dog, spoon, cup", **prompt).segments
        assert segment.name == name


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({}, "at least one point"),
        ({"negative_points": [(1, 1)]}, "at least one point"),
        ({"points": [(500, 10)]}, "outside the 400x240"),
        ({"points": [(1, 2, 3)]}, r"\(x, y\)"),
        ({"points": [(1, float("nan"))]}, r"\(x, y\)"),
        ({"points": [(1, 1)] * 65}, "at most 64"),
        ({"box": (500, 0, 600, 50)}, "no area"),
        ({"box": "all"}, "x0, y0"),
    ],
)
def test_select_invalid_prompt_raises(lite, shapes_image, prompt, message):
    with pytest.raises(InputError, match=message):
        lite.select(shapes_image, **prompt)


def test_select_with_bank_classifies_by_examples(lite, shapes_image):
    bank = lite.learn({"square": [(shapes_image, DISC)], "circle": [(shapes_image, SQUARE)]})
    assert lite.select(shapes_image, box=DISC, classes=bank).segments[0].name == "square"
