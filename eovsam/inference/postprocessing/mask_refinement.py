"""Refinement of coarse candidate masks with SAM 2.1's mask decoder."""

from collections.abc import Callable

import torch
from torch import Tensor

from eovsam.modeling.boxes import compute_mask_boxes, to_corners
from eovsam.modeling.mask_head import MASK_STRIDE
from eovsam.structures.candidates import Candidates
from eovsam.structures.mask_ops import compute_mask_ious

# [N, 3, (x, y)] in input pixels (a point, then two box corners) -> mask logits [N, 3, h, w].
type MaskPredictor = Callable[[Tensor], Tensor]

MAX_REFINED_MASKS = 16  # per image; each costs about 2% of the backbone's time
# With the coarse mask. A lower IoU indicates a part without a distinct boundary.
REFINEMENT_IOU_THRESHOLD = 0.4
SMALL_MASK_AREA_RATIO = 0.02  # of the image; the masks of larger queries are accurate enough
MAX_ABSOLUTE_LOGIT = 4.0  # of SAM's masks
QUERY_LOGIT_WEIGHT = 0.5  # of a query's mask, which is added to SAM's


def _predict_alternatives(mask_logits: Tensor, predict_masks: MaskPredictor) -> Tensor:
    """Prompt SAM with the box and the peak of each mask [N, h, w], giving [N, 3, h, w]."""
    boxes = to_corners(compute_mask_boxes(mask_logits > 0))
    boxes = boxes * boxes.new_tensor(mask_logits.shape[:0:-1] * 2)
    rows, columns = torch.unravel_index(mask_logits.flatten(1).argmax(1), mask_logits.shape[1:])
    points = torch.cat((torch.stack((columns, rows), 1) + 0.5, boxes), 1)
    return predict_masks(MASK_STRIDE * points.view(-1, 3, 2))


def refine_masks(candidates: Candidates, predict_masks: MaskPredictor) -> Candidates:
    """Refine up to `MAX_REFINED_MASKS` masks: dense regions, then small queries, each by score.

    Args:
        candidates: The coarse masks.
        predict_masks: Runs SAM's mask decoder on the image.

    Returns:
        The same candidates, with refined masks wherever SAM agrees with the coarse mask.
    """
    areas, is_region = (candidates.mask_logits > 0).float().mean((1, 2)), candidates.queries < 0
    order = (candidates.scores + is_region).argsort(descending=True)
    is_eligible = (is_region | (areas < SMALL_MASK_AREA_RATIO)) & (areas > 0)
    indices = order[is_eligible[order]][:MAX_REFINED_MASKS]
    if len(indices) == 0:
        return candidates
    coarse = candidates.mask_logits[indices]
    alternatives = _predict_alternatives(coarse, predict_masks)
    ious, best_indices = compute_mask_ious(alternatives > 0, coarse[:, None] > 0)[..., 0].max(1)
    refined = alternatives[torch.arange(len(best_indices)), best_indices]
    refined = refined.clamp(-MAX_ABSOLUTE_LOGIT, MAX_ABSOLUTE_LOGIT)
    refined += QUERY_LOGIT_WEIGHT * ~is_region[indices, None, None] * coarse
    refined = refined.where(ious[:, None, None] >= REFINEMENT_IOU_THRESHOLD, coarse)
    return candidates._replace(mask_logits=candidates.mask_logits.index_copy(0, indices, refined))
