"""Model-labelled masks of objects and parts, from SAM 2.1 with point prompts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.backbones import STRIDE
from eovsam.modeling.dense_head.static_ops import compute_overlaps, suppress_duplicates
from eovsam.modeling.sam2_decoder import POSITIVE_POINT_LABEL, Sam2Decoder

PROMPT_COUNT = 32
POSITION_WEIGHT = 0.5  # of the normalized coordinates, relative to unit-length features
MIN_PREDICTED_IOU = 0.6
# SAM's stability score: the IoU of a mask binarized at this logit and at its negative.
STABILITY_LOGIT, MIN_STABILITY = 1.0, 0.6
MIN_AREA_CELLS, MAX_AREA_FRACTION = 6, 0.15
DUPLICATE_IOU = 0.6


def sample_distinct_patches(features: Tensor, count: int) -> Tensor:
    """Sample patches by farthest-point sampling, which favors small objects more than a grid does.

    Args:
        features: [h, w, C].
        count: The number of samples.

    Returns:
        [count, (x, y)], the centers of the patches, in input pixels.
    """
    rows, columns = features.shape[:2]
    axes = (torch.arange(side, device=features.device) + 0.5 for side in (rows, columns))
    centers = torch.cartesian_prod(*axes).flip(1)
    keys = F.normalize((features - features.mean((0, 1))).flatten(0, 1))
    keys = torch.cat((keys, POSITION_WEIGHT * centers / max(rows, columns)), 1)
    distances = torch.cdist(keys, keys)
    indices = [distances.mean(1).argmin()]
    while len(indices) < count:
        indices.append(distances[torch.stack(indices)].amin(0).argmax())
    return STRIDE * centers[torch.stack(indices)]


@torch.no_grad()
def generate_teacher_masks(decoder: Sam2Decoder, f_sam: Tensor, key_width: int) -> Tensor:
    """Prompt SAM 2.1 with points, and keep its confident, distinct masks.

    Args:
        decoder: SAM 2.1's mask decoder.
        f_sam: [1, h, w, C], from a backbone that includes SAM 2.1's encoder.
        key_width: The number of leading channels of `f_sam` that select the points.

    Returns:
        [T, 4h, 4w] bool masks, which may be nested.
    """
    points = sample_distinct_patches(f_sam[0, ..., :key_width], PROMPT_COUNT)[:, None]
    labels = torch.full(points.shape[:2], POSITIVE_POINT_LABEL, device=points.device)
    logits, scores = (x.flatten(0, 1) for x in decoder(f_sam, points, labels, True))
    inner_areas, areas, outer_areas = (
        (logits > threshold).sum((1, 2)) for threshold in (STABILITY_LOGIT, 0, -STABILITY_LOGIT)
    )
    is_kept = (scores > MIN_PREDICTED_IOU) & (inner_areas > MIN_STABILITY * outer_areas)
    is_kept &= (areas >= MIN_AREA_CELLS) & (areas < MAX_AREA_FRACTION * logits[0].numel())
    logits, scores = logits[is_kept], scores[is_kept]
    return logits[suppress_duplicates(scores, compute_overlaps(logits)[0] > DUPLICATE_IOU)] > 0
