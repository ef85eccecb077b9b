"""`Segmenter.calibrate` with lite, for closed-set banks."""

import numpy as np
import pytest
import torch
from skimage import data

from eovsam import ConceptBank, Segmenter
from eovsam.calibration import probe_fitting
from eovsam.data.dataset import read_record
from eovsam.data.datasets.coco import read_coco
from eovsam.errors import InputError, WeightsError

CLASS_NAMES = [
    "first",
    "second",
    ["third", "circle", "zebra"],
    "upper",
    "lower",
    ["unused", "spare"],
]


def load_pairs(shapes, split):
    records = read_coco(shapes / f"{split}.json", shapes / f"{split}_images").records
    return [(image, ground_truth.labels) for image, ground_truth in map(read_record, records)]


@pytest.fixture(scope="module")
def bank(lite, shapes):
    segmenter = Segmenter(lite.predictor.copy_with_size(256))
    return segmenter.calibrate(load_pairs(shapes, "train"), CLASS_NAMES, max_crops=2)


def test_calibrate_with_uninformative_names_improves_accuracy(lite, bank, shapes):
    pairs = load_pairs(shapes, "test")

    def compute_accuracy(classes):
        return np.mean(
            [lite(image, classes, exhaustive=True).labels == labels for image, labels in pairs]
        )

    first_names = [names if isinstance(names, str) else names[0] for names in CLASS_NAMES]
    assert compute_accuracy(bank) > max(0.8, compute_accuracy(first_names) + 0.1)
    third, unused = bank.header.classes[2], bank.header.classes[5]
    assert max(third.phrases, key=lambda phrase: phrase.weight).text == "circle"
    assert ([phrase.text for phrase in unused.phrases], unused.supports) == (["unused"], 0)
    assert bank.visual[5, -1] < -1000


def test_saved_bank_round_trips_and_needs_no_text_encoder(
    lite, bank, shapes, tmp_path, monkeypatch
):
    bank.save(tmp_path / "bank.safetensors")
    loaded = ConceptBank.load(tmp_path / "bank.safetensors")
    image, _ = load_pairs(shapes, "test")[0]
    assert loaded.header == bank.header
    assert torch.equal(loaded.visual, bank.visual)
    monkeypatch.setattr(lite.predictor.text_encoder, "encode_siglip", None)
    assert (lite(image, loaded).labels == lite(image, bank).labels).all()
    (tmp_path / "bank.safetensors").write_bytes((tmp_path / "bank.safetensors").read_bytes()[:-1])
    with pytest.raises(WeightsError, match="is truncated"):
        ConceptBank.load(tmp_path / "bank.safetensors")


def test_class_without_support_is_found_by_name(lite):
    wall_pair = np.full((64, 64, 3), 200, np.uint8), np.zeros((64, 64), int)
    result = lite(data.chelsea(), lite.calibrate([wall_pair], "wall, cat"))
    assert (result.labels == 1).mean() > 0.7
    assert max(segment.score for segment in result.segments if segment.name == "cat") > 0.5


def test_calibrate_upscales_only_without_explicit_size(lite, shapes, monkeypatch):
    monkeypatch.setattr(probe_fitting, "MAX_POINTS_PER_IMAGE", 1000)
    predictor, supports = lite.predictor.copy_with_size(32), load_pairs(shapes, "train")[:2]
    assert Segmenter(predictor).calibrate(supports, "dog, cat, bus, sky, grass").header.size == 32
    predictor.is_size_explicit = False
    assert Segmenter(predictor).calibrate(supports, "dog, cat, bus, sky, grass").header.size == 64


def test_calibrate_with_pseudo_labels_needs_no_labels(lite):
    bank = lite.calibrate(
        [(data.chelsea(), None)], "cat|kitten, bus", pseudo_labels=True, visual=False
    )
    assert [entry.supports for entry in bank.header.classes] == [1, 0]
    assert bank.header.classes[0].phrases[0].score > 0.8


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (None, {}, "needs HxW integer labels"),
        (np.full((8, 8), -1), {}, "support set is empty"),
        (np.full((8, 8), 255, np.uint8), {}, "has the label 255"),
        (np.zeros((8, 9), int), {}, r"\(8, 8\), but its labels have shape \(8, 9\)"),
        (np.zeros((8, 8), int), {"top_k": 0}, "top_k"),
    ],
)
def test_calibrate_with_invalid_input_raises(lite, labels, settings, message):
    with pytest.raises(InputError, match=message):
        lite.calibrate([(np.zeros((8, 8, 3), np.uint8), labels)], "dog, cat", **settings)
