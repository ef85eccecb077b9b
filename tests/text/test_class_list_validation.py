"""Plain text that is not clearly a list of class names is refused."""

import pytest

from eovsam.errors import InputError
from eovsam.structures.vocabulary import (
    list_builtin_vocabularies,
    load_builtin_vocabulary,
    to_vocabulary,
)
from eovsam.text.class_list_parser import parse_class_text


@pytest.mark.parametrize(
    "text",
    [
        "0 0 0 background\n250 50 83 dog",
        "0 0 0\t\tbackground\n250 50 83\tdog",
        "background 0 0 0\ndog  250 50  83",
    ],
)
def test_space_separated_colors_are_removed(text):
    vocabulary = parse_class_text(text, is_table=False)
    assert (vocabulary.labels, vocabulary.ids) == (("background", "dog"), None)


@pytest.mark.parametrize(
    "text",
    [
        "cat . dog . sofa .",
        "cat. dog. sofa",
        "a cat. a remote control.",
        "Cat. Dog.",
        "cat.dog.sofa",
        "['cat', 'dog']",
        "item {\n  id: 1\n  name: 'dog'\n}",
        "<label>dog</label>\n<label>cat</label>",
        "images/a.jpg\nimages/b.jpg",
        "dog #fa3253\ncat #33ddff",
        "0 250 50 83 dog\n1 51 221 255 cat",
        "0 0.5 0.5 0.2 0.2\n1 0.1 0.1 0.3 0.3",
    ],
)
def test_non_name_text_is_refused(text):
    with pytest.raises(InputError):
        to_vocabulary(text)
    with pytest.raises(InputError):
        parse_class_text(text, is_table=False)


def test_real_names_are_accepted():
    names = ["St. Bernard", "U.S. flag", "Mr. Potato Head", "3.5 inch disk", "bat (animal)", "7"]
    names += ["sign [stop]", "Boeing 737 800", "a man in a hat.", "dog.n.01"]
    for vocabulary in map(load_builtin_vocabulary, list_builtin_vocabularies()):
        names += [name for name in vocabulary.names if "," not in name and ";" not in name]
    assert len(to_vocabulary(", ".join(names))) == len(names)


def test_list_items_are_not_checked():
    assert to_vocabulary(["cat . dog ."]).labels == ("cat . dog .",)
