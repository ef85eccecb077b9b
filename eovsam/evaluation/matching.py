"""Matching of stored predictions to a ground truth, by class name and by image path."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath

from eovsam.errors import InputError
from eovsam.structures.class_names import build_name_key, normalize_class_name
from eovsam.structures.vocabulary import Vocabulary


def match_class_names(names: Sequence[str], vocabulary: Vocabulary) -> list[int]:
    """Find the class that each name refers to.

    In order of precedence, a name matches a class's label exactly, apart from case and separators,
    or apart from plurals. Then the same applies to the synonyms.

    Args:
        names: The names to look up. If they equal the labels, repeated labels match by index.
        vocabulary: The classes.

    Returns:
        A class index for each name, or -1 if it has no match.
    """
    if tuple(names) == vocabulary.labels:
        return list(range(len(names)))
    indices = [-1] * len(names)
    key_functions: tuple[Callable[[str], str], ...] = str, build_name_key, normalize_class_name
    for class_names in ([(label,) for label in vocabulary.labels], vocabulary.synonyms):
        for build_key in key_functions:
            index_by_key: dict[str, int] = {}
            for class_index, synonyms in enumerate(class_names):
                for synonym in synonyms:
                    index_by_key.setdefault(build_key(synonym), class_index)
            indices = [
                index if index >= 0 else index_by_key.get(build_key(name), -1)
                for name, index in zip(names, indices, strict=True)
            ]
    return indices


def _split_path(path: PurePath, keep_extension: bool) -> tuple[str, ...]:
    """Return the components in NFC, since macOS decomposes the characters of file names."""
    parts = *path.parent.parts, path.name if keep_extension else path.stem
    return tuple(unicodedata.normalize("NFC", part) for part in parts)


def _find_tail_matches(
    short_paths: dict[int, tuple[str, ...]], long_paths: dict[int, tuple[str, ...]]
) -> list[tuple[int, int]]:
    """List the (short, long) index pairs in which the long path ends with the short path."""
    indices_by_path = defaultdict(list)
    for index, parts in short_paths.items():
        indices_by_path[parts].append(index)
    return [
        (short_index, long_index)
        for long_index, parts in long_paths.items()
        for start in range(len(parts))
        for short_index in indices_by_path.get(parts[start:], ())
    ]


def match_image_paths(
    predicted_paths: Sequence[PurePath], true_paths: Sequence[PurePath]
) -> dict[int, int]:
    """Pair the images of the predictions with those of the ground truth.

    Equal paths are paired first, and then those of which one ends with the other, such as `a.jpg`
    and `val/a.jpg`. Each step is repeated without the extensions.

    Args:
        predicted_paths: The path of each predicted image, relative to any directory.
        true_paths: The same for the ground truth.

    Returns:
        The index into `predicted_paths` by the index into `true_paths`, in ascending key order.

    Raises:
        InputError: If an image matches several others equally well.
    """
    matches: dict[int, int] = {}
    for must_be_equal, keep_extension in (
        (True, True),
        (True, False),
        (False, True),
        (False, False),
    ):
        used_indices = set(matches.values())
        predicted = {
            index: _split_path(path, keep_extension)
            for index, path in enumerate(predicted_paths)
            if index not in used_indices
        }
        true = {
            index: _split_path(path, keep_extension)
            for index, path in enumerate(true_paths)
            if index not in matches
        }
        pairs = set(_find_tail_matches(true, predicted))
        pairs |= {(long, short) for short, long in _find_tail_matches(predicted, true)}
        for true_index, predicted_index in sorted(pairs):
            if must_be_equal and true[true_index] != predicted[predicted_index]:
                continue
            if true_index in matches or predicted_index in used_indices:
                raise InputError(
                    f"The prediction for {predicted_paths[predicted_index]} and the ground truth "
                    f"for {true_paths[true_index]} are one of several possible pairs. Make the "
                    "paths of both relative to the same directory."
                )
            matches[true_index] = predicted_index
            used_indices.add(predicted_index)
    return dict(sorted(matches.items()))
