"""Tests of lite's dense head, on scikit-image's images. Boxes and points are model-labelled."""

import copy
import json

import numpy as np
import pytest
import torch
from skimage import data

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.checkpoint.stored_model import find_weights
from eovsam.checkpoint.tensor_files import write_safetensors
from eovsam.inference.heads.dense import parse_descriptions
from eovsam.inference.predictors.one_pass import OnePassPredictor
from eovsam.modeling.eovsam import DENSE_MODULE_NAMES
from eovsam.structures.vocabulary import Category
from eovsam.training.module import TrainingModule
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from tests.tiny_model import build_example


@pytest.fixture(scope="module")
def astronaut(lite):
    return lite.encode(data.astronaut())


@pytest.fixture(scope="module")
def motorcycle(lite):
    return lite.encode(data.stereo_motorcycle()[0])


def test_parts_overlap_parent_object(lite, astronaut):
    result = lite(astronaut, ["person", "face", "hair"], tasks=["semantic", "instance"])
    assert [result.labels[y, x] for x, y in ((150, 330), (225, 125), (215, 35))] == [0, 1, 2]
    person = next(instance for instance in result.instances if instance.name == "person")
    assert person.mask[125, 225]
    assert (result.labels == 1).sum() < person.area / 5


def test_each_wheel_is_separate_segment(lite, motorcycle):
    result = lite(motorcycle, ["wheel"])
    rear, front = result.segment_map[390, 200], result.segment_map[435, 600]
    assert 0 != rear != front != 0
    assert result.labels[190, 400] == -1  # the fuel tank


@pytest.mark.parametrize("name", ["wheel", "giraffe", "waterfall", "skirt"])
def test_absent_class_gives_no_segments(lite, name):
    assert not lite(data.coffee(), [name]).segments


def test_subclass_name_excludes_sibling(lite, astronaut):
    man = lite.encode(data.camera()[..., None].repeat(3, 2))
    for image, (y, x), name, sibling in (
        (man, (300, 100), "man", "woman"),
        (astronaut, (330, 150), "woman", "man"),
    ):
        assert lite(image, [name]).labels[y, x] == 0
        assert lite(image, [sibling]).labels[y, x] == -1
        assert lite(image, ["person", name]).labels[y, x] == 1
        assert lite(image, ["person", sibling]).labels[y, x] == 0


def test_narrowest_name_wins_and_absent_translation_finds_nothing(lite):
    cat = lite.encode(data.chelsea())
    assert lite(cat, ["animal", "cat"]).labels[150, 225] == 1
    assert lite(cat, ["animal", "dog"]).labels[150, 225] == 0
    assert [name for name in ("собака", "perro", "Hund") if lite(cat, [name]).segments] == []


def test_description_filters_by_position_and_color(lite):
    red = data.stereo_motorcycle()[0][:, 80:720]
    image = lite.encode(np.hstack((red, red[:, ::-1, ::-1])))

    def find_sides(description):
        segments = lite(image, [description]).segments
        return ["left" if s.box[0] + s.box[2] < 1280 else "right" for s in segments]

    assert set(find_sides("motorcycle")) == {"left", "right"}
    assert find_sides("red motorcycle") == find_sides("the leftmost motorcycle") == ["left"]
    assert find_sides("blue motorcycle") == find_sides("motorcycle on the right") == ["right"]
    assert find_sides("yellow motorcycle") == []


def test_lower_threshold_only_adds_segments(lite, astronaut):
    names = ["person", "helmet", "flag", "collar"]
    strict, loose = (lite(astronaut, names, threshold=t).segments for t in (0.7, 0.2))
    assert {s.name for s in strict} <= {s.name for s in loose}
    assert len(strict) < len(loose)


@pytest.mark.parametrize("shape", [(1, 1), (3, 900), (40, 40)])
def test_blank_image_gives_no_segments(lite, shape):
    blank = np.zeros((*shape, 3), np.uint8)
    assert not lite(blank, ["hand", "red car on the left", "dog with a collar"]).segments


