"""Images with one binary mask per instance, and mosaics of four of them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask

from eovsam.data.components import assign_instances
from eovsam.data.dataset import Annotation

MOSAIC_TILE_COUNT = 4


class InstanceMasks(NamedTuple):
    """Masks that may overlap, as a facade and its windows do.

    Attributes:
        masks: [T, H, W].
        labels: [T] class indices.
        is_crowd: [T].
    """

    masks: NDArray[np.bool_]
    labels: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]

    def select_rows(self, indices: NDArray[np.int64] | NDArray[np.bool_]) -> InstanceMasks:
        """Index all fields along the first axis."""
        return InstanceMasks(self.masks[indices], self.labels[indices], self.is_crowd[indices])

    def split_components(self) -> InstanceMasks:
        """Return one instance for each connected component. No mask may be empty."""
        groups = [self.masks[:0]]
        for mask in self.masks:
            instance_map = np.full(mask.shape, -1)
            instance_map[mask] = assign_instances(mask)
            groups.append(instance_map == np.arange(instance_map.max() + 1)[:, None, None])
        counts = list(map(len, groups[1:]))
        labels, is_crowd = self.labels.repeat(counts), self.is_crowd.repeat(counts)
        return InstanceMasks(np.concatenate(groups), labels, is_crowd)


def resize_annotation(annotation: Annotation, height: int, width: int) -> InstanceMasks:
    """Resize the masks by nearest neighbor, cropped around the center as `ImageOps.fit` does.

    Args:
        annotation: The labels of an image.
        height: The output height.
        width: The output width.

    Returns:
        The segments that have a class and are not empty at that size.
    """
    source_shape = annotation.segment_map.shape
    step = min(source_shape[0] / height, source_shape[1] / width)
    rows, columns = (
        ((np.arange(side) + 0.5 - side / 2) * step + source_side / 2).astype(int)
        for side, source_side in zip((height, width), source_shape, strict=True)
    )
    if annotation.full_masks:
        decoded = map(coco_mask.decode, annotation.full_masks)
        masks = np.stack([mask.T[columns][:, rows].T for mask in decoded]).view(bool)
    else:
        segment_ids = np.arange(1, len(annotation.classes) + 1, dtype=np.int32)
        masks = annotation.segment_map[rows][:, columns] == segment_ids[:, None, None]
    instances = InstanceMasks(masks, annotation.classes, annotation.is_crowd)
    return instances.select_rows((annotation.classes >= 0) & masks.any((1, 2)))


def build_mosaic(
    samples: Sequence[tuple[Image.Image, Annotation]], size: int
) -> tuple[Image.Image, InstanceMasks]:
    """Crop each image to about 4:3 around its center, and arrange them in a 2x2 grid.

    A mosaic shows many small objects in one pass of the backbone.

    Args:
        samples: `MOSAIC_TILE_COUNT` RGB images with their labels, in row-major order.
        size: The width of the mosaic, in pixels. It must be even.

    Returns:
        The mosaic, and the visible instances of all images in order.
    """
    width, height = size // 2, 8 * round(size * 3 / 64)
    mosaic, tiles = Image.new("RGB", (2 * width, 2 * height)), []
    for index, (image, annotation) in enumerate(samples):
        left, top = index % 2 * width, index // 2 * height
        mosaic.paste(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR), (left, top))
        tile = resize_annotation(annotation, height, width)
        padding = (0, 0), (top, height - top), (left, width - left)
        tiles.append(tile._replace(masks=np.pad(tile.masks, padding)))
    return mosaic, InstanceMasks(*map(np.concatenate, zip(*tiles, strict=True)))
