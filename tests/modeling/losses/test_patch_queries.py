"""The patch queries' assignment, on a hand-worked case."""

import torch

from eovsam.modeling.boxes import compute_mask_boxes
from eovsam.modeling.losses.patch_queries import assign_queries


def test_nested_targets_get_the_queries_on_them_with_the_best_boxes():
    """A row of three patches, with two queries each. The part is the whole's first patch."""
    masks = torch.zeros(2, 4, 12)
    masks[0, :, :8] = masks[1, :, :4] = 1
    whole, part = target_boxes = compute_mask_boxes(masks > 0)
    boxes = torch.stack((part, whole, part, whole, whole, part))
    query_indices, target_indices = assign_queries(boxes, target_boxes, masks)
    assignment = dict(zip(query_indices.tolist(), target_indices.tolist(), strict=True))
    assert {query: assignment[query] for query in (0, 1, 3)} == {0: 1, 1: 0, 3: 0}
    assert assignment.get(2) != 1  # it is not on the part
    assert assignment.keys().isdisjoint({4, 5})
