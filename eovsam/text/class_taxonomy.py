"""Table lookups for class names: the COCO classes that they include, and thing or stuff."""

import csv
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from eovsam.structures.class_names import normalize_class_name
from eovsam.structures.vocabulary import Category, load_builtin_vocabulary
from eovsam.text.lexicon import list_nouns

HYPERNYMS_PATH = Path(__file__).parent / "broad_names.tsv"
STUFF_WORDS_PATH = Path(__file__).parent / "stuff_words.txt"


@cache
def load_coco_classes() -> dict[str, Category]:
    """Load the COCO Panoptic categories.

    Returns:
        The categories by label. The result is cached and must not be modified.
    """
    coco = load_builtin_vocabulary("coco_panoptic")
    rows = zip(coco.labels, coco.synonyms, coco.is_thing, strict=True)
    return {
        label: Category(names=names, is_thing=bool(is_thing)) for label, names, is_thing in rows
    }


def includes_coco_classes(training_classes: Sequence[Category]) -> bool:
    """Check whether a model was trained on all COCO Panoptic classes.

    Args:
        training_classes: The model's training classes.

    Returns:
        Whether the label or first synonym of every COCO class is the first name of one of them.
    """
    first_names = {category.names[0] for category in training_classes}
    return all(
        label in first_names or category.names[0] in first_names
        for label, category in load_coco_classes().items()
    )


@cache
def _load_hypernym_table() -> dict[str, tuple[str, ...]]:
    with open(HYPERNYMS_PATH, encoding="utf-8", newline="") as file:
        return {
            normalize_class_name(name): tuple(row["covers"].split("|"))
            for row in csv.DictReader(file, delimiter="\t")
            for name in row["names"].split("|")
        }


def get_coco_hyponyms(name: str) -> tuple[str, ...]:
    """Look up the COCO classes that a hypernym, such as `animal`, includes.

    Args:
        name: A class name, in any case or number.

    Returns:
        Their COCO labels; empty if `name` is not in broad_names.tsv.
    """
    return _load_hypernym_table().get(normalize_class_name(name), ())


@cache
def _load_is_thing_table() -> dict[str, bool]:
    """Map normalized names to is_thing, from the lexicon, else the benchmarks, else stuff words."""
    table = dict.fromkeys(
        map(normalize_class_name, STUFF_WORDS_PATH.read_text("utf-8").split()), False
    )
    for vocabulary in map(load_builtin_vocabulary, ("coco_panoptic", "ade20k_150")):
        for names, is_thing in zip(vocabulary.synonyms, vocabulary.is_thing, strict=True):
            table |= {
                key: bool(is_thing) or table.get(key, False)
                for key in map(normalize_class_name, names)
            }
    return table | {
        normalize_class_name(name): noun.is_thing
        for noun in reversed(list_nouns())
        for name in noun.names
    }


def _extract_head_noun(name: str) -> str:
    """Return `road` for both `wet road` and `road with snow`."""
    phrase = re.split(r" (?:of|with|in|on|under|near|at) ", name.lower())[0]
    return re.split(r"[\s_-]", phrase)[-1]


def infer_is_thing(
    classes: Sequence[Sequence[str]],
    explicit_flags: Sequence[bool | None],
    training_classes: Sequence[Category],
) -> list[bool]:
    """Decide whether each class is a thing or stuff.

    A class without an explicit flag is looked up by its names, then by their head nouns. An unknown
    class is a thing, so that its segments are not merged.

    Args:
        classes: Each class's synonyms.
        explicit_flags: Each class's `is_thing` as the user gave it, or None to infer it.
        training_classes: The model's training classes, which override the built-in tables. They are
            ignored if they include COCO's, which treats countable lamps and doors as stuff.

    Returns:
        One `is_thing` flag per class.
    """
    custom_classes = [] if includes_coco_classes(training_classes) else training_classes
    table = _load_is_thing_table() | {
        normalize_class_name(name): category.is_thing
        for category in custom_classes
        for name in category.names
    }

    def infer_from_names(names: Sequence[str]) -> bool:
        coco = load_coco_classes()
        hyponyms = [coco[label] for name in names for label in get_coco_hyponyms(name)]
        thing_count = sum(category.is_thing for category in hyponyms)
        if len(hyponyms) > 1 and 2 * thing_count >= len(hyponyms):
            return True  # `fruit` is stuff in COCO, but includes the things `apple` and `banana`
        keys = map(normalize_class_name, (*names, *map(_extract_head_noun, names)))
        return next((table[key] for key in keys if key in table), True)

    return [
        infer_from_names(names) if flag is None else flag
        for flag, names in zip(explicit_flags, classes, strict=True)
    ]
