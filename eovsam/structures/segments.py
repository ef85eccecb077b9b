"""The objects of a `Result`: panoptic segments and instances."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from eovsam.structures.rle import Rle, coco_mask

Box = tuple[float, float, float, float]  # x0, y0, x1, y1 in pixels; x1 and y1 are exclusive


@dataclass(frozen=True)
class Segment:
    """A panoptic segment: one thing, or all pixels of one stuff class.

    Its visible mask is `result.segment_map == segment.id`, and `result.region(segment)` gives its
    unoccluded mask. The field names are also the keys in `segments/*.json`.

    Attributes:
        id: The segment's value in `Result.segment_map`, 1 or greater.
        class_index: Index into `Result.class_names`.
        name: The class name.
        score: Confidence, from 0 to 1.
        box: Bounding box of the visible pixels as (x0, y0, x1, y1); x1 and y1 are exclusive.
        area: Number of visible pixels.
        is_thing: True for a countable object, False for stuff.
        query: Index of the highest-scoring query that produced the segment. None if there is no
            such query, as after merging tiles.
        whole_mask: COCO RLE of the unoccluded mask if smaller segments occlude part of it, else
            None.
    """

    id: int
    class_index: int
    name: str
    score: float
    box: Box
    area: int
    is_thing: bool
    query: int | None = None
    whole_mask: Rle | None = field(default=None, repr=False)

    @property
    def whole_area(self) -> int:
        """The area in pixels, including the pixels that smaller segments occlude."""
        return int(coco_mask.area(self.whole_mask)) if self.whole_mask else self.area

    @property
    def whole_box(self) -> Box:
        """The bounding box (x0, y0, x1, y1), including the pixels that smaller segments occlude."""
        if not self.whole_mask:
            return self.box
        left, top, width, height = map(int, coco_mask.toBbox(self.whole_mask))
        return left, top, left + width, top + height


@dataclass(frozen=True)
class Instance:
    """One object with its unoccluded mask. Instances may overlap.

    Without `exhaustive`, the instances are the thing segments. With it, they are the ranked
    candidates that mask AP evaluates, and several may have the same mask with different classes.
    The field names are also the keys in `segments/*.json`.

    Attributes:
        class_index: Index into `Result.class_names`.
        name: The class name.
        score: Confidence, from 0 to 1.
        box: Bounding box as (x0, y0, x1, y1) in pixels; x1 and y1 are exclusive.
        area: Number of mask pixels.
        rle: The mask as compressed COCO RLE: `{"size": [H, W], "counts": str}`.
        query: Without `exhaustive`, the id of the corresponding segment. With it, the index of
            the query that produced the mask.
    """

    class_index: int
    name: str
    score: float
    box: Box
    area: int
    rle: Rle
    query: int

    @property
    def mask(self) -> NDArray[np.bool_]:
        """The [H, W] bool mask, decoded from `rle` on each access."""
        return coco_mask.decode(self.rle).astype(bool)

    def to_segment(self, segment_id: int) -> Segment:
        """Convert the instance to a segment.

        Args:
            segment_id: The id of the new segment.

        Returns:
            A thing segment with the same class, score, box and area.
        """
        return Segment(
            segment_id, self.class_index, self.name, self.score, self.box, self.area, is_thing=True
        )


def build_label_map(
    segment_map: NDArray[np.int32], segments: Iterable[Segment]
) -> NDArray[np.int32]:
    """Convert a panoptic segmentation to a semantic one.

    Args:
        segment_map: [H, W] segment ids.
        segments: The segments of `segment_map`.

    Returns:
        [H, W] class indices, with -1 outside all segments.
    """
    labels = np.full(segment_map.shape, -1, np.int32)
    for segment in segments:
        left, top, right, bottom = map(int, segment.box)
        window = np.s_[top:bottom, left:right]
        np.copyto(labels[window], segment.class_index, where=segment_map[window] == segment.id)
    return labels
