"""Class lists, parsed from Python values, command-line strings, COCO JSON or built-in tables."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from eovsam.errors import InputError
from eovsam.structures.class_names import (
    check_plain_text_name,
    normalize_separators,
    normalize_whitespace,
)

VOCABULARY_DIRECTORY = Path(__file__).parent / "vocabularies"
THING_STUFF_SUFFIX = re.compile(r"(?<=\S) ?: ?(thing|stuff)$", re.I)
MAX_NAME_COUNT = 10_000
MAX_NAME_LENGTH = 500  # characters


@dataclass(frozen=True)
class Category:
    """A class of a dataset, or of a model's training vocabulary.

    Attributes:
        names: The class's synonyms.
        is_thing: True for a thing, False for stuff.
    """

    names: tuple[str, ...]
    is_thing: bool


# The repr of this class is hashed into the settings digest that `eovsam segment` stores. Renaming
# the class or a field would make all existing results out of date.
@dataclass(frozen=True)
class Vocabulary:
    """An ordered list of classes. Each field has one element per class.

    Attributes:
        synonyms: The names of each class. Each name is encoded separately.
        is_thing: True for a thing, False for stuff, or None to let the model decide.
        labels: The display name of each class in outputs.
        ids: The category ids from the user's class file or dataset, if it has any.

    Raises:
        InputError: There is no class, a class has no name, an id is repeated, or
            `MAX_NAME_COUNT` or `MAX_NAME_LENGTH` is exceeded.
    """

    synonyms: tuple[tuple[str, ...], ...]
    is_thing: tuple[bool | None, ...]
    labels: tuple[str, ...]
    ids: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if not self.synonyms:
            raise InputError("The class list is empty. Specify at least one class.")
        if not all(self.synonyms):
            raise InputError(f"The class at index {self.synonyms.index(())} has no name.")
        if len(self.names) > MAX_NAME_COUNT:
            raise InputError(
                f"The class list has {len(self.names):,} names, which exceeds the limit of "
                f"{MAX_NAME_COUNT:,}."
            )
        if self.ids and len(set(self.ids)) < len(self.ids):
            duplicate_id = max(self.ids, key=Counter(self.ids).__getitem__)
            raise InputError(f"Two classes have the id {duplicate_id}. Ids must be unique.")
        longest_name = max(self.names, key=len)
        if len(longest_name) > MAX_NAME_LENGTH:
            raise InputError(
                f"The class name {longest_name[:40]!r}... has {len(longest_name):,} characters, "
                f"which exceeds the limit of {MAX_NAME_LENGTH} characters."
            )

    @staticmethod
    def from_categories(categories: Sequence[Category]) -> Vocabulary:
        """Build the vocabulary of a model's training classes.

        Args:
            categories: At least one class.

        Returns:
            A vocabulary in which the first name of each class is its label.
        """
        return Vocabulary(
            tuple(category.names for category in categories),
            tuple(category.is_thing for category in categories),
            tuple(category.names[0] for category in categories),
        )

    def select_classes(self, indices: Sequence[int]) -> Vocabulary:
        """Select a subset of the classes.

        Args:
            indices: At least one class index.

        Returns:
            A vocabulary of those classes, in the order of `indices`.
        """
        return Vocabulary(
            tuple(self.synonyms[index] for index in indices),
            tuple(self.is_thing[index] for index in indices),
            tuple(self.labels[index] for index in indices),
            tuple(self.ids[index] for index in indices) if self.ids else None,
        )

    def __len__(self) -> int:
        return len(self.synonyms)

    @property
    def names(self) -> list[str]:
        """The synonyms of all classes, flattened in class order."""
        return [name for names in self.synonyms for name in names]


Classes = Vocabulary | str | Iterable[str | Sequence[str]]


def _split_synonyms(entry: str | Sequence[str]) -> tuple[str, ...]:
    names = entry.split("|") if isinstance(entry, str) else entry
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise InputError(f"Each class must be a name or a list of names, got {entry!r}.")
    return tuple(normalize_whitespace(name) for name in names if name.strip())


def _extract_is_thing(names: tuple[str, ...]) -> tuple[tuple[str, ...], bool | None]:
    """Remove thing/stuff tags from `names`, and return the remaining names and `is_thing`.

    A tag is a suffix, as in `crowd:stuff`, or a last element, as from a table's last column.
    """
    tags = [tag.lower() for name in names for tag in THING_STUFF_SUFFIX.findall(name)]
    names = tuple(THING_STUFF_SUFFIX.sub("", name) for name in names)
    if names[1:] and names[-1].lower() in ("thing", "stuff"):
        names, tags = names[:-1], [*tags, names[-1].lower()]
    if len(set(tags)) > 1:
        raise InputError(f"The class {names[0]!r} is marked as both a thing and stuff.")
    return names, tags[0] == "thing" if tags else None


def to_vocabulary(classes: Classes) -> Vocabulary:
    """Convert any supported class specification to a `Vocabulary`.

    Args:
        classes: A list such as `["dog", ["sofa", "couch"]]`, a string such as
            `"dog, sofa|couch"`, a built-in vocabulary name such as `"voc20"`, or a `Vocabulary`.
            Each list element is one class, and its commas are part of its name.

    Returns:
        The vocabulary. The first synonym of each parsed class is its label.

    Raises:
        InputError: `classes` is a file name, is unordered, or has an invalid class.
    """
    if isinstance(classes, Vocabulary):
        return classes
    if isinstance(classes, str):
        if classes.lower() in list_builtin_vocabularies():
            return load_builtin_vocabulary(classes)
        if classes.lower().endswith((".txt", ".csv", ".tsv", ".json", ".yaml", ".yml")):
            raise InputError(
                f"classes must be class names, got the file name {classes!r}. Use --classes-file "
                "or read_class_file."
            )
        items = re.split(r"[,;\t\n]", normalize_separators(classes))
        classes = [item for item in items if item.strip()]
        for item in items:
            check_plain_text_name(item[:MAX_NAME_LENGTH])
    if not isinstance(classes, Iterable) or isinstance(classes, set | frozenset):
        raise InputError(f"classes must be an ordered list of names, got {classes!r}.")
    entries = [_extract_is_thing(_split_synonyms(entry)) for entry in classes]
    synonyms = tuple(names for names, _ in entries)
    labels = tuple(names[0] if names else "" for names in synonyms)
    return Vocabulary(synonyms, tuple(is_thing for _, is_thing in entries), labels)


def parse_integer(value: Any) -> int:
    """Parse a JSON integer, which some annotation tools write as `"480"` or `480.0`.

    Args:
        value: A decoded JSON value.

    Returns:
        The integer.

    Raises:
        InputError: `value` does not represent an integer.
    """
    if isinstance(value, int):
        return value
    if isinstance(value, str | float) and (match := re.fullmatch(r"(-?\d+)(\.0*)?", str(value))):
        return int(match[1])
    raise InputError(f"Expected an integer, got {value!r}.")


def _is_placeholder(first: Mapping[str, Any], others: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether `first` is category 0 of Roboflow (project name) or labelme (background)."""
    if parse_integer(first["id"]) != 0 or not others:
        return False
    name = first["name"]
    is_root = first.get("supercategory") != name and all(
        category.get("supercategory") == name for category in others
    )
    return is_root or name in ("_background_", "__background__")


