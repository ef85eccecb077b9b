"""Conformance of PQ with stored panopticapi results. $EOVSAM_GOLDENS/pq may hold more cases."""

import json

import numpy as np
import pytest

from eovsam.data.datasets.coco import PanopticRecord
from eovsam.evaluation.panoptic import compute_panoptic_metrics, count_matches
from tests.conformance.goldens import resolve_golden_path

CASE_DIRECTORY = resolve_golden_path("pq")
EXPECTED_BY_CASE = json.loads((CASE_DIRECTORY / "expected.json").read_text())


def load_annotations(name, category_ids):
    """Return the annotations of a COCO panoptic file, by image id."""
    annotations = {}
    for entry in json.loads((CASE_DIRECTORY / f"{name}.json").read_text())["annotations"]:
        segments = [
            (segment["id"], category_ids.index(segment["category_id"]), segment.get("iscrowd", 0))
            for segment in entry["segments_info"]
        ]
        png_path = CASE_DIRECTORY / name / entry["file_name"]
        record = PanopticRecord(CASE_DIRECTORY, png_path, np.array(segments, int).reshape(-1, 3))
        annotations[entry["image_id"]] = record.load_annotation()
    return annotations


@pytest.mark.parametrize("case", EXPECTED_BY_CASE)
def test_panoptic_quality_matches_panopticapi(case):
    expected = EXPECTED_BY_CASE[case]
    categories = json.loads((CASE_DIRECTORY / f"{expected['gt']}.json").read_text())["categories"]
    category_ids = [category["id"] for category in categories]
    ground_truths = load_annotations(expected["gt"], category_ids)
    predictions = load_annotations(case, category_ids)
    counts = sum(
        count_matches(
            ground_truth,
            predictions[image_id].segment_map,
            predictions[image_id].classes,
            len(category_ids),
        )
        for image_id, ground_truth in ground_truths.items()
    )
    for category_id, row in expected["per_class"].items():
        expected_counts = [row[key] for key in ("tp", "fp", "fn", "iou_sum")]
        actual_counts = counts[:, category_ids.index(int(category_id))].tolist()
        assert actual_counts == pytest.approx(expected_counts, abs=1e-9)
    is_thing = np.array([category["isthing"] for category in categories], bool)
    scores, _ = compute_panoptic_metrics(counts, is_thing)
    for group, suffix in (("All", ""), ("Things", "_things"), ("Stuff", "_stuff")):
        for metric in ("pq", "sq", "rq"):
            assert scores[metric.upper() + suffix] / 100 == pytest.approx(
                expected[group][metric], abs=1e-9
            )
