"""Sampling of the names that one training image is queried with."""

import csv
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from eovsam.structures.vocabulary import load_builtin_vocabulary
from eovsam.text.lexicon import find_head_noun_senses, load_noun_sections

# A model wrote this table. Its relations between classes and names are:
#   hypernym: the name is the union of the classes.
#   dependent: the name is absent wherever all the classes are.
#   translation: the name is the class in another language.
#   paraphrase: the name is the class, often with a word for what is usually around it.
#   partition: the names are subclasses that divide the instances of the class.
NAME_RELATIONS_PATH = Path(__file__).parent / "model_written_names.tsv"
HYPERNYM_PROBABILITY = 0.3
REWORDING_PROBABILITIES = {"paraphrase": 0.3, "translation": 0.25}
SYNONYM_PROBABILITY = 0.25
PARTITION_PROBABILITY = 0.4
HARD_NEGATIVE_MEAN_RANK = 3.0

type Names = tuple[str, ...]


@dataclass(frozen=True)
class ImageClasses:
    """What the labels of one image say about the classes of its dataset.

    Attributes:
        synonyms: The names of each class of the dataset.
        present: The indices of the classes that are labeled in the image.
        listed_absent: The indices of the classes that the labels list as absent.
        unlabeled: The indices of the classes that the dataset labels wherever they occur, and that
            have no label in the image.
    """

    synonyms: Sequence[Names]
    present: Sequence[int]
    listed_absent: Sequence[int] = ()
    unlabeled: Sequence[int] = ()


class SampledClass(NamedTuple):
    """One class that an image is queried with.

    Attributes:
        names: Its synonyms.
        instances: The indices of the image's targets that belong to it. Empty if it is absent.
    """

    names: Names
    instances: tuple[int, ...] = ()


@cache
def _load_relation(relation: str) -> dict[Names, Names]:
    """Return the names of each group of classes, from the table's rows for `relation`."""
    with open(NAME_RELATIONS_PATH, encoding="utf-8", newline="") as file:
        return {
            tuple(row["classes"].split("|")): tuple(row["names"].split("|"))
            for row in csv.DictReader(file, delimiter="\t")
            if row["relation"] == relation
        }


@cache
def _list_random_nouns() -> list[str]:
    """List the lexicon's most specific objects, and the ADE20K-847 names that it lacks."""
    nouns = load_noun_sections()[0].nouns.values()
    ade_names = (names[0] for names in load_builtin_vocabulary("ade20k_847").synonyms)
    return sorted(
        {noun.names[0] for noun in nouns if noun.is_thing and not noun.hyponyms}
        | {name for name in ade_names if not find_head_noun_senses(name)}
    )


def list_auxiliary_names() -> list[str]:
    """List the names that the samplers can return in addition to those of the dataset.

    Returns:
        Random nouns, and the names of the model-written table.
    """
    tables = map(_load_relation, ("hypernym", "dependent", "partition", *REWORDING_PROBABILITIES))
    table_names = [name for table in tables for names in table.values() for name in names]
    return _list_random_nouns() + table_names


def _find_related_names(names: Collection[str]) -> set[str]:
    """Return `names` with their synonyms, hypernyms, hyponyms and confusable nouns."""
    return set(names) | {
        related_name
        for name in names
        for noun in find_head_noun_senses(name)
        for related in (*noun.list_subtree(), *noun.list_ancestors(), *noun.confusable_nouns)
        for related_name in related.names
    }


def _sample_wording(synonyms: Names) -> Names:
    """Return a paraphrase or translation of a class, all its synonyms, or only its first name."""
    for relation, probability in REWORDING_PROBABILITIES.items():
        alternatives = _load_relation(relation).get(synonyms[:1])
        if alternatives and random.random() < probability:
            return (random.choice(alternatives),)
    return synonyms if random.random() < SYNONYM_PROBABILITY else synonyms[:1]


