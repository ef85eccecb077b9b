"""Conversion of class names and the noun lexicon to the tensors that the dense head reads."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.structures.class_names import normalize_class_name
from eovsam.structures.class_table import TEXT_LOGIT_SCALE, ClassTable, NounTable
from eovsam.structures.vocabulary import Category
from eovsam.text.class_taxonomy import infer_is_thing
from eovsam.text.lexicon import (
    Noun,
    find_contrasting_nouns,
    find_head_noun_senses,
    find_noun_senses,
    list_nouns,
    load_noun_sections,
)

# The dense head is trained on tables with these values. Cosines are between centered embeddings.
SAME_NAME_COSINE = 0.98
MAX_UNRELATED_COSINE = 0.45
NEAREST_INVERSE_TEMPERATURE = 20.0
NEIGHBOR_COUNT = 15
SUBSTITUTE_NOUN_COUNT = 2  # the nearest nouns, whose relations a name outside the lexicon takes


def _find_standalone_senses(names: Iterable[str]) -> list[Noun]:
    standalone_section = load_noun_sections()[0]
    return [
        noun
        for name in names
        for noun in find_noun_senses(name)
        if noun.section is standalone_section
    ]


class ClassTableBuilder:
    """Builds `ClassTable`s for one model, on the CPU.

    Args:
        encode_names: Maps names to [names, C] unit-length SigLIP embeddings on the CPU.
        training_classes: The classes that the model's queries were trained on.

    Attributes:
        noun_table: The lexicon, encoded with `encode_names`.
    """

    def __init__(
        self, encode_names: Callable[[Sequence[str]], Tensor], training_classes: Sequence[Category]
    ) -> None:
        self._encode_names = encode_names
        self._training_classes = training_classes
        self._nouns = list_nouns()
        self._noun_indices = {noun: index for index, noun in enumerate(self._nouns)}
        self._trained_names = {
            normalize_class_name(name) for category in training_classes for name in category.names
        }
        self._trained_things = set(
            _find_standalone_senses(entry.names[0] for entry in training_classes if entry.is_thing)
        )
        standalone_section, *part_sections = load_noun_sections()
        embeddings = encode_names([noun.names[0] for noun in self._nouns])
        is_standalone = self._encode_noun_set(standalone_section.nouns.values())
        self._mean_embedding = is_standalone @ embeddings / is_standalone.sum()
        parents = (
            [noun for parent in section.parent_objects for noun in parent.list_subtree()]
            for section in part_sections
        )
        self.noun_table = NounTable(
            self._center_embeddings(embeddings),
            is_standalone,
            torch.stack([self._encode_noun_set(entry.nouns.values()) for entry in part_sections]),
            torch.stack([self._encode_noun_set(nouns) for nouns in parents]),
        )

    def _center_embeddings(self, embeddings: Tensor) -> Tensor:
        return TEXT_LOGIT_SCALE * (embeddings - self._mean_embedding)

    def encode_names(self, names: Sequence[str]) -> Tensor:
        """Return the [names, C] embeddings of `names`, centered and scaled as in the tables."""
        return self._center_embeddings(self._encode_names(names))

    def _encode_noun_set(self, nouns: Iterable[Noun]) -> Tensor:
        row = torch.zeros(len(self._nouns))
        row[[self._noun_indices[noun] for noun in nouns]] = 1
        return row

    def _find_nearest_senses(self, cosines: Tensor) -> list[Noun]:
        indices = cosines.topk(SUBSTITUTE_NOUN_COUNT).indices.tolist()
        return [sense for i in indices for sense in find_noun_senses(self._nouns[i].names[0])]

    def _build_row(
        self, names: Sequence[str], cosines: Tensor, use_lexicon: bool, is_thing: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return one class's relations, part groups and flags, given its noun `cosines` [V]."""
        is_other = cosines < SAME_NAME_COSINE
        other_cosines = cosines.masked_fill(~is_other, -1)
        visible_cosines = cosines if use_lexicon else other_cosines
        senses, head_senses, is_trained = [], [], False
        if use_lexicon:
            senses = [*find_noun_senses(names[0]), *_find_standalone_senses(names[1:])]
            head_senses = [] if senses else find_head_noun_senses(names[0])
            is_trained = not self._trained_names.isdisjoint(map(normalize_class_name, names))
        nouns = senses or head_senses or self._find_nearest_senses(visible_cosines)
        relatives = self._encode_noun_set(
            relative
            for noun in nouns
            for relative in (*noun.list_subtree(), *noun.list_ancestors(), *noun.confusable_nouns)
        )
        contrasting_nouns = {
            other
            for noun in ([] if is_trained else senses)
            for other in find_contrasting_nouns(noun, self._trained_things)
        } - set(senses)
        relations = (  # in the order of RELATIONS
            (NEAREST_INVERSE_TEMPERATURE * visible_cosines).softmax(0),
            torch.zeros_like(cosines).index_fill(0, other_cosines.topk(NEIGHBOR_COUNT).indices, 1),
            (cosines < MAX_UNRELATED_COSINE).float(),
            is_other.float(),
            self._encode_noun_set(hyponym for noun in senses for hyponym in noun.list_subtree()),
            relatives,
            self.noun_table.is_standalone * (1 - relatives),
            self._encode_noun_set(contrasting_nouns),
        )
        is_standalone, *part_groups = (
            any(noun.section is section for noun in nouns) for section in load_noun_sections()
        )
        flags = (  # in the order of FLAGS
            bool(senses),
            bool(head_senses),
            any(part_groups),
            is_standalone,
            bool(contrasting_nouns),
            is_trained,
            float(visible_cosines.max()),
            is_thing,
        )
        return torch.stack(relations), torch.tensor(part_groups).float(), torch.tensor(flags)

    def build_table(
        self,
        classes: Sequence[Sequence[str]],
        use_lexicon: Sequence[bool] | None = None,
        is_thing: Sequence[bool] | None = None,
    ) -> ClassTable:
        """Encode a class list.

        Args:
            classes: Each class's synonyms.
            use_lexicon: One flag per class. False encodes the class as if neither the lexicon nor
                the training classes had its names, which is a training augmentation.
            is_thing: One flag per class. The default is inferred from the names.

        Returns:
            The table, with one row per class.
        """
        unique_names = list(dict.fromkeys(name for names in classes for name in names))
        rows_by_name = {name: row for row, name in enumerate(unique_names)}
        width = max(map(len, classes))
        padded_classes = ((*names, *[names[0]] * (width - len(names))) for names in classes)
        name_indices = torch.tensor([[rows_by_name[n] for n in names] for names in padded_classes])
        embeddings = self.encode_names(unique_names)
        cosines = (
            F.normalize(embeddings[name_indices[:, 0]]) @ F.normalize(self.noun_table.embeddings).T
        )
        lexicon_flags = use_lexicon or [True] * len(classes)
        is_thing = is_thing or infer_is_thing(
            classes, [None] * len(classes), self._training_classes
        )
        rows = map(self._build_row, classes, cosines, lexicon_flags, is_thing, strict=True)
        return ClassTable(embeddings, name_indices, *map(torch.stack, zip(*rows, strict=True)))
