"""Classification in which all classes compete: for `exhaustive`, and to shorten long class lists.

It has no trained parameters. The weights below were chosen on COCO val with lite.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.classifiers import compute_geometric_ensemble
from eovsam.modeling.dense_head.context import ImageContext
from eovsam.runtime.packed_linear import matmul_transposed
from eovsam.structures.class_table import TEXT_LOGIT_SCALE, ClassTable
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Queries

MIN_OBJECTNESS = 0.03
CORRECTED_LOGIT_SCALE = 0.8
CORRECTED_ENSEMBLE_WEIGHT = 0.3  # of the corrected embedding, in preselecting a training class
PATCH_LOGIT_WEIGHT = 0.12  # relative to the log of the proposals' votes
MIN_VOTE = 0.01


def preselect_classes(context: ImageContext, table: ClassTable, max_count: int) -> Tensor:
    """Select the classes that are most probable for some patch or proposal.

    Args:
        context: The image.
        table: The classes.
        max_count: The maximum number of classes to select.

    Returns:
        [min(max_count, K)] rows of `table`.
    """
    proposal_count, patch_count = context.coverage.shape
    logits = table.compute_logits(context.embeddings[patch_count:])
    patches, proposals, corrected = logits.split([patch_count, proposal_count, proposal_count], 1)
    ensembled = proposals.log_softmax(0).lerp(
        CORRECTED_LOGIT_SCALE * corrected.log_softmax(0),
        CORRECTED_ENSEMBLE_WEIGHT * table.get_flag("is_trained")[:, None],
    )
    evidence = (ensembled.softmax(0) * context.objectness).amax(1) + patches.softmax(0).amax(1)
    return evidence.topk(torch.sym_min(max_count, evidence.shape[0])).indices


def _compute_class_maps(
    context: ImageContext, votes: Tensor, patch_logits: Tensor, max_count: int
) -> tuple[Tensor, Tensor]:
    """Return the likeliest classes and their logits [*, H, W], from [Q, K] and [P, K] inputs."""
    evidence = PATCH_LOGIT_WEIGHT * patch_logits
    coarse = (context.coverage.T @ votes + MIN_VOTE).log() + evidence
    priorities = (coarse - coarse.amax(1, keepdim=True)).exp().amax(0) + votes.amax(0)
    classes = priorities.topk(torch.sym_min(max_count, priorities.shape[0])).indices
    vote_maps = votes[:, classes].T @ context.mask_logits.sigmoid().flatten(1)
    upsampled = context.upsample_maps(evidence[:, classes].T)
    probabilities = ((vote_maps.reshape(upsampled.shape) + MIN_VOTE).log() + upsampled).softmax(0)
    return classes, probabilities.logit(1e-6)


def classify_exhaustively(
    context: ImageContext,
    boxes: Tensor,
    vocabulary: EncodedVocabulary,
    ensemble_weights: tuple[float, float],
    max_class_count: int,
) -> Queries:
    """Classify the proposals, and combine their votes with the patches' logits into class maps.

    Args:
        context: The image.
        boxes: [N, 4], the boxes of all queries.
        vocabulary: The classes.
        ensemble_weights: SigLIP's weight for seen and for unseen classes.
        max_class_count: The maximum number of class maps.

    Returns:
        N queries, which are void unless they represent a proposal and which give the segments;
        then the class maps, which alone give the semantic map.
    """
    _, *sources = context.split_sources(context.embeddings)
    patch_logits, proposal_logits, corrected_logits = (
        vocabulary.reduce_synonym_logits(
            matmul_transposed(TEXT_LOGIT_SCALE * embeddings, vocabulary.siglip_embeddings)
        )
        for embeddings in sources
    )
    is_used = context.objectness >= context.objectness.amax(0).clamp(max=MIN_OBJECTNESS)
    objectness = (context.objectness * is_used)[:, None]
    sam_logits = (CORRECTED_LOGIT_SCALE * corrected_logits).log_softmax(1), -objectness.logit(1e-2)
    probabilities = compute_geometric_ensemble(
        torch.cat(sam_logits, 1), proposal_logits, vocabulary.is_seen, ensemble_weights
    )
    votes = probabilities[:, :-1] * objectness
    classes, maps = _compute_class_maps(context, votes, patch_logits, max_class_count)

    query_count, class_count = boxes.shape[0], votes.shape[1]
    void = F.pad(votes.new_zeros(query_count + maps.shape[0], class_count), (0, 1), value=1)
    probabilities = probabilities.where(is_used[:, None], void[0])
    query_masks = maps.new_full((query_count, *maps.shape[1:]), -1.0)
    query_masks[context.query_indices] = context.mask_logits
    map_weights = classes[:, None] == torch.arange(class_count, device=classes.device)
    return Queries(
        void.index_put((context.query_indices,), probabilities),
        torch.cat((query_masks, maps)),
        F.pad(boxes, (0, 0, 0, maps.shape[0])),
        F.pad(map_weights.float(), (0, 0, query_count, 0)),
    )
