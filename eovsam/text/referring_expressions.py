"""Parsing English referring expressions, such as `the man in a green shirt on the left`."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from eovsam.structures.class_names import normalize_class_name
from eovsam.text.lexicon import find_head_noun_senses, find_noun_senses

COMPOUND_NOUNS_PATH = Path(__file__).parent / "compound_nouns.txt"
COLOR_NAMES = (
    *("black", "white", "grey", "brown", "beige", "red"),
    *("orange", "yellow", "green", "blue", "purple", "pink"),
)
COLOR_SYNONYMS = {
    "gray": "grey",
    "silver": "grey",
    "tan": "beige",
    "violet": "purple",
    "navy": "blue",
}
ANY_COLOR_WORD = "|".join((*COLOR_NAMES, *COLOR_SYNONYMS))
SHADE_WORDS = "light|dark|bright|pale|deep"
COLOR_PATTERN = re.compile(
    rf"\b(?:(?:(?:{SHADE_WORDS})[ -])?(?:{ANY_COLOR_WORD})(?:,? and |, |-| ))+(?=\S)"
)
# Position -> the words for it in a trailing phrase, such as `on the left`.
POSITION_NOUNS = {
    "left": "left",
    "right": "right",
    "top": "top",
    "bottom": "bottom",
    "middle": "middle|cent(?:re|er)",
    "nearest": "front|foreground",
    "farthest": "back|background|distance",
}
# Position -> the words for it before a noun, such as `leftmost`.
POSITION_ADJECTIVES = {
    "left": "left(?:most)?",
    "right": "right(?:most)?",
    "top": "top(?:most)?|upper|highest",
    "bottom": "bottom|lowe(?:r|st)",
    "middle": "middle|cent(?:re|er|ral)",
    "nearest": "neare(?:r|st)|close(?:r|st)",
    "farthest": "f[au]rthe(?:r|st)",
    "largest": "large(?:r|st)|bigge(?:r|st)",
    "smallest": "smalle(?:r|st)",
}
ANY_POSITION_NOUN = "|".join(POSITION_NOUNS.values())
TRAILING_POSITION_PATTERN = re.compile(
    rf" (?:on|at|in|to) (?:the )?(?:far )?((?:(?:{ANY_POSITION_NOUN})[ -]?)+)(?:side)?$"
)
ATTRIBUTE_LINKS = ("in", "with", "of", "wearing", "holding", "carrying")
# These introduce another object, whose colors are not those of the subject's pixels.
RELATION_LINKS = (
    *("in front of", "on top of", "next to", "on", "at", "by", "near", "beside", "behind"),
    *("under", "above", "below", "over", "inside", "riding", "pulling", "pushing"),
)
LINK_PATTERN = re.compile(rf" ({'|'.join(RELATION_LINKS + ATTRIBUTE_LINKS)}) (?:an? |the )?")


class NounPhrase(NamedTuple):
    """A noun and the colors that precede it.

    Attributes:
        noun: The text without the colors.
        colors: Members of `COLOR_NAMES`.
    """

    noun: str
    colors: tuple[str, ...] = ()


class ReferringExpression(NamedTuple):
    """A parsed referring expression.

    Attributes:
        subject: The object referred to.
        modifier: What the subject wears, holds, has or is next to.
        positions: Keys of `POSITION_ADJECTIVES`.
    """

    subject: NounPhrase
    modifier: NounPhrase | None = None
    positions: tuple[str, ...] = ()


@cache
def _load_compound_nouns() -> frozenset[str]:
    lines = COMPOUND_NOUNS_PATH.read_text("utf-8").splitlines()
    entries = (entry for line in lines if not line.startswith("#") for entry in line.split(", "))
    return frozenset(map(normalize_class_name, entries))


def _is_known_noun(text: str) -> bool:
    return bool(find_noun_senses(text)) or normalize_class_name(text) in _load_compound_nouns()


def _find_compound_start(text: str) -> int:
    """Return the index of the first known noun of several words in `text`, else its length."""
    words = list(re.finditer(r"\S+", text))
    for index, first_word in enumerate(words):
        phrases = (text[first_word.start() : word.end()] for word in words[index + 1 : index + 3])
        if any(map(_is_known_noun, phrases)):
            return first_word.start()
    return len(text)


def _parse_noun_phrase(text: str) -> NounPhrase:
    """Remove the colors that precede the noun, unless they are part of it or follow a link."""
    link = LINK_PATTERN.search(text)
    limit = min(_find_compound_start(text) + 1, link.start() if link else len(text))
    match = COLOR_PATTERN.search(text, 0, limit)
    if not match:
        return NounPhrase(text)
    colors = (COLOR_SYNONYMS.get(word, word) for word in re.findall(ANY_COLOR_WORD, match[0]))
    return NounPhrase(text[: match.start()] + text[match.end() :], tuple(colors))


def _split_modifier(text: str) -> tuple[NounPhrase, NounPhrase | None]:
    """Return the subject, and the modifier after the first link word."""
    link = LINK_PATTERN.search(text)
    if not link or _is_known_noun(text):
        return _parse_noun_phrase(text), None
    subject_text, modifier_text = text[: link.start()], text[link.end() :]
    # The subject of `bunch of bananas` is not `bunch`.
    if link[1] == "of" and not find_head_noun_senses(subject_text):
        return _parse_noun_phrase(text), None
    if link[1] in RELATION_LINKS:
        return _parse_noun_phrase(subject_text), NounPhrase(modifier_text)
    return _parse_noun_phrase(subject_text), _parse_noun_phrase(modifier_text)


def _find_positions(text: str, patterns: dict[str, str]) -> list[str]:
    return [key for key, pattern in patterns.items() if re.search(rf"\b(?:{pattern})\b", text)]


def parse_referring_expression(name: str) -> ReferringExpression | None:
    """Split a class name into a subject, a modifier and positions.

    Args:
        name: A class name, in any case.

    Returns:
        The expression in lower case, or None if `name` has no color, modifier or position.
    """
    text, positions = re.sub(r"^(?:an?|the) ", "", name.lower()), []
    if _is_known_noun(text):
        return None
    if match := TRAILING_POSITION_PATTERN.search(text):
        text, positions = text[: match.start()], _find_positions(match[1], POSITION_NOUNS)
    while _find_compound_start(text) > 0:
        first_word, _, remainder = text.partition(" ")
        leading_positions = _find_positions(first_word, POSITION_ADJECTIVES)
        if not leading_positions or not find_head_noun_senses(remainder):
            break
        text, positions = remainder, positions + leading_positions
    subject, modifier = _split_modifier(text)
    if not (positions or modifier or subject.colors):
        return None
    return ReferringExpression(subject, modifier, tuple(positions))
