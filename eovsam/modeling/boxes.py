"""Box geometry. Unless stated otherwise, a box is (cx, cy, w, h) normalized to the padded input."""

import torch
from torch import Tensor


def to_corners(boxes: Tensor) -> Tensor:
    """Convert boxes to corner format.

    Args:
        boxes: [..., (cx, cy, w, h)].

    Returns:
        [..., (x0, y0, x1, y1)].
    """
    center, size = boxes.chunk(2, -1)
    return torch.cat((center - size / 2, center + size / 2), -1)


def refine_boxes(boxes: Tensor, delta: Tensor) -> Tensor:
    """Apply one step of iterative box refinement, as in Deformable DETR.

    Args:
        boxes: [..., 4].
        delta: [..., 4], an offset in inverse-sigmoid space.

    Returns:
        [..., 4].
    """
    return ((boxes.clamp(min=1e-3) / (1 - boxes).clamp(min=1e-3)).log() + delta).sigmoid()


def _compute_area(top_left: Tensor, bottom_right: Tensor) -> Tensor:
    size = (bottom_right - top_left).clamp(min=0)
    return size[..., 0] * size[..., 1]


def compute_generalized_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Compute the elementwise generalized IoU.

    Args:
        boxes1: [..., 4].
        boxes2: [..., 4], broadcast against `boxes1`.

    Returns:
        [...], in [-1, 1].
    """
    (min1, max1), (min2, max2) = to_corners(boxes1).chunk(2, -1), to_corners(boxes2).chunk(2, -1)
    intersection = _compute_area(torch.maximum(min1, min2), torch.minimum(max1, max2))
    union = (_compute_area(min1, max1) + _compute_area(min2, max2) - intersection).clamp(min=1e-12)
    hull = _compute_area(torch.minimum(min1, min2), torch.maximum(max1, max2)).clamp(min=1e-12)
    return intersection / union - (hull - union) / hull


def compute_mask_boxes(masks: Tensor) -> Tensor:
    """Compute the bounding box of each mask.

    Args:
        masks: [T, H, W], bool.

    Returns:
        [T, 4], normalized by W and H. The box of an empty mask is all zeros.
    """
    spans = []
    for axis in (1, 2):
        occupied = masks.view(torch.uint8).amax(axis)  # much faster than `any` on a CPU
        length = occupied.shape[1]
        start, end = occupied.argmax(1), length - occupied.flip(1).argmax(1)
        spans.append(torch.stack(((start + end) / 2, end - start), 1) / length)
    return torch.stack(spans, 2).flatten(1) * occupied.amax(1, keepdim=True)


def compute_distance_outside(boxes: Tensor, axis: int, length: int) -> Tensor:
    """Compute how far each column or row of a grid lies outside each box.

    Args:
        boxes: [..., 4].
        axis: 0 for columns (x), 1 for rows (y).
        length: The number of columns or rows.

    Returns:
        [..., length], in units of the box's size plus 0.05, and 0 inside the box.
    """
    grid_centers = (torch.arange(length, device=boxes.device) + 0.5) / length
    center, size = boxes[..., axis, None], boxes[..., axis + 2, None]
    return ((grid_centers - center).abs() - size / 2).clamp(min=0) / (size + 0.05)
