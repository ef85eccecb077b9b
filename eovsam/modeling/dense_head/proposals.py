"""The dense head's proposals: the decoder's queries and the patch queries, without duplicates."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.dense_head.static_ops import compute_overlaps, suppress_duplicates
from eovsam.modeling.duplicates import find_duplicate_groups
from eovsam.structures.predictions import MaskProposals, Prediction

# The dense head is trained on proposals with these values.
MAX_ABSOLUTE_LOGIT = 20.0
DUPLICATE_IOU_THRESHOLD = 0.65


class Proposals(NamedTuple):
    """Q class-agnostic masks of one image, each of which merges a group of duplicates.

    Attributes:
        source_scores: [Q, 2], the objectness that the decoder and the patch queries give each.
            Both are 0 for an unused slot.
        mask_logits: [Q, H, W].
        query_weights: [Q, N] weights of the decoder's queries. A row sums to 1, or to 0 for a
            proposal that only the patch queries found.
        query_indices: [Q], the highest-scoring of those queries, or -1.
    """

    source_scores: Tensor
    mask_logits: Tensor
    query_weights: Tensor
    query_indices: Tensor


def _average_masks(weights: Tensor, mask_logits: Tensor, is_used: Tensor) -> Tensor:
    """Combine `mask_logits` [N, H, W] by `weights` [Q, N], with empty masks in unused slots."""
    averages = (weights @ mask_logits.flatten(1)).clamp(-MAX_ABSOLUTE_LOGIT, MAX_ABSOLUTE_LOGIT)
    averages = averages.where(is_used[:, None], -MAX_ABSOLUTE_LOGIT)
    return averages.unflatten(1, mask_logits.shape[1:])


def merge_decoder_queries(prediction: Prediction, count: int) -> Proposals:
    """Merge the decoder's duplicate queries, and keep the groups with the highest objectness.

    Args:
        prediction: The decoder's output without targets, as a batch of one.
        count: Q. It is limited to the number of queries.

    Returns:
        The proposals.
    """
    # The clamp keeps at least one proposal.
    objectness = (1 - prediction.sam_logits[0, -1].float().softmax(-1)[:, -1]).clamp(min=1e-9)
    query_masks = prediction.mask_logits[0, -1].float()
    members = find_duplicate_groups(objectness, query_masks) * objectness
    totals, query_indices = members.sum(1).topk(min(count, objectness.shape[0]))
    weights = F.normalize(members[query_indices], p=1, dim=1)
    source_scores = F.pad(totals.clamp(max=1)[:, None], (0, 1))
    mask_logits = _average_masks(weights, query_masks, totals > 0)
    return Proposals(source_scores, mask_logits, weights, query_indices)


def add_patch_proposals(proposals: Proposals, patch: MaskProposals, count: int) -> Proposals:
    """Merge the patch queries' masks with the decoder's, by NMS with mask voting.

    Args:
        proposals: From `merge_decoder_queries`.
        patch: The patch queries' masks of the same image, without a batch axis.
        count: The number of slots to add.

    Returns:
        The groups with the highest objectness.
    """
    decoder_count = proposals.mask_logits.shape[0]
    scores = torch.cat((proposals.source_scores[:, 0], patch.objectness))
    patch_masks = patch.mask_logits.clamp(-MAX_ABSOLUTE_LOGIT, MAX_ABSOLUTE_LOGIT)
    mask_logits = torch.cat((proposals.mask_logits, patch_masks))
    is_duplicate = compute_overlaps(mask_logits)[0] > DUPLICATE_IOU_THRESHOLD  # false if empty
    leader_scores = scores * suppress_duplicates(scores, is_duplicate)
    best_scores, parents = (is_duplicate * leader_scores).max(1)
    leader_scores = leader_scores * (best_scores > 0)
    top_scores, leaders = leader_scores.topk(torch.sym_min(decoder_count + count, scores.shape[0]))
    is_used = top_scores > 0
    members = (leaders[:, None] == parents) * is_used[:, None] * scores * (best_scores > 0)
    decoder_members, patch_members = members[:, :decoder_count], members[:, decoder_count:]
    decoder_scores, best_members = decoder_members.max(1)
    return Proposals(
        torch.stack((decoder_scores, patch_members.amax(1)), 1),
        _average_masks(F.normalize(members, p=1, dim=1), mask_logits, is_used),
        F.normalize(decoder_members, p=1, dim=1) @ proposals.query_weights,
        proposals.query_indices[best_members].where(decoder_scores > 0, -1),
    )
