"""Cutouts and blurring."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from skimage import data

from tests.synthetic_data import build_synthetic_result

GRASS = Image.new("RGB", (400, 300), (70, 140, 50))
MASKS = np.zeros((3, 300, 400), bool)
MASKS[0, 100:280, 20:150] = MASKS[1, 100:280, 200:330] = MASKS[2, :80, 200:] = True
RESULT = build_synthetic_result(
    ["dog", "sky"], zip((2, 9, 4), (0, 0, 1), MASKS, strict=True), GRASS, stuff=[1]
)


def find_changed_pixels(a, b):
    return (np.asarray(a) != np.asarray(b)).any(2)


@pytest.mark.parametrize("size", [(1, 1), (3, 500), (500, 3), (64, 48)])
def test_outputs_preserve_image_size(size):
    image = Image.new("RGB", size)
    result = build_synthetic_result(["x" * 500], [(1, 0, np.ones(size[::-1], bool))], image)
    outputs = result.draw(boxes=True, scores=True), result.cutout(), result.blur()
    assert [output.size for output in outputs] == [size] * 3


@pytest.mark.parametrize("task", ["semantic", "panoptic", "instance"])
def test_cutout_of_any_task_has_transparent_black_background(task):
    low_score_result = replace(RESULT, segments=[replace(s, score=0.1) for s in RESULT.segments])
    pixels = np.asarray(low_score_result.select_tasks([task]).filter(["dog"]).cutout())
    assert (pixels == np.where(MASKS[:2].any(0)[..., None], (70, 140, 50, 255), 0)).all()


@pytest.mark.parametrize("side", [32, 128, 1024])
def test_blur_removes_face_detail_at_any_resolution(side):
    face = Image.fromarray(data.astronaut()[64:192, 160:288]).resize((side, side))
    original = Image.new("RGB", (2 * side, side), "gray")
    original.paste(face)
    mask = np.zeros((side, 2 * side), bool)
    mask[:, :side] = True
    mask[side // 4 : side // 2, side // 4 : side // 2] = False  # an eye that the mask missed
    blurred = build_synthetic_result(["face"], [(1, 0, mask)], original).blur()

    def measure_detail(image):
        """Return the second-derivative energy at the scale of the eyes and the mouth."""
        thumbnail = np.asarray(image.convert("L").resize((16, 16), Image.Resampling.BOX), float)
        return (np.diff(thumbnail, 2, 0) ** 2).mean() + (np.diff(thumbnail, 2, 1) ** 2).mean()

    assert measure_detail(blurred.crop((0, 0, side, side))) < 0.02 * measure_detail(face)
    assert not find_changed_pixels(blurred, original)[:, side + side // 10 :].any()
