"""A three-way merge of the user's edits to a result's segment map, label map and segment list.

Each edited file is compared with the original result, so edits to several of them combine.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from eovsam.errors import InputError
from eovsam.structures.regions import Region, find_class_regions, render_id_map
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment

IndexMap = NDArray[np.int32]
PAINTED_OBJECT_SCORE = 1.0
EIGHT_CONNECTIVITY = np.ones((3, 3), bool)


def _merge_maps(original: IndexMap, edited_maps: Iterable[IndexMap]) -> IndexMap:
    merged = original.copy()
    for edited in edited_maps:
        np.copyto(merged, edited, where=edited != original)
    return merged


def _find_most_frequent(values: NDArray[np.int32]) -> int:
    return int(np.bincount(values).argmax())


def _find_segment_regions(segment_map: IndexMap) -> dict[int, Region]:
    return {
        segment_id: Region(window[1].start, window[0].start, segment_map[window] == segment_id)
        for segment_id, window in enumerate(ndimage.find_objects(segment_map), 1)
        if window is not None
    }


class _SegmentEditor:
    """A mutable segment map and segment list, to which edits are applied in turn."""

    def __init__(self, result: Result, segment_map: IndexMap) -> None:
        self.class_names, self.class_is_thing = result.class_names, result.class_is_thing
        self.segments = {segment.id: segment for segment in result.segments or ()}
        self.segment_map = segment_map

    def set_class(self, segment_id: int, class_index: int) -> None:
        """Change a segment's class, or create the segment. `build_segments` sets its geometry."""
        name, is_thing = self.class_names[class_index], self.class_is_thing[class_index]
        new = Segment(
            segment_id, class_index, name, PAINTED_OBJECT_SCORE, (0, 0, 0, 0), 0, is_thing
        )
        segment = self.segments.get(segment_id, new)
        self.segments[segment_id] = replace(
            segment, class_index=class_index, name=name, is_thing=is_thing
        )

    def build_label_map(self) -> IndexMap:
        """Return the class of each pixel's segment, or -1."""
        classes = np.full(self.segment_map.max() + 1, -1, np.int32)
        for segment in self.segments.values():
            if 0 < segment.id < len(classes):
                classes[segment.id] = segment.class_index
        return classes[self.segment_map]

    def apply_list_edits(self, original_classes: Mapping[int, int]) -> None:
        """Apply a changed `class_index` or `name`, and remove the pixels of deleted entries."""
        for segment in list(self.segments.values()):
            if segment.class_index != original_classes.get(segment.id):
                self.set_class(segment.id, segment.class_index)
            elif segment.name != self.class_names[segment.class_index]:
                if segment.name not in self.class_names:
                    raise InputError(f"the name {segment.name!r} is not one of the classes.")
                self.set_class(segment.id, self.class_names.index(segment.name))
        if deleted_ids := original_classes.keys() - self.segments.keys():
            full_masks = {
                segment.id: Region.from_rle(segment.whole_mask)
                for segment in self.segments.values()
                if segment.whole_mask
            }
            uncovered_ids = render_id_map(full_masks, *self.segment_map.shape)
            is_deleted = np.isin(self.segment_map, list(deleted_ids))
            np.copyto(self.segment_map, uncovered_ids, where=is_deleted)

    def add_unlisted_segments(self, labels: IndexMap, is_label_painted: NDArray[np.bool_]) -> None:
        """Create a segment for each new id, with the class painted under it or else found there."""
        for segment_id, region in _find_segment_regions(self.segment_map).items():
            if segment_id in self.segments:
                continue
            is_labeled = region.crop & (labels[region.window] >= 0)
            is_painted = is_labeled & is_label_painted[region.window]
            if not is_labeled.any():
                raise InputError(
                    f"the segment id {segment_id} has no class. Paint its class in the label map, "
                    "or add it to `segments` in the JSON file."
                )
            classes = labels[region.window][is_painted if is_painted.any() else is_labeled]
            self.set_class(segment_id, _find_most_frequent(classes))

    def _add_segment(self, class_index: int) -> int:
        segment_id = max(self.segments, default=0) + 1
        self.set_class(segment_id, class_index)
        return segment_id

    def _paint_things(self, class_index: int, mask: NDArray[np.bool_], ids: list[int]) -> None:
        """Add each component of `mask` to the one of `ids` that it touches most, or to a new id."""
        components = ndimage.label(mask, EIGHT_CONNECTIVITY)[0]
        for component_id, (rows, columns) in enumerate(ndimage.find_objects(components), 1):
            window = np.s_[
                max(rows.start - 1, 0) : rows.stop + 1, max(columns.start - 1, 0) : columns.stop + 1
            ]
            component = components[window] == component_id
            nearby = self.segment_map[window][
                ndimage.binary_dilation(component, EIGHT_CONNECTIVITY)
            ]
            neighbors = nearby[np.isin(nearby, ids)]
            self.segment_map[window][component] = (
                _find_most_frequent(neighbors) if len(neighbors) else self._add_segment(class_index)
            )

    def apply_painted_labels(self, labels: IndexMap, is_painted: NDArray[np.bool_]) -> None:
        """Move each painted pixel into a segment of its class. A repainted segment keeps its id."""
        for segment_id, region in _find_segment_regions(self.segment_map).items():
            if is_painted[region.window][region.crop].all():
                classes = np.unique(labels[region.window][region.crop])
                if len(classes) == 1 and classes[0] >= 0:
                    self.set_class(segment_id, int(classes[0]))
        is_moved = is_painted & (labels != self.build_label_map())
        self.segment_map[is_moved] = 0
        for region in find_class_regions(np.where(is_moved, labels, np.int32(-1))):
            class_index = int(labels[region.window][region.crop][0])
            mask = is_moved & (labels == class_index)
            ids = [item.id for item in self.segments.values() if item.class_index == class_index]
            if self.class_is_thing[class_index]:
                self._paint_things(class_index, mask, ids)
            else:
                self.segment_map[mask] = ids[0] if ids else self._add_segment(class_index)

    def build_segments(self, is_painted: NDArray[np.bool_]) -> list[Segment]:
        """Measure the visible segments. A painted pixel leaves every other full mask."""
        visible_regions, segments = _find_segment_regions(self.segment_map), []
        for segment in self.segments.values():
            if (visible := visible_regions.get(segment.id)) is None:
                continue
            full_rle = None
            if segment.whole_mask:
                original = Region.from_rle(segment.whole_mask)
                retained = original._replace(crop=original.crop & ~is_painted[original.window])
                full = Region.from_union([retained, visible])
                full_rle = full.to_rle(*is_painted.shape) if full.area > visible.area else None
            segments.append(
                replace(segment, box=visible.box, area=visible.area, whole_mask=full_rle)
            )
        return segments


