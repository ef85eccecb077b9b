"""Tests of the pipeline's options and batching, with lite."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from skimage import data

from eovsam.errors import InputError
from eovsam.inference.pipeline import Pipeline
from eovsam.inference.prediction import TASKS
from tests.inference.helpers import assert_result_consistent


@pytest.mark.parametrize("tile", [None, 400])
def test_filtered_result_is_consistent_with_overlay(lite, tile):
    result = lite(data.coffee(), "cup, spoon, table", tasks=TASKS, tile=tile)
    assert_result_consistent(result)
    cups = result.filter(["cup"])
    assert {segment.name for segment in cups.segments} == {"cup"}
    assert_result_consistent(cups)
    is_changed = (np.asarray(cups.draw()) != data.coffee()).any(2)
    assert is_changed[cups.labels == 0].mean() > 0.99
    assert is_changed[cups.labels != 0].mean() < 0.05  # outlines and captions


def test_threshold_and_min_area_filter_objects(lite):
    image = lite.encode(data.coffee())
    permissive = lite(image, "cup, spoon, table", threshold=0.05)
    threshold = float(np.median([segment.score for segment in permissive.segments])) + 1e-3
    strict = lite(image, "cup, spoon, table", threshold=threshold, min_area=100)
    assert 0 < len(strict.segments) < len(permissive.segments)
    assert all(segment.score >= threshold and segment.area >= 100 for segment in strict.segments)
    for invalid_options in ({"threshold": 30}, {"threshold": "0.3"}, {"min_area": -1}):
        with pytest.raises(InputError):
            lite(image, "cup", **invalid_options)
    with pytest.raises(InputError, match="no class 'mug'"):
        permissive.filter(["mug"])


def test_map_accepts_mixed_image_types_lazily_and_in_order(small_lite, tmp_path):
    cat, portrait = data.chelsea()[::2, ::2], data.coffee()[::2, 150:400:2]
    file = io.BytesIO()
    Image.fromarray(cat).save(file, "PNG")
    file.seek(0)
    tensor = torch.from_numpy(cat.copy()).permute(2, 0, 1)
    images = iter([file.getvalue(), portrait, tensor / 255, file, tmp_path / "missing.png"])
    results = small_lite.map(images, "cat, cup", batch_size=5)
    cat_labels, portrait_labels = (
        small_lite(image, "cat, cup").labels for image in (cat, portrait)
    )
    for expected in (cat_labels, portrait_labels, cat_labels, cat_labels):
        assert (next(results).labels == expected).mean() > 0.995
    with pytest.raises(InputError, match=r"missing\.png"):
        next(results)
    with pytest.raises(InputError, match="iterable of images"):
        small_lite.map("image.jpg", "cat")


def test_map_copies_frames_from_reused_buffer(small_lite):
    def generate_frames():
        buffer = np.empty((64, 64, 3), np.uint8)
        for value in (10, 20, 30):
            buffer[:] = value
            yield buffer
        raise OSError("camera disconnected")

    results = small_lite.map(generate_frames(), "cat", batch_size=2)
    assert [next(results).image.getpixel((0, 0))[0] for _ in range(3)] == [10, 20, 30]
    with pytest.raises(OSError, match="camera"):
        next(results)


def test_no_data_pixels_are_unlabeled(lite):
    image = Image.fromarray(data.chelsea())
    image.info["no_data"] = np.arange(300)[:, None].repeat(451, 1) < 150
    for exhaustive in (False, True):
        labels = lite(image, "cat", exhaustive=exhaustive).labels
        assert (labels[:150] == -1).all() and (labels[150:] == 0).mean() > 0.5


def test_exhaustive_min_area_filters_segments_but_not_labels(lite):
    result = lite(data.coffee(), "cup, spoon, table", exhaustive=True, min_area=20_000)
    assert result.labels.min() >= 0
    assert min(segment.area for segment in result.segments) >= 20_000


def test_predict_then_decode_matches_call_and_accepts_ensemble_weights(lite):
    image = lite.encode(data.coffee())
    pipeline = Pipeline(lite.predictor, "cup, spoon, table", exhaustive=True)
    prediction, expected = pipeline.predict(image), pipeline(image)
    actual = pipeline.decode(prediction)
    assert (actual.labels == expected.labels).all()
    assert actual.segments == expected.segments
    assert pipeline.decode(prediction, (0.0, 0.0)).segments != expected.segments
    assert (prediction.compute_class_scores().argmax(0).numpy() == actual.labels).mean() > 0.999
