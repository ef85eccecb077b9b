"""The dense head's text inputs: a class list and the noun lexicon, as tensors.

In shapes, K is the class count, V the noun count, G the part group count, and C SigLIP's width. A
part group is one partition of an object class into parts, such as the parts of a car.
"""

from typing import NamedTuple

import torch
from torch import Tensor

TEXT_LOGIT_SCALE = 100.0  # from cosines to logits, close to SigLIP's logit scale
# The noun sets of a class. The first four come from text embeddings, the rest from the lexicon.
RELATIONS = (
    "nearest",  # a softmax over the cosines with the class's name
    "neighbors",  # the most similar nouns, other than the name itself
    "unrelated",  # the nouns with a low cosine
    "others",  # all nouns other than the name itself
    "hyponyms",  # the name's own senses and their transitive hyponyms
    "relatives",  # hyponyms, ancestors and confusable nouns
    "negatives",  # the non-part nouns that are not in "relatives"
    "contrasting",  # the name's siblings within a training class: `man` for `woman`
)
FLAGS = (
    "is_in_lexicon",
    "is_head_noun_in_lexicon",
    "is_part",
    "is_standalone",
    "has_contrasting_nouns",
    "is_trained",
    "nearest_cosine",
    "is_thing",
)


class NounTable(NamedTuple):
    """The lexicon, against which the dense head measures the margins of a name.

    Attributes:
        embeddings: [V, C], minus the mean of the non-part nouns, times `TEXT_LOGIT_SCALE`.
        is_standalone: [V], 1 for an object or stuff, and 0 for a part.
        group_members: [G, V], 1 for the parts in each group.
        group_parents: [G, V], 1 for the objects that have each group's parts.
    """

    embeddings: Tensor
    is_standalone: Tensor
    group_members: Tensor
    group_parents: Tensor

    def to(self, device: torch.device) -> NounTable:
        """Return a copy on `device`."""
        return NounTable(*(tensor.to(device) for tensor in self))


class ClassTable(NamedTuple):
    """The classes that the dense head scores.

    Attributes:
        embeddings: [names, C], centered and scaled as `NounTable.embeddings` are.
        name_indices: [K, synonyms] rows of `embeddings`, padded by repeating the first.
        relations: [K, len(RELATIONS), V] weights of the nouns in each set.
        part_groups: [K, G], 1 for the groups in which the class is a part.
        flags: [K, len(FLAGS)].
    """

    embeddings: Tensor
    name_indices: Tensor
    relations: Tensor
    part_groups: Tensor
    flags: Tensor

    def to(self, device: torch.device) -> ClassTable:
        """Return a copy on `device`."""
        return ClassTable(*(tensor.to(device) for tensor in self))

    def get_flag(self, name: str) -> Tensor:
        """Return the [K] column of `flags` for `name`, one of `FLAGS`."""
        return self.flags[:, FLAGS.index(name)]

    def select_classes(self, indices: Tensor) -> ClassTable:
        """Return the table of the classes at `indices`, an int64 vector."""
        return ClassTable(self.embeddings, *(column[indices] for column in self[1:]))

    def compute_hyponymy(self) -> Tensor:
        """Return [K, K] weights in [0, 1] that the column's class is a subclass of the row's."""
        hyponyms, nearest = (self.relations[:, RELATIONS.index(x)] for x in ("hyponyms", "nearest"))
        inclusion = hyponyms @ nearest.T
        indices = torch.arange(inclusion.shape[0], device=inclusion.device)
        return inclusion * (1 - inclusion.T) * (indices[:, None] != indices)

    def compute_logits(self, image_embeddings: Tensor) -> Tensor:
        """Compute the logit of each class's best synonym.

        Args:
            image_embeddings: [N, C].

        Returns:
            [K, N].
        """
        return (self.embeddings @ image_embeddings.T)[self.name_indices].amax(1)
