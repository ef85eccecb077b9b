"""Mask average precision by COCO's rules. Masks are matched per image, and are not stored."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from eovsam.data.dataset import Annotation
from eovsam.evaluation.statistics import Metrics, compute_mean
from eovsam.structures.segments import Instance

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_THRESHOLDS = np.linspace(0, 1, 101)
FALSE_POSITIVE, TRUE_POSITIVE, IGNORED = 0, 1, 2  # a detection's outcome at one IoU threshold
DETECTION_DTYPE = np.dtype(
    [
        ("image", "i4"),
        ("class", "i2"),
        ("score", "f4"),
        ("outcome", "i1", len(IOU_THRESHOLDS)),
        # Indices of ground-truth segments at the lowest IoU threshold, or -1 for none.
        ("matched_segment", "i4"),  # the segment that makes it a true positive
        ("overlapped_segment", "i4"),  # the non-crowd segment of any class with the highest IoU
    ]
)


def count_objects(ground_truth: Annotation, is_thing: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Count the ground-truth instances of each class in one image, excluding crowds.

    Args:
        ground_truth: The image's labels.
        is_thing: [classes]. Stuff classes get a count of 0.

    Returns:
        [classes] counts, which can be summed over images.
    """
    classes = ground_truth.classes[(ground_truth.classes >= 0) & ~ground_truth.is_crowd]
    return np.bincount(classes, minlength=len(is_thing)) * is_thing


def match_instances(
    image_index: int, ground_truth: Annotation, instances: Sequence[Instance]
) -> NDArray:
    """Greedily match the predicted instances of one image to its ground truth.

    Args:
        image_index: The image's index in the dataset.
        ground_truth: The image's labels.
        instances: The predictions, in order of descending score.

    Returns:
        [instances] of `DETECTION_DTYPE`. An unmatched prediction on a crowd is `IGNORED`.
    """
    detections = np.zeros(len(instances), DETECTION_DTYPE)
    detections["image"] = image_index
    detections["score"] = [instance.score for instance in instances]
    detections["class"] = [instance.class_index for instance in instances]
    detections["matched_segment"] = detections["overlapped_segment"] = -1
    # Reversed, so that `argmax` breaks IoU ties in favor of the last object, as pycocotools does.
    object_indices = np.flatnonzero(ground_truth.classes >= 0)[::-1]
    if len(object_indices) == 0 or not instances:
        return detections
    if ground_truth.full_masks is None:
        segment_map = np.asfortranarray(ground_truth.segment_map)
        true_rles = [
            coco_mask.encode((segment_map == index + 1).view(np.uint8))
            for index in object_indices.tolist()
        ]
    else:
        true_rles = [ground_truth.full_masks[index] for index in object_indices.tolist()]
    is_crowd = ground_truth.is_crowd[object_indices]
    predicted_rles = [instance.rle for instance in instances]
    ious = coco_mask.iou(predicted_rles, true_rles, is_crowd.astype(np.uint8))
    object_ious = ious * ~is_crowd
    has_overlap = object_ious.max(1) >= IOU_THRESHOLDS[0]
    detections["overlapped_segment"][has_overlap] = object_indices[object_ious.argmax(1)][
        has_overlap
    ]
    ious *= detections["class"][:, None] == ground_truth.classes[object_indices]
    is_unmatched = np.tile(~is_crowd, (len(IOU_THRESHOLDS), 1))  # [thresholds, objects]
    for index in np.flatnonzero(ious.max(1) >= IOU_THRESHOLDS[0]):
        meets_threshold = ious[index] >= IOU_THRESHOLDS[:, None]  # [thresholds, objects]
        candidate_ious = ious[index] * (meets_threshold & is_unmatched)
        has_match = candidate_ious.any(1)
        is_unmatched[has_match, candidate_ious.argmax(1)[has_match]] = False
        if has_match[0]:
            detections["matched_segment"][index] = object_indices[candidate_ious[0].argmax()]
        is_on_crowd = (meets_threshold & is_crowd).any(1)
        detections["outcome"][index] = np.where(has_match, TRUE_POSITIVE, IGNORED * is_on_crowd)
    return detections


def _compute_average_precision(outcomes: NDArray, object_count: int) -> float:
    """Compute 101-point interpolated AP in percent, from outcomes in order of descending score."""
    true_positives = (outcomes[outcomes != IGNORED] == TRUE_POSITIVE).cumsum()
    precision = np.append(true_positives / np.arange(1, len(true_positives) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return 100 * envelope[np.searchsorted(true_positives / object_count, RECALL_THRESHOLDS)].mean()


def compute_instance_metrics(detections: NDArray, object_counts: NDArray) -> Metrics:
    """Compute mask AP.

    Args:
        detections: The results of `match_instances`, concatenated over a dataset in any order.
        object_counts: [classes], the sum of `count_objects` over the dataset.

    Returns:
        The overall "AP", "AP50" and "AP75", over the classes that have objects, and the per-class
        "AP".
    """
    order = np.lexsort((detections["image"], -detections["score"], detections["class"]))
    detections = detections[order]
    class_starts = np.searchsorted(detections["class"], np.arange(len(object_counts) + 1))
    ap = np.full((len(object_counts), len(IOU_THRESHOLDS)), np.nan)
    for index in np.flatnonzero(object_counts):
        outcomes = detections["outcome"][class_starts[index] : class_starts[index + 1]]
        ap[index] = [_compute_average_precision(row, object_counts[index]) for row in outcomes.T]
    per_class = {"AP": ap.mean(1), "AP50": ap[:, 0], "AP75": ap[:, 5]}
    overall = {name: compute_mean(values[object_counts > 0]) for name, values in per_class.items()}
    return overall, {"AP": per_class["AP"]}
