"""The tensor-only post-processor, which selects a dense-head model's objects from its candidates.

It reads nothing back to the host and, except on a CPU, keeps all slots. So Python, CUDA graphs and
ONNX run the same function.
"""

import torch
from torch import Tensor

from eovsam.modeling.dense_head.static_ops import compute_overlaps, suppress_duplicates
from eovsam.modeling.spec import PostprocessingSettings
from eovsam.runtime.reductions import select_required_indices
from eovsam.structures.candidates import Candidates


def _resolve_overlaps(logits: Tensor, scores: Tensor, can_overlap: Tensor) -> Tensor:
    """Remove from each mask [N, HW] the cells where another has the highest score x probability.

    Each mask is compared with a cell's winner only, which costs N * HW instead of N * N * HW.
    """
    best_values, winners = (scores[:, None] * logits.sigmoid() * (logits > 0)).max(0)
    is_kept = can_overlap[:, winners] | (best_values == 0)
    return logits.where(is_kept, -logits.abs())


def _merge_groups(logits: Tensor, scores: Tensor, is_same_group: Tensor) -> tuple[Tensor, Tensor]:
    """Merge each group of masks [N, HW] into its first member, and zero the other scores."""
    leaders = is_same_group.float().argmax(1)
    is_leader = leaders == torch.arange(leaders.shape[0], device=leaders.device)
    merged = logits.scatter_reduce(0, leaders[:, None].expand_as(logits), logits, "amax")
    return merged, scores * is_leader


def select_objects_statically(
    candidates: Candidates,
    is_thing: Tensor,
    threshold: float | Tensor,
    settings: PostprocessingSettings,
) -> Candidates:
    """Apply the threshold, suppress duplicates, resolve overlaps, and merge each stuff class.

    Args:
        candidates: One or more slots. An unused slot has score 0.
        is_thing: [classes] bool.
        threshold: The minimum score.
        settings: The overlap thresholds.

    Returns:
        The objects, by descending score, then unused slots with score 0. Only objects of different
        classes overlap, where one contains the other.
    """
    scores = candidates.scores * (candidates.scores >= threshold)
    slot_indices = torch.arange(scores.shape[0], device=scores.device)
    slots = select_required_indices((scores > 0) | (slot_indices == 0))  # never empty
    scores, order = scores[slots].sort(descending=True)
    mask_logits, classes, _, queries = candidates.select_rows(slots[order])

    ious, containment = compute_overlaps(mask_logits)
    is_same_class = classes[:, None] == classes
    # Fragments go first: otherwise they survive when another class suppresses their object.
    for overlaps in (containment * is_same_class, ious):
        scores = scores * suppress_duplicates(scores, overlaps > settings.nms_threshold)

    indices = torch.arange(scores.shape[0], device=scores.device)
    is_used = scores > 0
    is_same_stuff = is_same_class & ~is_thing[classes] & is_used & is_used[:, None]
    is_same_object = is_same_stuff | (indices[:, None] == indices)
    is_nested = (containment > settings.containment_threshold) & ~is_same_class
    logits = _resolve_overlaps(mask_logits.flatten(1), scores, is_nested | is_same_object)
    logits, scores = _merge_groups(logits, scores, is_same_object)

    scores = scores * (logits.amax(1) > 0)
    objects = Candidates(logits.reshape(mask_logits.shape), classes, scores, queries)
    return objects.select_rows(scores.argsort(descending=True))
