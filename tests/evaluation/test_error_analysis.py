"""Confusions, recall by size, the worst images, and the suggested threshold."""

import numpy as np
import pytest

from eovsam.data.dataset import Annotation
from eovsam.evaluation.accumulator import MetricAccumulator
from eovsam.evaluation.previews import PREVIEW_SIZE
from eovsam.evaluation.threshold import suggest_threshold
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Instance
from eovsam.structures.vocabulary import to_vocabulary

VOCABULARY = to_vocabulary("cat:thing, dog:thing, wall:stuff")


def build_annotation(segment_map, classes, is_crowd=None):
    is_crowd = np.array(is_crowd or [False] * len(classes), bool)
    return Annotation(np.array(segment_map, np.int32), np.array(classes), is_crowd)


def test_semantic_errors_match_known_values():
    accumulator = MetricAccumulator(VOCABULARY)
    ground_truth = build_annotation([[1, 1, 1, 1, 2, 2, 0]], [0, 2])
    labels = np.array([[0, 1, 1, -1, 2, 2, 1]], np.int32)
    accumulator.add_image(0, ground_truth, Result(VOCABULARY.labels, labels))
    report = accumulator.compute_report([True, True, False])
    assert report["pixel_confusions"] == [
        {"true": "cat", "predicted": "dog", "count": 2, "percent": 50},
        {"true": "cat", "predicted": None, "count": 1, "percent": 25},
    ]
    assert report["region_recall_by_size"][0] == {"size": "small", "count": 2, "recall": 50}
    assert (report["mIoU_seen"], report["mIoU_unseen"]) == (12.5, 100)
    assert [row["images"] for row in report["per_class"]] == [1, 0, 1]
    assert accumulator.errors.worst_images[0].f1 == pytest.approx(100 * 6 / 11)


def test_object_errors_match_known_values():
    segment_map = np.zeros((100, 300), np.int32)
    segment_map[:10, :10], segment_map[:32, 20:52] = 1, 2  # small, and the smallest medium size
    segment_map[:96, 100:196], segment_map[:, 200:] = 3, 4  # the smallest large size, and a crowd
    ground_truth = build_annotation(segment_map, [0, 0, 1, 1], [False, False, False, True])
    instances = [
        Instance(index, "", score, (0, 0, 0, 0), 0, region.to_rle(100, 300), 0)
        for index, score, segment_id in ((1, 0.9, 2), (1, 0.8, 3), (0, 0.7, 4), (0, 0.1, 2))
        for region in [Region.from_mask(segment_map == segment_id)]
    ]
    accumulator = MetricAccumulator(VOCABULARY)
    accumulator.add_image(0, ground_truth, Result(VOCABULARY.labels, instances=instances))
    report = accumulator.compute_report()
    rows = report["object_recall_by_size"]
    assert [(row["count"], row["recall"]) for row in rows] == [(1, 0), (1, 100), (1, 100)]
    assert report["object_confusions"] == [
        {"true": "cat", "predicted": "dog", "count": 1, "percent": 50}
    ]
    # The candidate of score 0.1 is not shown: 1 true positive, 2 false positives and 2 misses.
    (image,) = accumulator.errors.worst_images
    assert (image.f1, image.error_count) == (pytest.approx(100 / 3), 4)
    assert image.preview.is_ignored.shape == (round(PREVIEW_SIZE / 3), PREVIEW_SIZE)


def test_report_and_worst_images_do_not_depend_on_the_shards():
    rng = np.random.default_rng(0)
    single, *shards = (MetricAccumulator(VOCABULARY) for _ in range(4))  # the last stays empty
    error_counts = []
    for index in range(30):
        ground_truth = build_annotation(rng.integers(1, 4, (1, 20)), [0, 1, 2])
        result = Result(VOCABULARY.labels, rng.integers(0, 3, (1, 20), np.int32))
        error_counts.append(np.count_nonzero(result.labels != ground_truth.labels))
        for accumulator in (single, shards[index % 2]):
            accumulator.add_image(index, ground_truth, result)
    merged = MetricAccumulator.from_shards(shards[::-1])
    assert merged.compute_report() == single.compute_report()
    expected = sorted(range(30), key=lambda index: -error_counts[index])[:20]
    for accumulator in (single, merged):
        assert [image.image_index for image in accumulator.errors.worst_images] == expected


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_suggested_threshold_matches_exhaustive_search(seed, dtype):
    rng = np.random.default_rng(seed)
    scores = rng.integers(10, 101, 40) / 100
    is_correct = rng.random(40) < scores

    def compute_f1(threshold):
        is_kept = scores >= threshold
        return 200 * (is_kept & is_correct).sum() / (is_kept.sum() + 30)

    suggestion = suggest_threshold(scores.astype(dtype), is_correct, ~is_correct, 30)
    assert compute_f1(suggestion["suggested"]) == max(map(compute_f1, scores))
    assert suggestion["suggested"] >= scores.min()
    for row in suggestion["curve"]:
        assert row["F1"] == pytest.approx(compute_f1(row["threshold"]))
