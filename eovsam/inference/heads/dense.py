"""The class heads of a model with a dense head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from eovsam.inference.description_filter import DescriptionFilter
from eovsam.inference.heads.query import QueryHead
from eovsam.inference.postprocessing.query_candidates import generate_query_candidates
from eovsam.inference.postprocessing.static_selection import select_objects_statically
from eovsam.inference.prediction import EnsembleWeightPair
from eovsam.modeling.eovsam import EOVSAM
from eovsam.structures.candidates import Candidates, concatenate_candidates
from eovsam.structures.class_names import normalize_class_name
from eovsam.structures.mask_ops import compute_mask_ious
from eovsam.structures.predictions import Prediction, Queries
from eovsam.structures.vocabulary import Category
from eovsam.text.class_taxonomy import includes_coco_classes
from eovsam.text.referring_expressions import ReferringExpression, parse_referring_expression

type ClassSynonyms = Sequence[tuple[str, ...]]


def flag_fine_tuned_classes(
    classes: ClassSynonyms, training_classes: Sequence[Category]
) -> list[bool]:
    """Flag the classes that the queries were fine-tuned on, and that the dense head never saw.

    Args:
        classes: Each class's synonyms.
        training_classes: The model's training classes. If they include COCO's, the model is not
            considered fine-tuned.

    Returns:
        One flag per class.
    """
    if includes_coco_classes(training_classes):
        return [False] * len(classes)
    trained_names = {
        normalize_class_name(name) for category in training_classes for name in category.names
    }
    return [not trained_names.isdisjoint(map(normalize_class_name, names)) for names in classes]


class ParsedClasses(NamedTuple):
    """A class list in which each description is reduced to its noun.

    Attributes:
        nouns: Each class's synonyms, with a description's noun in place of the description.
        expressions: The descriptions, by class index.
        source_classes: For each class, the class whose objects it uses. Classes with the same noun
            have one source, which is a plain name if there is one, so that they do not compete.
    """

    nouns: list[tuple[str, ...]]
    expressions: dict[int, ReferringExpression]
    source_classes: list[int]


def parse_descriptions(
    classes: ClassSynonyms, training_classes: Sequence[Category]
) -> ParsedClasses:
    """Parse the descriptions in a class list.

    Args:
        classes: Each class's synonyms, of which the first may be a description.
        training_classes: The model's training classes, whose names are never descriptions.

    Returns:
        The nouns and descriptions.
    """
    nouns, expressions = list(classes), {}
    is_fine_tuned = flag_fine_tuned_classes(classes, training_classes)
    for index, (name, *synonyms) in enumerate(classes):
        if not is_fine_tuned[index] and (expression := parse_referring_expression(name)):
            nouns[index], expressions[index] = (expression.subject.noun, *synonyms), expression
    sources: dict[str, int] = {}
    for index in sorted(range(len(nouns)), key=expressions.__contains__):
        sources.setdefault(normalize_class_name(nouns[index][0]), index)
    source_classes = [
        sources[normalize_class_name(names[0])] if index in expressions else index
        for index, names in enumerate(nouns)
    ]
    return ParsedClasses(nouns, expressions, source_classes)


def combine_candidates(
    dense_candidates: Sequence[Candidates], queries: Queries, uses_queries: Tensor
) -> Candidates:
    """Take each class's candidates from either the dense head or the queries.

    Args:
        dense_candidates: The dense head's candidates for one image; empty if it did not run.
        queries: That image's queries, with the background pooled into the last class.
        uses_queries: [classes] bool, without the background.

    Returns:
        The slots of both, with score 0 in those of the other source and of the background.
    """
    query_candidates = generate_query_candidates(queries)
    last_class = uses_queries.shape[0] - 1
    classes = query_candidates.classes.clamp(max=last_class)
    is_used = uses_queries[classes] & (query_candidates.classes <= last_class)
    groups = [query_candidates._replace(classes=classes, scores=query_candidates.scores * is_used)]
    groups += [
        group._replace(scores=group.scores * ~uses_queries[group.classes])
        for group in dense_candidates
    ]
    return concatenate_candidates(groups)


@dataclass(frozen=True)
class DenseEvidenceHead(QueryHead):
    """Combines per-patch evidence with the queries when every pixel gets a class."""

    def compute_exhaustive_queries(
        self, output: Prediction, ensemble_weights: EnsembleWeightPair | None = None
    ) -> Queries:
        runner = self.runner
        seen_weight, unseen_weight = ensemble_weights or runner.ensemble_weights
        vocabulary = replace(self.vocabulary, class_table=None, noun_table=None)
        with runner.use_precision(mixed=False):
            return runner.get_graph_runner(EOVSAM.classify_with_patches)(
                runner.model, output, vocabulary, (seen_weight, unseen_weight)
            )


@dataclass(frozen=True)
class DenseObjectHead(QueryHead):
    """Selects open-set objects from the dense head's candidates, and filters them by description.

    Attributes:
        table_classes: [rows of the class table], the network class of each row.
        source_classes: [classes], as in `ParsedClasses`.
        uses_queries: [classes] bool, the fine-tuned classes, whose candidates are the queries.
            None if there are none.
        descriptions: The filter of each class that is a description, by network class.
    """

    table_classes: Tensor
    source_classes: Tensor
    uses_queries: Tensor | None
    descriptions: Mapping[int, DescriptionFilter]

    def is_description(self, network_class: int) -> bool:
        return network_class in self.descriptions

    def _collect_candidates(self, output: Prediction) -> Candidates:
        groups = [
            group._replace(classes=self.table_classes[group.classes]) for group in output.candidates
        ]
        if self.uses_queries is None:
            return groups[0]
        candidates = combine_candidates(groups, self.compute_queries(output), self.uses_queries)
        return candidates._replace(classes=self.source_classes[candidates.classes])

    def _select_objects(self, candidates: Candidates, threshold: float) -> Candidates:
        runner = self.runner
        _, is_thing = self.categories.get_tensors(runner.device)
        return runner.get_graph_runner(select_objects_statically)(
            candidates, is_thing, threshold, runner.model.postprocessing
        )

    def _apply_descriptions(
        self, candidates: Candidates, output: Prediction, threshold: float
    ) -> Candidates:
        """Give each description its objects, which a plain name then cannot have."""
        groups, plain_scores = [], candidates.scores
        for class_index, filter_objects in self.descriptions.items():
            scores = candidates.scores * (candidates.classes == self.source_classes[class_index])
            objects = self._select_objects(candidates._replace(scores=scores), threshold)
            objects = filter_objects(objects.remove_unused_slots(), output, threshold)
            groups.append(objects._replace(classes=torch.full_like(objects.classes, class_index)))
            plain_scores = plain_scores * (candidates.classes != class_index)
        described = concatenate_candidates(groups)
        ious = compute_mask_ious(candidates.mask_logits > 0, described.mask_logits > 0)
        is_taken = (ious > self.runner.model.postprocessing.nms_threshold).any(1)
        plain = candidates._replace(scores=plain_scores * ~is_taken)
        return concatenate_candidates((described, plain))

    def select_objects(self, output: Prediction, threshold: float) -> Candidates:
        with self.runner.use_precision(mixed=False):
            candidates = self._collect_candidates(output)
            if self.descriptions:
                candidates = self._apply_descriptions(candidates, output, threshold)
            return self._select_objects(candidates, threshold)

    def generate_candidates(self, output: Prediction, threshold: float) -> Candidates:
        return self.select_objects(output, threshold).remove_unused_slots()
