"""The losses of the patch queries on one image. Shapes: N queries, T targets."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.boxes import compute_generalized_iou, compute_mask_boxes
from eovsam.modeling.dense_head.upsampling import compute_patch_coverage
from eovsam.modeling.losses.matcher import compute_dice_loss
from eovsam.modeling.patch_queries import ANCHOR_SIZES, PatchQueries, PatchQueryOutput

LOSS_WEIGHTS = {"objectness": 2.0, "giou": 1.0, "dice": 2.0, "mask": 0.25}
QUERIES_PER_TARGET = 3
MIN_RELATIVE_COVERAGE = 0.3  # of an eligible patch, relative to the target's best-covered patch
BOX_QUALITY_EXPONENT = 6
# A mask cell is in a target's box above this coverage. Targets without such a cell are ignored.
MIN_CELL_COVERAGE = 0.3
# Images have 1 to 100 targets. A constant normalizer gives each target the same weight.
NORMALIZER = 60.0


class PatchQueryTargets(NamedTuple):
    """Class-agnostic ground truth.

    Attributes:
        masks: [T, H, W] in [0, 1], at the resolution of the predicted masks.
        weights: [T], which scale each target's losses and its objectness target.
        is_ignored: [H, W] bool, the crowds, where unassigned queries have no objectness loss.
    """

    masks: Tensor
    weights: Tensor
    is_ignored: Tensor


@torch.no_grad()
def assign_queries(boxes: Tensor, target_boxes: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    """Give each target the queries on it whose boxes fit best, as in task-aligned assignment.

    Args:
        boxes: [N, 4], the predicted boxes.
        target_boxes: [T, 4].
        masks: [T, H, W], none of them empty.

    Returns:
        The query indices and the target indices of the pairs. No query occurs twice.
    """
    coverage = compute_patch_coverage(masks).repeat_interleave(len(ANCHOR_SIZES), 1)
    coverage = coverage / coverage.amax(1, keepdim=True)
    box_quality = (compute_generalized_iou(boxes, target_boxes[:, None]) + 1) / 2
    quality = box_quality**BOX_QUALITY_EXPONENT * coverage * (coverage > MIN_RELATIVE_COVERAGE)
    best_quality, best_queries = quality.topk(min(QUERIES_PER_TARGET, len(boxes)))
    selected = torch.zeros_like(quality).scatter(1, best_queries, best_quality)
    query_quality, target_indices = F.pad(selected, (0, 0, 0, 1)).max(0)  # the row allows T = 0
    query_indices = query_quality.nonzero()[:, 0]
    return query_indices, target_indices[query_indices]


def compute_patch_query_losses(
    module: PatchQueries, output: PatchQueryOutput, targets: PatchQueryTargets
) -> dict[str, Tensor]:
    """Assign queries to targets, and compute the objectness, box and mask losses.

    Args:
        module: The network.
        output: Its output, as a batch of one.
        targets: The ground truth.

    Returns:
        The weighted scalar losses, by name.
    """
    is_visible = targets.masks.flatten(1).amax(1) > MIN_CELL_COVERAGE
    masks, weights = targets.masks[is_visible], targets.weights[is_visible]
    target_boxes, boxes = compute_mask_boxes(masks > MIN_CELL_COVERAGE), output.boxes[0]
    query_indices, target_indices = assign_queries(boxes, target_boxes, masks)
    masks, weights = masks[target_indices].flatten(1), weights[target_indices]

    mask_logits = module.predict_masks(output, query_indices[None])[0].flatten(1)
    probabilities, areas = mask_logits.sigmoid(), masks.sum(1)
    dice = compute_dice_loss((probabilities * masks).sum(1), probabilities.sum(1) + areas)
    cross_entropy = F.binary_cross_entropy_with_logits(mask_logits, masks, reduction="none").sum(1)
    giou = compute_generalized_iou(boxes[query_indices], target_boxes[target_indices])

    # The quality focal loss, whose target is the IoU of an assigned query's mask.
    predicted, logits = (mask_logits > 0).float(), output.objectness_logits[0]
    intersections = (predicted * masks).sum(1)
    ious = intersections / (predicted.sum(1) + areas - intersections)
    expected = torch.zeros_like(logits).index_put((query_indices,), weights * ious)
    crowd_coverage = compute_patch_coverage(targets.is_ignored[None])[0]
    is_scored = (expected > 0) | (crowd_coverage < 0.5).repeat_interleave(len(ANCHOR_SIZES))
    focal_weights = is_scored * (logits.sigmoid() - expected).square()
    objectness = F.binary_cross_entropy_with_logits(logits, expected, reduction="none")
    losses = {
        "objectness": (focal_weights * objectness).sum(),
        "giou": weights @ (1 - giou),
        "dice": weights @ dice,
        # The offset keeps the pixels around a tiny target from dominating the gradient.
        "mask": weights @ (cross_entropy / (areas + 0.01 * masks.shape[1])),
    }
    return {f"loss_{name}": LOSS_WEIGHTS[name] / NORMALIZER * x for name, x in losses.items()}
