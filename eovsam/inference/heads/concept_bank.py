"""The class heads that run a concept bank on a one-pass model."""

from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.checkpoint.concept_bank.bank import ConceptBank
from eovsam.checkpoint.concept_bank.header import PROTOTYPES_KEY
from eovsam.inference.concept_bank.linear_probe import DenseProbeFeatures, LinearProbe, Prototypes
from eovsam.inference.concept_bank.prototype_matching import (
    ObjectQueries,
    PrototypeClass,
    match_prototypes,
)
from eovsam.inference.heads.query import QueryHead
from eovsam.inference.postprocessing.mask_refinement import refine_masks
from eovsam.inference.postprocessing.query_candidates import DEFAULT_SCORE_THRESHOLD
from eovsam.inference.postprocessing.semantic import compute_class_maps
from eovsam.inference.prediction import EnsembleWeightPair
from eovsam.inference.resizing import ImageGeometry
from eovsam.modeling.boxes import compute_mask_boxes
from eovsam.structures.candidates import Candidates, concatenate_candidates
from eovsam.structures.predictions import Prediction, Queries


def append_dense_maps(
    queries: Queries, map_logits: Tensor, probabilities: Tensor, semantic_weights: Tensor
) -> Queries:
    """Append dense class maps to the queries, so that post-processing treats each as a mask.

    Args:
        queries: N queries.
        map_logits: [M, h, w] logits of the maps.
        probabilities: [M, classes + 1], void last. A void map forms no panoptic segment.
        semantic_weights: [M, classes], each map's contribution to the semantic scores.

    Returns:
        N + M queries. The maps have no boxes.
    """
    return Queries(
        torch.cat((queries.probabilities, probabilities)),
        torch.cat((queries.mask_logits, map_logits)),
        queries.boxes,
        semantic_weights=torch.cat((queries.class_weights, semantic_weights)),
    )


def blend_probe_maps(
    queries: Queries, probe_logits: Tensor, blend_weights: Tensor, is_thing: Tensor
) -> Queries:
    """Append each class's probe map as a query. Only stuff maps can form segments.

    A class without support images relies on the queries alone, so the maps are scaled down where
    the queries predict such a class.

    Args:
        queries: N queries of K classes.
        probe_logits: [K, h, w], the output of a multi-class linear probe.
        blend_weights: [K], from `LinearProbe.class_blend_weights`.
        is_thing: [K] bool.

    Returns:
        N + K queries.
    """
    maps = probe_logits.softmax(0)
    classes, void = queries.probabilities[:, :-1], queries.probabilities[:, -1:]
    totals = torch.stack(((classes * (blend_weights > 0)).sum(1), classes.sum(1)))
    supported, total = (totals @ queries.mask_logits.float().sigmoid().flatten(1)) + 1e-12
    map_logits = (maps * (supported / total).view_as(maps[0])).logit(1e-6)
    is_void = is_thing | (blend_weights == 0)
    scaled_queries = replace(
        queries,
        probabilities=torch.cat((classes * (1 - blend_weights * ~is_thing), void), 1),
        semantic_weights=classes * (1 - blend_weights),
    )
    map_weights = blend_weights * torch.eye(maps.shape[0], device=maps.device)
    map_probabilities = torch.cat((map_weights, is_void[:, None].float()), 1)
    return append_dense_maps(scaled_queries, map_logits, map_probabilities, map_weights)


@dataclass(frozen=True)
class ClosedSetBankHead(QueryHead):
    """Runs a bank whose classes cover the image, using its calibrated text prompts."""

    def classify_mask(
        self, output: Prediction, mask_logits: Tensor, geometry: ImageGeometry
    ) -> int:
        """Return the class with the highest total semantic score inside the mask."""
        queries = self.extend_map_queries(self.compute_exhaustive_queries(output), output)
        maps = compute_class_maps(queries, self.categories, geometry)
        class_index = int(maps.classes[maps.scores[:, mask_logits > 0].sum(1).argmax()])
        return self.categories.class_indices.index(class_index)


@dataclass(frozen=True)
class LinearProbeBankHead(ClosedSetBankHead):
    """A closed-set bank head that blends a linear probe's dense maps with the queries.

    Attributes:
        probe: The bank's visual classifier.
    """

    probe: LinearProbe

    def extend_map_queries(self, queries: Queries, output: Prediction) -> Queries:
        features = DenseProbeFeatures.from_prediction(self.runner.model.backbone, output)
        probe_logits = features.compute_logits(self.probe.weights)
        blend_weights, is_thing = self.probe.class_blend_weights, self.vocabulary.is_thing
        return blend_probe_maps(queries, probe_logits, blend_weights, is_thing)


@dataclass(frozen=True)
class OpenSetBankHead(QueryHead):
    """Runs a bank that detects its classes by their phrases, and leaves other pixels unlabeled.

    Attributes:
        text_head: The head that generates candidates from the bank's text.
    """

    text_head: QueryHead

    def generate_candidates(self, output: Prediction, threshold: float) -> Candidates:
        return self.text_head.generate_candidates(output, threshold)

    def select_objects(self, output: Prediction, threshold: float) -> Candidates:
        return self.text_head.select_objects(output, threshold)


