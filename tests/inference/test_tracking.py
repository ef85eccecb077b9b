"""Tests of object tracking across frames."""

import numpy as np
import pytest
from PIL import Image

from eovsam import Tracker
from eovsam.inference.tracking import MAX_MISSED_FRAMES
from tests.synthetic_data import build_synthetic_result

IMAGE = Image.new("RGB", (300, 120))


def build_frame(*objects):
    """Build a result from (class index, left, top, side) squares. Class 2 is stuff."""
    masks = np.zeros((len(objects), 120, 300), bool)
    for mask, (_, left, top, side) in zip(masks, objects, strict=True):
        mask[top : top + side, left : left + side] = True
    segments = [(i + 1, objects[i][0], mask) for i, mask in enumerate(masks)]
    return build_synthetic_result(("dog", "cat", "sky"), segments, IMAGE, stuff=[2])


def track_frames(*frames):
    tracker = Tracker()
    return [[segment.id for segment in tracker.update(result).segments] for result in frames]


@pytest.mark.parametrize("seed", range(5))
def test_crossing_objects_keep_ids_in_any_order(seed):
    rng, tracker, id_pairs = np.random.default_rng(seed), Tracker(), set()
    for step in range(20):
        objects = [(0, 5 + 12 * step, 40, 30), (0, 250 - 12 * step, 48, 30), (0, 130, 30, 30)]
        order = rng.permutation(3)
        jittered = [
            (0, x + rng.integers(3), y + rng.integers(3), side) for _, x, y, side in objects
        ]
        result = tracker.update(build_frame(*(jittered[i] for i in order)))
        id_pairs |= set(zip(order.tolist(), (s.id for s in result.segments), strict=True))
    assert len(id_pairs) == len({track_id for _, track_id in id_pairs}) == 3


def test_occluded_object_matches_extrapolated_box():
    frames = [
        build_frame((0, 15 * step, 0, 20)) if not 2 < step < 9 else build_frame()
        for step in range(11)
    ]
    assert track_frames(*frames)[-1] == [1]


def test_class_change_requires_high_iou():
    assert track_frames(
        build_frame((0, 0, 0, 40)), build_frame((1, 1, 0, 40)), build_frame((0, 25, 0, 40))
    ) == [[1], [1], [2]]


def test_thing_track_expires_and_stuff_track_persists():
    first, last = (
        build_frame((0, 0, 0, 20), (2, 50, 0, 20)),
        build_frame((0, 0, 0, 20), (2, 250, 90, 20)),
    )
    assert track_frames(first, *[build_frame()] * (MAX_MISSED_FRAMES + 1), last)[-1] == [3, 2]


def test_update_renumbers_segment_map_and_instances():
    tracker = Tracker()
    tracker.update(build_frame((0, 200, 0, 20)))
    next_frame = build_frame((1, 0, 0, 20), (0, 200, 0, 20)).select_tasks(["panoptic", "instance"])
    result = tracker.update(next_frame)
    assert result.segment_map[0, [0, 100, 200]].tolist() == [2, 0, 1]
    assert [instance.query for instance in result.instances] == [2, 1]
