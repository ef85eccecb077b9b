"""Mask operations with static shapes and no host synchronization, for CUDA graphs and ONNX."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.runtime.packed_linear import matmul_transposed

HOOKING_ITERATION_COUNT = 6
POINTER_JUMP_COUNT = 3
NMS_ITERATION_COUNT = 3


def dilate_maps(maps: Tensor) -> Tensor:
    """Take the 3x3 maximum of non-negative `maps` [N, H, W], faster than `max_pool2d` on a CPU."""
    padded = F.pad(maps, (1, 1, 1, 1))
    rows = padded[:, :-2].maximum(padded[:, 1:-1]).maximum(padded[:, 2:])
    return rows[..., :-2].maximum(rows[..., 1:-1]).maximum(rows[..., 2:])


def compute_surroundings(masks: Tensor) -> Tensor:
    """Return the ring of one cell around each of the soft `masks` [N, H, W]."""
    return dilate_maps(masks) - masks


def label_components(masks: Tensor) -> Tensor:
    """Label 8-connected components, by a fixed number of hooking and pointer jumping steps.

    A very winding component may get more than one id.

    Args:
        masks: [N, H, W] bool.

    Returns:
        [N, H * W] int64 ids from 1 to H * W, and 0 outside the masks.
    """
    is_inside = masks.flatten(1)
    ids = torch.arange(1, is_inside.shape[1] + 1, device=masks.device) * is_inside
    for _ in range(HOOKING_ITERATION_COUNT):
        largest = dilate_maps(ids.reshape(masks.shape).float()).flatten(1).long() * is_inside
        parents = F.pad(largest, (1, 0)).scatter_reduce(1, ids, largest, "amax")
        for _ in range(POINTER_JUMP_COUNT):
            parents = parents.gather(1, parents)
        ids = parents[:, 1:]
    return ids


def compute_overlaps(mask_logits: Tensor) -> tuple[Tensor, Tensor]:
    """Compute two pairwise overlap ratios.

    Args:
        mask_logits: [N, H, W].

    Returns:
        The intersection over the union, and over the smaller mask's area, each [N, N].
    """
    masks = (mask_logits > 0).flatten(1).float()
    intersections, areas = matmul_transposed(masks, masks), masks.sum(1, keepdim=True)
    unions, smaller_areas = areas + areas.T - intersections, areas.minimum(areas.T)
    return intersections / unions.clamp(min=1), intersections / smaller_areas.clamp(min=1)


def suppress_duplicates(scores: Tensor, is_duplicate: Tensor) -> Tensor:
    """Run Cluster-NMS, which equals greedy NMS for chains of up to `NMS_ITERATION_COUNT` links.

    Args:
        scores: [N]. Of two equal scores, the first wins.
        is_duplicate: [N, N] bool, symmetric.

    Returns:
        [N] bool, whether each item is kept.
    """
    indices = torch.arange(scores.shape[0], device=scores.device)
    is_earlier_tie = (scores == scores[:, None]) & (indices < indices[:, None])
    can_suppress = is_duplicate & ((scores > scores[:, None]) | is_earlier_tie)
    is_kept = torch.ones_like(scores, dtype=torch.bool)
    for _ in range(NMS_ITERATION_COUNT):
        is_kept = ~(can_suppress & is_kept).any(1)
    return is_kept
