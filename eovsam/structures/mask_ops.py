"""Pairwise overlap of binary mask tensors."""

from torch import Tensor


def compute_mask_intersections(masks: Tensor, other_masks: Tensor | None = None) -> Tensor:
    """Count the pixels that each pair of masks has in common.

    Args:
        masks: [..., N, H, W] binary masks.
        other_masks: [..., M, H, W] binary masks. Defaults to `masks`, in which case the diagonal
            of the result holds the mask areas.

    Returns:
        [..., N, M] intersection areas, float32 unless autocast is enabled.
    """
    rows = masks.flatten(-2).float()
    columns = rows if other_masks is None else other_masks.flatten(-2).float()
    return rows @ columns.mT


def compute_mask_ious(masks: Tensor, other_masks: Tensor) -> Tensor:
    """Compute the intersection over union of each pair of masks.

    Args:
        masks: [..., N, H, W] bool.
        other_masks: [..., M, H, W] bool.

    Returns:
        [..., N, M] float32 IoUs, 0 where both masks are empty.
    """
    intersections = compute_mask_intersections(masks, other_masks)
    total_areas = masks.sum((-2, -1))[..., :, None] + other_masks.sum((-2, -1))[..., None, :]
    return intersections / (total_areas - intersections).clamp(min=1)
