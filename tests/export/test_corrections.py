"""The merge of edits to a result's segment map, label map and segment list."""

from dataclasses import replace

import numpy as np
import pytest

from eovsam.errors import InputError
from eovsam.export.corrections import apply_corrections
from eovsam.export.edited_maps import compress_map, decompress_map
from eovsam.structures.regions import Region
from eovsam.structures.segments import build_label_map
from tests.export.overlapping_result import OVERLAPPING_RESULT as RESULT

ORIGINAL_CLASSES = {3: 0, 7: 1, 300: 2}  # a person of 600 pixels, a shirt of 200 on it, and sky


def correct_result(id_edits=(), label_edits=(), result=RESULT):
    """Apply (window, value) edits to copies of the two maps, and merge them."""
    segment_map, labels = result.segment_map.copy(), result.labels.copy()
    for values, edits in ((segment_map, id_edits), (labels, label_edits)):
        for window, value in edits:
            values[window] = value
    return apply_corrections(result, ORIGINAL_CLASSES, [segment_map], [labels])


def list_areas(result):
    return [(item.id, item.name, item.area, item.whole_area) for item in result.segments]


def test_edits_to_both_maps_combine_and_keep_occluded_pixels():
    result = correct_result(
        [(np.s_[30:35, 10:30], 0)], [(np.s_[5:10, 30:32], 0), (np.s_[39, 0], 2)]
    )
    assert list_areas(result) == [
        (3, "person", 310, 510),
        (7, "shirt", 200, 200),
        (300, "sky", 733, 733),
    ]


def test_segment_repainted_in_label_map_keeps_id():
    result = correct_result(label_edits=[(RESULT.segment_map == 7, 0)])
    assert list_areas(result)[:2] == [(3, "person", 400, 600), (7, "person", 200, 200)]


def test_new_id_takes_class_under_it_or_is_rejected():
    assert list_areas(correct_result([(np.s_[30:35, 10:30], 9)]))[-1] == (9, "person", 100, 100)
    with pytest.raises(InputError, match="id 9 has no class"):
        correct_result([(np.s_[39, :5], 9)])


def test_deleted_entry_uncovers_object_and_renamed_entry_changes_class():
    person, _, sky = RESULT.segments
    result = correct_result(result=replace(RESULT, segments=[person, replace(sky, name="shirt")]))
    assert list_areas(result) == [(3, "person", 600, 600), (300, "shirt", 732, 732)]
    assert np.bincount(result.labels.ravel() + 1).tolist() == [1068, 600, 732]


def test_exhaustive_labels_change_only_where_edited():
    exhaustive_result = replace(RESULT, labels=np.full((40, 60), 2, np.int32))
    result = correct_result([(np.s_[39, :5], 3)], result=exhaustive_result)
    assert np.bincount(result.labels.ravel()).tolist() == [5, 0, 2395]


@pytest.mark.parametrize("seed", range(20))
def test_random_edits_give_consistent_result(seed):
    generator = np.random.default_rng(seed)

    def draw_edits(values):
        corners = generator.integers(0, 40, (3, 2)).tolist()
        return [(np.s_[y : y + 15, x : x + 25], generator.choice(values)) for y, x in corners]

    id_edits, label_edits = draw_edits([0, 3, 7, 300]), draw_edits([-1, 0, 1, 2])
    for result in (correct_result(id_edits, label_edits), correct_result((), label_edits)):
        assert np.array_equal(result.labels, build_label_map(result.segment_map, result.segments))
        assert {s.id for s in result.segments} == set(np.unique(result.segment_map)) - {0}
        for segment in result.segments:
            visible = Region.from_mask(result.segment_map == segment.id)
            assert (segment.box, segment.area) == (visible.box, visible.area)
    window, value = label_edits[-1]
    assert (result.labels[window] == value).all()
    assert np.array_equal(decompress_map(compress_map(result.labels), 40, 60), result.labels)