@dataclass(frozen=True)
class PrototypeBankHead(OpenSetBankHead):
    """An open-set bank head that detects the classes that have examples by their prototypes.

    Attributes:
        prototype_classes: The classes that have examples. The others are detected by text.
        probe_weights: [len(prototype_classes), channels + 1], a one-vs-rest classifier for each.
    """

    prototype_classes: list[PrototypeClass]
    probe_weights: Tensor

    @property
    def default_threshold(self) -> float:
        """The threshold that prototype scores are calibrated for, with any model."""
        return DEFAULT_SCORE_THRESHOLD

    def select_objects(self, output: Prediction, threshold: float) -> Candidates:
        return QueryHead.select_objects(self, output, threshold)

    @property
    def _prototype_class_indices(self) -> Tensor:
        class_indices = [entry.class_index for entry in self.prototype_classes]
        return torch.tensor(class_indices, device=self.probe_weights.device)

    def _match_prototypes(self, queries: Queries, output: Prediction) -> tuple[Candidates, Tensor]:
        """Return the candidates of all prototype classes, and the probe logits [classes, h, w]."""
        features = DenseProbeFeatures.from_prediction(self.runner.model.backbone, output)
        objects = ObjectQueries.from_queries(queries, features)
        map_logits = features.compute_logits(self.probe_weights)
        candidates = [
            match_prototypes(prototype_class, logits, features, objects)
            for prototype_class, logits in zip(self.prototype_classes, map_logits, strict=True)
        ]
        return concatenate_candidates(candidates), map_logits

    def generate_candidates(self, output: Prediction, threshold: float) -> Candidates:
        assert output.features
        candidates, _ = self._match_prototypes(self.text_head.compute_queries(output), output)
        candidates = candidates.select_top_scoring(threshold)
        if self.runner.sam2_decoder:
            # Average the logits: SAM localizes edges, and the probe selects the relevant ones.
            predict_masks = partial(self.runner.predict_sam2_masks, output.features.sam)
            refined_logits = refine_masks(candidates, predict_masks).mask_logits
            candidates = candidates._replace(
                mask_logits=(refined_logits + candidates.mask_logits) / 2
            )
        if len(self.prototype_classes) == len(self.categories.names):
            return candidates
        text_candidates = super().generate_candidates(output, threshold)
        has_prototypes = torch.isin(text_candidates.classes, self._prototype_class_indices)
        return concatenate_candidates((candidates, text_candidates.select_rows(~has_prototypes)))

    def compute_queries(
        self, output: Prediction, ensemble_weights: EnsembleWeightPair | None = None
    ) -> Queries:
        """Replace the text scores of the prototype classes, for exhaustive decoding.

        Prototype matches provide their segments, and the probe maps add to their semantic scores.
        A head with background classes is never decoded exhaustively, and keeps the text scores.
        """
        queries = super().compute_queries(output, ensemble_weights)
        if self.background is not None:
            return queries
        matches, map_logits = self._match_prototypes(queries, output)
        text_scores = queries.class_weights.index_fill(1, self._prototype_class_indices, 0)
        class_count = text_scores.shape[1]
        match_scores = F.one_hot(matches.classes, class_count) * matches.scores[:, None]
        scores = torch.cat((text_scores, match_scores))
        object_queries = Queries(
            torch.cat((scores, 1 - scores.sum(1, keepdim=True)), 1),
            torch.cat((queries.mask_logits.float(), matches.mask_logits)),
            torch.cat((queries.boxes, compute_mask_boxes(matches.mask_logits > 0))),
        )
        map_weights = F.one_hot(self._prototype_class_indices, class_count).float()
        void_probabilities = F.pad(torch.zeros_like(map_weights), (0, 1), value=1)
        return append_dense_maps(object_queries, map_logits, void_probabilities, map_weights)


def build_bank_head(bank: ConceptBank, text_head: QueryHead) -> QueryHead:
    """Build the head that runs a concept bank.

    Args:
        bank: The bank.
        text_head: The head for the bank's text prompts or class names.

    Returns:
        A closed-set or open-set bank head, with the bank's visual classifier if it has one.
    """
    header = bank.header
    fields = text_head.categories, text_head.runner, text_head.text, text_head.background
    if bank.visual is None:
        if header.covers_image:
            return ClosedSetBankHead(*fields)
        return OpenSetBankHead(*fields, text_head)
    weights = bank.visual.to(text_head.runner.device)
    if header.covers_image:
        return LinearProbeBankHead(*fields, LinearProbe(weights, header.visual_share))
    prototype_classes = []
    for index, (entry, concept) in enumerate(zip(header.classes, bank.concepts, strict=True)):
        if PROTOTYPES_KEY in concept:
            prototypes = Prototypes(concept[PROTOTYPES_KEY].to(weights.device), header.unrelated)
            prototype_classes.append(
                PrototypeClass(index, prototypes, entry.threshold, entry.is_whole)
            )
    probe_weights = weights[[entry.class_index for entry in prototype_classes]]
    return PrototypeBankHead(*fields, text_head, prototype_classes, probe_weights)
