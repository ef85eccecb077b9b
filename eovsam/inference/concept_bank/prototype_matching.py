"""Open-set detection of objects that resemble a bank's examples.

A class's linear probe proposes locations. The queries that agree with it become candidates, as do
the connected components of the rest of its map. Each is scored by its similarity to the prototypes.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from eovsam.inference.concept_bank.linear_probe import DenseProbeFeatures, Prototypes
from eovsam.structures.candidates import Candidates
from eovsam.structures.predictions import Queries

# Tuned with lite, on half of the samples of objects and of car parts.
MIN_OBJECTNESS = 0.5
# A query is a candidate if the probe's mean probability in its mask (its agreement) exceeds these.
OBJECT_AGREEMENT_THRESHOLD, PART_AGREEMENT_THRESHOLD = 0.4, 0.8
AGREEMENT_WEIGHT = 0.2  # in a score, relative to the prototype similarity
SCORE_TEMPERATURE = 0.1
QUERY_MARGIN_CELLS = 2  # around a query's mask, where the lower-resolution probe also responds
MIN_COMPONENT_AREA_RATIO = 0.3  # to the queries in its region; a smaller one is their margin
MIN_COMPONENT_CELLS = 4
MAX_COMPONENTS = 128


class PrototypeClass(NamedTuple):
    """A bank's class that is detected by its examples.

    Attributes:
        class_index: Its index in the bank.
        prototypes: Its example embeddings.
        similarity_threshold: The similarity that gives a score of 0.5.
        is_object: Whether queries matched its examples' masks, which they do not for parts.
    """

    class_index: int
    prototypes: Prototypes
    similarity_threshold: float
    is_object: bool


class ObjectQueries(NamedTuple):
    """The queries that detected an object of any class.

    Attributes:
        query_indices: [N].
        mask_logits: [N, h, w] float32.
        embeddings: [N, C], the coarse features pooled under each mask.
    """

    query_indices: Tensor
    mask_logits: Tensor
    embeddings: Tensor

    @staticmethod
    def from_queries(queries: Queries, features: DenseProbeFeatures) -> ObjectQueries:
        """Select the queries that have high objectness and a non-empty mask.

        Args:
            queries: All queries of one image.
            features: That image's features.

        Returns:
            The selected queries.
        """
        is_object = 1 - queries.probabilities[:, -1] > MIN_OBJECTNESS
        indices = (is_object & (queries.mask_logits > 0).any((1, 2))).nonzero()[:, 0]
        mask_logits = queries.mask_logits[indices].float()
        return ObjectQueries(indices, mask_logits, features.embed_masks(mask_logits > 0))


def _compute_masked_means(values: Tensor, mask_logits: Tensor) -> Tensor:
    """Return the mean [N] of `values` [h, w] inside each mask [N, h, w]."""
    masks = (mask_logits > 0).flatten(1).float()
    return masks @ values.flatten() / masks.sum(1)


def _find_residual_components(logits: Tensor, query_masks: Tensor) -> Tensor:
    """Return the logits [K, h, w] of a class map's components outside `query_masks` [N, h, w]."""
    is_positive, masks = (logits > 0).cpu().numpy(), query_masks.cpu().numpy()
    regions = ndimage.label(is_positive)[0]
    is_near_query = ndimage.binary_dilation(masks.any(0), None, QUERY_MARGIN_CELLS)
    components, component_count = ndimage.label(is_positive & ~is_near_query)
    # Each region's minimum component area depends on the queries that lie mostly in that region.
    min_areas = np.full(regions.max() + 1, MIN_COMPONENT_CELLS, float)
    query_regions = np.array(
        [np.bincount(regions[mask & is_positive], minlength=1).argmax() for mask in masks]
    )
    for region in np.unique(query_regions):
        median_area = np.median(masks[query_regions == region].sum((1, 2)))
        min_areas[region] = max(MIN_COMPONENT_CELLS, MIN_COMPONENT_AREA_RATIO * median_area)
    component_regions = np.zeros(component_count + 1, int)
    component_regions[components] = regions
    areas = np.bincount(components.ravel())
    ids = np.argsort(-areas[1:], kind="stable") + 1
    selected_ids = ids[areas[ids] >= min_areas[component_regions[ids]]][:MAX_COMPONENTS]
    component_masks = torch.from_numpy(components == selected_ids[:, None, None]).to(logits.device)
    return logits.where(component_masks, -logits.abs())


def match_prototypes(
    prototype_class: PrototypeClass,
    logits: Tensor,
    features: DenseProbeFeatures,
    objects: ObjectQueries,
) -> Candidates:
    """Generate and score the candidates of one class.

    Args:
        prototype_class: The class.
        logits: [h, w], the output of the class's linear probe.
        features: The image's features.
        objects: The image's object queries.

    Returns:
        The queries that agree with the probe, then the remaining connected components.
    """
    probabilities = logits.sigmoid()
    threshold = (
        OBJECT_AGREEMENT_THRESHOLD if prototype_class.is_object else PART_AGREEMENT_THRESHOLD
    )
    is_match = _compute_masked_means(probabilities, objects.mask_logits) > threshold
    components = _find_residual_components(logits, objects.mask_logits[is_match] > 0)
    mask_logits = torch.cat((objects.mask_logits[is_match], components))
    embeddings = torch.cat((objects.embeddings[is_match], features.embed_masks(components > 0)))
    agreement = _compute_masked_means(probabilities, mask_logits)
    similarity = prototype_class.prototypes.compute_similarity(embeddings)
    evidence = similarity + AGREEMENT_WEIGHT * (agreement - 1)
    scores = ((evidence - prototype_class.similarity_threshold) / SCORE_TEMPERATURE).sigmoid()
    query_indices = F.pad(objects.query_indices[is_match], (0, len(components)), value=-1)
    classes = torch.full_like(query_indices, prototype_class.class_index)
    return Candidates(mask_logits, classes, scores, query_indices)
