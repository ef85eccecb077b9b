"""Tests of deriving segments from a label map."""

import numpy as np

from eovsam.inference.postprocessing.semantic_to_panoptic import convert_semantic_to_panoptic
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment
from tests.inference.helpers import (
    CATEGORIES,
    GRASS,
    PERSON,
    assert_result_consistent,
    build_box_mask,
)


def test_conversion_with_disagreeing_segment_follows_labels():
    """The predicted thing is an entire person, but the labels mark only two faces as `person`."""
    faces, body = build_box_mask((2, 2, 10, 10), (20, 2, 28, 10)), build_box_mask((0, 0, 30, 40))
    labels = np.where(faces, PERSON, GRASS).astype(np.int32)
    person = Segment(1, PERSON, "person", 0.9, (0, 0, 30, 40), 1200, True)
    predicted = Result(CATEGORIES.names, labels, body.astype(np.int32), [person])
    result = convert_semantic_to_panoptic(predicted, CATEGORIES, lambda *_: 0.5)
    assert (result.labels == labels).all()
    assert [s.box for s in result.segments] == [(2, 2, 10, 10), (20, 2, 28, 10), (0, 0, 40, 40)]
    assert_result_consistent(result)