def apply_corrections(
    result: Result,
    original_classes: Mapping[int, int],
    segment_maps: Sequence[IndexMap],
    label_maps: Sequence[IndexMap],
) -> Result:
    """Combine the user's edits into one consistent result.

    Where a pixel was given both a segment and a different class, the segment takes precedence.

    Args:
        result: The original `labels` and `segment_map`, with the possibly edited `segments`.
        original_classes: The original class index of each segment id.
        segment_maps: The [H, W] segment maps that were edited.
        label_maps: The [H, W] label maps that were edited.

    Returns:
        A result whose maps, boxes, areas and full masks include the edits.

    Raises:
        InputError: A new segment id has no class, or an edited name is not a class.
    """
    original_ids, original_labels = result.segment_map, result.labels
    assert original_ids is not None and original_labels is not None
    editor = _SegmentEditor(result, _merge_maps(original_ids, segment_maps))
    labels = _merge_maps(original_labels, label_maps)
    is_id_painted, is_label_painted = editor.segment_map != original_ids, labels != original_labels
    editor.apply_list_edits(original_classes)
    ids_before_labels = editor.segment_map.copy()
    editor.add_unlisted_segments(labels, is_label_painted)
    editor.apply_painted_labels(
        labels, is_label_painted & ~(is_id_painted & (ids_before_labels > 0))
    )
    segments = editor.build_segments(is_id_painted | (editor.segment_map != ids_before_labels))
    # With `exhaustive`, the label map differs from the segments, so only edited pixels follow them.
    reclassified_ids = [s.id for s in segments if s.class_index != original_classes.get(s.id)]
    is_changed = (editor.segment_map != original_ids) | np.isin(original_ids, reclassified_ids)
    np.copyto(labels, editor.build_label_map(), where=is_changed)
    return replace(result, labels=labels, segment_map=editor.segment_map, segments=segments)
