"""Accumulation of metric statistics over a dataset, in shards that can be merged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import Annotation
from eovsam.evaluation import instance, panoptic, semantic
from eovsam.evaluation.error_analysis import ErrorAnalyzer
from eovsam.evaluation.statistics import compute_mean
from eovsam.structures.result import Result
from eovsam.structures.vocabulary import Vocabulary

# The overall metric that is the mean of each per-class metric, for seen and for unseen classes.
MEAN_METRIC_NAMES = {"IoU": "mIoU", "PQ": "PQ", "AP": "AP"}


def _compute_seen_and_unseen_means(
    per_class: dict[str, NDArray[np.float64]], is_seen: NDArray[np.bool_]
) -> dict[str, float | None]:
    return {
        MEAN_METRIC_NAMES[name] + suffix: compute_mean(values[class_mask & ~np.isnan(values)])
        for name, values in per_class.items()
        if name in MEAN_METRIC_NAMES
        for suffix, class_mask in (("_seen", is_seen), ("_unseen", ~is_seen))
    }


class MetricAccumulator:
    """Accumulates the statistics of mIoU, PQ and mask AP, one image at a time.

    Args:
        vocabulary: The dataset's classes.
        is_scored: [classes], whether each class has scores and counts in the means. By default, all
            do. A prediction on an unscored class's pixels is still a false positive.

    Attributes:
        errors: The confusions, the recall by size, and the worst images.
        image_count: The number of images added.
        counts: For each task, the per-class counts summed over the images.
        detections: For each image, a `DETECTION_DTYPE` array: 28 bytes per predicted instance.
    """

    def __init__(self, vocabulary: Vocabulary, is_scored: NDArray[np.bool_] | None = None) -> None:
        self.vocabulary = vocabulary
        self.is_thing = np.array(vocabulary.is_thing, bool)
        self.is_scored = np.ones(len(vocabulary), bool) if is_scored is None else is_scored
        self.errors = ErrorAnalyzer(self.is_thing, self.is_scored)
        self.image_count = 0
        self.counts: dict[str, NDArray] = {}
        self.detections: list[NDArray] = []

    @staticmethod
    def from_shards(shards: Sequence[MetricAccumulator]) -> MetricAccumulator:
        """Merge the accumulators of several processes.

        Args:
            shards: One or more accumulators, of disjoint images and with the same vocabulary.

        Returns:
            A new accumulator of all their images.
        """
        merged = MetricAccumulator(shards[0].vocabulary, shards[0].is_scored)
        for shard in shards:
            merged.image_count += shard.image_count
            merged.errors.merge_shard(shard.errors)
            merged.detections += shard.detections
            for task, counts in shard.counts.items():
                merged._add_counts(task, counts)
        return merged

    def _add_counts(self, task: str, counts: NDArray) -> None:
        self.counts[task] = self.counts.get(task, 0) + counts * self.is_scored

    def add_image(self, image_index: int, ground_truth: Annotation, result: Result) -> None:
        """Add the statistics of one image, for each task that `result` has.

        Args:
            image_index: The image's index in the dataset, which breaks score ties in AP.
            ground_truth: The image's labels.
            result: The prediction, at the resolution of the labels.
        """
        class_count = len(self.vocabulary)
        self.image_count += 1
        pixel_counts = detections = None
        if result.labels is not None:
            annotation = ground_truth.semantic or ground_truth
            pixel_counts = semantic.count_pixels(
                annotation.segment_map, annotation.classes, result.labels, class_count
            )
            self._add_counts("semantic", pixel_counts)
        if result.segment_map is not None and result.segments is not None:
            classes = np.array([segment.class_index for segment in result.segments], np.int64)
            matches = panoptic.count_matches(ground_truth, result.segment_map, classes, class_count)
            self._add_counts("panoptic", matches)
        if result.instances is not None:
            self._add_counts("instance", instance.count_objects(ground_truth, self.is_thing))
            detections = instance.match_instances(image_index, ground_truth, result.instances)
            self.detections.append(detections)
        self.errors.add_image(image_index, ground_truth, result, pixel_counts, detections)

    def compute_report(self, is_seen: Sequence[bool] | None = None) -> dict[str, Any]:
        """Compute the metrics of the accumulated tasks.

        Args:
            is_seen: Whether the model was trained on each class. If given, the report also has
                means with the suffixes "_seen" and "_unseen".

        Returns:
            The overall metrics in percent, "images", the fields of `ErrorAnalyzer.build_report`,
            and "per_class": one row for each class that was labeled or predicted. An undefined
            metric is None.
        """
        counts, task_metrics = self.counts, []
        if "semantic" in counts:
            task_metrics.append(semantic.compute_semantic_metrics(counts["semantic"]))
        if "panoptic" in counts:
            task_metrics.append(
                panoptic.compute_panoptic_metrics(counts["panoptic"], self.is_thing)
            )
        if "instance" in counts:
            detections = np.concatenate(self.detections)
            task_metrics.append(instance.compute_instance_metrics(detections, counts["instance"]))
        overall: dict[str, float | None] = {}
        per_class: dict[str, NDArray[np.float64]] = {}
        for task_overall, task_per_class in task_metrics:
            overall |= task_overall
            per_class |= task_per_class
        if is_seen is not None:
            overall |= _compute_seen_and_unseen_means(per_class, np.array(is_seen, bool))

        class_ids = self.vocabulary.ids or range(len(self.vocabulary))
        rows = []
        for index, name in enumerate(self.vocabulary.labels):
            class_metrics = {
                metric: None if np.isnan(values[index]) else float(values[index])
                for metric, values in per_class.items()
            }
            if any(value is not None for value in class_metrics.values()):
                row: dict[str, Any] = {"name": name, "id": class_ids[index]}
                if is_seen is not None:
                    row["seen"] = is_seen[index]
                row["images"] = int(self.errors.class_image_counts[index])
                rows.append(row | class_metrics)
        errors = self.errors.build_report(self.vocabulary.labels)
        return overall | {"images": self.image_count} | errors | {"per_class": rows}
