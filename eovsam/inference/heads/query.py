"""The class head that scores a one-pass model's queries by class name."""

from dataclasses import dataclass, replace

from torch import Tensor

from eovsam.inference.background_classes import BackgroundWeights
from eovsam.inference.heads.base import ClassHead
from eovsam.inference.postprocessing.candidate_selection import select_objects
from eovsam.inference.postprocessing.query_candidates import (
    DEFAULT_SCORE_THRESHOLD,
    generate_query_candidates,
)
from eovsam.inference.prediction import EnsembleWeightPair
from eovsam.inference.resizing import ImageGeometry
from eovsam.inference.runner import OnePassRunner
from eovsam.modeling.aggregation import compute_mask_pooling_weights
from eovsam.modeling.classifiers import compute_cosine_logits
from eovsam.modeling.eovsam import PreparedText
from eovsam.structures.candidates import Candidates
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.mask_ops import compute_mask_ious
from eovsam.structures.predictions import Prediction, Queries

# An object that the user points at needs less evidence than one that is detected unprompted.
PROMPTED_SCORE_THRESHOLD = DEFAULT_SCORE_THRESHOLD / 2
MASK_MATCH_IOU_THRESHOLD = 0.5


@dataclass(frozen=True)
class QueryHead(ClassHead):
    """Classifies queries with the paper's geometric ensemble. Other one-pass heads extend it.

    In every method, `output` is the network's output for one image, as a batch of one.

    Attributes:
        runner: The network that `text` was prepared for.
        text: The prepared vocabulary: the caller's classes, then any background classes.
        background: The weights that pool the background classes into one, if there are any.
    """

    runner: OnePassRunner
    text: PreparedText
    background: BackgroundWeights | None

    @property
    def vocabulary(self) -> EncodedVocabulary:
        """The text embeddings of all network classes."""
        return self.text.vocabulary

    def compute_queries(
        self, output: Prediction, ensemble_weights: EnsembleWeightPair | None = None
    ) -> Queries:
        """Classify the queries, and pool the background classes into one.

        Args:
            output: The network's output.
            ensemble_weights: Overrides the model's weights.

        Returns:
            The queries, with one probability per entry of `categories`, then void.
        """
        weights = ensemble_weights or self.runner.ensemble_weights
        queries = self.runner.model.classify_queries(output, self.vocabulary.is_seen, weights)
        if self.background is None:
            return queries
        probabilities = self.background.pool_probabilities(queries.probabilities)
        return replace(queries, probabilities=probabilities)

    def compute_exhaustive_queries(
        self, output: Prediction, ensemble_weights: EnsembleWeightPair | None = None
    ) -> Queries:
        """Compute the queries that are decoded when every pixel gets a class.

        Args:
            output: The network's output.
            ensemble_weights: Overrides the model's weights.

        Returns:
            The queries. By default, those of `compute_queries`.
        """
        return self.compute_queries(output, ensemble_weights)

    def extend_map_queries(self, queries: Queries, output: Prediction) -> Queries:
        """Add the evidence that applies to the semantic and panoptic maps but not to instances.

        Args:
            queries: The result of `compute_exhaustive_queries`.
            output: The network's output.

        Returns:
            The queries for the two maps. By default, `queries`.
        """
        return queries

    def generate_candidates(self, output: Prediction, threshold: float) -> Candidates:
        """Generate the scored masks from which open-set objects are selected.

        Args:
            output: The network's output.
            threshold: Candidates with a lower score may be omitted.

        Returns:
            The candidates, at mask resolution.
        """
        return generate_query_candidates(self.compute_queries(output)).remove_unused_slots()

    def select_objects(self, output: Prediction, threshold: float) -> Candidates:
        """Select the objects of an open-set result; see `ImagePrediction.select_objects`."""
        candidates = self.generate_candidates(output, threshold)
        return select_objects(candidates, self.categories, threshold)

    def classify_mask(
        self, output: Prediction, mask_logits: Tensor, geometry: ImageGeometry
    ) -> int:
        """Assign one of the caller's classes to a mask.

        The class is that of the best candidate that matches the mask. Without a match, it is the
        class whose name is closest to the SigLIP features pooled under the mask.

        Args:
            output: The network's output.
            mask_logits: [h, w] at mask resolution.
            geometry: The image's extent within the network input.

        Returns:
            The index of a network class other than the background.
        """
        class_count = self.categories.foreground_class_count
        candidates = self.generate_candidates(output, PROMPTED_SCORE_THRESHOLD)
        candidates = candidates.select_top_scoring(PROMPTED_SCORE_THRESHOLD)
        ious = compute_mask_ious(candidates.mask_logits > 0, mask_logits[None] > 0)[:, 0]
        is_match = (ious > MASK_MATCH_IOU_THRESHOLD) & (candidates.classes < class_count)
        if is_match.any():
            return int(candidates.classes[is_match][0])
        assert output.features
        patches = output.features.siglip[0].float()
        pooled = compute_mask_pooling_weights(
            mask_logits[None, None], len(patches)
        ) @ patches.flatten(0, 1)
        cosines = compute_cosine_logits(
            pooled, self.vocabulary.siglip_embeddings, patches.new_zeros(())
        )
        return int(self.vocabulary.reduce_synonym_logits(cosines)[0, 0, :class_count].argmax())
