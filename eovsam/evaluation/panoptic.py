"""Panoptic quality (Kirillov et al., 2019), with panopticapi's rules for void and crowds."""

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import Annotation
from eovsam.evaluation.statistics import (
    Metrics,
    compute_joint_histogram,
    compute_mean,
    compute_percentages,
)

MATCH_IOU_THRESHOLD = 0.5


def count_matches(
    ground_truth: Annotation, segment_map: NDArray, segment_classes: NDArray, class_count: int
) -> NDArray[np.float64]:
    """Match the predicted segments of one image to its ground truth.

    Args:
        ground_truth: The image's labels. Segments without a class count as void.
        segment_map: [H, W] predicted segment ids. 0 is void, and i + 1 is segment i.
        segment_classes: [segments] predicted class indices.
        class_count: The number of classes.

    Returns:
        [4, class_count]: true positives, false positives, false negatives, and the summed IoU of
        the true positives. These can be summed over images.
    """
    true_classes, is_crowd = ground_truth.classes, ground_truth.is_crowd
    histogram = compute_joint_histogram(
        ground_truth.segment_map, segment_map, len(true_classes) + 1, len(segment_classes) + 1
    )
    has_class = true_classes >= 0
    true_area, predicted_area = histogram[1:].sum(1), histogram[:, 1:].sum(0)
    intersection = histogram[1:, 1:]  # [true segments, predicted segments]
    void_area = histogram[0, 1:] + intersection[~has_class].sum(0)
    union = true_area[:, None] + predicted_area - intersection - void_area
    iou = intersection / np.maximum(union, 1)
    is_same_class = true_classes[:, None] == segment_classes
    is_match = is_same_class & ~is_crowd[:, None] & (iou > MATCH_IOU_THRESHOLD)

    # An unmatched prediction is ignored if it lies mostly on void, or on a crowd of its class.
    # As in panopticapi, only the last crowd of each class counts.
    crowd_indices = list({true_classes[i]: i for i in np.flatnonzero(is_crowd)}.values())
    crowd_area = (intersection * is_same_class)[crowd_indices].sum(0)
    is_ignored = 2 * (void_area + crowd_area) > predicted_area
    is_true_positive = is_match.any(0)
    is_false_negative = has_class & ~is_crowd & ~is_match.any(1)
    return np.stack(
        (
            np.bincount(segment_classes[is_true_positive], minlength=class_count),
            np.bincount(segment_classes[~is_true_positive & ~is_ignored], minlength=class_count),
            np.bincount(true_classes[is_false_negative], minlength=class_count),
            np.bincount(segment_classes, (iou * is_match).sum(0), class_count),
        )
    )


def compute_panoptic_metrics(counts: NDArray, is_thing: NDArray[np.bool_]) -> Metrics:
    """Compute panoptic, segmentation and recognition quality.

    Args:
        counts: [4, classes], the sum of `count_matches` over a dataset.
        is_thing: [classes].

    Returns:
        The overall "PQ", "SQ" and "RQ", each also with the suffixes "_things" and "_stuff", and
        their per-class values. Classes that were neither labeled nor predicted are omitted.
    """
    true_positives, false_positives, false_negatives, iou_sum = counts
    denominator = true_positives + (false_positives + false_negatives) / 2
    # A class that occurs but has no match gets an SQ of 0, not NaN.
    sq_denominator = np.where(true_positives > 0, true_positives, denominator)
    per_class = {
        "PQ": compute_percentages(iou_sum, denominator),
        "SQ": compute_percentages(iou_sum, sq_denominator),
        "RQ": compute_percentages(true_positives, denominator),
    }
    class_masks = {"": True, "_things": is_thing, "_stuff": ~is_thing}
    overall = {
        name + suffix: compute_mean(values[(denominator > 0) & class_mask])
        for suffix, class_mask in class_masks.items()
        for name, values in per_class.items()
    }
    return overall, per_class
