"""Assertions and synthetic queries that the inference tests share."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eovsam.inference.postprocessing import panoptic, query_candidates, semantic, static_selection
from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.structures.predictions import Queries

MASK_SIZE = 40
CATEGORIES = CategoryMap(("person", "shirt", "grass"), (0, 1, 2, -1), (True, True, False, True))
PERSON, SHIRT, GRASS, BACKGROUND = range(4)


def build_box_mask(*boxes):
    mask = np.zeros((MASK_SIZE, MASK_SIZE), bool)
    for left, top, right, bottom in boxes:
        mask[top:bottom, left:right] = True
    return mask


def build_random_queries(seed, class_count, query_count=12):
    torch.manual_seed(seed)
    logits = F.interpolate(8 * torch.randn(1, query_count, 3, 4) - 6, (12, 16), mode="bicubic")[0]
    probabilities = (5 * torch.randn(query_count, class_count + 1)).softmax(1)
    return Queries(probabilities, logits, torch.rand(query_count, 4))


def build_categories(class_count):
    """Build classes in which even indices are things, and odd indices are stuff."""
    indices = tuple(range(class_count))
    return CategoryMap(tuple(map(str, indices)), indices, tuple(k % 2 == 0 for k in indices))


def disable_row_pruning(monkeypatch):
    """Keep all queries in post-processing, as on a GPU."""
    for module in (panoptic, query_candidates, semantic, static_selection):
        monkeypatch.setattr(
            module, "select_required_indices", lambda is_needed: torch.arange(len(is_needed))
        )


def assert_result_consistent(result):
    """Assert that the labels, segment map, segments and instances describe the same objects."""
    expected_labels = np.full(result.labels.shape, -1)
    for segment in result.segments:
        mask = result.segment_map == segment.id
        y, x = np.nonzero(mask)
        assert segment.area == mask.sum()
        assert tuple(segment.box) == (x.min(), y.min(), x.max() + 1, y.max() + 1)
        expected_labels[mask] = segment.class_index
    assert (result.labels == expected_labels).all()
    assert ((result.segment_map > 0) == (result.labels >= 0)).all()
    if result.instances is not None:
        thing_ids = {segment.id for segment in result.segments if segment.is_thing}
        assert {instance.query for instance in result.instances} == thing_ids
        for instance in result.instances:
            assert instance.mask[result.segment_map == instance.query].all()


def assert_results_close(actual, expected):
    assert (actual.labels != expected.labels).mean() < 1e-3
    assert (actual.segment_map != expected.segment_map).mean() < 1e-3
    for segment, reference in zip(actual.segments, expected.segments, strict=True):
        assert (segment.name, segment.query) == (reference.name, reference.query)
        assert segment.box == reference.box
        assert segment.score == pytest.approx(reference.score, abs=1e-3)
