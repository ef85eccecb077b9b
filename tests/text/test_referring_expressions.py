"""Parsing referring expressions."""

import pytest

from eovsam.text.referring_expressions import (
    NounPhrase,
    ReferringExpression,
    parse_referring_expression,
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pink frisbee", ReferringExpression(NounPhrase("frisbee", ("pink",)))),
        ("a black and gray cat", ReferringExpression(NounPhrase("cat", ("black", "grey")))),
        (
            "man in a green shirt",
            ReferringExpression(NounPhrase("man"), NounPhrase("shirt", ("green",))),
        ),
        ("cup at the top left", ReferringExpression(NounPhrase("cup"), None, ("left", "top"))),
        (
            "the largest red car",
            ReferringExpression(NounPhrase("car", ("red",)), None, ("largest",)),
        ),
        ("left upper arm", ReferringExpression(NounPhrase("upper arm"), None, ("left",))),
        (
            "dog with a ball in front",
            ReferringExpression(NounPhrase("dog"), NounPhrase("ball"), ("nearest",)),
        ),
        (
            "giraffe on a red motorcycle",
            ReferringExpression(NounPhrase("giraffe"), NounPhrase("red motorcycle")),
        ),
        (
            "okapi in a red hat",
            ReferringExpression(NounPhrase("okapi"), NounPhrase("hat", ("red",))),
        ),
        ("old dark blue car", ReferringExpression(NounPhrase("old car", ("blue",)))),
        ("black top hat", ReferringExpression(NounPhrase("top hat", ("black",)))),
        ("left orange tree", ReferringExpression(NounPhrase("orange tree"), None, ("left",))),
        ("top bowl", ReferringExpression(NounPhrase("bowl"), None, ("top",))),
        ("orange cat", ReferringExpression(NounPhrase("cat", ("orange",)))),
    ],
)
def test_parse_expression_extracts_colors_modifier_and_positions(text, expected):
    assert parse_referring_expression(text) == expected


@pytest.mark.parametrize(
    "name",
    [
        *("orange", "top", "upper arm", "chest of drawers", "bunch of bananas", "front door"),
        *("top hat", "orange tree", "Blue Whales", "orange juice carton", "slice of red pepper"),
        *("猫", ""),
    ],
)
def test_parse_plain_name_returns_none(name):
    assert parse_referring_expression(name) is None
