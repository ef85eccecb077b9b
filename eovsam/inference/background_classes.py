"""Background classes, which leave unlabeled the pixels that match none of the caller's names.

A one-pass model's probabilities are normalized over its classes. So it also runs the classes that
it knows and the caller did not name, and pools them into one background class.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from eovsam.structures.class_names import normalize_class_name
from eovsam.structures.vocabulary import Category
from eovsam.text.class_taxonomy import get_coco_hyponyms, load_coco_classes
from eovsam.text.lexicon import Noun, find_contrasting_nouns, find_noun_senses

type EncodeNames = Callable[[Sequence[str]], Tensor]  # names -> [names, C] unit embeddings
type Synonyms = tuple[str, ...]
# Tuned with lite on COCO val. The caller's classes are upweighted, because the many background
# classes accumulate probability, and the model is biased towards its training classes.
SEEN_CLASS_WEIGHT, UNSEEN_CLASS_WEIGHT = 2.0, 5.0
# A background class is downweighted by its similarity to the caller's unknown names. The bucket
# boundaries are quantiles of the known classes' nearest-neighbor similarities. "settee" exceeds
# both for "couch", and "tiger" only the first for "cat".
SIMILARITY_QUANTILES = (0.5, 0.85)
SIMILARITY_BUCKET_WEIGHTS = (1.0, 0.1, 0.0)


class ClassSplit(NamedTuple):
    """The classes that the network runs in open-set mode.

    Attributes:
        named_classes: The caller's classes, extended with the names of the classes they include.
        background_classes: The known classes that the caller did not name.
        background_weights: The weight of each background class.
    """

    named_classes: list[Synonyms]
    background_classes: list[Category]
    background_weights: list[float]


class BackgroundWeights(NamedTuple):
    """Weights of the caller's classes, which come first, against the background classes.

    Attributes:
        named_weights: [named classes]. A class with weight 0 gets no probability.
        background_weights: [all classes], 0 for the named classes.
    """

    named_weights: Tensor
    background_weights: Tensor

    @staticmethod
    def from_split(split: ClassSplit, is_seen: Tensor) -> BackgroundWeights:
        """Build the weights for a class split.

        Args:
            split: The classes.
            is_seen: [all classes] bool, whether the model was trained on each.

        Returns:
            The weights, on the device of `is_seen`.
        """
        named_count = len(split.named_classes)
        return BackgroundWeights(
            torch.where(is_seen[:named_count], SEEN_CLASS_WEIGHT, UNSEEN_CLASS_WEIGHT),
            torch.tensor([0.0] * named_count + split.background_weights, device=is_seen.device),
        )

    @staticmethod
    def build_identity(class_count: int) -> BackgroundWeights:
        """Build weights that keep the class probabilities, and give the background none.

        Args:
            class_count: The number of classes, all of which are named.

        Returns:
            The weights, on the CPU.
        """
        return BackgroundWeights(torch.ones(class_count), torch.zeros(class_count))

    def pool_probabilities(self, probabilities: Tensor) -> Tensor:
        """Pool the background classes into one class.

        Args:
            probabilities: [N, all classes + 1], void last.

        Returns:
            [N, named classes + 2]: the named classes, the background, and void.
        """
        classes, void = probabilities[:, :-1], probabilities[:, -1:]
        named = probabilities[:, : self.named_weights.shape[0]] * (self.named_weights > 0)
        named_score = (named * self.named_weights).sum(1, keepdim=True)
        background_score = classes @ self.background_weights[:, None]
        named_fraction = named_score / (named_score + background_score).clamp(min=1e-30)
        objectness = classes.sum(1, keepdim=True)
        scaled = named / named.sum(1, keepdim=True).clamp(min=1e-30) * (objectness * named_fraction)
        return torch.cat((scaled, objectness * (1 - named_fraction), void), 1)


def _normalize_names(names: Iterable[str]) -> frozenset[str]:
    return frozenset(map(normalize_class_name, names))


def _find_unknown_classes(
    classes: Sequence[Synonyms], known_classes: Iterable[Category]
) -> list[Synonyms]:
    """Return the classes that have no name in common with `known_classes`."""
    known_names = _normalize_names(name for category in known_classes for name in category.names)
    return [names for names in classes if known_names.isdisjoint(_normalize_names(names))]


def _collect_known_classes(
    classes: Sequence[Synonyms], training_classes: Sequence[Category]
) -> list[Category]:
    """Return the training classes, plus COCO's if `classes` has any class outside them."""
    coco = load_coco_classes()
    # A model may have been trained on raw labels such as `tree-merged`, which are poor prompts.
    known_classes = [
        coco.get(category.names[0], category) if len(category.names) == 1 else category
        for category in training_classes
    ]
    if not _find_unknown_classes(classes, known_classes):
        return known_classes
    coco_names = [(label, *category.names) for label, category in coco.items()]
    untrained_labels = {names[0] for names in _find_unknown_classes(coco_names, known_classes)}
    return known_classes + [coco[label] for label in coco if label in untrained_labels]


