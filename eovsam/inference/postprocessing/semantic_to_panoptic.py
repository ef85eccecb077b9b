"""Derivation of panoptic segments from a semantic label map, as closed-set banks require."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from eovsam.inference.postprocessing.semantic import CategoryMap
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment

MIN_LABEL_AGREEMENT = 0.5  # the fraction of a predicted thing's pixels that must have its label
# A component that touches a thing of its class is merged into it if their area ratio is lower.
MAX_MERGE_AREA_RATIO = 0.5
# A thing component below both limits is noise, and is merged into an adjacent segment of any class.
MAX_NOISE_AREA_RATIO = 1e-4  # of the image
MAX_NOISE_AREA_PIXELS = 64

type ConfidenceFunction = Callable[[int, Region], float]  # (class index, region) -> score


class _SegmentMapBuilder:
    """Accumulates segments until they cover every labeled pixel."""

    def __init__(self, labels: NDArray[np.int32], categories: CategoryMap) -> None:
        self.labels, self.categories = labels, categories
        self.segment_map = np.zeros(labels.shape, np.int32)
        self.segments: list[Segment] = []
        self.noise_regions: list[Region] = []

    def _fill_region(self, region: Region, segment_id: int) -> None:
        np.copyto(self.segment_map[region.window], segment_id, where=region.crop)

    def _find_neighbors(self, region: Region) -> list[Segment]:
        """Return the segments that touch `region`, by descending border length."""
        left, top, right, bottom = region.box
        window = self.segment_map[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1]
        mask = np.zeros(window.shape, bool)
        mask[min(top, 1) :, min(left, 1) :][: bottom - top, : right - left] = region.crop
        ids, lengths = np.unique(window[ndimage.binary_dilation(mask)], return_counts=True)
        sorted_ids = ids[np.argsort(-lengths)].tolist()
        return [self.segments[segment_id - 1] for segment_id in sorted_ids if segment_id]

    def add_segment(
        self, region: Region, class_index: int, score: float, query: int | None = None
    ) -> None:
        """Add `region` as a new segment."""
        segment_id, name = len(self.segments) + 1, self.categories.names[class_index]
        is_thing = self.categories.class_is_thing[class_index]
        self.segments.append(
            Segment(segment_id, class_index, name, score, region.box, region.area, is_thing, query)
        )
        self._fill_region(region, segment_id)

    def add_components(
        self, region: Region, class_index: int, get_confidence: ConfidenceFunction
    ) -> None:
        """Add or merge each connected component of `region`, a thing class's unassigned pixels."""
        components = ndimage.label(region.crop)[0]
        min_area = min(MAX_NOISE_AREA_RATIO * self.labels.size, MAX_NOISE_AREA_PIXELS)
        for component_id, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
            crop = components[rows, columns] == component_id
            component = Region(region.left + columns.start, region.top + rows.start, crop)
            merge_targets = [
                segment
                for segment in self._find_neighbors(component)
                if segment.class_index == class_index
                and component.area < MAX_MERGE_AREA_RATIO * segment.area
            ]
            if merge_targets:
                self._fill_region(component, merge_targets[0].id)
            elif component.area < min_area:
                self.noise_regions.append(component)
            else:
                self.add_segment(component, class_index, get_confidence(class_index, component))

    def build_result(self) -> Result:
        """Merge the noise regions, and recompute the boxes, areas and labels."""
        for region in self.noise_regions:
            if neighbors := self._find_neighbors(region):
                self._fill_region(region, neighbors[0].id)
        windows = ndimage.find_objects(self.segment_map, len(self.segments))
        segments = []
        for segment, (rows, columns) in zip(self.segments, windows, strict=True):
            area = int(np.count_nonzero(self.segment_map[rows, columns] == segment.id))
            box = columns.start, rows.start, columns.stop, rows.stop
            segments.append(replace(segment, box=box, area=area))
        class_of_id = np.array([-1, *(segment.class_index for segment in segments)], np.int32)
        labels = np.asarray(class_of_id[self.segment_map])
        return Result(self.categories.names, labels, self.segment_map, segments)


def convert_semantic_to_panoptic(
    result: Result, categories: CategoryMap, get_confidence: ConfidenceFunction
) -> Result:
    """Assign every labeled pixel to a segment of its class.

    A predicted thing that agrees with the labels keeps the pixels that agree. Each remaining
    connected component of a thing class becomes a segment. Only noise regions change their label.

    Args:
        result: Semantic labels, and panoptic segments that may disagree with them.
        categories: The network's classes.
        get_confidence: Scores a segment that no query predicted.

    Returns:
        A result whose labels and segments are consistent.
    """
    assert result.labels is not None and result.segments is not None
    labels, builder = result.labels, _SegmentMapBuilder(result.labels, categories)
    for segment in result.segments:
        region = Region(int(segment.box[0]), int(segment.box[1]), result.crop_mask(segment))
        is_consistent = region.crop & (labels[region.window] == segment.class_index)
        if segment.is_thing and is_consistent.sum() >= MIN_LABEL_AGREEMENT * segment.area:
            region = Region.from_mask(is_consistent, region.left, region.top)
            builder.add_segment(region, segment.class_index, segment.score, segment.query)
    for class_index, window in enumerate(ndimage.find_objects(labels + 1)):
        if window is None:
            continue
        is_unassigned = (labels[window] == class_index) & (builder.segment_map[window] == 0)
        region = Region.from_mask(is_unassigned, window[1].start, window[0].start)
        if not categories.class_is_thing[class_index]:
            builder.add_segment(region, class_index, get_confidence(class_index, region))
        elif region.area:
            builder.add_components(region, class_index, get_confidence)
    return builder.build_result()


def compute_region_mean(values: NDArray, region: Region, height: int, width: int) -> float:
    """Estimate the mean of a map inside a region, subsampling large regions.

    Args:
        values: A 2D map of any resolution that spans the image.
        region: A non-empty region of the image.
        height: The image height, in pixels.
        width: The image width, in pixels.

    Returns:
        The mean.
    """
    step = max(max(region.crop.shape) // 64, 1)
    rows, columns = np.nonzero(region.crop[::step, ::step])
    rows, columns = (step * rows, step * columns) if len(rows) else np.nonzero(region.crop)
    rows = (rows + region.top) * values.shape[0] // height
    columns = (columns + region.left) * values.shape[1] // width
    return float(values[rows, columns].mean())
