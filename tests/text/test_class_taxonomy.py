"""Inferring thing or stuff from class names, and the COCO classes that a name includes."""

import pytest
import torch

from eovsam.inference.background_classes import split_classes
from eovsam.structures.class_names import normalize_class_name
from eovsam.structures.vocabulary import Category, load_builtin_vocabulary, to_vocabulary
from eovsam.text.class_list_file import read_class_file
from eovsam.text.class_taxonomy import HYPERNYMS_PATH, infer_is_thing, load_coco_classes


@pytest.mark.parametrize(
    "variants",
    [
        ("Potted plants", "a potted-plant", "pottedplant"),
        ("sky", "skies"),
        ("shelf", "shelves"),
        ("bus", "buses"),
        ("horse", "horses"),
        ("puppy", "puppies"),
        ("bench", "benches"),
        ("wine glass", "wine glasses"),
        ("cookie", "cookies"),
        ("tv/monitor", "TV monitor"),
    ],
)
def test_spelling_variants_normalize_to_one_key(variants):
    assert len(set(map(normalize_class_name, variants))) == 1


def test_coco_classes_have_distinct_normalized_names():
    classes = [
        set(map(normalize_class_name, names))
        for names in load_builtin_vocabulary("coco_panoptic").synonyms
    ]
    assert len(set().union(*classes)) == sum(map(len, classes))


def test_hypernym_table_has_unique_names_and_valid_coco_labels():
    rows = [line.split("\t") for line in HYPERNYMS_PATH.read_text().splitlines()[1:]]
    names = [normalize_class_name(name) for row in rows for name in row[0].split("|")]
    assert len(set(names)) == len(names)
    hyponym_labels = {label for row in rows for label in row[1].split("|")}
    assert hyponym_labels <= set(load_builtin_vocabulary("coco_panoptic").labels)


def infer_flags(vocabulary):
    return infer_is_thing(vocabulary.synonyms, vocabulary.is_thing, ())


def test_countable_nouns_are_things_unless_custom_classes_override():
    countable = [(name,) for name in ("lamp", "palm tree", "door", "pillows", "old house", "tree")]
    assert all(infer_is_thing(countable, [None] * 6, list(load_coco_classes().values())))
    assert infer_is_thing([("lamp",)], [None], [Category(("lamp",), False)]) == [False]


def test_is_thing_is_inferred_from_head_noun():
    things = "fruit, red cars, tiger, dog on grass, sky lantern"
    stuff = "vegetation, Wet Roads, patch of x|snow, sky with birds, lava"
    assert infer_flags(to_vocabulary(f"{things}, {stuff}")) == [True] * 5 + [False] * 5


@pytest.mark.parametrize(
    "text",
    [
        "building|house:thing\nperson : Stuff\nthing",
        "building,house,thing\nperson,stuff\nthing",
        "name;isthing\nbuilding|house;TRUE\nperson;0\nthing;",
        "name,type,is_thing\nbuilding:thing|house,a,1.0\nperson,b,N\nthing,c,",
        "Name,Type\nbuilding|house,thing\nperson,stuff\nthing,other",
        '[["building", "house:thing"], "person:stuff", "thing"]',
    ],
)
def test_explicit_is_thing_overrides_inference(tmp_path, text):
    (tmp_path / "names").write_text(text)
    vocabulary = read_class_file(tmp_path / "names")
    assert vocabulary.synonyms == (("building", "house"), ("person",), ("thing",))
    assert infer_flags(vocabulary) == [True, False, True]


def test_split_classes_assigns_coco_class_to_narrowest_hypernym():
    names = [("Animals",), ("pet",), ("dog",), ("man",), ("person",)]
    synonyms, background, _ = split_classes(names, (), lambda names: torch.empty(0))
    assert {"horse", "zebra"} <= set(synonyms[0])
    assert "cat" in set(synonyms[1]) - set(synonyms[0])
    assert "puppy" in set(synonyms[2]) - set(synonyms[1])
    assert synonyms[3] == ("man",)
    assert "woman" in synonyms[4] and "man" not in synonyms[4]
    assert {category.names[0] for category in background} & {"car", "cat", "dog", "person"} == {
        "car"
    }


def test_split_classes_adds_sibling_nouns_to_background():
    synonyms, background, _ = split_classes([("woman",)], (), lambda names: torch.empty(0))
    assert synonyms == [("woman",)]
    assert {"man", "boy"} <= {category.names[0] for category in background}


def test_split_classes_replaces_raw_coco_labels_with_synonyms():
    raw_classes = [
        Category((label,), category.is_thing) for label, category in load_coco_classes().items()
    ]
    background = split_classes(
        [("dog",)], raw_classes, lambda names: torch.empty(0)
    ).background_classes
    names = {name for category in background for name in category.names}
    assert "tree" in names
    assert not any(name.endswith(("-merged", "-other", "-stuff")) for name in names)
