"""Object tracking, which gives each object one id across video frames.

As in C-BIoU (Yang et al., 2023), boxes are extrapolated at constant velocity, buffered, and matched
by IoU. The state depends only on the segments, so a resumed job rebuilds it from its JSON files.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy
from numpy.typing import NDArray

from eovsam.errors import InputError
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment

BOX_BUFFER_RATIO = 0.5  # of a box's width and height, added on each side
SAME_CLASS_IOU_THRESHOLD = 0.15  # for buffered boxes
CROSS_CLASS_IOU_THRESHOLD = 0.7  # for unbuffered boxes; a class may change in some frames
MAX_MISSED_FRAMES = 30  # for things; stuff tracks never expire


@dataclass(frozen=True)
class _Track:
    """The most recent observation of one object.

    Attributes:
        class_index: Its class in that frame.
        is_thing: Whether the class is a thing.
        box: (x0, y0, x1, y1) of its full mask, including occluded pixels.
        frame_index: The frame in which it was last detected.
        velocity: (x, y) in pixels per frame, or None after a single detection.
    """

    class_index: int
    is_thing: bool
    box: NDArray
    frame_index: int
    velocity: NDArray | None

    def predict_box(self, frame_index: int) -> NDArray:
        """Extrapolate `box` to the frame `frame_index`."""
        if self.velocity is None:
            return self.box
        return self.box + np.tile(self.velocity, 2) * (frame_index - self.frame_index)


def _compute_buffered_ious(boxes: NDArray, other_boxes: NDArray, buffer_ratio: float) -> NDArray:
    """Return the IoUs [M, N] of boxes [M, 4] and [N, 4], each expanded by `buffer_ratio`."""
    sizes, other_sizes = boxes[:, 2:] - boxes[:, :2], other_boxes[:, 2:] - other_boxes[:, :2]
    margins, other_margins = buffer_ratio * sizes, buffer_ratio * other_sizes
    starts = np.maximum((boxes[:, :2] - margins)[:, None], other_boxes[:, :2] - other_margins)
    ends = np.minimum((boxes[:, 2:] + margins)[:, None], other_boxes[:, 2:] + other_margins)
    intersections = (ends - starts).clip(0).prod(2)
    total_areas = (sizes.prod(1)[:, None] + other_sizes.prod(1)) * (1 + 2 * buffer_ratio) ** 2
    return intersections / (total_areas - intersections)


class Tracker:
    """Gives each object the same segment id in every frame. Call `update` on frames in order."""

    def __init__(self) -> None:
        self._tracks: dict[int, _Track] = {}
        self._frame_index = 0
        self._last_id = 0

    def _match_segments(self, segments: list[Segment]) -> dict[int, int]:
        """Map the ids of the segments that continue a track to their track ids."""
        if not segments or not self._tracks:
            return {}
        track_ids, tracks = list(self._tracks), self._tracks.values()
        boxes = np.array([segment.whole_box for segment in segments], float)
        predicted_boxes = np.array([track.predict_box(self._frame_index) for track in tracks])
        ious = _compute_buffered_ious(boxes, predicted_boxes, 0)
        buffered_ious = _compute_buffered_ious(boxes, predicted_boxes, BOX_BUFFER_RATIO)
        is_same_class = np.equal.outer(
            [segment.class_index for segment in segments], [track.class_index for track in tracks]
        )
        are_things = np.logical_and.outer(
            [segment.is_thing for segment in segments], [track.is_thing for track in tracks]
        )
        has_overlap = np.where(
            is_same_class,
            buffered_ious > SAME_CLASS_IOU_THRESHOLD,
            ious > CROSS_CLASS_IOU_THRESHOLD,
        )
        can_match = np.where(are_things, has_overlap, is_same_class)
        affinity = can_match * (ious + buffered_ious + 0.5 * is_same_class)
        pairs = zip(*scipy.optimize.linear_sum_assignment(affinity, maximize=True), strict=True)
        return {segments[i].id: track_ids[j] for i, j in pairs if can_match[i, j]}

    def record_segments(self, segments: Iterable[Segment]) -> None:
        """Advance by one frame whose segments are already tracked, as when resuming a job.

        Args:
            segments: The frame's segments, whose ids are track ids.
        """
        for segment in segments:
            box, velocity = np.array(segment.whole_box, float), None
            if previous := self._tracks.get(segment.id):
                displacement = (box - previous.box).reshape(2, 2).mean(0)
                velocity = displacement / max(self._frame_index - previous.frame_index, 1)
                if previous.velocity is not None:
                    velocity = (velocity + previous.velocity) / 2
            self._tracks[segment.id] = _Track(
                segment.class_index, segment.is_thing, box, self._frame_index, velocity
            )
            self._last_id = max(self._last_id, segment.id)
        self._tracks = {
            track_id: track
            for track_id, track in self._tracks.items()
            if not track.is_thing or self._frame_index - track.frame_index <= MAX_MISSED_FRAMES
        }
        self._frame_index += 1

    def update(self, result: Result) -> Result:
        """Match the next frame's segments to the tracks. An id is never reused for another object.

        Args:
            result: The frame's result, which must include the panoptic task.

        Returns:
            A copy of `result` whose segment ids are track ids.

        Raises:
            InputError: If `result` has no segments field.
        """
        if result.segments is None:
            raise InputError("Tracking requires the panoptic task, but result.segments is None.")
        matches = self._match_segments(result.segments)
        new_ids = itertools.count(self._last_id + 1)
        tracked_result = result.remap_segment_ids(
            {segment.id: matches.get(segment.id) or next(new_ids) for segment in result.segments}
        )
        self.record_segments(tracked_result.segments or ())
        return tracked_result
