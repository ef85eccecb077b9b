"""Mean intersection over union, from pixel counts that are summed over a dataset."""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from eovsam.evaluation.statistics import (
    Metrics,
    compute_joint_histogram,
    compute_mean,
    compute_percentages,
)


def _count_labels_per_segment(
    segment_map: NDArray, segment_classes: NDArray, predicted_labels: NDArray, class_count: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return each labeled segment's class, and its [segments, 1 + class_count] label counts."""
    histogram = compute_joint_histogram(
        segment_map, predicted_labels + 1, len(segment_classes) + 1, class_count + 1
    )
    has_class = segment_classes >= 0
    return segment_classes[has_class], histogram[1:][has_class]


def count_confusions(
    segment_map: NDArray, segment_classes: NDArray, predicted_labels: NDArray, class_count: int
) -> Counter[tuple[int, int]]:
    """Count the misclassified pixels of one image.

    Args:
        segment_map: [H, W] ground-truth segment ids, as for `count_pixels`.
        segment_classes: [segments] class indices.
        predicted_labels: [H, W] class indices; -1 is unlabeled.
        class_count: The number of classes.

    Returns:
        The nonzero off-diagonal entries of the confusion matrix, by (true class, predicted label).
    """
    true_classes, histogram = _count_labels_per_segment(
        segment_map, segment_classes, predicted_labels, class_count
    )
    confusions: Counter[tuple[int, int]] = Counter()
    for row, column in np.argwhere(histogram).tolist():
        if true_classes[row] != column - 1:
            confusions[int(true_classes[row]), column - 1] += int(histogram[row, column])
    return confusions


def count_pixels(
    segment_map: NDArray, segment_classes: NDArray, predicted_labels: NDArray, class_count: int
) -> NDArray[np.int64]:
    """Count the correct, labeled and predicted pixels of each class in one image.

    Args:
        segment_map: [H, W] ground-truth segment ids. 0 is void, and i + 1 is segment i.
        segment_classes: [segments] class indices. Void, and segments of class -1, are ignored.
        predicted_labels: [H, W] class indices. -1 counts as a false negative.
        class_count: The number of classes.

    Returns:
        [3, class_count] pixel counts, which can be summed over images.
    """
    true_classes, histogram = _count_labels_per_segment(
        segment_map, segment_classes, predicted_labels, class_count
    )
    correct_per_segment = histogram[np.arange(len(true_classes)), true_classes + 1]
    correct = np.bincount(true_classes, correct_per_segment, class_count)
    labeled = np.bincount(true_classes, histogram.sum(1), class_count)
    return np.stack((correct, labeled, histogram.sum(0)[1:])).astype(np.int64)


def compute_semantic_metrics(counts: NDArray) -> Metrics:
    """Compute mIoU and pixel accuracy.

    Args:
        counts: [3, classes], the sum of `count_pixels` over a dataset.

    Returns:
        The overall "mIoU", "mIoU_labelled" and "pixel_accuracy", and the per-class "IoU". A class
        that is predicted but never labeled counts as 0 in "mIoU", and not in "mIoU_labelled".
    """
    correct, labeled, predicted = counts
    union = labeled + predicted - correct
    iou = compute_percentages(correct, union)
    overall = {
        "mIoU": compute_mean(iou[union > 0]),
        "mIoU_labelled": compute_mean(iou[labeled > 0]),
        "pixel_accuracy": float(100 * correct.sum() / labeled.sum()) if labeled.any() else None,
    }
    return overall, {"IoU": iou}
