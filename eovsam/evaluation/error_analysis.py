"""Statistics that locate a model's errors: confusions, recall by size, and the worst images."""

import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import Annotation
from eovsam.evaluation import instance, semantic
from eovsam.evaluation.previews import Preview, build_instance_preview, build_semantic_preview
from eovsam.structures.result import MIN_DRAWN_CANDIDATE_SCORE, Result
from eovsam.structures.rle import coco_mask

MAX_WORST_IMAGE_COUNT = 20
MAX_CONFUSION_COUNT = 25
SIZE_NAMES, SIZE_LIMITS = ("small", "medium", "large"), (32**2, 96**2)  # COCO's areas in pixels


class WorstImage(NamedTuple):
    """An image with a low F1 score.

    Attributes:
        f1: The F1 score in percent, over pixels if there are semantic labels, else over objects.
        error_count: False positives plus false negatives.
        image_index: The image's index in the dataset.
        preview: Its ground truth and prediction.
    """

    f1: float
    error_count: int
    image_index: int
    preview: Preview


def _get_sort_key(image: WorstImage) -> tuple[float, int, int]:
    return image.f1, -image.error_count, image.image_index


def _compute_segment_areas(ground_truth: Annotation) -> NDArray[np.int64]:
    if ground_truth.full_masks is not None:
        return np.array([coco_mask.area(rle) for rle in ground_truth.full_masks], np.int64)
    segment_ids = ground_truth.segment_map.ravel()
    return np.bincount(segment_ids, minlength=len(ground_truth.classes) + 1)[1:]


