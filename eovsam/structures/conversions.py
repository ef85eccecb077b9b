"""Conversion of instances to the types of detectron2 and supervision."""

import pkgutil
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eovsam.structures.segments import Instance


def _stack_fields(
    instances: Sequence[Instance], size: tuple[int, int]
) -> tuple[NDArray, NDArray, NDArray, NDArray]:
    """Return boxes [N, 4], masks [N, H, W], scores [N] and class indices [N]."""
    width, height = size
    masks = np.empty((len(instances), height, width), bool)
    for mask, instance in zip(masks, instances, strict=True):
        mask[:] = instance.mask
    return (
        np.array([instance.box for instance in instances], np.float32).reshape(-1, 4),
        masks,
        np.array([instance.score for instance in instances], np.float32),
        np.array([instance.class_index for instance in instances], np.int64),
    )


def to_detectron2(instances: Sequence[Instance], size: tuple[int, int]) -> Any:
    """Convert instances to detectron2's format.

    Args:
        instances: The instances of one image.
        size: Image (width, height) in pixels.

    Returns:
        A `detectron2.structures.Instances`.
    """
    # Resolved at call time: detectron2 is optional, and only `eovsam.engine` may import it.
    build_instances = pkgutil.resolve_name("eovsam.engine.output_conversion:build_instances")
    return build_instances(*_stack_fields(instances, size))


def to_supervision(
    instances: Sequence[Instance], size: tuple[int, int], class_names: Sequence[str]
) -> Any:
    """Convert instances to supervision's format.

    Args:
        instances: The instances of one image.
        size: Image (width, height) in pixels.
        class_names: The name of each class index.

    Returns:
        A `supervision.Detections`, with the names in `data["class_name"]`.
    """
    from supervision import Detections

    boxes, masks, scores, class_indices = _stack_fields(instances, size)
    names = np.array(class_names)[class_indices]
    return Detections(boxes, masks, scores, class_indices, data={"class_name": names})
