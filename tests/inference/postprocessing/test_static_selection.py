"""Tests of the tensor-only post-processor, on box masks."""

import numpy as np
import pytest
import torch

from eovsam.inference.postprocessing.static_selection import select_objects_statically
from eovsam.modeling.spec import PostprocessingSettings
from eovsam.structures.candidates import Candidates
from tests.inference.helpers import (
    CATEGORIES,
    GRASS,
    PERSON,
    SHIRT,
    build_box_mask,
    disable_row_pruning,
)

# (class, score, box) inputs -> (class, score, boxes) outputs
CASES = {
    "below_threshold": ([(PERSON, 0.2, (0, 0, 9, 9))], []),
    "duplicate_of_other_class": (
        [(SHIRT, 0.5, (0, 0, 10, 9)), (PERSON, 0.9, (0, 0, 10, 10))],
        [(PERSON, 0.9, [(0, 0, 10, 10)])],
    ),
    "fragment": (
        [(PERSON, 0.9, (0, 0, 20, 20)), (PERSON, 0.5, (0, 0, 5, 5))],
        [(PERSON, 0.9, [(0, 0, 20, 20)])],
    ),
    "fragment_of_suppressed_object": (
        [(PERSON, 0.9, (0, 0, 20, 20)), (SHIRT, 0.8, (0, 0, 20, 19)), (SHIRT, 0.5, (0, 0, 9, 9))],
        [(PERSON, 0.9, [(0, 0, 20, 20)])],
    ),
    "contained_part": (
        [(SHIRT, 0.5, (0, 0, 5, 5)), (PERSON, 0.9, (0, 0, 20, 20))],
        [(PERSON, 0.9, [(0, 0, 20, 20)]), (SHIRT, 0.5, [(0, 0, 5, 5)])],
    ),
    "overlapping_things": (
        [(PERSON, 0.6, (0, 0, 12, 10)), (PERSON, 0.9, (10, 0, 20, 10))],
        [(PERSON, 0.9, [(10, 0, 20, 10)]), (PERSON, 0.6, [(0, 0, 10, 10)])],
    ),
    "stuff": (
        [(GRASS, 0.4, (0, 0, 5, 5)), (GRASS, 0.8, (9, 9, 20, 20)), (GRASS, 0.1, (30, 30, 35, 35))],
        [(GRASS, 0.8, [(0, 0, 5, 5), (9, 9, 20, 20)])],
    ),
}


@pytest.mark.parametrize("keeps_all_slots", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_select_objects_statically(monkeypatch, case, keeps_all_slots):
    if keeps_all_slots:
        disable_row_pruning(monkeypatch)
    inputs, expected = CASES[case]
    classes, scores, boxes = zip(*inputs, strict=True)
    logits = 10 * torch.from_numpy(np.stack([build_box_mask(box) for box in boxes])) - 5.0
    candidates = Candidates(
        logits, torch.tensor(classes), torch.tensor(scores), torch.arange(len(inputs))
    )
    is_thing = torch.tensor(CATEGORIES.is_thing)
    objects = select_objects_statically(candidates, is_thing, 0.3, PostprocessingSettings())
    objects = objects.remove_unused_slots()
    assert objects.classes.tolist() == [row[0] for row in expected]
    assert objects.scores.tolist() == pytest.approx([row[1] for row in expected])
    for actual_logits, (*_, expected_boxes) in zip(objects.mask_logits, expected, strict=True):
        assert np.array_equal(actual_logits > 0, build_box_mask(*expected_boxes))