def parse_coco_categories(
    categories: Sequence[Mapping[str, Any]], annotations: Iterable[Mapping[str, Any]] = ()
) -> Vocabulary:
    """Build a vocabulary from COCO JSON.

    Args:
        categories: The `categories` list.
        annotations: The `annotations` list, in instance or panoptic format. A placeholder category
            with id 0 is dropped unless an annotation uses it.

    Returns:
        The classes, sorted by category id.

    Raises:
        InputError: A name is invalid, or an id is repeated or not an integer.
    """
    categories = sorted(categories, key=lambda category: parse_integer(category["id"]))
    if categories and _is_placeholder(categories[0], categories[1:]):
        segments = (
            segment for entry in annotations for segment in entry.get("segments_info", [entry])
        )
        if all(parse_integer(segment["category_id"]) != 0 for segment in segments):
            categories = categories[1:]
    return replace(
        to_vocabulary(category["name"] for category in categories),
        is_thing=tuple(
            parse_integer(category["isthing"]) != 0 if "isthing" in category else None
            for category in categories
        ),
        ids=tuple(parse_integer(category["id"]) for category in categories),
    )


@cache
def list_builtin_vocabularies() -> list[str]:
    """List the benchmark vocabularies that ship with the package.

    Returns:
        Their names, sorted.
    """
    return sorted(path.stem for path in VOCABULARY_DIRECTORY.glob("*.tsv"))


@cache
def load_label_table(name: str) -> list[dict[str, str]]:
    """Load the table of a built-in vocabulary.

    Args:
        name: One of `list_builtin_vocabularies()`, in any case.

    Returns:
        One row per training id, with the keys `raw_id`, `is_thing`, `name` and `synonyms`.

    Raises:
        InputError: `name` is unknown.
    """
    if name.lower() not in list_builtin_vocabularies():
        choices = ", ".join(list_builtin_vocabularies())
        raise InputError(f"Unknown vocabulary {name!r}: choose from {choices}.")
    with open(VOCABULARY_DIRECTORY / f"{name.lower()}.tsv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


@cache
def load_builtin_vocabulary(name: str) -> Vocabulary:
    """Load a benchmark's classes.

    Args:
        name: One of `list_builtin_vocabularies()`, in any case.

    Returns:
        The classes in training id order.

    Raises:
        InputError: `name` is unknown.
    """
    rows = load_label_table(name)
    return Vocabulary(
        tuple(tuple((row["synonyms"] or row["name"]).split("|")) for row in rows),
        tuple(row["is_thing"] == "1" if row["is_thing"] else None for row in rows),
        tuple(row["name"] for row in rows),
    )
