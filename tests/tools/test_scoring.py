"""The tools that produce published scores, on hand-computed cases with a mock segmenter."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from eovsam.data.dataset import Annotation
from tools import score_learning, score_names, score_selection
from tools.sample_sets import read_sample_set

SIDE = 10


def build_mask(start, stop):
    """Return a mask of the columns from `start` to `stop`. Each column is 10% of the image."""
    mask = np.zeros((SIDE, SIDE), bool)
    mask[:, start:stop] = True
    return mask


def encode_mask(mask):
    rle = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return rle | {"counts": rle["counts"].decode()}


class MockSegmenter:
    """Predicts the column range that `predictions[image stem, class name]` gives."""

    def __init__(self, predictions):
        self.predictions, self.examples = predictions, []

    def encode(self, path):
        return path

    def prepare(self, classes):
        return classes

    def learn(self, examples):
        self.examples.append(examples)
        return list(examples)

    def __call__(self, path, names, tasks=None):
        labels, segments = np.full((SIDE, SIDE), -1), []
        for index, name in enumerate(names):
            for columns in self.predictions.get((path.stem, name), ()):
                labels[build_mask(*columns)] = index
                segments.append(columns)
        return SimpleNamespace(labels=labels, segments=segments)


@pytest.fixture
def sample_set(tmp_path):
    """Image a has two cats and a dog. Image b has a cat and no dog. Image c has neither."""
    objects = [(1, 7, 0, 2), (1, 7, 4, 6), (1, 9, 8, 10), (2, 7, 0, 4)]
    content = {
        "categories": [{"id": 7, "name": "cat"}, {"id": 9, "name": "dog"}],
        "images": [
            {"id": image_id, "file_name": name, "height": SIDE, "width": SIDE}
            | {"neg_category_ids": absent_ids}
            for image_id, name, absent_ids in [
                (1, "a.jpg", []),
                (2, "b.jpg", [9]),
                (3, "c.jpg", [7, 9]),
            ]
        ],
        "annotations": [
            {"image_id": image_id, "category_id": category_id}
            | {"segmentation": encode_mask(build_mask(start, stop))}
            for image_id, category_id, start, stop in objects
        ],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content))
    return tmp_path


def test_named_iou_and_absent_rates(sample_set):
    segmenter = MockSegmenter(
        {("a", "cat"): [(0, 2)], ("b", "cat"): [(0, 4)], ("c", "dog"): [(0, 3)]}
    )
    assert score_names.score_measure(segmenter, str(sample_set), slice(None)) == pytest.approx(
        {
            "named IoU": (50 + 0 + 100) / 3,
            "% with no detection": 100 / 3,
            "trials": 3,
            "% of pixels in absent trials": 30 / 3,
            "% of absent trials with a detection": 100 / 3,
            "absent trials": 3,
        }
    )


def test_subset_selects_images(sample_set):
    segmenter = MockSegmenter({("b", "cat"): [(0, 1)]})
    scores = score_names.score_measure(segmenter, str(sample_set), slice(1, None, 2))
    assert (scores["named IoU"], scores["trials"], scores["absent trials"]) == (25, 1, 1)


def test_per_class_scores_and_absent_limit(sample_set):
    segmenter = MockSegmenter({("a", "cat"): [(0, 2)], ("b", "cat"): [(0, 4)]})
    scores = score_names.score_measure(
        segmenter, str(sample_set), slice(None), per_class=True, max_absent=1
    )
    assert (scores["cat (2 trials)"], scores["dog (1 trials)"]) == (75, 0)
    assert scores["absent trials"] == 2


def test_sample_set_instances_use_the_classes_of_each_image(sample_set):
    def segment(path, vocabulary, tasks):
        assert vocabulary.labels == {"a": ("cat", "dog"), "b": ("cat",)}[path.stem]
        rle = encode_mask(build_mask(8, 10))  # the dog of image a
        instance = SimpleNamespace(class_index=len(vocabulary) - 1, score=0.9, rle=rle, area=20)
        return SimpleNamespace(instances=[instance])

    scores = score_names.score_measure(segment, str(sample_set), slice(None), instances=True)
    assert scores == {"recall": 25, "precision": 50, "objects": 4}


def build_record(stem, segment_map, classes):
    """Segment id i + 1 has `classes[i]`, and id 0 is unlabelled."""
    ground_truth = Annotation(segment_map, np.array(classes), np.zeros(len(classes), bool))
    return SimpleNamespace(image_path=Path(f"{stem}.jpg"), load_annotation=lambda: ground_truth)


def test_named_iou_ignores_unlabelled_pixels():
    record = build_record("a", build_mask(0, 4) + 2 * build_mask(4, 6), [0, 1])
    trials = list(score_names.build_benchmark_trials([record], {0: "cat", 2: "dog"}))
    assert (list(trials[0].masks), trials[0].absent_names) == (["cat"], ["dog"])
    scores = score_names.score_trials(MockSegmenter({("a", "cat"): [(0, 10)]}), trials)
    assert scores["named IoU"] == pytest.approx(100 * 4 / 6)


def test_voc_counts_unlabelled_predictions_as_background():
    record = build_record("a", 1 + build_mask(0, 4), [0, 8])  # class 8 is the cat
    scores = score_names.score_voc(MockSegmenter({("a", "cat"): [(0, 2)]}), [record])
    assert scores["mIoU"] == pytest.approx(100 * (2 / 4 + 6 / 8) / 2)


def test_description_needs_one_segment_with_iou_over_half(tmp_path, monkeypatch):
    predictions = {"exact": [(0, 4)], "half": [(0, 2)], "split": [(0, 2), (2, 4)], "missed": []}
    rows = "".join(f"5\t1\t3\t{description}\n" for description in predictions)
    (tmp_path / "rows.tsv").write_text("image\tx\ty\tdescription\n" + rows)
    monkeypatch.setattr(score_names, "DESCRIPTIONS_PATH", tmp_path / "rows.tsv")
    records = [build_record(stem, 1 * build_mask(0, 4), [0]) for stem in ("005", "006")]
    segmenter = MockSegmenter({("005", name): value for name, value in predictions.items()})
    scores = score_names.score_descriptions(segmenter, records, slice(None))
    assert scores == {"% correct": 25, "cases": 4}


def test_thing_recall_and_precision():
    segment_map = build_mask(0, 2) + 2 * build_mask(3, 5) + 3 * build_mask(6, 8)
    record = build_record("a", segment_map, [0, 0, 0])
    instances = [
        SimpleNamespace(class_index=0, score=0.9, rle=encode_mask(mask), area=mask.sum())
        for mask in (build_mask(0, 2), build_mask(3, 10))
    ]
    scores = score_names.score_things(
        lambda *_, **__: SimpleNamespace(instances=instances), [record]
    )
    assert scores == pytest.approx({"recall": 100 / 3, "precision": 50, "objects": 3})


def test_learning_excludes_support_images_and_hides_names(sample_set):
    segmenter = MockSegmenter(
        {("a", "class 0"): [(0, 10)], ("b", "class 0"): [(0, 3)], ("c", "class 1"): [(0, 4)]}
    )
    arguments = score_learning.parse_arguments([str(sample_set), "--together", "--boxes"])
    scores = score_learning.score_learning(segmenter, arguments)
    image_path = sample_set / "images/a.jpg"
    assert segmenter.examples == [
        {"class 0": [(image_path, (0, 0, 2, 10))], "class 1": [(image_path, (8, 0, 10, 10))]}
    ]
    assert (scores["IoU"], scores["IoU, trials"]) == (75, 1)
    # The cat has one absent trial with 0%, and the dog has two with 0% and 40%.
    assert scores["% of pixels where absent"] == pytest.approx((0 + 20) / 2)


def test_selection_prompts_and_mean_iou(sample_set):
    mask = np.zeros((SIDE, SIDE), bool)
    mask[0:3, 4:7] = True
    assert score_selection.build_prompts(mask) == {"points": [(5, 1)], "box": (4, 0, 7, 3)}

    def select(image, points=None, box=None):
        columns = (box[0], box[2]) if box else (points[0][0], points[0][0] + 1)
        return SimpleNamespace(segment_map=build_mask(*columns))

    segmenter = SimpleNamespace(encode=Path, select=select)
    scores = score_selection.score_selection(segmenter, read_sample_set(sample_set)[0])
    assert scores == pytest.approx({"points": (3 * 50 + 25) / 4, "box": 100})
