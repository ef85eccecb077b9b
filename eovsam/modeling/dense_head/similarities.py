"""The dense head's input features: each class's logit, and its margins over sets of nouns."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.dense_head.context import ImageContext
from eovsam.runtime.packed_linear import matmul_transposed
from eovsam.structures.class_table import RELATIONS, ClassTable, NounTable

SIMILARITY_COUNT = 13
SIMILARITY_SCALE, MAX_ABSOLUTE_SIMILARITY = 0.25, 8.0


def _compute_sibling_weights(
    context: ImageContext, table: ClassTable, nouns: NounTable, parent_probabilities: Tensor
) -> Tensor:
    """Return [K, V] weights of the other parts in each class's part groups.

    For a part of several kinds of object, such as `door`, the groups are weighted by
    `parent_probabilities` [2P + 2Q, groups], which say what the image shows.
    """
    _, patches, proposals, _ = context.split_sources(parent_probabilities)
    evidence = (proposals * context.objectness[:, None]).amax(0) + patches.amax(0)
    group_weights = F.normalize(table.part_groups * (evidence + 0.01).square(), p=1, dim=1)
    relatives = table.relations[:, RELATIONS.index("relatives")]
    return group_weights @ nouns.group_members * (1 - relatives)


def compute_similarities(context: ImageContext, table: ClassTable, nouns: NounTable) -> Tensor:
    """Compare each class with each image embedding, relative to the nouns of the lexicon.

    Args:
        context: The image.
        table: The classes.
        nouns: The lexicon.

    Returns:
        [K, 2P + 2Q, SIMILARITY_COUNT], without gradients. Feature 0 is the class's scaled logit.
    """
    logits = table.compute_logits(context.embeddings)
    noun_logits = matmul_transposed(context.embeddings, nouns.embeddings)
    max_logits = noun_logits.amax(1)
    exponentials = (noun_logits - max_logits[:, None]).clamp(min=-40).exp()
    standalone_totals = (exponentials * nouns.is_standalone).sum(1)
    parent_probabilities = exponentials @ nouns.group_parents.T / standalone_totals[:, None]
    sibling_weights = _compute_sibling_weights(context, table, nouns, parent_probabilities)[:, None]
    parent_weights = (table.part_groups @ nouns.group_parents).clamp(max=1)[:, None]

    # The mean logit of three noun sets, and the log-sum-exp of the others.
    mean_weights = F.normalize(torch.cat((table.relations[:, :2], sibling_weights), 1), p=1, dim=2)
    nearest, neighbor_mean, sibling_mean = matmul_transposed(mean_weights, noun_logits).unbind(1)
    sum_weights = torch.cat((table.relations[:, 1:], sibling_weights, parent_weights), 1)
    sums = matmul_transposed(sum_weights, exponentials)
    neighbors, unrelated, others, hyponyms, relatives, negatives, contrasting, siblings = (
        max_logits + (sums[:, :-1] + 1e-20).log()
    ).unbind(1)

    best_hyponym, best_relative = logits.maximum(hyponyms), logits.maximum(relatives)
    is_part = table.get_flag("is_part")[:, None]
    similarities = (
        logits,
        logits - unrelated,
        logits - others,
        logits - neighbor_mean,
        logits - neighbors,
        nearest - unrelated,
        best_hyponym - negatives,
        best_relative - negatives,
        table.get_flag("has_contrasting_nouns")[:, None] * (best_hyponym - contrasting),
        is_part * (best_hyponym - siblings),
        is_part * (best_hyponym - sibling_mean),
        is_part * (best_relative - sibling_mean),
        sums[:, -1] / standalone_totals / SIMILARITY_SCALE,  # the probability of the part's parent
    )
    scaled = SIMILARITY_SCALE * torch.stack(similarities, -1)
    return scaled.clamp(-MAX_ABSOLUTE_SIMILARITY, MAX_ABSOLUTE_SIMILARITY)
