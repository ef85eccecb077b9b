"""Positions of overlapping tiles along one axis of a large image."""

import math
from itertools import pairwise
from typing import NamedTuple

MIN_OVERLAP_FRACTION = 0.25  # of the tile size, between adjacent tiles


class TileSpan(NamedTuple):
    """The extent of a tile along one axis.

    Attributes:
        start: First pixel, in image coordinates.
        stop: End (exclusive), in image coordinates.
        core: The pixels nearer to this tile's center than to any other's, in tile coordinates.
        overlap: Number of leading pixels that the previous tile also covers.
    """

    start: int
    stop: int
    core: slice
    overlap: int

    @property
    def image_slice(self) -> slice:
        """The tile's extent as a slice of the image axis."""
        return slice(self.start, self.stop)


def compute_tile_starts(
    length: int, tile_size: int, stride: float, evenly_spaced: bool = False
) -> list[int]:
    """Compute tile offsets along one axis, such that the last tile ends at the image border.

    Args:
        length: Image size along the axis, in pixels.
        tile_size: Tile size in pixels.
        stride: Maximum distance between consecutive offsets, in pixels.
        evenly_spaced: Reduce the stride so that all gaps are equal. Otherwise only the last tile
            is shifted back, as in mmsegmentation's sliding-window evaluation.

    Returns:
        The first pixel of each tile, in increasing order.
    """
    last_start = max(length - tile_size, 0)
    gap_count = math.ceil(last_start / stride)
    if evenly_spaced and gap_count:
        stride = last_start / gap_count
    return [min(round(index * stride), last_start) for index in range(gap_count + 1)]


def compute_tile_spans(length: int, tile_size: int) -> list[TileSpan]:
    """Cover one axis with evenly spaced tiles of equal size, so that all have the same scale.

    Args:
        length: Image size along the axis, in pixels.
        tile_size: Tile size in pixels. It is clamped to `length`.

    Returns:
        The tiles in order. Adjacent tiles overlap by at least `MIN_OVERLAP_FRACTION`.
    """
    size = min(tile_size, length)
    stride = size * (1 - MIN_OVERLAP_FRACTION)
    starts = compute_tile_starts(length, size, stride, evenly_spaced=True)
    midpoints = ((previous + start + size) // 2 for previous, start in pairwise(starts))
    core_bounds = pairwise([0, *midpoints, length])
    overlaps = [0, *(previous + size - start for previous, start in pairwise(starts))]
    return [
        TileSpan(start, start + size, slice(core_start - start, core_stop - start), overlap)
        for start, (core_start, core_stop), overlap in zip(
            starts, core_bounds, overlaps, strict=True
        )
    ]
