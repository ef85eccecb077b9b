"""Evaluation of stored predictions against a labeled dataset, without a model."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import Annotation, Dataset
from eovsam.errors import InputError
from eovsam.evaluation.accumulator import MetricAccumulator
from eovsam.evaluation.error_analysis import WorstImage
from eovsam.evaluation.instance import FALSE_POSITIVE, TRUE_POSITIVE
from eovsam.evaluation.matching import match_class_names, match_image_paths
from eovsam.evaluation.statistics import compute_joint_histogram
from eovsam.evaluation.stored_predictions import PredictionSet, StoredObject, StoredPrediction
from eovsam.evaluation.threshold import suggest_threshold
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Instance, Segment
from eovsam.structures.vocabulary import Vocabulary
from eovsam.utils.concurrency import map_with_prefetch
from eovsam.utils.progress import track_progress

MAX_EXAMPLE_COUNT = 5  # names in an error message


def _build_result(
    prediction: StoredPrediction, class_indices: Sequence[int], vocabulary: Vocabulary
) -> Result:
    """Convert a prediction to the ground truth's classes, which also decide what is a thing."""
    height, width = prediction.shape
    things: list[StoredObject] = []
    stuff: dict[int, list[StoredObject]] = defaultdict(list)
    for item in sorted(prediction.objects, key=lambda item: -item.score):
        class_index = class_indices[item.class_index]
        if class_index >= 0 and item.region.area:
            item = item._replace(class_index=class_index)
            # A label map does not say which classes are things, so its objects stay separate.
            is_stuff = vocabulary.is_thing[class_index] is False
            (stuff[class_index] if is_stuff else things).append(item)
    merged_stuff = [
        items[0]._replace(region=Region.from_union([item.region for item in items]))
        for items in stuff.values()
    ]
    objects = []
    for index, (class_index, score, region) in enumerate(things + merged_stuff):
        name, is_thing = vocabulary.labels[class_index], index < len(things)
        segment = Segment(index + 1, class_index, name, score, region.box, region.area, is_thing)
        objects.append((segment, region))
    instances = [
        Instance(
            segment.class_index,
            segment.name,
            segment.score,
            segment.box,
            segment.area,
            region.to_rle(height, width),
            segment.id,
        )
        for segment, region in objects[: len(things)]
    ]
    result = Result.from_regions(vocabulary.labels, objects, height, width)
    # PQ requires consecutive ids, and fully occluded segments have left gaps.
    new_ids = {segment.id: new_id for new_id, segment in enumerate(result.segments or (), 1)}
    result = result.remap_segment_ids(new_ids)
    if prediction.labels is not None:
        result = replace(result, labels=np.array([*class_indices, -1], np.int32)[prediction.labels])
    return replace(result, instances=instances, instances_are_segments=True)


def _count_segment_pixels(ground_truth: Annotation, result: Result) -> NDArray[np.float64]:
    """Return [segments, 3] rows of (score, correct pixels, wrong pixels)."""
    assert result.segment_map is not None and result.segments is not None
    annotation = ground_truth.semantic or ground_truth
    histogram = compute_joint_histogram(
        annotation.segment_map,
        result.segment_map,
        len(annotation.classes) + 1,
        len(result.segments) + 1,
    )[1:, 1:]
    predicted_classes = np.array([segment.class_index for segment in result.segments], np.int64)
    correct = (histogram * (annotation.classes[:, None] == predicted_classes)).sum(0)
    wrong = histogram[annotation.classes >= 0].sum(0) - correct
    return np.column_stack(([segment.score for segment in result.segments], correct, wrong))


def _build_threshold_report(
    accumulator: MetricAccumulator, segment_pixels: Sequence[NDArray]
) -> dict[str, Any] | None:
    """Suggest a threshold by objects if the ground truth has any, and otherwise by pixels."""
    if object_count := int(np.sum(accumulator.counts.get("instance", 0))):
        detections = np.concatenate(accumulator.detections)
        unit, scores, outcomes = "object", detections["score"], detections["outcome"][:, 0]
        counts = outcomes == TRUE_POSITIVE, outcomes == FALSE_POSITIVE, object_count
    elif "semantic" in accumulator.counts:
        unit, (scores, correct, wrong) = "pixel", np.concatenate(segment_pixels).T
        counts = correct, wrong, int(accumulator.counts["semantic"][1].sum())
    else:
        return None
    if (scores == 1).all():  # the files have no scores
        return None
    suggestion = suggest_threshold(scores, *counts)
    return {"unit": unit} | suggestion if suggestion else None


