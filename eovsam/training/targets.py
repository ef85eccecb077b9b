"""Conversion of an annotation to training targets."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.data.dataset import Annotation
from eovsam.modeling.mask_head import MASK_STRIDE
from eovsam.structures.targets import Targets


def build_targets(annotation: Annotation, keep_empty: bool = False) -> Targets:
    """Build one target for each segment that is not a crowd.

    Args:
        annotation: The annotation of an augmented view.
        keep_empty: Keep segments that the crop removed entirely, as the official release does.

    Returns:
        Labels [T] and bool masks [T, H, W], in segment order.
    """
    areas = np.bincount(annotation.segment_map.ravel(), minlength=len(annotation.classes) + 1)[1:]
    segment_indices = np.flatnonzero(~annotation.is_crowd & (keep_empty | (areas > 0)))
    masks = annotation.segment_map == (segment_indices + 1).astype(np.int32)[:, None, None]
    labels = torch.from_numpy(annotation.classes[segment_indices])
    return Targets(labels, torch.from_numpy(masks), annotation.things_only)


def downsample_masks(masks: Tensor) -> Tensor:
    """Average masks to the resolution of predicted masks.

    Args:
        masks: [T, H, W] bool, with H and W multiples of `MASK_STRIDE`.

    Returns:
        [T, H / MASK_STRIDE, W / MASK_STRIDE] in [0, 1].
    """
    # Summing the rows in uint8 first is three times faster than pooling a float copy.
    rows = masks.view(torch.uint8).unflatten(1, (-1, MASK_STRIDE)).sum(2, dtype=torch.uint8)
    return F.avg_pool2d(rows[:, None].float(), (1, MASK_STRIDE))[:, 0] / MASK_STRIDE
