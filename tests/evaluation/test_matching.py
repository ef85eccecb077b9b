"""Matching of class names and image paths."""

from pathlib import PurePath

import pytest

from eovsam.errors import InputError
from eovsam.evaluation.matching import match_class_names, match_image_paths
from eovsam.structures.vocabulary import to_vocabulary


def test_labels_take_precedence_over_plurals_and_synonyms():
    vocabulary = to_vocabulary("bench|glasses|seat, glass, glasses, potted plant")
    names = ["glasses", "Glass", "potted_plants", "seat", "okapi"]
    assert match_class_names(names, vocabulary) == [2, 1, 3, 0, -1]
    assert match_class_names(["door", "door"], to_vocabulary(["door", "door"])) == [0, 1]


@pytest.mark.parametrize(
    ("predicted", "true", "expected"),
    [
        ("b/x.jpg a/x.jpg", "a/x.jpg c/x.jpg", {0: 1}),
        ("x.png x.jpg", "x.jpg x.png", {0: 1, 1: 0}),
        ("x.heic val/y.jpg", "val/x.png y.jpg", {0: 0, 1: 1}),
        ("x.jpg", "a/x.jpg x.jpg", {1: 0}),
        ("e\u0301.jpg", "\u00e9.jpg", {0: 0}),
    ],
)
def test_image_paths_match(predicted, true, expected):
    paths = ([PurePath(name) for name in names.split()] for names in (predicted, true))
    assert match_image_paths(*paths) == expected


def test_ambiguous_image_path_is_refused():
    with pytest.raises(InputError, match="several possible pairs"):
        match_image_paths([PurePath("x.jpg")], [PurePath("a/x.jpg"), PurePath("b/x.jpg")])