def test_descriptions_of_one_noun_share_source_class():
    classes = [("red car",), ("dog",), ("blue car",), ("left dog",), ("black mark",)]
    parsed = parse_descriptions(classes, [Category(("black mark",), True)])
    assert parsed.nouns == [("car",), ("dog",), ("car",), ("dog",), ("black mark",)]
    assert parsed.source_classes == [0, 1, 0, 1, 4]
    assert parsed.expressions.keys() == {0, 2, 3}


def test_adding_stuff_class_keeps_things(lite, astronaut):
    expected = lite(astronaut, "person", tasks="instance").instances
    actual = lite(astronaut, "person, wall, tree", tasks="instance").instances
    actual = [instance for instance in actual if instance.name == "person"]
    expected_areas = sorted(instance.area for instance in expected)
    assert sorted(instance.area for instance in actual) == pytest.approx(expected_areas, rel=0.05)


@pytest.mark.parametrize("exhaustive", [False, True])
def test_caller_autocast_does_not_change_result(lite, astronaut, exhaustive):
    expected = lite(astronaut, "person, flag, wall", exhaustive=exhaustive)
    lite.prepare("dog")  # evicts the cached classes
    with torch.autocast("cpu", torch.bfloat16):
        actual = lite(astronaut, "person, flag, wall", exhaustive=exhaustive)
    assert np.array_equal(actual.labels, expected.labels)
    assert actual.segments == expected.segments


def test_fine_tuning_keeps_dense_head_and_parts(lite):
    backbone = lite.predictor.stored.model.backbone
    stored = copy.copy(lite.predictor.stored)
    stored.model = copy.deepcopy(stored.model, {id(backbone): backbone}).train()
    stored.training_classes = tuple(Category((f"widget {index}",), True) for index in range(4))
    names = [category.names for category in stored.training_classes]
    vocabulary = lite.predictor.text_encoder([("dog",), ("cat",), ("cup",), ("car",)], [True] * 4)
    module = TrainingModule(stored.model, vocabulary)
    train_step = TrainStep(module, build_optimizer(stored.model, 1e-4, 0.05), max_targets=8)
    for seed in range(2):
        train_step([build_example(seed, 2)])

    original = lite.predictor.stored.model
    assert stored.compute_bank_fingerprint() != lite.predictor.get_bank_fingerprint()
    torch.testing.assert_close(
        stored.model.dense_head.state_dict(), original.dense_head.state_dict(), rtol=0, atol=0
    )
    segmenter = Segmenter(OnePassPredictor(stored, device="cpu"))
    assert segmenter.prepare(names[:1]).head.vocabulary.class_table is None
    image = segmenter.encode(data.astronaut())
    labels = segmenter(image, ["face", "hair", names[0]]).labels
    assert [labels[y, x] for x, y in ((225, 125), (215, 35))] == [0, 1]

    def compute_fine_tuned_scores(classes):
        queries = segmenter.predictor.predict(image, segmenter.prepare(classes)).compute_queries()
        return queries.probabilities[:, 0].max().item()

    expected = compute_fine_tuned_scores(names[:1])
    assert compute_fine_tuned_scores([names[0], "shirt"]) == pytest.approx(expected, abs=0.05)


def test_format_2_copy_of_lite_keeps_fingerprint_and_finds_parts(lite, astronaut, tmp_path):
    checkpoint = read_checkpoint(find_weights("lite"))
    spec = checkpoint.spec.model_dump(exclude={"architecture": set(DENSE_MODULE_NAMES)})
    tensors = {
        f"model.{key}": tensor
        for key, tensor in checkpoint.model.items()
        if not key.startswith(DENSE_MODULE_NAMES)
    }
    header = json.dumps({"format": 2, "spec": spec, "trainer": None})
    write_safetensors(tmp_path / "old.safetensors", tensors, {"eovsam": header})
    segmenter = Segmenter.from_pretrained(tmp_path / "old.safetensors", device="cpu")
    release_fingerprint = "e0806431f118d52f"  # of lite in release 0.3, which its banks store
    assert segmenter.predictor.get_fingerprint() == release_fingerprint
    assert lite.predictor.get_bank_fingerprint() == release_fingerprint
    assert np.array_equal(segmenter(astronaut, "face").labels, lite(astronaut, "face").labels)