def _format_examples(values: Sequence[object]) -> str:
    examples = ", ".join(repr(str(value)) for value in values[:MAX_EXAMPLE_COUNT])
    return f"{examples}, ..." if len(values) > MAX_EXAMPLE_COUNT else examples or "none"


def evaluate_predictions(
    predictions: PredictionSet,
    dataset: Dataset,
    true_paths: Sequence[PurePath],
    training_names: Sequence[str],
) -> tuple[dict[str, Any], list[WorstImage]]:
    """Evaluate the images and the classes that the predictions and the dataset have in common.

    Args:
        predictions: The stored predictions.
        dataset: The ground truth.
        true_paths: The path of each record's image, as for `match_image_paths`.
        training_names: The names of the model's training classes, which count as seen.

    Returns:
        One entry of results.json, and the worst images.

    Raises:
        InputError: If there is no common image, class or task, a file is invalid, or a prediction's
            size differs from its ground truth's.
    """
    vocabulary = dataset.vocabulary
    tasks = [task for task in dataset.tasks if predictions.has_objects or task == "semantic"]
    if not tasks:
        raise InputError(
            "The ground truth has only instances, but the predictions are label maps. Export them "
            "as COCO instances."
        )
    predicted_paths = [image.relative_path for image in predictions.images]
    matches = match_image_paths(predicted_paths, true_paths)
    if not matches:
        raise InputError(
            f"No image has both a prediction ({_format_examples(predicted_paths)}) and ground "
            f"truth ({_format_examples(true_paths)})."
        )
    images = {index: predictions.images[match] for index, match in matches.items()}
    class_names = next(iter(images.values())).class_names
    if other := next((item for item in images.values() if item.class_names != class_names), None):
        raise InputError(
            f"{other.relative_path} was segmented with other classes than "
            f"{next(iter(images.values())).relative_path}. Segment all images with one class list."
        )
    class_indices = match_class_names(class_names, vocabulary)
    is_scored = np.isin(np.arange(len(vocabulary)), class_indices)
    if not is_scored.any():
        raise InputError(
            f"No class is in both the predictions ({_format_examples(class_names)}) and the ground "
            f"truth ({_format_examples(vocabulary.labels)})."
        )

    def load_pair(index: int) -> tuple[int, Annotation, Result, bool]:
        ground_truth = dataset.records[index].load_annotation()
        prediction = images[index].load_prediction()
        if prediction.shape != ground_truth.segment_map.shape:
            raise InputError(
                f"The prediction for {images[index].relative_path} has (height, width) "
                f"{prediction.shape}, but its ground truth has {ground_truth.segment_map.shape}."
            )
        result = _build_result(prediction, class_indices, vocabulary)
        return index, ground_truth, result, prediction.labels is None

    accumulator = MetricAccumulator(vocabulary, is_scored)
    segment_pixels, threshold_applies = [], True
    for index, ground_truth, result, has_labels_from_objects in track_progress(
        map_with_prefetch(load_pair, images), "Scoring", len(images), transient=True
    ):
        accumulator.add_image(index, ground_truth, result.select_tasks(tasks))
        segment_pixels.append(_count_segment_pixels(ground_truth, result))
        threshold_applies &= has_labels_from_objects

    seen_indices = set(match_class_names(training_names, vocabulary))
    report = accumulator.compute_report([index in seen_indices for index in range(len(vocabulary))])
    report |= {
        "images_without_ground_truth": len(predicted_paths) - len(matches),
        "images_without_prediction": len(true_paths) - len(matches),
        "classes": int(is_scored.sum()),
        "classes_without_ground_truth": [
            name for name, index in zip(class_names, class_indices, strict=True) if index < 0
        ],
        "renamed_classes": {
            name: vocabulary.labels[index]
            for name, index in zip(class_names, class_indices, strict=True)
            if index >= 0 and name != vocabulary.labels[index]
        },
        "classes_without_prediction": int((~is_scored).sum()),
    }
    if threshold_applies and (threshold := _build_threshold_report(accumulator, segment_pixels)):
        report["threshold"] = threshold
    return report, accumulator.errors.worst_images
