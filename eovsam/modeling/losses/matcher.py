"""Hungarian matching of queries to targets, separately in every decoder layer."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import scipy
import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.boxes import compute_generalized_iou


def compute_dice_loss(intersection: Tensor, area_sum: Tensor) -> Tensor:
    """Compute the Dice loss, with Mask2Former's smoothing constant of 1.

    Args:
        intersection: The sum of the product of two soft masks, [...].
        area_sum: The sum of their areas, [...].

    Returns:
        [...].
    """
    return 1 - (2 * intersection + 1) / (area_sum + 1)


def compute_mask_cost(
    mask_logits: Tensor, target_masks: Tensor, weights: Mapping[str, float]
) -> Tensor:
    """Compute the mask terms of the matching cost between one image's queries and targets.

    Args:
        mask_logits: [layers, N, P], sampled at P points.
        target_masks: [layers or 1, T, P], sampled at the same points.
        weights: The weights "mask" and "dice".

    Returns:
        [layers, N, T].
    """
    # The BCE of logit x and target t is softplus(x) - x * t, so all pairs take a single matmul.
    bce_sum = F.softplus(mask_logits).sum(-1, keepdim=True) - mask_logits @ target_masks.mT
    masks = mask_logits.sigmoid()
    dice = compute_dice_loss(
        masks @ target_masks.mT, masks.sum(-1)[:, :, None] + target_masks.sum(-1)[:, None]
    )
    return weights["mask"] / mask_logits.shape[-1] * bce_sum + weights["dice"] * dice


def compute_box_cost(boxes: Tensor, target_boxes: Tensor, weights: Mapping[str, float]) -> Tensor:
    """Compute the box terms of the matching cost.

    Args:
        boxes: [layers, N, T, 4], the queries of each target's image.
        target_boxes: [T, 4].
        weights: The weights "bbox" and "giou".

    Returns:
        [layers, N, T].
    """
    l1 = (boxes - target_boxes).abs().sum(-1)
    return weights["bbox"] * l1 - weights["giou"] * compute_generalized_iou(boxes, target_boxes)


def solve_assignments(costs: Tensor, target_counts: Sequence[int]) -> Tensor:
    """Solve the linear assignment problems of a batch, with one transfer to the host and one back.

    Non-finite costs are replaced instead of raising. The training step is then skipped on every
    rank, which an exception on a single rank would prevent.

    Args:
        costs: [..., N, T], between each of the batch's T targets and the queries of its image.
        target_counts: The number of targets of each image, each at most N.

    Returns:
        The index of the query matched to each target, [..., T], int64.
    """
    matrices = costs.nan_to_num(1e9, 1e9, -1e9).flatten(0, -3).mT.cpu().numpy()
    query_indices = np.empty(matrices.shape[:2], np.int64)
    for start, end in pairwise(accumulate(target_counts, initial=0)):
        for matrix, row in zip(matrices, query_indices, strict=True):
            row[start:end] = scipy.optimize.linear_sum_assignment(matrix[start:end])[1]
    return torch.from_numpy(query_indices).to(costs.device).unflatten(0, costs.shape[:-2])


def match_auxiliary_queries(
    cost: Tensor, match: Tensor, image_indices: Tensor, image_count: int, count: int
) -> tuple[Tensor, Tensor]:
    """Select each target's lowest-cost unmatched queries, for one-to-many supervision.

    A query is eligible only for the target with which it has its lowest cost.

    Args:
        cost: [layers, N, T], between each of the batch's T targets and the queries of its image.
        match: The one-to-one match, as query indices [layers, T].
        image_indices: [T], the image of each target.
        image_count: The batch size.
        count: The number of queries to select per target.

    Returns:
        Query indices [count, layers, T], and a bool tensor of that shape that is false where too
        few queries were eligible. Both have length 0 if `count` or T is 0.
    """
    if count == 0 or match.shape[1] == 0:
        return match[:0], match[:0]
    cost_limits = cost.new_full((*cost.shape[:2], image_count), torch.inf)
    cost_limits.scatter_reduce_(2, image_indices.expand_as(cost), cost, "amin")
    cost_limits.flatten(1).scatter_(1, match * image_count + image_indices, -torch.inf)
    is_ineligible = cost > cost_limits[..., image_indices]
    eligible_costs = cost.masked_fill(is_ineligible, torch.inf).transpose(0, 1)
    lowest_costs, query_indices = eligible_costs.topk(count, dim=0, largest=False)
    return query_indices, lowest_costs.isfinite()
