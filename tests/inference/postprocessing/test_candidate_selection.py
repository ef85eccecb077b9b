"""Tests of selecting objects from overlapping candidates."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eovsam.inference.postprocessing.candidate_selection import (
    convert_objects_to_result,
    select_objects,
)
from eovsam.inference.prediction import TASKS
from eovsam.inference.resizing import ImageGeometry
from eovsam.structures.candidates import Candidates
from tests.inference.helpers import (
    BACKGROUND,
    CATEGORIES,
    GRASS,
    MASK_SIZE,
    PERSON,
    SHIRT,
    assert_result_consistent,
    build_box_mask,
)


def decode_candidates(*rows, threshold=0.3):
    """Decode candidates given as (class, score, mask) rows."""
    classes, scores, masks = zip(*rows, strict=True)
    logits = torch.from_numpy(np.stack(masks)) * 16.0 - 8
    candidates = Candidates(
        logits, torch.tensor(classes), torch.tensor(scores), torch.arange(len(rows))
    )
    objects = select_objects(candidates, CATEGORIES, threshold)
    geometry = ImageGeometry(MASK_SIZE, MASK_SIZE)
    return convert_objects_to_result(objects, CATEGORIES, geometry).select_tasks(TASKS)


def test_nested_part_occludes_parent_until_filtered():
    person, shirt = build_box_mask((5, 5, 25, 35)), build_box_mask((8, 12, 22, 22))
    result = decode_candidates((PERSON, 0.9, person), (SHIRT, 0.5, shirt))
    assert (result.labels == np.where(shirt, 1, np.where(person, 0, -1))).all()
    assert [(i.name, i.area) for i in result.instances] == [("person", 600), ("shirt", 140)]
    for filtered in (result.filter(["Person"]), result.filter(min_score=0.6)):
        assert ((filtered.labels == 0) == person).all()
        assert_result_consistent(filtered)
    # min_area applies to the full mask, of which only 460 pixels are visible.
    assert [s.name for s in result.filter(min_area=500).segments] == ["person"]
    assert [s.id for s in result.filter("shirt").segments] == [2]
    assert result.segments[0].area == 460


def test_select_objects_resolves_overlaps_and_merges_duplicates():
    left, right = build_box_mask((0, 0, 22, 20)), build_box_mask((18, 0, 40, 20))
    union, duplicate = left | right, build_box_mask((0, 0, 21, 20))
    rows = (0.9, left), (0.8, right), (0.7, union), (0.6, duplicate)
    result = decode_candidates(*((PERSON, score, mask) for score, mask in rows))
    assert [s.box for s in result.segments] == [(0, 0, 22, 20), (22, 0, 40, 20)]


def test_background_candidate_suppresses_duplicate_but_not_part():
    car, wheel = build_box_mask((0, 0, 40, 20)), build_box_mask((4, 12, 12, 20))
    result = decode_candidates((BACKGROUND, 0.9, car), (PERSON, 0.6, car), (SHIRT, 0.5, wheel))
    assert (result.labels == np.where(wheel, 1, -1)).all()


def test_select_objects_merges_stuff_and_removes_distant_components():
    result = decode_candidates(
        (PERSON, 0.9, build_box_mask((0, 0, 20, 20), (38, 2, 40, 4), (21, 5, 23, 7))),
        (GRASS, 0.8, build_box_mask((0, 30, 10, 40))),
        (GRASS, 0.7, build_box_mask((20, 30, 30, 40))),
    )
    assert [(s.box, s.area) for s in result.segments] == [
        ((0, 0, 23, 20), 404),
        ((0, 30, 30, 40), 200),
    ]


def test_select_objects_below_threshold_gives_empty_result():
    result = decode_candidates((PERSON, 0.2, build_box_mask((0, 0, 9, 9))))
    assert (result.segments, result.instances, result.labels.max()) == ([], [], -1)


@pytest.mark.parametrize("seed", range(10))
def test_random_candidates_give_consistent_results_after_filtering(seed):
    torch.manual_seed(seed)
    noise = F.interpolate(torch.randn(1, 12, 4, 4), (MASK_SIZE, MASK_SIZE), mode="bicubic")[0]
    candidates = Candidates(
        6 * noise - 5, torch.randint(4, (12,)), torch.rand(12), torch.arange(12)
    )
    objects = select_objects(candidates, CATEGORIES, 0.1)
    geometry = ImageGeometry(90, 70, (1, 0.8))
    result = convert_objects_to_result(objects, CATEGORIES, geometry).select_tasks(TASKS)
    assert result.segments
    no_data = np.zeros((90, 70), bool)
    no_data[:30] = True
    for variant in (result, result.filter(min_score=0.5), result.remove_pixels(no_data)):
        assert_result_consistent(variant)
    assert (result.remove_pixels(no_data).labels[:30] == -1).all()
