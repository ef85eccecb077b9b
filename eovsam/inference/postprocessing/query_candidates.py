"""Conversion of a one-pass model's queries to scored open-set candidates."""

import torch

from eovsam.runtime.reductions import select_required_indices
from eovsam.structures.candidates import Candidates
from eovsam.structures.predictions import Queries

# Tuned with lite on samples of COCO val and VOC.
DEFAULT_SCORE_THRESHOLD = 0.4
MIN_CLASS_PROBABILITY = 0.03
MASK_LOGIT_OFFSET = 1.5  # expands a query's mask where its class has the highest semantic score


def generate_query_candidates(queries: Queries) -> Candidates:
    """Give each query its most probable class, and restrict its mask to where that class wins.

    A candidate's score is the geometric mean of its class probability and of its class's mean
    normalized semantic score inside its mask.

    Args:
        queries: One image's queries.

    Returns:
        One candidate per query whose class probability exceeds `MIN_CLASS_PROBABILITY`. Any other
        query that is returned has score 0.
    """
    weights, logits = queries.class_weights, queries.mask_logits.float()
    probabilities, classes = weights.max(1)
    is_valid = probabilities > MIN_CLASS_PROBABILITY
    query_indices = select_required_indices(is_valid | (probabilities == probabilities.amax(0)))
    classes, is_valid = classes[query_indices], is_valid[query_indices]

    masks = logits.sigmoid().flatten(1)
    scores = (weights[:, classes] * is_valid).T @ masks + 1e-9  # of each candidate's class
    normalized_scores = scores / (weights.sum(1) @ masks + 1e-9)
    best, best_rows = scores.max(0)
    is_best_class = classes[:, None] == classes[best_rows]
    second_best = scores.masked_fill(is_best_class, 1e-9).amax(0)
    margins = (scores / torch.where(is_best_class, second_best, best)).log()

    inside = (masks[query_indices] > 0.5).float()
    mean_scores = (normalized_scores * inside).sum(1) / inside.sum(1).clamp(min=1)
    return Candidates(
        torch.minimum(
            margins.unflatten(1, logits.shape[1:]), logits[query_indices] + MASK_LOGIT_OFFSET
        ),
        classes,
        (probabilities[query_indices] * mean_scores.clamp(max=1)).sqrt() * is_valid,
        query_indices,
    )
