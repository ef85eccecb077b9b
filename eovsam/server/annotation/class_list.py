"""Operations on a project's class list. They address classes by name, so concurrent edits merge."""

import itertools
from collections.abc import Iterable, Sequence

from eovsam.errors import InputError
from eovsam.server.annotation.schemas import ExampleReference, ProjectClass
from eovsam.server.routes import check_name_count
from eovsam.structures.class_names import build_name_key
from eovsam.structures.vocabulary import Vocabulary

MAX_EXAMPLES_PER_CLASS = 5
type ProjectClasses = tuple[ProjectClass, ...]


def convert_to_project_classes(vocabulary: Vocabulary) -> list[ProjectClass]:
    """Convert a vocabulary to class list entries.

    Args:
        vocabulary: The classes.

    Returns:
        One entry per class, with the default color and no examples.
    """
    category_ids = vocabulary.ids or [None] * len(vocabulary)
    rows = zip(
        vocabulary.labels, vocabulary.synonyms, vocabulary.is_thing, category_ids, strict=True
    )
    return [
        ProjectClass(name=name, synonyms=synonyms, is_thing=is_thing, id=category_id)
        for name, synonyms, is_thing, category_id in rows
    ]


def convert_to_vocabulary(classes: Sequence[ProjectClass]) -> Vocabulary:
    """Convert class list entries to a vocabulary.

    Args:
        classes: At least one entry.

    Returns:
        A vocabulary with the same order, and without category ids.
    """
    return Vocabulary(
        tuple(entry.synonyms for entry in classes),
        tuple(entry.is_thing for entry in classes),
        tuple(entry.name for entry in classes),
    )


def merge_classes(classes: ProjectClasses, new_classes: Iterable[ProjectClass]) -> ProjectClasses:
    """Append new classes, each with the lowest unused color index.

    A class whose normalized name is already listed keeps its index, name, color and examples. Its
    `is_thing`, `id` and `synonyms` are updated if the new entry specifies them.

    Args:
        classes: The current list.
        new_classes: The entries to add.

    Returns:
        The merged list.

    Raises:
        InputError: If the merged list has too many names.
    """
    classes_by_key = {build_name_key(entry.name): entry for entry in classes}
    used_colors = {entry.colour for entry in classes}
    unused_colors = (index for index in itertools.count() if index not in used_colors)
    for new_entry in new_classes:
        key = build_name_key(new_entry.name)
        if existing_entry := classes_by_key.get(key):
            optional_fields = {"is_thing": new_entry.is_thing, "id": new_entry.id}
            updates: dict = {
                field: value for field, value in optional_fields.items() if value is not None
            }
            updates |= {"synonyms": new_entry.synonyms} if len(new_entry.synonyms) > 1 else {}
            classes_by_key[key] = existing_entry.model_copy(update=updates)
        else:
            classes_by_key[key] = new_entry.model_copy(update={"colour": next(unused_colors)})
    if classes_by_key:
        check_name_count(convert_to_vocabulary(list(classes_by_key.values())))
    return tuple(classes_by_key.values())


def remove_class(classes: ProjectClasses, name: str) -> ProjectClasses:
    """Remove a class, if it is listed.

    Args:
        classes: The current list.
        name: The exact class name.

    Returns:
        The other classes.
    """
    return tuple(entry for entry in classes if entry.name != name)


def replace_examples(
    classes: ProjectClasses, name: str, examples: Iterable[ExampleReference]
) -> ProjectClasses:
    """Replace the few-shot examples of one class.

    Args:
        classes: The current list.
        name: The exact class name.
        examples: The new examples. Duplicates are dropped.

    Returns:
        The updated list.

    Raises:
        InputError: If there are more than `MAX_EXAMPLES_PER_CLASS` distinct examples.
    """
    unique_examples = tuple(dict.fromkeys(examples))
    if len(unique_examples) > MAX_EXAMPLES_PER_CLASS:
        raise InputError(
            f"The class “{name}” can have at most {MAX_EXAMPLES_PER_CLASS} examples. "
            "Remove one first."
        )
    return tuple(
        entry.model_copy(update={"examples": unique_examples}) if entry.name == name else entry
        for entry in classes
    )


def assign_category_ids(classes: Sequence[ProjectClass]) -> list[int]:
    """Assign a unique COCO category id to each class.

    Args:
        classes: The classes to export.

    Returns:
        The ids from the user's class file. Classes with a missing or duplicate id are numbered
        consecutively after the highest one.
    """
    unused_ids = itertools.count(max((entry.id or 0 for entry in classes), default=0) + 1)
    category_ids: list[int] = []
    for entry in classes:
        if entry.id is None or entry.id in category_ids:
            category_ids.append(next(unused_ids))
        else:
            category_ids.append(entry.id)
    return category_ids
