"""Sampling of present and absent names."""

import random

import pytest

from eovsam.structures.vocabulary import load_builtin_vocabulary
from eovsam.training.dense_head import names
from eovsam.training.dense_head.names import ImageClasses

SYNONYMS = load_builtin_vocabulary("coco_panoptic").synonyms[:80]
INDICES = {synonyms[0]: index for index, synonyms in enumerate(SYNONYMS)}


def build_exhaustive_classes(*present_names):
    present = [INDICES[name] for name in present_names]
    return ImageClasses(SYNONYMS, present, unlabeled=[i for i in range(80) if i not in present])


def sample_absent_names(classes, score_names=lambda names: [0.0] * len(names)):
    random.seed(0)
    draws = (names.sample_absent_classes(classes, 20, score_names) for _ in range(100))
    return [sampled.names[0] for draw in draws for sampled in draw]


def test_present_classes_include_hypernyms_and_translations():
    random.seed(0)
    classes = build_exhaustive_classes("cat", "dog")
    labels = [INDICES[name] for name in ("cat", "dog", "cat")]
    instances = {
        sampled.names[0]: sampled.instances
        for _ in range(200)
        for sampled in names.sample_present_classes(classes, labels, 3)
    }
    assert instances["animal"] == (0, 1, 2)
    assert instances["Katze"] == instances["cat"] == (0, 2)
    assert "vehicle" not in instances


@pytest.mark.parametrize(
    ("best_names", "expected"),
    [
        (["woman", "woman", "man"], {"man": (2,), "woman": (0,)}),
        (["man", "woman", "man"], {"man": (0, 2), "woman": ()}),
    ],
)
def test_subclasses_divide_only_the_instances_of_their_class(best_names, expected):
    random.seed(0)
    classes = build_exhaustive_classes("person", "dog")
    labels = [INDICES[name] for name in ("person", "dog", "person")]
    draws = (
        names.sample_subclasses(classes, labels, lambda x: list(map(x.index, best_names)))
        for _ in range(50)
    )
    assert {sampled.names[0]: sampled.instances for draw in draws for sampled in draw} == expected


def test_absent_names_exclude_the_labels_and_their_relatives():
    absent_names = set(sample_absent_names(build_exhaustive_classes("dog")))
    assert {"cat", "face"} <= absent_names  # there is no person, and thus no face
    assert any(not name.isascii() for name in absent_names)  # translations
    assert absent_names.isdisjoint({"dog", "chien", "puppy", "animal", "paw"})


def test_unlabeled_classes_of_a_federated_dataset_are_not_negatives(monkeypatch):
    monkeypatch.setattr(names, "_list_random_nouns", lambda: ["anvil"])
    classes = ImageClasses([("jacket",), ("coat",), ("belt",)], present=[0], listed_absent=[1])
    assert set(sample_absent_names(classes)) == {"coat", "anvil"}


def test_high_scoring_names_are_sampled_more_often():
    absent_names = sample_absent_names(
        build_exhaustive_classes("dog"), lambda names: [float(x == "donut") for x in names]
    )
    assert absent_names.count("donut") > 3 * absent_names.count("broccoli")


@pytest.mark.parametrize("name", ["собака", "perro", "Hund", "catcher's mitt", "ponytail", "dent"])
def test_documented_test_names_are_not_training_names(name):
    assert name not in names.list_auxiliary_names()
