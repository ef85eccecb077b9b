"""Conversion between the patch grid and the mask grid, by pooling and joint bilateral filtering."""

import torch
import torch.nn.functional as F
from torch import Tensor

UPSAMPLING_FACTOR = 4  # from the patch grid to the mask grid
WINDOW_SIZE = 5  # the side of the filter's window, in patches
# The factors on the guide's feature differences, and on spatial distances.
RANGE_KERNEL_SCALE = 2.0
SPATIAL_KERNEL_SCALE = 1.2


def compute_patch_coverage(masks: Tensor) -> Tensor:
    """Compute the fraction of each patch that each mask covers.

    Args:
        masks: [N, H, W], bool or in [0, 1].

    Returns:
        [N, P], fp32.
    """
    return F.avg_pool2d(masks.float()[:, None], UPSAMPLING_FACTOR).flatten(1)


def _extract_windows(maps: Tensor) -> Tensor:
    """Return each patch's neighborhood in `maps` [N, h, w], as [P, WINDOW_SIZE**2, N]."""
    _, rows, columns = maps.shape
    offsets = torch.arange(WINDOW_SIZE, device=maps.device) - WINDOW_SIZE // 2
    y, x = (
        (torch.arange(side, device=maps.device)[:, None] + offsets).clamp(0, side - 1)
        for side in (rows, columns)
    )
    indices = y[:, None, :, None] * columns + x[None, :, None, :]
    windows = maps.flatten(1).T.contiguous().index_select(0, indices.flatten())
    return windows.unflatten(0, (rows * columns, WINDOW_SIZE**2))


def compute_upsampling_weights(guide: Tensor) -> Tensor:
    """Compute the weights of joint bilateral upsampling.

    Args:
        guide: [channels, H, W] features whose edges the upsampled maps follow.

    Returns:
        [P, UPSAMPLING_FACTOR**2, WINDOW_SIZE**2], which sums to 1 over the last axis.
    """
    factor, guide = UPSAMPLING_FACTOR, RANGE_KERNEL_SCALE * guide[None]
    neighbors = _extract_windows(F.avg_pool2d(guide, factor)[0]).mT.contiguous()
    subpixels = F.pixel_unshuffle(guide, factor)[0].flatten(1).unflatten(0, (-1, factor**2))
    patch_offsets = torch.arange(WINDOW_SIZE, device=guide.device) - (WINDOW_SIZE - 1) / 2
    subpixel_offsets = (torch.arange(factor, device=guide.device) - (factor - 1) / 2) / factor
    squares = (SPATIAL_KERNEL_SCALE * (subpixel_offsets[:, None] - patch_offsets)).square()
    spatial_term = (squares[:, None, :, None] + squares[None, :, None, :]).view(factor**2, -1)
    # The squared feature distance without the subpixel's squared norm, which the softmax cancels.
    products = subpixels.permute(2, 1, 0).contiguous() @ neighbors
    range_term = neighbors.square().sum(1, keepdim=True) - 2 * products
    return (-range_term - spatial_term).softmax(-1)


def upsample_maps(maps: Tensor, weights: Tensor) -> Tensor:
    """Upsample per-patch maps with the edge-preserving joint bilateral filter.

    Args:
        maps: [N, h, w].
        weights: From `compute_upsampling_weights`.

    Returns:
        [N, H, W].
    """
    subpixels = (weights @ _extract_windows(maps)).permute(2, 1, 0)
    return F.pixel_shuffle(subpixels.unflatten(2, maps.shape[1:]), UPSAMPLING_FACTOR)[:, 0]