def sample_present_classes(
    classes: ImageClasses, labels: Sequence[int], max_count: int
) -> list[SampledClass]:
    """Sample labeled classes and their hypernyms, with Python's global random generator.

    Args:
        classes: The labels of the image.
        labels: The class index of each target.
        max_count: The maximum number of classes.

    Returns:
        Distinct classes, each with at least one instance.
    """
    label_names = [classes.synonyms[label][0] for label in labels]
    groups: list[tuple[Names, Names]] = [
        ((classes.synonyms[i][0],), classes.synonyms[i]) for i in classes.present
    ]
    dataset_names = {names[0] for names in classes.synonyms}
    groups += [
        (hyponyms, names)
        for hyponyms, names in _load_relation("hypernym").items()
        if dataset_names.issuperset(hyponyms)
        and not set(hyponyms).isdisjoint(label_names)
        and random.random() < HYPERNYM_PROBABILITY
    ]
    return [
        SampledClass(
            _sample_wording(names),
            tuple(index for index, name in enumerate(label_names) if name in members),
        )
        for members, names in random.sample(groups, min(max_count, len(groups)))
    ]


def sample_subclasses(
    classes: ImageClasses,
    labels: Sequence[int],
    classify_targets: Callable[[Names], Sequence[int]],
) -> list[SampledClass]:
    """Sample subclasses such as `woman`, whose instances are model-labelled.

    Args:
        classes: The labels of the image.
        labels: The class index of each target.
        classify_targets: Returns the index of the best-matching name for each target.

    Returns:
        At most one subclass of each class that has a partition. It may be absent.
    """
    subclasses = []
    for label in classes.present:
        names = _load_relation("partition").get(classes.synonyms[label][:1])
        if names and random.random() < PARTITION_PROBABILITY:
            choice = random.randrange(len(names))
            pairs = enumerate(zip(labels, classify_targets(names), strict=True))
            instances = tuple(index for index, pair in pairs if pair == (label, choice))
            subclasses.append(SampledClass((names[choice],), instances))
    return subclasses


def _list_absent_classes(classes: ImageClasses, related_names: set[str]) -> list[Names]:
    """List the classes and dependent names that the labels show to be absent."""
    inferred = [classes.synonyms[index] for index in classes.unlabeled]
    unlabeled_names = {names[0] for names in inferred}
    for parents, names in _load_relation("dependent").items():
        if unlabeled_names.issuperset(parents):
            inferred += [(name,) for name in names]
    listed = [classes.synonyms[index] for index in classes.listed_absent]
    return listed + [names for names in inferred if names[0] not in related_names]


def sample_absent_classes(
    classes: ImageClasses, max_count: int, score_names: Callable[[list[str]], list[float]]
) -> list[SampledClass]:
    """Sample negatives, with Python's global random generator.

    A third each are classes that the labels show to be absent, the highest-scoring of those, and
    random nouns. A random noun is only known to be unrelated to every labeled class.

    Args:
        classes: The labels of the image.
        max_count: The number of draws. Repeated and related names are discarded.
        score_names: Returns the similarity of each name to the image.

    Returns:
        Distinct classes without instances.
    """
    related_names = _find_related_names([classes.synonyms[index][0] for index in classes.present])
    absent = _list_absent_classes(classes, related_names)
    scores = score_names([names[0] for names in absent]) if absent else []
    ranked = [names for _, names in sorted(zip(scores, absent, strict=True), reverse=True)]
    nouns = [(name,) for name in _list_random_nouns() if name not in related_names]

    def draw_class() -> Names:
        source = random.choice(("absent", "hardest", "nouns"))
        if source == "nouns" or not absent:
            return random.choice(nouns)
        if source == "absent":
            return random.choice(absent)
        return ranked[int(random.expovariate(1 / HARD_NEGATIVE_MEAN_RANK)) % len(ranked)]

    draws = [draw_class() for _ in range(max_count)]
    return [SampledClass(_sample_wording(names)) for names in dict.fromkeys(draws)]
