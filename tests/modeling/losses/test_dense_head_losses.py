"""The dense head's targets and losses, on hand-computed cases."""

import math
from types import SimpleNamespace

import pytest
import torch

from eovsam.modeling.losses.dense_head import (
    FULL_CREDIT_AREA_FRACTION,
    LOSS_WEIGHTS,
    PARTIAL_MATCH_SCORE,
    DenseTargets,
    compute_network_losses,
    compute_scorer_targets,
)
from eovsam.structures.candidates import Candidates


def build_masks(*column_ranges):
    masks = torch.zeros(len(column_ranges), 2, 10)
    for mask, (start, stop) in zip(masks, column_ranges, strict=True):
        mask[:, start:stop] = 1
    return masks


# One present class, with two adjacent instances.
TARGETS = DenseTargets(build_masks((0, 8)), build_masks((0, 4), (4, 8)), torch.ones(1, 2) > 0)


def compute_targets(*column_ranges, classes=None):
    count = len(column_ranges)
    classes = torch.tensor(classes or [0] * count)
    mask_logits = build_masks(*column_ranges) - 0.5
    candidates = Candidates(mask_logits, classes, torch.ones(count), torch.zeros(count))
    return compute_scorer_targets(candidates, TARGETS).tolist()


def test_scorer_targets():
    """A match, two merged instances, a fragment, a mask mostly outside, and an absent class."""
    actual = compute_targets((0, 3), (0, 8), (7, 8), (7, 10), (0, 4), classes=[0, 0, 0, 0, 1])
    fragment_score = PARTIAL_MATCH_SCORE * (1 / 8) / FULL_CREDIT_AREA_FRACTION
    assert actual == pytest.approx([1, PARTIAL_MATCH_SCORE, fragment_score, 0, 0])


def test_group_and_fragment_of_matched_instances_have_target_zero():
    assert compute_targets((0, 3), (4, 8), (0, 8), (3, 4)) == [1, 1, 0, 0]


def test_losses_have_their_minimum_at_the_ground_truth():
    proposals = 40 * build_masks((0, 4), (4, 8), (8, 10)) - 20
    context = SimpleNamespace(mask_logits=proposals, objectness=torch.ones(3))
    output = SimpleNamespace(
        mask_logits=40 * TARGETS.class_masks - 20,
        presence_logits=torch.tensor([20.0, -20.0]),
        pair_logits=torch.tensor([[20.0, 20.0, -20.0], [-20.0, -20.0, -20.0]]),
        blend_weights=torch.tensor([1.0, 0.0, 0.0]).expand(2, 3, 3),
    )
    assert sum(compute_network_losses(context, output, TARGETS).values()) < 1e-5
    output.presence_logits[1] = output.pair_logits[1, 0] = 0
    losses = compute_network_losses(context, output, TARGETS)
    assert losses["loss_presence"] == pytest.approx(LOSS_WEIGHTS["presence"] * math.log(2) / 2)
    assert losses["loss_pair"] == pytest.approx(LOSS_WEIGHTS["pair"] * math.log(2))