def _compute_background_weights(
    known_classes: Sequence[Category], unknown_names: Sequence[str], encode_names: EncodeNames
) -> list[float]:
    """Return each known class's weight, which decreases with its similarity to `unknown_names`."""
    if not unknown_names:
        return [1.0] * len(known_classes)
    name_counts = torch.tensor([len(category.names) for category in known_classes])
    class_of_name = torch.repeat_interleave(name_counts)
    embeddings = encode_names([name for category in known_classes for name in category.names])
    is_same_class = class_of_name[:, None] == class_of_name
    neighbor_similarities = (embeddings @ embeddings.T).masked_fill(is_same_class, -1).amax(1)
    name_similarities = (embeddings @ encode_names(unknown_names).T).amax(1)
    class_similarities = torch.zeros(len(known_classes)).scatter_reduce(
        0, class_of_name, name_similarities, "amax"
    )
    boundaries = neighbor_similarities.quantile(torch.tensor(SIMILARITY_QUANTILES))
    buckets = torch.bucketize(class_similarities, boundaries)
    return [SIMILARITY_BUCKET_WEIGHTS[bucket] for bucket in buckets.tolist()]


def _find_superclasses(classes: Sequence[Synonyms]) -> dict[str, int]:
    """Map a COCO class's normalized first name to the narrowest of `classes` that includes it."""
    coco = load_coco_classes()
    inclusions = [
        (len(labels), index, normalize_class_name(coco[label].names[0]))
        for index, names in enumerate(classes)
        for labels in map(get_coco_hyponyms, names)
        for label in labels
    ]
    return {key: index for _, index, key in sorted(inclusions, reverse=True)}


def _find_sibling_nouns(
    classes: Sequence[Synonyms], known_classes: Sequence[Category]
) -> list[Noun]:
    """Return the unnamed siblings of named subclasses: `man` and `child` for `woman`."""
    known_nouns = {
        noun
        for category in known_classes
        if category.is_thing
        for noun in find_noun_senses(category.names[0])
    }
    named_nouns = [noun for names in classes for name in names for noun in find_noun_senses(name)]
    included_nouns = {
        hyponym
        for noun in named_nouns
        if noun not in known_nouns
        for hyponym in noun.list_subtree()
    }
    subclass_nouns = (
        noun
        for names in classes
        if known_nouns.isdisjoint(sense for name in names for sense in find_noun_senses(name))
        for noun in find_noun_senses(names[0])
    )
    siblings = dict.fromkeys(
        sibling for noun in subclass_nouns for sibling in find_contrasting_nouns(noun, known_nouns)
    )
    return [noun for noun in siblings if noun not in included_nouns]


def split_classes(
    classes: Sequence[Synonyms], training_classes: Sequence[Category], encode_names: EncodeNames
) -> ClassSplit:
    """Merge each known class into the caller's class that equals or includes it, if there is one.

    The other known classes become background classes.

    Args:
        classes: The synonyms of each of the caller's classes.
        training_classes: The classes that the model was trained on.
        encode_names: Maps names to unit text embeddings.

    Returns:
        The named and background classes.
    """
    known_classes = _collect_known_classes(classes, training_classes)
    superclasses = _find_superclasses(classes)
    indices_by_name = defaultdict(set)  # normalized name -> the caller's classes that have it
    for index, names in enumerate(classes):
        for key in _normalize_names(names):
            indices_by_name[key].add(index)
    unknown_names = [
        name
        for names in _find_unknown_classes(classes, known_classes)
        for name in names
        if not get_coco_hyponyms(name)
    ]
    known_weights = _compute_background_weights(known_classes, unknown_names, encode_names)
    named_classes, background_classes, background_weights = list(classes), [], []
    for category, weight in zip(known_classes, known_weights, strict=True):
        first_name = normalize_class_name(category.names[0])
        matches = {
            index for key in _normalize_names(category.names) for index in indices_by_name[key]
        }
        if not matches and first_name not in superclasses:
            if weight:
                background_classes.append(category)
                background_weights.append(weight)
        # Do not merge on a later synonym alone, which may be narrower (`puppy`), or when several
        # of the caller's classes subdivide the known class.
        elif not matches or (
            len(matches) == 1
            and (indices_by_name[first_name] or {superclasses.get(first_name)} == matches)
        ):
            index = matches.pop() if matches else superclasses[first_name]
            named_classes[index] = tuple(dict.fromkeys((*named_classes[index], *category.names)))
    for noun in _find_sibling_nouns(classes, known_classes):
        if any(indices_by_name[normalize_class_name(name)] for name in noun.names):
            continue
        if ancestor_indices := [
            index
            for ancestor in noun.list_ancestors()
            for name in ancestor.names
            for index in indices_by_name[normalize_class_name(name)]
        ]:
            named_classes[ancestor_indices[0]] += noun.names
        else:
            background_classes.append(Category(noun.names, True))
            # The weight of the caller's class, so that the two compete equally.
            background_weights.append(UNSEEN_CLASS_WEIGHT)
    return ClassSplit(named_classes, background_classes, background_weights)
