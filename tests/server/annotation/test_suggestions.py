"""Tests of suggestion filtering."""

from eovsam.server.annotation.suggestions import filter_new_objects, merge_predictions
from tests.server.helpers import build_box_object


def test_filter_new_objects_drops_matches_and_same_class_fragments():
    deleted = build_box_object("s", "cat", (10, 10, 90, 90), score=0.8, removed=True)
    shifted = build_box_object("a", "kitten", (15, 15, 95, 95))
    fragment, collar = (build_box_object("b", name, (20, 20, 40, 40)) for name in ("cat", "collar"))
    neighbor = build_box_object("c", "cat", (80, 10, 160, 90))
    candidates = [shifted, fragment, collar, neighbor]
    assert filter_new_objects(candidates, [deleted]) == [collar, neighbor]


def test_merge_predictions_keeps_higher_score_of_matching_pair():
    left_box, right_box = (10, 10, 90, 90), (200, 10, 290, 90)
    weak_weed, strong_weed = (
        build_box_object("a", "weed", box, score=score)
        for box, score in ((left_box, 0.45), (right_box, 0.8))
    )
    strong_cat, weak_cat = (
        build_box_object("b", "cat", box, score=score)
        for box, score in ((left_box, 0.96), (right_box, 0.5))
    )
    assert merge_predictions([weak_weed, strong_weed], [strong_cat, weak_cat]) == [
        strong_weed,
        strong_cat,
    ]
    assert merge_predictions([], [weak_cat]) == merge_predictions([weak_cat], []) == [weak_cat]