class ErrorAnalyzer:
    """Accumulates error statistics, in memory that does not grow with the number of images.

    Args:
        is_thing: [classes].
        is_scored: [classes], whether each class is evaluated.

    Attributes:
        class_image_counts: [classes], the number of images whose ground truth has each class.
        worst_images: The `MAX_WORST_IMAGE_COUNT` images with the lowest F1 score, worst first.
    """

    def __init__(self, is_thing: NDArray[np.bool_], is_scored: NDArray[np.bool_]) -> None:
        self._is_thing, self._is_scored = is_thing, is_scored
        self.class_image_counts = np.zeros(len(is_thing), np.int64)
        self.worst_images: list[WorstImage] = []
        # By unit, "pixel" or "object": error counts by (true class, predicted class).
        self._confusions: dict[str, Counter[tuple[int, int]]] = {}
        # By the same unit: [classes] ground-truth counts.
        self._class_totals: dict[str, NDArray[np.int64]] = {}
        # By unit, "object" or "region": [2, sizes] counts, labeled and recalled.
        self._size_counts: dict[str, NDArray[np.int64]] = {}

    def merge_shard(self, shard: ErrorAnalyzer) -> None:
        """Add the statistics of another process.

        Args:
            shard: An analyzer of other images, with the same classes.
        """
        self.class_image_counts += shard.class_image_counts
        worst_images = sorted(self.worst_images + shard.worst_images, key=_get_sort_key)
        self.worst_images = worst_images[:MAX_WORST_IMAGE_COUNT]
        for unit, confusions in shard._confusions.items():
            self._add_confusions(unit, confusions, shard._class_totals[unit])
        for unit, counts in shard._size_counts.items():
            self._size_counts[unit] = self._size_counts.get(unit, 0) + counts

    def _add_confusions(
        self, unit: str, confusions: Counter[tuple[int, int]], class_totals: NDArray
    ) -> None:
        self._confusions.setdefault(unit, Counter()).update(confusions)
        self._class_totals[unit] = self._class_totals.get(unit, 0) + class_totals

    def _add_sizes(self, unit: str, areas: NDArray, is_recalled: NDArray[np.bool_]) -> None:
        size_indices = np.digitize(areas, SIZE_LIMITS)
        counts = [
            np.bincount(indices, minlength=len(SIZE_NAMES))
            for indices in (size_indices, size_indices[is_recalled])
        ]
        self._size_counts[unit] = self._size_counts.get(unit, 0) + np.stack(counts)

    def _rank_image(
        self,
        image_index: int,
        true_positive_count: int,
        error_count: int,
        build_preview: Callable[[], Preview],
    ) -> None:
        """Insert an image into `worst_images` if it belongs there, and only then copy its maps."""
        if not error_count:
            return
        f1 = 200 * true_positive_count / (2 * true_positive_count + error_count)
        key = f1, -error_count, image_index
        rank = bisect.bisect(self.worst_images, key, key=_get_sort_key)
        if rank < MAX_WORST_IMAGE_COUNT:
            image = WorstImage(f1, error_count, image_index, build_preview())
            self.worst_images.insert(rank, image)
            del self.worst_images[MAX_WORST_IMAGE_COUNT:]

    def add_image(
        self,
        image_index: int,
        ground_truth: Annotation,
        result: Result,
        pixel_counts: NDArray | None,
        detections: NDArray | None,
    ) -> None:
        """Add the errors of one image.

        Args:
            image_index: The image's index in the dataset.
            ground_truth: The image's labels.
            result: The prediction, at the resolution of the labels.
            pixel_counts: The output of `count_pixels`, if the semantic task is evaluated.
            detections: The output of `match_instances`, if the instance task is evaluated.
        """
        annotation = ground_truth.semantic or ground_truth
        self.class_image_counts[np.unique(annotation.classes[annotation.classes >= 0])] += 1
        has_objects = detections is not None and (self._is_thing & self._is_scored).any()
        if detections is not None and has_objects:
            self._add_objects(ground_truth, detections)
        if pixel_counts is not None and result.labels is not None:
            self._add_pixels(image_index, annotation, result.labels, pixel_counts)
            if not has_objects:
                correct, labeled, predicted = pixel_counts[
                    :, self._is_scored & (pixel_counts[1] > 0)
                ]
                is_recalled = correct >= instance.IOU_THRESHOLDS[0] * (
                    labeled + predicted - correct
                )
                self._add_sizes("region", labeled, is_recalled)
        elif detections is not None:
            self._rank_by_objects(image_index, ground_truth, result, detections)

    def _add_pixels(
        self, image_index: int, annotation: Annotation, labels: NDArray, pixel_counts: NDArray
    ) -> None:
        confusions = semantic.count_confusions(
            annotation.segment_map, annotation.classes, labels, len(self._is_scored)
        )
        self._add_confusions("pixel", confusions, pixel_counts[1])
        correct, labeled, predicted = pixel_counts[:, self._is_scored].sum(1).tolist()
        build_preview = partial(build_semantic_preview, annotation, labels, self._is_scored)
        self._rank_image(image_index, correct, labeled + predicted - 2 * correct, build_preview)

    def _add_objects(self, ground_truth: Annotation, detections: NDArray) -> None:
        classes = ground_truth.classes
        is_object = (classes >= 0) & ~ground_truth.is_crowd & self._is_thing[classes]
        is_recalled = np.isin(np.arange(len(classes)), detections["matched_segment"])
        is_counted = is_object & self._is_scored[classes]
        areas = _compute_segment_areas(ground_truth)
        self._add_sizes("object", areas[is_counted], is_recalled[is_counted])
        # Detections are in order of descending score, so the first one on a segment is its best.
        segments, best_indices = np.unique(detections["overlapped_segment"], return_index=True)
        confusions = Counter(
            (int(classes[segment]), int(predicted_class))
            for segment, predicted_class in zip(
                segments, detections["class"][best_indices], strict=True
            )
            if segment >= 0 and is_object[segment] and classes[segment] != predicted_class
        )
        class_totals = instance.count_objects(ground_truth, self._is_thing)
        self._add_confusions("object", confusions, class_totals)

    def _rank_by_objects(
        self, image_index: int, ground_truth: Annotation, result: Result, detections: NDArray
    ) -> None:
        min_score = 0 if result.instances_are_segments else MIN_DRAWN_CANDIDATE_SCORE
        instances = [item for item in result.instances or () if item.score >= min_score]
        outcomes = detections["outcome"][: len(instances), 0]
        true_positive_count = int((outcomes == instance.TRUE_POSITIVE).sum())
        false_positive_count = int((outcomes == instance.FALSE_POSITIVE).sum())
        is_counted = self._is_thing & self._is_scored
        object_count = int(instance.count_objects(ground_truth, is_counted).sum())
        error_count = false_positive_count + object_count - true_positive_count
        build_preview = partial(build_instance_preview, ground_truth, instances, self._is_scored)
        self._rank_image(image_index, true_positive_count, error_count, build_preview)

    def _list_confusions(self, unit: str, class_names: Sequence[str]) -> list[dict[str, Any]]:
        largest = sorted(
            (-count, true_class, predicted_class)
            for (true_class, predicted_class), count in self._confusions[unit].items()
            if predicted_class >= 0 or self._is_scored[true_class]
        )[:MAX_CONFUSION_COUNT]
        return [
            {
                "true": class_names[true_class],
                "predicted": class_names[predicted_class] if predicted_class >= 0 else None,
                "count": -negated_count,
                "percent": -100 * negated_count / int(self._class_totals[unit][true_class]),
            }
            for negated_count, true_class, predicted_class in largest
        ]

    def build_report(self, class_names: Sequence[str]) -> dict[str, Any]:
        """Summarize the statistics for results.json.

        Args:
            class_names: The name of each class index.

        Returns:
            Those of "pixel_confusions", "object_confusions", "object_recall_by_size" and
            "region_recall_by_size" that apply to the evaluated tasks. Each is a list of rows.
        """
        report = {
            f"{unit}_confusions": self._list_confusions(unit, class_names)
            for unit in sorted(self._confusions)
        }
        for unit, counts in self._size_counts.items():
            report[f"{unit}_recall_by_size"] = [
                {"size": name, "count": total, "recall": 100 * recalled / total if total else None}
                for name, (total, recalled) in zip(SIZE_NAMES, counts.T.tolist(), strict=True)
            ]
        return report
