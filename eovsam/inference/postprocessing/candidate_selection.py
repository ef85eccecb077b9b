"""Selection of the objects of an open-set result from scored, overlapping candidate masks."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from eovsam.inference.postprocessing.semantic import CategoryMap, ClassMaps
from eovsam.inference.resizing import ImageGeometry, resize_masks, resize_region
from eovsam.runtime.experimental import is_experimental_cuda_enabled
from eovsam.runtime.host_transfer import AsyncHostTransfer
from eovsam.structures.candidates import Candidates
from eovsam.structures.mask_ops import compute_mask_intersections
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment

# Tuned with lite on COCO val.
DUPLICATE_IOU_THRESHOLD = 0.6  # regardless of class
MIN_MERGE_COVERAGE = 0.6  # the fraction of a mask that objects of its class must cover to absorb it
MIN_CONTAINMENT_RATIO = 0.8  # the fraction of a mask that another must cover to contain it
MIN_RETAINED_AREA_RATIO = 0.4  # of a mask, after overlaps are resolved
SMALL_COMPONENT_AREA_RATIO = 0.1  # of the object's area
MAX_COMPONENT_GAP_RATIO = 0.1  # of the object's longer side
# Up to this many pixels in all masks together, a GPU resizes whole masks.
# Otherwise the host resizes each mask within its box.
MAX_WHOLE_MASK_PIXEL_COUNT = 2**26


def _compute_intersections(mask_logits: Tensor) -> NDArray[np.float32]:
    """Return the [N, N] intersection areas, whose diagonal holds the mask areas."""
    return compute_mask_intersections(mask_logits > 0).cpu().numpy()


def _merge_duplicates(candidates: Candidates, is_thing: NDArray) -> list[int]:
    """Return the indices of the distinct objects among `candidates`, which are sorted by score.

    A duplicate of an object, a fragment of one, or a union of several is dropped. Its remaining
    pixels are merged, in place, into the object of its class that it overlaps most.
    """
    logits, classes = candidates.mask_logits, candidates.classes.cpu().numpy()
    intersections = _compute_intersections(logits)
    areas, selected = intersections.diagonal(), list[int]()
    for i in np.flatnonzero(areas).tolist():
        unions = areas[i] + areas[selected] - intersections[i, selected]
        is_duplicate = (intersections[i, selected] > DUPLICATE_IOU_THRESHOLD * unions).any()
        overlapping = [j for j in selected if classes[j] == classes[i] and intersections[i, j]]
        if overlapping and (
            not is_thing[i] or intersections[i, overlapping].sum() > MIN_MERGE_COVERAGE * areas[i]
        ):
            target = overlapping[intersections[i, overlapping].argmax()]
            others = [j for j in overlapping if j != target]
            remainder = torch.minimum(logits[i], -logits[others].amax(0)) if others else logits[i]
            logits[target] = torch.maximum(logits[target], remainder)
        elif not is_duplicate:
            selected.append(i)
    return selected


def _resolve_overlaps(candidates: Candidates, intersections: NDArray, is_thing: NDArray) -> Tensor:
    """Return mask logits that assign each contested pixel by the highest score x mask probability.

    A part does not compete with the object that contains it, so both keep those pixels.
    """
    classes = candidates.classes.cpu().numpy()
    is_same_class = classes[:, None] == classes
    is_contained = intersections > MIN_CONTAINMENT_RATIO * intersections.diagonal()[:, None]
    is_nested = (is_contained | is_contained.T) & ~is_same_class
    is_competitor = (intersections > 0) & ~is_nested & ~(is_same_class & ~is_thing)
    np.fill_diagonal(is_competitor, False)

    logits = candidates.mask_logits.float()
    log_scores = F.logsigmoid(logits) + candidates.scores.log()[:, None, None]
    resolved_logits = logits.clone()
    for i in np.flatnonzero(is_competitor.any(1)).tolist():
        others = np.flatnonzero(is_competitor[i]).tolist()
        # A competitor has no effect outside its mask.
        margins = torch.maximum(log_scores[i] - log_scores[others], -logits[others]).amin(0)
        torch.minimum(logits[i], margins, out=resolved_logits[i])
    return resolved_logits


def remove_small_components(logits: Tensor) -> Tensor:
    """Remove the connected components of a mask that are both small and far from the large ones.

    Args:
        logits: [h, w] of one object, on the CPU.

    Returns:
        [h, w] logits, negated in the removed components.
    """
    components, component_count = ndimage.label(logits.numpy() > 0, np.ones((3, 3)))
    if component_count < 2:
        return logits
    areas = np.bincount(components.ravel())[1:]
    is_large = (areas >= SMALL_COMPONENT_AREA_RATIO * areas.sum()) | (areas == areas.max())
    boxes = np.array(
        [(y.start, x.start, y.stop, x.stop) for y, x in ndimage.find_objects(components)]
    )
    start, stop = boxes[is_large, :2].min(0), boxes[is_large, 2:].max(0)
    gaps = np.maximum(start - boxes[:, 2:], boxes[:, :2] - stop).max(1)
    is_outlier = np.r_[False, gaps > MAX_COMPONENT_GAP_RATIO * (stop - start).max()]
    return logits.where(torch.from_numpy(~is_outlier[components]), -logits)


def select_objects(candidates: Candidates, categories: CategoryMap, threshold: float) -> Candidates:
    """Merge duplicate candidates, resolve their overlaps, and drop the background.

    Args:
        candidates: The scored masks, on any device.
        categories: The network's classes.
        threshold: The minimum score.

    Returns:
        One mask per thing and one per stuff class, by descending score, on the CPU.
    """
    candidates = candidates.select_top_scoring(threshold)
    candidates = candidates._replace(mask_logits=candidates.mask_logits.float())
    is_thing = np.array(categories.is_thing)[candidates.classes.cpu().numpy()]
    distinct_indices = _merge_duplicates(candidates, is_thing)
    candidates, is_thing = candidates.select_rows(distinct_indices), is_thing[distinct_indices]
    intersections = _compute_intersections(candidates.mask_logits)
    resolved_logits = _resolve_overlaps(candidates, intersections, is_thing)
    candidates = candidates._replace(mask_logits=resolved_logits).to_cpu()

    logits, first_stuff_indices, object_indices = candidates.mask_logits, dict[int, int](), []
    for i, network_class in enumerate(candidates.classes.tolist()):
        is_background = categories.class_indices[network_class] < 0
        if is_background or (logits[i] > 0).sum() < MIN_RETAINED_AREA_RATIO * intersections[i, i]:
            continue
        if is_thing[i]:
            logits[i] = remove_small_components(logits[i])
        elif (first_index := first_stuff_indices.setdefault(network_class, i)) != i:
            logits[first_index] = torch.maximum(logits[first_index], logits[i])
            continue
        object_indices.append(i)
    return candidates.select_rows(object_indices)


def _build_result(
    regions: Iterable[Region],
    columns: Iterable[Tensor | NDArray],
    categories: CategoryMap,
    geometry: ImageGeometry,
) -> Result:
    """Build a result from each object's region, and `columns`: the classes, scores and queries."""
    objects: list[tuple[Segment, Region]] = []
    for region, network_class, score, query_index in zip(
        regions, *(column.tolist() for column in columns), strict=True
    ):
        class_index = categories.class_indices[network_class]
        segment = Segment(
            id=len(objects) + 1,
            class_index=class_index,
            name=categories.names[class_index],
            score=score,
            box=region.box,
            area=region.area,
            is_thing=categories.is_thing[network_class],
            query=query_index if query_index >= 0 else None,
        )
        if segment.area:
            objects.append((segment, region))
    return Result.from_regions(categories.names, objects, geometry.height, geometry.width)


