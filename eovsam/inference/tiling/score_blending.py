"""Blending of the class scores of overlapping tiles into one label map."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from eovsam.inference.postprocessing.semantic import ClassMaps
from eovsam.inference.resizing import build_resize_matrix
from eovsam.runtime.reductions import compute_row_argmax
from eovsam.utils.tile_grid import MIN_OVERLAP_FRACTION, TileSpan

BLOCK_SIZE = 256  # the side in pixels of the squares that are labeled at a time; bounds memory


class _TileScores(NamedTuple):
    rows: TileSpan
    columns: TileSpan
    classes: Tensor  # [K], unique
    scores: Tensor  # [h, K, w]


def _build_blend_matrix(output_size: int, input_size: int, coverage: float) -> Tensor:
    """Return the [output_size, input_size] resize matrix, with a linear ramp at both ends."""
    centers = (torch.arange(output_size) + 0.5) / output_size
    weights = (torch.minimum(centers, 1 - centers) / MIN_OVERLAP_FRACTION).clamp(max=1)
    return build_resize_matrix(output_size, input_size, coverage) * weights[:, None]


def _intersect_span(span: TileSpan, start: int, stop: int) -> tuple[slice, slice]:
    """Return a tile's intersection with a block, relative to the tile and relative to the block."""
    low, high = max(span.start, start), min(span.stop, stop)
    return slice(low - span.start, high - span.start), slice(low - start, high - start)


class TileScoreBlender:
    """Blends tiles in row-major order, and retains only those with rows still to be labeled.

    Args:
        height: The image height, in pixels.
        width: The image width, in pixels.

    Attributes:
        labels: [H, W] class indices, valid in the finalized rows.
    """

    def __init__(self, height: int, width: int) -> None:
        self.labels = np.empty((height, width), np.int32)
        self._tiles: list[_TileScores] = []
        self._finalized_row_count = 0

    def add_tile(self, rows: TileSpan, columns: TileSpan, maps: ClassMaps) -> None:
        """Store a tile's scores for the classes that are in the top three at some position.

        Args:
            rows: The tile's vertical span.
            columns: The tile's horizontal span.
            maps: The tile's class scores.
        """
        classes, inverse = maps.classes.unique(return_inverse=True)
        scores = maps.scores.new_zeros(len(classes), *maps.scores.shape[1:])
        indices = inverse[:, None, None].expand_as(maps.scores)
        scores.scatter_reduce_(0, indices, maps.scores, "amax")
        top_indices = scores.topk(min(3, len(classes)), 0).indices.unique()
        scores = scores[top_indices].transpose(0, 1).contiguous()
        if not self._finalized_row_count and not self._tiles:  # all tiles have the same shape
            geometry, (row_count, _, column_count) = maps.geometry, scores.shape
            row_matrix = _build_blend_matrix(geometry.height, row_count, geometry.coverage[0])
            column_matrix = _build_blend_matrix(geometry.width, column_count, geometry.coverage[1])
            self._row_matrix = row_matrix.to(scores.device)
            self._column_matrix = column_matrix.to(scores.device)
        self._tiles.append(_TileScores(rows, columns, classes[top_indices], scores))

    def _compute_block_labels(self, top: int, bottom: int, left: int, right: int) -> Tensor:
        tiles = [
            tile
            for tile in self._tiles
            if tile.rows.start < bottom and top < tile.rows.stop
            if tile.columns.start < right and left < tile.columns.stop
        ]
        classes, inverse = torch.cat([tile.classes for tile in tiles]).unique(return_inverse=True)
        tile_channels = inverse.split([len(tile.classes) for tile in tiles])
        total = self._row_matrix.new_zeros(bottom - top, right - left, len(classes))
        for tile, channels in zip(tiles, tile_channels, strict=True):
            tile_rows, block_rows = _intersect_span(tile.rows, top, bottom)
            tile_columns, block_columns = _intersect_span(tile.columns, left, right)
            width = tile_columns.stop - tile_columns.start
            widened = tile.scores.new_zeros(len(tile.scores), width, len(classes))
            widened[..., channels] = (tile.scores @ self._column_matrix[tile_columns].T).mT
            resized = self._row_matrix[tile_rows] @ widened.flatten(1)
            total[block_rows, block_columns] += resized.unflatten(1, widened.shape[1:])
        return classes[compute_row_argmax(total.flatten(0, 1))].view(total.shape[:2])

    def finalize_rows(self, row_count: int) -> None:
        """Label the first rows of the image, and release the tiles that end within them.

        Args:
            row_count: The number of rows. No later tile may overlap them.
        """
        width = self.labels.shape[1]
        for top in range(self._finalized_row_count, row_count, BLOCK_SIZE):
            for left in range(0, width, BLOCK_SIZE):
                bottom, right = min(top + BLOCK_SIZE, row_count), min(left + BLOCK_SIZE, width)
                block_labels = self._compute_block_labels(top, bottom, left, right)
                self.labels[top:bottom, left:right] = block_labels.cpu()
        self._finalized_row_count = row_count
        self._tiles = [tile for tile in self._tiles if tile.rows.stop > row_count]
