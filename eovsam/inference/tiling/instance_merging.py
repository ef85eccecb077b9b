"""Merging of the segments of overlapping tiles into one panoptic map.

A fragment is one tile's thing segment. An object is a set of fragments that were matched.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.cluster.hierarchy import DisjointSet

from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.rle import Rle
from eovsam.structures.segments import Segment
from eovsam.utils.tile_grid import TileSpan

# Measured inside the overlap of two tiles. Below 0.5, since a tile may split an object into parts.
SAME_CLASS_IOU_THRESHOLD = 0.25
CROSS_CLASS_IOU_THRESHOLD = 0.6  # higher, since a part also overlaps its parent object
# Lengths along tile borders, in tile sides. Labels always extend slightly beyond an object, so a
# shorter contact does not extend it.
MIN_BORDER_CONTACT_RATIO = 0.01
# An object with a longer truncation is one tile's label for the entire scene, which its neighbors
# do not confirm. It would appear as a rectangular block.
MAX_TRUNCATION_RATIO = 0.75
BAND_HEIGHT = 256  # rows that are relabeled at a time


class TileSegmentMerger:
    """Merges tiles in row-major order. Things come from the tiles, and stuff from blended labels.

    Args:
        height: The image height, in pixels.
        width: The image width, in pixels.
    """

    def __init__(self, height: int, width: int) -> None:
        # Holds fragment ids, until `build_segments` replaces them with segment ids.
        self._id_map = np.zeros((height, width), np.int32)
        self._fragments: dict[int, Segment] = {}
        self._full_regions: dict[int, Region] = {}  # of the fragments that smaller ones occlude
        self._objects = DisjointSet([0])
        self._tile_spans: list[tuple[TileSpan, TileSpan]] = []
        self._best_stuff_segments: dict[int, Segment] = {}  # by class index
        self._truncations: dict[int, float] = defaultdict(float)  # by object, in tile sides

    def _count_intersections(
        self, segment_ids: NDArray, fragment_ids: NDArray
    ) -> Counter[tuple[int, int]]:
        """Count the pixels of each (tile segment id, existing object id) pair; 0 means none."""
        base = len(self._fragments) + 1
        pair_map = segment_ids.astype(np.int64) * base + fragment_ids
        pairs, counts = np.unique(pair_map, return_counts=True)
        intersections: Counter[tuple[int, int]] = Counter()
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            segment_id, fragment_id = divmod(pair, base)
            intersections[segment_id, self._objects[fragment_id]] += count
        return intersections

    def add_tile(self, rows: TileSpan, columns: TileSpan, result: Result) -> None:
        """Match a tile's things to the existing objects by IoU, and add them to the map.

        Args:
            rows: The tile's vertical span.
            columns: The tile's horizontal span.
            result: The tile's panoptic result.
        """
        assert result.segment_map is not None
        tile_map, existing_map = (
            result.segment_map,
            self._id_map[rows.image_slice, columns.image_slice],
        )
        segments = result.segments or []
        self._tile_spans.append((rows, columns))
        top_overlap, left_overlap = np.s_[: rows.overlap], np.s_[rows.overlap :, : columns.overlap]
        intersections = self._count_intersections(tile_map[top_overlap], existing_map[top_overlap])
        intersections += self._count_intersections(
            tile_map[left_overlap], existing_map[left_overlap]
        )
        segment_areas: Counter[int] = Counter()
        object_areas: Counter[int] = Counter()
        for (segment_id, object_id), count in intersections.items():
            segment_areas[segment_id] += count
            object_areas[object_id] += count

        max_segment_id = max((segment.id for segment in segments), default=0)
        fragment_ids = np.zeros(max_segment_id + 1, np.int32)
        # A segment outside the tile's core is skipped: another tile has more context for it.
        core_ids = tile_map[rows.core, columns.core].ravel()
        core_areas = np.bincount(core_ids, minlength=len(fragment_ids))
        for segment in segments:
            if not segment.is_thing:
                best = self._best_stuff_segments.setdefault(segment.class_index, segment)
                if segment.score > best.score:
                    self._best_stuff_segments[segment.class_index] = segment
                continue
            matches = []
            for (segment_id, object_id), count in intersections.items():
                if segment_id == segment.id and object_id:
                    union = segment_areas[segment_id] + object_areas[object_id] - count
                    threshold = CROSS_CLASS_IOU_THRESHOLD
                    if self._fragments[object_id].class_index == segment.class_index:
                        threshold = SAME_CLASS_IOU_THRESHOLD
                    if count > threshold * union:
                        matches.append(object_id)
            occupied_area = segment_areas[segment.id] - intersections[segment.id, 0]
            is_duplicate = not matches and occupied_area > segment.area / 2
            if core_areas[segment.id] and not is_duplicate:
                fragment_ids[segment.id] = fragment_id = len(self._fragments) + 1
                self._fragments[fragment_id] = segment
                self._objects.add(fragment_id)
                if segment.whole_mask:
                    left, top, crop = result.region(segment)
                    region = Region(left + columns.start, top + rows.start, crop)
                    self._full_regions[fragment_id] = region
                for object_id in matches:
                    self._objects.merge(fragment_id, object_id)
        np.copyto(existing_map, fragment_ids[tile_map], where=existing_map == 0)

    def _extend_across_border(self, ids: NDArray[np.int32], labels: NDArray[np.int32]) -> None:
        """Extend fragments that end at a tile border into adjacent pixels that have their label.

        Row 0 of `ids` and `labels` is the tile's last row, and the other rows lie beyond it.
        """
        is_truncated = (ids[0] > 0) & (ids[1] == 0)
        for fragment_id in np.unique(ids[0, is_truncated]).tolist():
            class_index = self._fragments[fragment_id].class_index
            is_contact = is_truncated & (ids[0] == fragment_id) & (labels[1] == class_index)
            if is_contact.sum() > MIN_BORDER_CONTACT_RATIO * len(is_contact):
                components = ndimage.label((ids[1:] == 0) & (labels[1:] == class_index))[0]
                is_connected = np.isin(components, components[0, is_contact], kind="table")
                ids[1:][is_connected & (components > 0)] = fragment_id
            is_unconfirmed = (ids[0] == fragment_id) & (ids[1] == 0) & (labels[0] != class_index)
            self._truncations[self._objects[fragment_id]] += is_unconfirmed.mean()

    def _extend_truncated_fragments(self, labels: NDArray[np.int32]) -> None:
        """Apply `_extend_across_border` to all four borders of every tile."""
        for rows, columns in self._tile_spans:
            for id_view, label_view, span, cross_span in (
                (self._id_map, labels, rows, columns),
                (self._id_map.T, labels.T, columns, rows),
            ):
                side = span.stop - span.start
                forward = slice(span.stop - 1, span.stop + side)
                backward = slice(span.start, span.start - side if span.start >= side else None, -1)
                for outward in (forward, backward):
                    if len(id_view[outward]) > 1:
                        window = outward, cross_span.image_slice
                        self._extend_across_border(id_view[window], label_view[window])

    def _merge_fragments(self, fragment_ids: Sequence[int]) -> Segment:
        """Return a segment of the class with the largest total score x area, and its mean score."""
        fragments_by_class = defaultdict(list)
        for fragment_id in fragment_ids:
            fragment = self._fragments[fragment_id]
            fragments_by_class[fragment.class_index].append(fragment)
        fragments = max(
            fragments_by_class.values(),
            key=lambda group: sum(fragment.score * fragment.area for fragment in group),
        )
        score = np.average(
            [fragment.score for fragment in fragments],
            weights=[fragment.area for fragment in fragments],
        )
        return replace(fragments[0], score=float(score))

    def _build_full_mask(self, visible_region: Region, fragment_ids: Sequence[int]) -> Rle | None:
        """Return an object's mask including its occluded pixels, or None if it has none."""
        regions = [self._full_regions[key] for key in fragment_ids if key in self._full_regions]
        if not regions:
            return None
        labeled_regions = [
            region._replace(crop=region.crop & (self._id_map[region.window] > 0))
            for region in regions
        ]
        full_region = Region.from_union([visible_region, *labeled_regions])
        if full_region.area > visible_region.area:
            return full_region.to_rle(*self._id_map.shape)
        return None

    def build_segments(
        self, labels: NDArray[np.int32], class_count: int
    ) -> tuple[NDArray[np.int32], list[Segment]]:
        """Build the panoptic map. Call it once, after all tiles are added.

        Args:
            labels: [H, W] blended class indices, or -1.
            class_count: The number of classes.

        Returns:
            The [H, W] segment map, and its segments with consecutive ids from 1.
        """
        self._extend_truncated_fragments(labels)
        groups = [sorted(group) for group in self._objects.subsets() if 0 not in group]
        groups = [
            group
            for group in groups
            if self._truncations[self._objects[group[0]]] <= MAX_TRUNCATION_RATIO
        ]
        merged_segments = [self._merge_fragments(group) for group in groups]
        id_of_fragment = np.zeros(len(self._fragments) + 1, np.int32)
        for segment_id, group in enumerate(groups, 1):
            id_of_fragment[group] = segment_id
        id_of_label = np.zeros(class_count + 1, np.int32)  # the last entry is for label -1
        for class_index, segment in sorted(self._best_stuff_segments.items()):
            merged_segments.append(segment)
            id_of_label[class_index] = len(merged_segments)

        id_map, areas = self._id_map, np.zeros(len(merged_segments) + 1, np.int64)
        bands = [np.s_[top : top + BAND_HEIGHT] for top in range(0, len(id_map), BAND_HEIGHT)]
        for band in bands:
            thing_ids = id_of_fragment[id_map[band]]
            id_map[band] = np.where(thing_ids, thing_ids, id_of_label[labels[band]])
            areas += np.bincount(id_map[band].ravel(), minlength=len(areas))
        visible_indices = np.flatnonzero(areas[1:])
        if len(visible_indices) < len(merged_segments):
            consecutive_ids = np.cumsum(np.r_[False, areas[1:] > 0], dtype=np.int32)
            for band in bands:
                id_map[band] = consecutive_ids[id_map[band]]
        windows = ndimage.find_objects(id_map, len(visible_indices))
        segments = []
        for segment_id, (index, window) in enumerate(
            zip(visible_indices, windows, strict=False), 1
        ):
            region = Region(window[1].start, window[0].start, id_map[window] == segment_id)
            full_mask = self._build_full_mask(region, groups[index] if index < len(groups) else [])
            segment = replace(
                merged_segments[index],
                id=segment_id,
                box=region.box,
                area=int(areas[index + 1]),
                query=None,
                whole_mask=full_mask,
            )
            segments.append(segment)
        return id_map, segments
