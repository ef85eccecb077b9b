"""Conversion and display of the results of `lite`."""

import io

import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam.errors import InputError
from eovsam.inference.attention_maps import compute_attention_maps

PIXELS = data.astronaut()[:, :400]


@pytest.fixture(scope="module")
def image(lite):
    return lite.encode(PIXELS)


def test_encoded_image_skips_backbone(lite, image, monkeypatch):
    expected = lite(PIXELS, "person, flag").labels
    monkeypatch.setattr(lite.predictor.model, "extract_features", None)
    assert (lite(image, "person, flag").labels == expected).all()


def test_segments_convert_to_supervision_and_detectron2(lite, image):
    from supervision import MaskAnnotator

    result = lite(image, "wall, person")
    expected = lite(image, "wall, person", tasks="instance").instances
    detections, instances = result.to_supervision(), result.to_detectron2()
    masks = detections.mask
    # A converted mask has its segment's pixels, and those that smaller segments occlude.
    for mask, segment in zip(masks, result.segments, strict=True):
        assert mask[result.segment_map == segment.id].all()
        assert tuple(segment.whole_box) == Image.fromarray(mask).getbbox()
    assert np.array_equal(masks.any(0), result.segment_map > 0)
    assert {x.area for x in expected} <= set(detections.area.tolist())
    assert detections["class_name"].tolist() == [s.name for s in result.segments]
    assert (instances.pred_masks.numpy() == masks).all()
    assert instances.image_size == (512, 400)
    assert instances.pred_boxes.tensor.tolist() == [list(s.whole_box) for s in result.segments]
    assert (MaskAnnotator().annotate(PIXELS.copy(), detections) != PIXELS).any()


def test_instances_and_empty_results_convert(lite, image):
    result, empty = lite(image, "person", tasks="instance"), lite(image, "zebra")
    assert result.to_supervision().confidence == pytest.approx([i.score for i in result.instances])
    assert len(empty.to_supervision()) == len(empty.to_detectron2()) == 0
    with pytest.raises(InputError):
        lite(image, "person", tasks="semantic").to_supervision()


@pytest.mark.parametrize("task", ["semantic", "panoptic", "instance"])
def test_repr_png_draws_each_task(lite, image, task):
    preview = Image.open(io.BytesIO(lite(image, "person", tasks=task)._repr_png_()))
    is_changed = (np.asarray(preview) != PIXELS).any(2)
    assert is_changed[80:160, 190:260].all()  # the face
    assert is_changed.mean() < 0.8


def test_attention_concentrates_on_segment(lite, image):
    classes = lite.prepare("wall, person")
    result = lite(image, classes)
    person = max((s for s in result.segments if s.name == "person"), key=lambda s: s.area)
    mask = result.segment_map == person.id
    attention, similarity = compute_attention_maps(lite.predictor, image, classes, person)
    assert attention[mask].sum() > 0.6 * attention.sum()
    assert similarity[mask].mean() > similarity[~mask].mean()