def convert_objects_to_result(
    objects: Candidates, categories: CategoryMap, geometry: ImageGeometry
) -> Result:
    """Resize objects to the original image, and build the label and segment maps from them.

    Args:
        objects: The output of `select_objects`.
        categories: The network's classes.
        geometry: The image's size and extent within the masks.

    Returns:
        A result with `labels`, `segment_map` and `segments`.
    """
    regions = (resize_region(logits, geometry) for logits in objects.mask_logits)
    return _build_result(regions, objects[1:], categories, geometry)


def start_result_conversion(
    objects: Candidates, categories: CategoryMap, geometry: ImageGeometry
) -> Callable[[], Result]:
    """Enqueue the device work of `convert_objects_to_result`, which on a GPU includes resizing.

    Args:
        objects: The output of `select_objects`, on any device and without unused slots.
        categories: The network's classes.
        geometry: The image's size and extent within the masks.

    Returns:
        A function that waits for the device and builds the result. Any thread may call it.
    """
    pixel_count = len(objects.scores) * geometry.height * geometry.width
    if (
        not is_experimental_cuda_enabled(objects.scores.device)
        or pixel_count > MAX_WHOLE_MASK_PIXEL_COUNT
    ):
        return partial(convert_objects_to_result, objects.to_cpu(), categories, geometry)
    masks = resize_masks(objects.mask_logits, geometry)
    transfer = AsyncHostTransfer(objects._replace(mask_logits=masks)._asdict())

    def wait_for_result() -> Result:
        host_masks, *columns = transfer.wait().values()
        return _build_result(map(Region.from_mask, host_masks), columns, categories, geometry)

    return wait_for_result


def convert_objects_to_class_maps(
    objects: Candidates, categories: CategoryMap, geometry: ImageGeometry
) -> ClassMaps:
    """Convert one tile's objects to score maps, for blending with other tiles.

    Args:
        objects: The output of `select_objects`.
        categories: The network's classes.
        geometry: The tile's size and extent within the masks.

    Returns:
        One map per object, then a constant 0.5 map for class -1, which wins outside all masks.
    """
    masks = objects.mask_logits.sigmoid()
    classes = torch.tensor(categories.class_indices)[objects.classes]
    background = masks.new_full((1, *masks.shape[1:]), 0.5)
    return ClassMaps(F.pad(classes, (0, 1), value=-1), torch.cat((masks, background)), geometry)
