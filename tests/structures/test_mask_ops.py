"""Tests of pairwise mask overlap."""

import torch

from eovsam.structures.mask_ops import compute_mask_intersections, compute_mask_ious


def test_mask_overlap_matches_elementwise_reference():
    masks, other_masks = torch.rand(2, 3, 5, 7) > 0.5, torch.rand(2, 4, 5, 7) > 0.5
    intersections = (masks[:, :, None] & other_masks[:, None]).sum((-2, -1))
    unions = (masks[:, :, None] | other_masks[:, None]).sum((-2, -1))
    assert torch.equal(compute_mask_intersections(masks, other_masks), intersections.float())
    assert torch.equal(compute_mask_ious(masks, other_masks), intersections / unions)


def test_compute_mask_ious_handles_empty_inputs():
    blank = torch.zeros(1, 4, 4, dtype=torch.bool)
    assert compute_mask_ious(blank, blank).tolist() == [[0]]
    assert compute_mask_ious(blank, blank[:0]).shape == (1, 0)
