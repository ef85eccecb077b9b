"""Panoptic inference, in which the queries' masks compete for each pixel."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from eovsam.inference.resizing import ImageGeometry
from eovsam.runtime.reductions import compute_row_argmax, count_values, select_required_indices
from eovsam.structures.segments import Segment

# Mask2Former's overlap threshold: the minimum ratio of a query's assigned area to its mask area.
MIN_ASSIGNED_AREA_RATIO = 0.8


def _compute_segment_boxes(segment_map: Tensor, max_id: int) -> Tensor:
    """Return the boxes [max_id + 1, (x0, y0, x1, y1)], indexed by segment id."""
    (height, width), ids = segment_map.shape, segment_map.long()
    in_column = ids.new_zeros(max_id + 1, width, dtype=torch.uint8).scatter_(0, ids, 1)
    in_row = ids.new_zeros(height, max_id + 1, dtype=torch.uint8).scatter_(1, ids, 1).T
    starts = [present.argmax(1) for present in (in_column, in_row)]
    ends = [present.shape[1] - present.flip(1).argmax(1) for present in (in_column, in_row)]
    return torch.stack(starts + ends, 1)


class PanopticCanvas:
    """Assigns each pixel to the query with the highest score x mask probability.

    A query becomes a segment if it keeps most of its mask. No method synchronizes with a GPU.

    Args:
        scores: [N] query scores. A query with a score of 0 is ignored.
        classes: [N] network class indices.
        query_indices: [N], each query's index in the network's output.
        geometry: The image's size.

    Attributes:
        assignments: [H, W] int32: 2 x the assigned query, plus 1 where its mask covers the pixel.
        mask_areas: [N], each query's mask area before the competition.
    """

    def __init__(
        self, scores: Tensor, classes: Tensor, query_indices: Tensor, geometry: ImageGeometry
    ) -> None:
        self.scores, self.classes, self.query_indices = scores, classes, query_indices
        self.assignments = scores.new_zeros(geometry.height, geometry.width, dtype=torch.int32)
        self.mask_areas = scores.new_zeros(len(scores), dtype=torch.long)

    def add_band(self, rows: slice, masks: Tensor) -> None:
        """Assign the pixels of some rows.

        Args:
            rows: The rows of the image.
            masks: [pixels in those rows, N] probabilities.
        """
        if len(self.scores):
            weighted = masks * self.scores
            best_queries = compute_row_argmax(weighted)
            inside = torch.ge(masks, 0.5, out=weighted)
            self.mask_areas += (inside.new_ones(len(inside)) @ inside).long()  # faster than sum
            is_covered = inside.gather(1, best_queries[:, None])[:, 0]
            self.assignments[rows].view(-1)[:] = 2 * best_queries + is_covered

    def _assign_segment_ids(self, is_valid: Tensor, is_thing: Tensor) -> Tensor:
        """Return each query's segment id, or 0. The queries of a stuff class have the same id."""
        query_count = len(is_valid)
        indices = torch.arange(query_count, device=is_valid.device)
        first_of_class = torch.full_like(is_thing, query_count - 1, dtype=torch.long)
        valid_indices = indices.where(is_valid, query_count - 1)
        first_of_class.scatter_reduce_(0, self.classes, valid_indices, "amin")
        representatives = indices.where(is_thing[self.classes], first_of_class[self.classes])
        return (is_valid & (representatives == indices)).cumsum(0)[representatives] * is_valid

    def build_segments(self, class_indices: Tensor, is_thing: Tensor) -> dict[str, Tensor]:
        """Build the segment map, and the tensors that describe its segments.

        Args:
            class_indices: [network classes], each one's index in the caller's list, or -1.
            is_thing: [network classes] bool.

        Returns:
            "segment_map" [H, W] int32, and the "table" and "scores" for `parse_segment_table`.
        """
        query_count = len(self.scores)
        pixel_counts = count_values(self.assignments, 2 * query_count + 2)
        pixel_counts = pixel_counts[: 2 * query_count].view(query_count, 2)
        assigned_areas, visible_areas = pixel_counts.sum(1), pixel_counts[:, 1]
        query_classes = class_indices[self.classes]
        is_intact = 100 * assigned_areas >= round(100 * MIN_ASSIGNED_AREA_RATIO) * self.mask_areas
        is_valid = (self.scores > 0) & (query_classes >= 0) & (visible_areas > 0) & is_intact
        ids = self._assign_segment_ids(is_valid, is_thing)
        id_of_assignment = F.pad(ids[:, None].int(), (1, 0, 0, 1)).flatten()
        segment_map = id_of_assignment.index_select(0, self.assignments.flatten())
        segment_map = segment_map.view_as(self.assignments)
        columns = ids, query_classes, is_thing[self.classes], self.query_indices, visible_areas
        rows = select_required_indices(is_valid)
        table = torch.stack(columns, 1)[rows]
        table = torch.cat((table, _compute_segment_boxes(segment_map, len(rows))[table[:, 0]]), 1)
        return {"segment_map": segment_map, "table": table, "scores": self.scores[rows]}


def parse_segment_table(table: NDArray, scores: NDArray, names: Sequence[str]) -> list[Segment]:
    """Convert the output of `PanopticCanvas.build_segments` to segments.

    Args:
        table: [queries, 9]: segment id (0 for none), class index, thing flag, query index, area,
            and the segment's box.
        scores: [queries].
        names: The caller's class names.

    Returns:
        The segments by ascending id, each with the score of its best query.
    """
    ids = table[:, 0]
    areas, segments = np.bincount(ids, table[:, 4]).astype(int).tolist(), []
    order = np.argsort(-scores, kind="stable")
    best_rows = order[np.unique(ids[order], return_index=True)[1]]
    for row, score in zip(table[best_rows].tolist(), scores[best_rows].tolist(), strict=True):
        segment_id, class_index, is_thing, query, _, *box = row
        if segment_id:
            area, name = areas[segment_id], names[class_index]
            segments.append(
                Segment(
                    segment_id, class_index, name, score, tuple(box), area, bool(is_thing), query
                )
            )
    return segments
