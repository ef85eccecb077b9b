"""The output of a `Segmenter`: NumPy maps and object lists at the original image size."""

import io
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.errors import InputError
from eovsam.structures import conversions
from eovsam.structures.class_names import build_name_key
from eovsam.structures.regions import Region, find_class_regions, render_id_map
from eovsam.structures.segments import Instance, Segment, build_label_map

MAX_NOTEBOOK_IMAGE_SIZE = 1024  # pixels on the longer side
MIN_DRAWN_CANDIDATE_SCORE = 0.3  # applies to the ranked instances of `exhaustive=True`


def check_filter_limits(score: object, min_area: object, score_name: str = "threshold") -> None:
    """Validate a score threshold and a minimum area.

    Args:
        score: The score threshold.
        min_area: The minimum area in pixels.
        score_name: The caller's parameter name for `score`, for the error message.

    Raises:
        InputError: `score` is not a number in [0, 1], or `min_area` is not a non-negative number.
    """
    if not (isinstance(score, Real) and 0 <= float(score) <= 1):
        raise InputError(f"{score_name} must be a number from 0 to 1, got {score!r}.")
    if not (isinstance(min_area, Real) and float(min_area) >= 0):
        raise InputError(f"min_area must be a non-negative number, got {min_area!r}.")


@dataclass(frozen=True)
class Result:
    """The semantic, panoptic and instance segmentation of one image of H by W pixels.

    The fields of a task that was not requested are None. Without `exhaustive`, all fields describe
    the same objects: a pixel has a class if and only if it lies in a segment of that class.
    Results are immutable; methods return new objects. A notebook displays a result as its overlay.

    Attributes:
        class_names: The name of each class index, in the order of the requested classes.
        labels: Semantic task: [H, W] int32 class indices; -1 is unlabeled.
        segment_map: Panoptic task: [H, W] int32 segment ids; 0 is no segment. Where objects
            overlap, the smaller is on top.
        segments: Panoptic task: one `Segment` per id in `segment_map`.
        instances: Instance task: unoccluded `Instance` masks, by descending score.
        class_is_thing: For each class, True for a thing (countable) and False for stuff.
        image: The input image in RGB, with its EXIF orientation applied.
        instances_are_segments: True if `instances` are the thing segments, and False if they are
            the ranked candidates of `exhaustive=True`.
    """

    class_names: tuple[str, ...]
    labels: NDArray[np.int32] | None = None
    segment_map: NDArray[np.int32] | None = None
    segments: list[Segment] | None = None
    instances: list[Instance] | None = None
    class_is_thing: tuple[bool, ...] = ()
    image: Image.Image | None = field(default=None, repr=False, compare=False)
    instances_are_segments: bool = field(default=False, repr=False)

    @staticmethod
    def from_regions(
        class_names: tuple[str, ...],
        objects: Iterable[tuple[Segment, Region]],
        height: int,
        width: int,
        keep_occluded: bool = False,
    ) -> Result:
        """Build a result from masks that may overlap, with smaller masks on top.

        Args:
            class_names: The name of each class index.
            objects: Each segment with its unoccluded mask. The segment's `box`, `area` and
                `whole_mask` are recomputed.
            height: Image height in pixels.
            width: Image width in pixels.
            keep_occluded: Keep a fully occluded object as a segment with `area` 0, so that the
                formats that store full masks export it. By default it is dropped.

        Returns:
            A result with `labels`, `segment_map` and `segments`.
        """
        objects = list(objects)
        regions = {segment.id: region for segment, region in objects}
        segment_map = render_id_map(regions, height, width)
        segments = []
        for segment, region in objects:
            is_visible = segment_map[region.window] == segment.id
            visible = Region.from_mask(is_visible, region.left, region.top)
            area = visible.area
            if area or (keep_occluded and region.area):
                full_rle = region.to_rle(height, width) if area < region.area else None
                segments.append(replace(segment, box=visible.box, area=area, whole_mask=full_rle))
        return Result(class_names, build_label_map(segment_map, segments), segment_map, segments)

    def crop_mask(self, segment: Segment) -> NDArray[np.bool_]:
        """Crop the visible mask of a segment from `segment_map`.

        Args:
            segment: An element of `segments`.

        Returns:
            A bool array of the height and width of `segment.box`.
        """
        assert self.segment_map is not None
        left, top, right, bottom = map(int, segment.box)
        return self.segment_map[top:bottom, left:right] == segment.id

    def region(self, segment: Segment) -> Region:
        """Get the full mask of a segment, including the pixels that smaller segments occlude.

        Args:
            segment: An element of `segments`.

        Returns:
            A region whose bool array `crop` starts at pixel (`left`, `top`) of the image.
        """
        if segment.whole_mask:
            return Region.from_rle(segment.whole_mask)
        return Region(int(segment.box[0]), int(segment.box[1]), self.crop_mask(segment))

    def to_instance(self, segment: Segment) -> Instance:
        """Convert a segment to an instance.

        Args:
            segment: An element of `segments`.

        Returns:
            An instance with the unoccluded mask, box and area, whose `query` is `segment.id`.
        """
        assert self.segment_map is not None
        region = self.region(segment)
        rle = segment.whole_mask or region.to_rle(*self.segment_map.shape)
        box, area = region.box, region.area
        return Instance(
            segment.class_index, segment.name, segment.score, box, area, rle, segment.id
        )

    def select_tasks(self, tasks: Collection[str]) -> Result:
        """Keep only the fields of the given tasks.

        Args:
            tasks: Any of "semantic", "panoptic" and "instance". If "instance" is included and
                `instances` is None, the thing segments are converted to instances.

        Returns:
            A new result in which the fields of the other tasks are None.
        """
        instances = self.instances if "instance" in tasks else None
        converts_segments = "instance" in tasks and instances is None
        if converts_segments:
            things = [segment for segment in self.segments or () if segment.is_thing]
            things.sort(key=lambda segment: -segment.score)
            instances = [self.to_instance(segment) for segment in things]
        return replace(
            self,
            labels=self.labels if "semantic" in tasks else None,
            segment_map=self.segment_map if "panoptic" in tasks else None,
            segments=self.segments if "panoptic" in tasks else None,
            instances=instances,
            instances_are_segments=converts_segments or self.instances_are_segments,
        )

    def _find_class_indices(self, names: str | Iterable[str]) -> set[int]:
        class_keys, indices = [build_name_key(name) for name in self.class_names], set()
        for name in [names] if isinstance(names, str) else names:
            name_key = build_name_key(name)
            if name_key not in class_keys:
                raise InputError(
                    f"This result has no class {name!r}. names must be among "
                    f"{reprlib.repr(list(self.class_names))}."
                )
            indices |= {index for index, key in enumerate(class_keys) if key == name_key}
        return indices

    def _replace_segments(self, objects: Iterable[tuple[Segment, Region]]) -> Result:
        """Render `objects` as the new segments, and update `labels` where the ids change."""
        assert self.segment_map is not None
        new, labels = Result.from_regions(self.class_names, objects, *self.segment_map.shape), None
        if self.labels is not None and new.labels is not None:
            labels = np.where(new.segment_map == self.segment_map, self.labels, new.labels)
        return replace(self, labels=labels, segment_map=new.segment_map, segments=new.segments)

    def remove_pixels(self, is_removed: NDArray[np.bool_]) -> Result:
        """Make pixels unlabeled and subtract them from every object.

        Args:
            is_removed: [H, W] bool, the pixels to remove.

        Returns:
            A new result, without the objects that became empty.
        """

        def subtract_pixels(region: Region) -> Region:
            mask = region.crop & ~is_removed[region.window]
            return Region.from_mask(mask, region.left, region.top)

        result = self
        if self.segments is not None:
            result = self._replace_segments(
                (segment, subtract_pixels(self.region(segment))) for segment in self.segments
            )
        if self.instances is not None:
            instances = []
            for instance in self.instances:
                region = subtract_pixels(Region.from_rle(instance.rle))
                if region.area:
                    rle = region.to_rle(*is_removed.shape)
                    instances.append(replace(instance, box=region.box, area=region.area, rle=rle))
            result = replace(result, instances=instances)
        if result.labels is not None:
            result = replace(result, labels=np.where(is_removed, np.int32(-1), result.labels))
        return result

    def filter(
        self, names: str | Iterable[str] | None = None, min_score: float = 0.0, min_area: int = 0
    ) -> Result:
        """Keep the objects that satisfy all the given conditions.

        Args:
            names: One or more of `class_names`, compared without case, spaces or hyphens. None
                keeps all classes.
            min_score: Minimum score, from 0 to 1.
            min_area: Minimum area in pixels, including occluded pixels.

        Returns:
            A new result whose maps, overlays and exports contain only those objects. Class indices
            and segment ids are unchanged, so the ids may have gaps.

        Raises:
            InputError: A name is not a class of this result, a limit is out of range, or
                `min_score` or `min_area` is set and only the semantic task was run.
        """
        check_filter_limits(min_score, min_area, "min_score")
        all_classes = set(range(len(self.class_names)))
        classes = all_classes if names is None else self._find_class_indices(names)
        if (min_score or min_area) and self.segments is None and self.instances is None:
            raise InputError(
                f"Filtering with min_score={min_score} and min_area={min_area} requires the "
                "panoptic or the instance task."
            )

        def is_selected(item: Segment | Instance, area: int) -> bool:
            return item.class_index in classes and item.score >= min_score and area >= min_area

        result = self
        if self.segments is not None:
            segments = [item for item in self.segments if is_selected(item, item.whole_area)]
            if len(segments) < len(self.segments):
                result = self._replace_segments((item, self.region(item)) for item in segments)
        if self.instances is not None:
            instances = [item for item in self.instances if is_selected(item, item.area)]
            result = replace(result, instances=instances)
        if result.labels is not None and classes != all_classes:
            keep_mask = np.isin(result.labels, np.fromiter(classes, np.int32), kind="table")
            result = replace(result, labels=np.where(keep_mask, result.labels, np.int32(-1)))
        return result

    def remap_segment_ids(self, new_ids: Mapping[int, int]) -> Result:
        """Assign new ids to the segments. Requires the panoptic task.

        Args:
            new_ids: The new id for each current segment id.

        Returns:
            A new result with updated `segment_map`, `segments` and `Instance.query` values.
        """
        assert self.segment_map is not None and self.segments is not None
        lookup_table = np.zeros(max(new_ids, default=0) + 1, np.int32)
        lookup_table[list(new_ids)] = list(new_ids.values())
        segments = [replace(segment, id=new_ids[segment.id]) for segment in self.segments]
        instances = self.instances
        if instances and self.instances_are_segments:
            instances = [replace(instance, query=new_ids[instance.query]) for instance in instances]
        segment_map = lookup_table[self.segment_map]
        return replace(self, segment_map=segment_map, segments=segments, instances=instances)

    def _get_image(self) -> Image.Image:
        if self.image is None:
            raise InputError("This operation requires the input image, but Result.image is None.")
        return self.image

    def _get_instances(self) -> list[Instance]:
        """Return `instances` if the instance task was run, else all segments as instances."""
        if self.instances is not None:
            return self.instances
        if self.segments is None:
            raise InputError(
                "Conversion requires the panoptic or the instance task, but Result.segments and "
                "Result.instances are None. Add either one to `tasks`."
            )
        return list(map(self.to_instance, self.segments))

    def to_detectron2(self) -> Any:
        """Convert `instances`, or `segments` if the instance task was not run, for detectron2.

        Returns:
            A `detectron2.structures.Instances` with `pred_boxes`, `pred_masks`, `scores` and
            `pred_classes`. Masks include occluded pixels.

        Raises:
            InputError: Only the semantic task was run, or `image` is None.
        """
        return conversions.to_detectron2(self._get_instances(), self._get_image().size)

    def to_supervision(self) -> Any:
        """Convert `instances`, or `segments` if the instance task was not run, for supervision.

        Returns:
            A `supervision.Detections` with `xyxy`, `mask`, `confidence`, `class_id` and
            `data["class_name"]`. Masks include occluded pixels.

        Raises:
            InputError: Only the semantic task was run, or `image` is None.
        """
        size = self._get_image().size
        return conversions.to_supervision(self._get_instances(), size, self.class_names)

    def _fill_missing_maps(self) -> Result:
        """Return a result with `labels`, `segment_map` and `segments`, whichever tasks were run."""
        result = self
        if self.segment_map is None:
            best_by_query: dict[int, Instance] = {}  # the candidates of a query have the same mask
            for instance in self.instances or ():
                if self.instances_are_segments or instance.score >= MIN_DRAWN_CANDIDATE_SCORE:
                    best_by_query.setdefault(instance.query, instance)
            objects = (
                (instance.to_segment(segment_id), Region.from_rle(instance.rle))
                for segment_id, instance in enumerate(best_by_query.values(), 1)
            )
            result = Result.from_regions(self.class_names, objects, *self._get_image().size[::-1])
        assert result.segment_map is not None
        labels = self.labels
        if labels is None:
            labels = build_label_map(result.segment_map, result.segments or ())
        return replace(result, labels=labels)

    def draw(
        self, boxes: bool = False, scores: bool = False, legend: bool = True, ids: bool = False
    ) -> Image.Image:
        """Draw each object's color, outline and class name over the image.

        Things are colored by segment id, and stuff by class.

        Args:
            boxes: Draw the bounding box of each thing.
            scores: Append the score to each name.
            legend: List the classes with their thing counts. Omitted if the image is too small.
            ids: Append the segment id to the name of each thing.

        Returns:
            An RGB image of the input's size.

        Raises:
            InputError: `image` is None.
        """
        from eovsam.visualization.overlay import build_entry_map, draw_overlay

        result = self._fill_missing_maps()
        assert result.labels is not None and result.segment_map is not None
        entry_map, entries = build_entry_map(
            self.class_names, result.labels, result.segment_map, result.segments or ()
        )
        return draw_overlay(self._get_image(), entry_map, entries, boxes, scores, legend, ids)

    def get_regions(self) -> list[Region]:
        """Get masks that together cover every labeled pixel.

        Returns:
            The unoccluded mask of each object, then each class's pixels outside all objects.
        """
        result = self._fill_missing_maps()
        assert result.labels is not None
        remaining_labels = np.where(result.segment_map == 0, result.labels, np.int32(-1))
        return [*map(result.region, result.segments or ()), *find_class_regions(remaining_labels)]

    def cutout(self, segment: Segment | None = None) -> Image.Image:
        """Extract objects from the image onto a transparent background.

        Args:
            segment: An element of `segments` to extract alone. None extracts all objects.

        Returns:
            An RGBA image, cropped to `segment.whole_box`, or of the input's size if `segment` is
            None. Transparent pixels are black.

        Raises:
            InputError: `image` is None.
        """
        from eovsam.visualization.effects import cut_out_region

        image = self._get_image()
        if segment is not None:
            return cut_out_region(image, self.region(segment))
        mask = np.zeros((image.height, image.width), bool)
        for region in self.get_regions():
            mask[region.window] |= region.crop
        return cut_out_region(image, Region(0, 0, mask))

    def blur(self) -> Image.Image:
        """Blur every object, reducing it to the mean colors of a grid of at most 4 by 4 cells.

        The blur extends slightly past each mask, and covers small holes in it.

        Returns:
            An RGB image of the input's size.

        Raises:
            InputError: `image` is None.
        """
        from eovsam.visualization.effects import blur_regions

        return blur_regions(self._get_image(), self.get_regions())

    def _repr_png_(self) -> bytes:
        overlay, buffer = self.draw(), io.BytesIO()
        overlay.thumbnail((MAX_NOTEBOOK_IMAGE_SIZE, MAX_NOTEBOOK_IMAGE_SIZE))
        overlay.save(buffer, "PNG", compress_level=3)
        return buffer.getvalue()
