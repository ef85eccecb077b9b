"""The losses of the dense head on one image. Shapes: K present classes, T instances."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.dense_head.context import ImageContext
from eovsam.modeling.dense_head.network import DenseOutput
from eovsam.modeling.dense_head.object_decoder import blend_mask_logits
from eovsam.modeling.dense_head.scorer import ObjectScorer, ScorerInputs
from eovsam.modeling.losses.matcher import compute_dice_loss
from eovsam.structures.candidates import Candidates

LOSS_WEIGHTS = {"mask": 1 / 4, "presence": 0.5, "pair": 0.08, "instance": 1 / 8, "scorer": 1 / 32}
PAIR_TARGET_IOU_RANGE = (0.25, 0.6)  # in which a proposal's target rises from 0 to 1
MIN_BLENDING_IOU = 0.3
MAX_BLENDED_INSTANCES = 4
PARTIAL_MATCH_SCORE = 0.6
FULL_CREDIT_AREA_FRACTION = 0.15
# The fraction of candidates that are scored as if the list had only their class.
COMPETITOR_DROPOUT = 0.375


class DenseTargets(NamedTuple):
    """The ground truth of the first K classes of a class table. The other classes are absent.

    Attributes:
        class_masks: [K, H, W] in [0, 1], including crowds.
        instance_masks: [T, H, W] in [0, 1], without crowds.
        membership: [K, T] bool, whether the instance belongs to the class.
    """

    class_masks: Tensor
    instance_masks: Tensor
    membership: Tensor


def _sum_mask_losses(logits: Tensor, masks: Tensor) -> Tensor:
    """Return the sum of Dice and cross-entropy losses over [N, H, W] masks."""
    logits, masks = logits.flatten(1), masks.flatten(1)
    probabilities = logits.sigmoid()
    dice = compute_dice_loss((probabilities * masks).sum(1), (probabilities + masks).sum(1))
    cross_entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(1)
    return (dice + 2 * cross_entropy).sum()


def _compute_ious(mask_logits: Tensor, masks: Tensor) -> Tensor:
    """Return the IoU [N, T + 1] of predictions and masks. A last column of 0 allows T = 0."""
    predicted, masks = (mask_logits > 0).flatten(1).float(), masks.flatten(1)
    intersections = predicted @ masks.T
    unions = predicted.sum(1, keepdim=True) + masks.sum(1) - intersections
    return F.pad(intersections / unions.clamp(min=1e-3), (0, 1))


def compute_network_losses(
    context: ImageContext, output: DenseOutput, targets: DenseTargets
) -> dict[str, Tensor]:
    """Compute the losses of the class masks, presence, pair logits and blended instance masks.

    Args:
        context: The input of the dense network.
        output: Its output, with masks for at least the K present classes.
        targets: The ground truth.

    Returns:
        The weighted scalar losses, by name.
    """
    present_count, class_count = len(targets.class_masks), len(output.presence_logits)
    is_present = torch.arange(class_count, device=context.objectness.device) < present_count

    ious = _compute_ious(context.mask_logits, targets.instance_masks)
    ious = ious * (context.objectness > 0)[:, None]
    best_ious, instances = (ious * F.pad(targets.membership, (0, 1))[:, None]).max(2)  # [K, Q]
    is_best_proposal = ious.argmax(0)[instances] == torch.arange(len(ious), device=ious.device)
    low, high = PAIR_TARGET_IOU_RANGE
    pair_targets = ((best_ious - low) / (high - low)).clamp(0, 1)
    pair_targets = pair_targets.where(is_best_proposal, pair_targets / 2)
    pair_targets = F.pad(pair_targets, (0, 0, 0, class_count - present_count))
    pair_losses = F.binary_cross_entropy_with_logits(
        output.pair_logits, pair_targets, reduction="none"
    )

    pairs = ((best_ious > MIN_BLENDING_IOU) & is_best_proposal).nonzero()
    classes, proposals = pairs[torch.randperm(len(pairs))[:MAX_BLENDED_INSTANCES]].T
    blended_logits = blend_mask_logits(
        context.mask_logits[proposals],
        output.mask_logits[classes],
        output.blend_weights[classes, proposals],
    )
    losses = {
        "mask": _sum_mask_losses(output.mask_logits[:present_count], targets.class_masks),
        "presence": F.binary_cross_entropy_with_logits(output.presence_logits, is_present.float()),
        "pair": (pair_losses.sum(1) / pair_targets.sum(1).clamp(min=1).sqrt()).sum(),
        "instance": _sum_mask_losses(
            blended_logits, targets.instance_masks[instances[classes, proposals]]
        ),
    }
    return {f"loss_{name}": LOSS_WEIGHTS[name] * loss for name, loss in losses.items()}


def compute_scorer_targets(candidates: Candidates, targets: DenseTargets) -> Tensor:
    """Compute the score that each candidate should get.

    Args:
        candidates: N candidates, whose classes index the class table.
        targets: The ground truth.

    Returns:
        [N]: 1 if the IoU with an instance of the class exceeds 0.5. Otherwise up to
        `PARTIAL_MATCH_SCORE` for a mask that lies mostly in its class, such as several touching
        objects, in proportion to the area that it adds to the matched instances.
    """
    rows = candidates.classes.clamp(max=len(targets.class_masks))  # an empty row for absent classes
    membership = F.pad(targets.membership, (0, 1, 0, 1))
    class_masks = F.pad(targets.class_masks.flatten(1), (0, 0, 0, 1))
    ious = _compute_ious(candidates.mask_logits, targets.instance_masks)
    is_match = (ious * membership[rows] > 0.5) & (candidates.scores > 0)[:, None]
    matched_membership = (membership & is_match.any(0))[:, :-1].float()
    missed_masks = (class_masks - matched_membership @ targets.instance_masks.flatten(1)).relu()

    predicted = (candidates.mask_logits > 0).flatten(1).float()
    inside_areas, added_areas = (
        (predicted @ masks.T).gather(1, rows[:, None])[:, 0]
        for masks in (class_masks, missed_masks)
    )
    full_credit_areas = torch.maximum(
        FULL_CREDIT_AREA_FRACTION * class_masks.sum(1)[rows], predicted.sum(1) / 2
    )
    credit = (added_areas / full_credit_areas.clamp(min=1)).clamp(max=1)
    credit = credit * (inside_areas > predicted.sum(1) / 2)
    return torch.where(is_match.any(1), 1, PARTIAL_MATCH_SCORE * credit)


def compute_scorer_loss(
    scorer: ObjectScorer, candidates: Candidates, inputs: ScorerInputs, targets: DenseTargets
) -> Tensor:
    """Compute the object scorer's loss. All candidates have equal weight, which calibrates it.

    Args:
        scorer: The scorer, both of whose passes are supervised.
        candidates: N slots, with a score of 0 for an unused one.
        inputs: The scorer's input for them.
        targets: The ground truth.

    Returns:
        The weighted scalar loss.
    """
    has_competitors = torch.rand_like(inputs.is_used[:, None]) > COMPETITOR_DROPOUT
    logits = scorer(
        inputs._replace(
            competitor_features=has_competitors * inputs.competitor_features,
            is_competitor=has_competitors * inputs.is_competitor,
        )
    )
    expected = compute_scorer_targets(candidates, targets).expand_as(logits)
    losses = F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
    return LOSS_WEIGHTS["scorer"] * losses.mean(0) @ inputs.is_used
