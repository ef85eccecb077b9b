"""Training views, and the targets that are built from them."""

import numpy as np
import pytest

from eovsam.data.augmentation import Reframe
from eovsam.data.dataset import Annotation
from eovsam.data.datasets.coco import read_coco
from eovsam.data.views import TrainingViewSampler
from eovsam.training.targets import build_targets


@pytest.mark.parametrize(("views_per_image", "expected_count"), [(0, 12), (2, 2)])
def test_view_sampler_limits_distinct_views_per_image(shapes, views_per_image, expected_count):
    record = read_coco(shapes / "train.json", shapes / "train_images").records[0]
    sampler = TrainingViewSampler(Reframe(64), False, views_per_image)
    assert len({sampler(record, [seed])[0].tobytes() for seed in range(12)}) == expected_count


@pytest.mark.parametrize(
    ("max_targets", "keep_empty", "expected_labels"),
    [(9, False, [7, -1]), (9, True, [7, 5, -1]), (1, False, [-1])],
)
def test_targets_exclude_crowds_and_cropped_out_segments(max_targets, keep_empty, expected_labels):
    segment_map = np.array([[1, 2, 4, 4, 0]], np.int32)
    annotation = Annotation(segment_map, np.array([7, 6, 5, -1]), np.array([0, 1, 0, 0], bool))
    targets = build_targets(annotation, keep_empty=keep_empty).select_largest(max_targets)
    assert targets.labels.tolist() == expected_labels
    assert targets.masks[-1].tolist() == [[False, False, True, True, False]]
