"""Binary masks cropped to their bounding boxes, and their composition into an id map."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from eovsam.structures.rle import Rle, coco_mask, encode_rle_from_crop


class Region(NamedTuple):
    """A binary mask that is stored only inside its bounding box.

    Attributes:
        left: Image column of the box's first pixel.
        top: Image row of the box's first pixel.
        crop: [box height, box width] bool, the mask inside the box.
    """

    left: int
    top: int
    crop: NDArray[np.bool_]

    @staticmethod
    def from_mask(mask: NDArray[np.bool_], left: int = 0, top: int = 0) -> Region:
        """Crop a mask to its tight bounding box.

        Args:
            mask: [height, width] bool.
            left: Image column of `mask[0, 0]`.
            top: Image row of `mask[0, 0]`.

        Returns:
            A region whose `crop` is a view of `mask`. An empty mask gives an empty box.
        """
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        if not len(rows):
            return Region(left, top, mask[:0, :0])
        crop = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return Region(left + int(columns[0]), top + int(rows[0]), crop)

    @staticmethod
    def from_rle(rle: Rle) -> Region:
        """Decode a run-length encoded mask.

        Args:
            rle: COCO RLE of a full-size mask.

        Returns:
            The mask cropped to its tight bounding box.
        """
        left, top, width, height = map(int, coco_mask.toBbox(rle))
        crop = coco_mask.decode(rle)[top : top + height, left : left + width]
        return Region(left, top, np.ascontiguousarray(crop, bool))

    @staticmethod
    def from_union(regions: Sequence[Region]) -> Region:
        """Compute the union of several regions.

        Args:
            regions: At least one region, all of the same image.

        Returns:
            The union cropped to its tight bounding box.
        """
        boxes = np.array([region.box for region in regions])
        (left, top), (right, bottom) = boxes[:, :2].min(0).tolist(), boxes[:, 2:].max(0).tolist()
        mask = np.zeros((bottom - top, right - left), bool)
        for region in regions:
            mask[Region(region.left - left, region.top - top, region.crop).window] |= region.crop
        return Region.from_mask(mask, left, top)

    @property
    def area(self) -> int:
        """The number of mask pixels."""
        return int(np.count_nonzero(self.crop))

    @property
    def box(self) -> tuple[int, int, int, int]:
        """The box as (x0, y0, x1, y1) in pixels; x1 and y1 are exclusive."""
        height, width = self.crop.shape
        return self.left, self.top, self.left + width, self.top + height

    @property
    def window(self) -> tuple[slice, slice]:
        """The box as (row, column) slices of a full-size array."""
        left, top, right, bottom = self.box
        return slice(top, bottom), slice(left, right)

    def to_rle(self, height: int, width: int) -> Rle:
        """Run-length encode the region as a full-size mask.

        Args:
            height: Image height in pixels.
            width: Image width in pixels.

        Returns:
            Compressed COCO RLE.
        """
        return encode_rle_from_crop(self.crop, self.left, self.top, height, width)


def find_class_regions(labels: NDArray[np.int32]) -> list[Region]:
    """Split a label map by class.

    Args:
        labels: [H, W] class indices; -1 is unlabeled.

    Returns:
        One region per class that has at least one pixel, in class order.
    """
    return [
        Region(window[1].start, window[0].start, labels[window] == class_index)
        for class_index, window in enumerate(ndimage.find_objects(labels + 1))
        if window is not None
    ]


def render_id_map(regions: Mapping[int, Region], height: int, width: int) -> NDArray[np.int32]:
    """Rasterize regions into one id map. Where they overlap, the smallest region is on top.

    Args:
        regions: The region of each positive id.
        height: Image height in pixels.
        width: Image width in pixels.

    Returns:
        [height, width] ids, with 0 outside all regions.
    """
    id_map = np.zeros((height, width), np.int32)
    for region_id, region in sorted(regions.items(), key=lambda item: -item[1].area):
        np.copyto(id_map[region.window], region_id, where=region.crop)
    return id_map
