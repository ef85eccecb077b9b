"""Merging of duplicate queries, which would otherwise split one object's pixels between them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.structures.mask_ops import compute_mask_intersections

DUPLICATE_IOU_THRESHOLD = 0.5  # tuned on COCO val


def find_duplicate_groups(scores: Tensor, mask_logits: Tensor) -> Tensor:
    """Assign each query to the highest-scoring query whose mask duplicates its mask.

    Args:
        scores: [..., N], non-negative.
        mask_logits: [..., N, h, w]. IoU is computed on every second row and column.

    Returns:
        A membership matrix [..., N, N], fp32. Entry (i, j) is 1 if query i represents the group
        that query j belongs to, and 0 otherwise.
    """
    identity = torch.eye(scores.shape[-1], dtype=torch.bool, device=scores.device)
    masks = (mask_logits[..., ::2, ::2] > 0).float()
    intersections = compute_mask_intersections(masks)
    areas = masks.flatten(-2).sum(-1, keepdim=True)
    unions = areas + areas.mT - intersections
    is_duplicate = identity | (intersections > DUPLICATE_IOU_THRESHOLD * unions)
    parents = scores[..., None, :].where(is_duplicate, -1).argmax(-1)
    # A parent may itself duplicate a higher-scoring query, so the link is followed twice.
    return identity[parents.gather(-1, parents)].mT.float()


def merge_duplicates(probabilities: Tensor, mask_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Merge each group of duplicates into its highest-scoring query, and make the others void.

    Args:
        probabilities: [..., N, classes + 1], void last.
        mask_logits: [..., N, h, w].

    Returns:
        Probabilities and fp32 mask logits with the input shapes. A merged query has the sum of its
        group's class probabilities, scaled to at most 1 in total, and the mean of the group's mask
        logits weighted by non-void probability.
    """
    class_probabilities, logits = probabilities[..., :-1], mask_logits.float()
    membership = find_duplicate_groups(class_probabilities.amax(-1), logits)
    weights = F.normalize(membership * class_probabilities.sum(-1)[..., None, :], p=1, dim=-1)
    summed = membership @ class_probabilities
    summed = summed / summed.sum(-1, keepdim=True).clamp(min=1)
    merged = torch.cat((summed, 1 - summed.sum(-1, keepdim=True)), -1)
    return merged, (weights @ logits.flatten(-2)).view_as(logits)
