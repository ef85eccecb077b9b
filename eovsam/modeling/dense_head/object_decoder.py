"""The dense head's object decoder: from per-class predictions to scored instance masks."""

from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.dense_head.context import ImageContext
from eovsam.modeling.dense_head.network import STATE_WIDTH, DenseOutput
from eovsam.modeling.dense_head.scorer import ObjectScorer, ScorerInputs
from eovsam.modeling.dense_head.static_ops import (
    compute_overlaps,
    compute_surroundings,
    dilate_maps,
    label_components,
    suppress_duplicates,
)
from eovsam.modeling.dense_head.upsampling import UPSAMPLING_FACTOR, compute_patch_coverage
from eovsam.modeling.spec import PostprocessingSettings
from eovsam.runtime.packed_linear import matmul_transposed
from eovsam.structures.candidates import Candidates, concatenate_candidates
from eovsam.structures.class_table import FLAGS

COMPETITOR_FEATURE_COUNT = 5
CANDIDATE_FEATURE_COUNT = 18


def blend_mask_logits(proposal_logits: Tensor, class_logits: Tensor, weights: Tensor) -> Tensor:
    """Combine a proposal's mask with its class's, which is capped so that it adds no instance.

    Args:
        proposal_logits: [N, H, W].
        class_logits: [N, H, W].
        weights: [N, 3]: the weights of the two masks, and a bias.

    Returns:
        [N, H, W] logits.
    """
    proposal_weights, class_weights, biases = weights[..., None, None].unbind(1)
    return proposal_weights * proposal_logits + class_weights * class_logits.clamp(-8, 4) + biases


def _limit_slot_count(slot_count: int, class_count: int, count_per_class: int) -> int:
    """Return `slot_count`, halved for one class and limited to the number of possible items."""
    limit_per_class = torch.sym_min((slot_count + 1) // 2, count_per_class)
    return cast(int, torch.sym_min(slot_count, class_count * limit_per_class))


class _Pairs(NamedTuple):
    candidates: Candidates
    logits: Tensor  # [N]
    proposal_indices: Tensor  # [N]


def _select_pairs(
    context: ImageContext, dense: DenseOutput, settings: PostprocessingSettings
) -> _Pairs:
    """Return the best (class, proposal) pairs, with score 0 for duplicates within a class."""
    class_count, proposal_count = dense.pair_logits.shape
    slot_count = _limit_slot_count(settings.pair_slots, class_count, proposal_count)
    logits, indices = dense.pair_logits.flatten().topk(slot_count)
    classes = indices // proposal_count
    proposals = indices - classes * proposal_count  # ONNX export fails on `%` by a dynamic size
    mask_logits = blend_mask_logits(
        context.mask_logits[proposals],
        dense.mask_logits[classes],
        dense.blend_weights.flatten(0, 1)[indices],
    )
    # Nested masks stay, so that the scorer can choose between a group and its members.
    ious, _ = compute_overlaps(mask_logits)
    is_duplicate = (ious > settings.nms_threshold) & (classes[:, None] == classes)
    is_kept = suppress_duplicates(logits, is_duplicate).float()
    candidates = Candidates(mask_logits, classes, is_kept, context.query_indices[proposals])
    return _Pairs(candidates, logits, proposals)


def _compute_covered_maps(pairs: _Pairs, dense: DenseOutput, threshold: float) -> Tensor:
    """Return [K, H, W], 1 inside the pairs of each class whose probability exceeds `threshold`."""
    mask_logits, classes, is_kept, _ = pairs.candidates
    class_indices = torch.arange(dense.pair_logits.shape[0], device=classes.device)
    weights = (class_indices[:, None] == classes) * is_kept * (pairs.logits.sigmoid() > threshold)
    counts = weights @ (mask_logits > 0).flatten(1).float()
    return counts.clamp(max=1).reshape(dense.mask_logits.shape)


def _select_components(dense: DenseOutput, covered: Tensor, slot_count: int) -> Candidates:
    """Return the strongest connected components of the class masks outside `covered` [K, H, W]."""
    ids = label_components((dense.mask_logits > 0) & (covered == 0))
    evidence = dense.mask_logits.flatten(1).relu() * (ids > 0)
    totals = F.pad(torch.zeros_like(evidence), (1, 0)).scatter_add(1, ids, evidence)
    class_count, id_count = totals.shape
    priorities = totals.sqrt().sqrt() * dense.presence_logits.sigmoid()[:, None]
    slot_count = _limit_slot_count(slot_count, class_count, UPSAMPLING_FACTOR**2)
    priorities, indices = priorities.flatten().topk(slot_count)
    classes = indices // id_count
    class_logits = dense.mask_logits[classes]
    is_member = ids[classes] == (indices - classes * id_count)[:, None]
    mask_logits = class_logits.where(is_member.reshape(class_logits.shape), -class_logits.abs())
    return Candidates(mask_logits, classes, (priorities > 0).float(), torch.full_like(classes, -1))


def _find_competing_classes(dense: DenseOutput, classes: Tensor) -> Tensor:
    """Return [N, K] weights of the classes that exclude each of `classes`, as `dog` does `cat`."""
    class_indices = torch.arange(dense.pair_logits.shape[0], device=classes.device)
    is_nested = dense.hyponymy.maximum(dense.hyponymy.T)
    return (class_indices != classes[:, None]) * (1 - is_nested[classes])


def _compute_competitor_features(
    dense: DenseOutput,
    classes: Tensor,
    is_other: Tensor,
    masks: Tensor,
    pooling: Tensor,
    pair_probabilities: Tensor,
) -> list[Tensor]:
    """Measure how strongly the other classes match each of `masks` [N, HW]; 0 for one class."""
    class_masks = dense.mask_logits.sigmoid().flatten(1) * dense.presence_logits.sigmoid()[:, None]
    intersections, areas = masks @ class_masks.T, masks.sum(1, keepdim=True).clamp(min=1)
    unions = areas + class_masks.sum(1) - intersections
    pooled_logits = (pooling @ dense.patch_logits.flatten(0, 1).T).unflatten(1, (-1, 2))
    margins = pooled_logits - pooled_logits.gather(1, classes[:, None, None].expand(-1, 1, 2))
    return [
        2 * (is_other * intersections / areas).amax(1),
        2 * (is_other * intersections / unions).amax(1),
        *(is_other[..., None] * F.softplus(2 * margins)).amax(1).clamp(max=4).unbind(1),
        2 * (is_other * pair_probabilities).amax(1),
    ]


def _compute_mask_features(
    masks: Tensor, class_logits: Tensor, near_covered: Tensor, pooling: Tensor
) -> list[Tensor]:
    """Describe `masks` [N, HW] by size and shape, and relative to their `class_logits` [N, HW]."""
    areas = masks.sum(1).clamp(min=1)
    return [
        areas.log() / 2 - 2,
        areas / ((class_logits > 0).sum(1) + areas),
        (masks * class_logits).sum(1) / areas / 2,
        (masks * class_logits.sigmoid()).sum(1) / areas,
        (class_logits - 40 * (1 - masks)).amax(1).clamp(min=-10) / 4,
        (masks * near_covered).sum(1) / areas,
        pooling.square().sum(1) * areas / UPSAMPLING_FACTOR**2,
    ]


def _compute_contrasts(
    context: ImageContext, dense: DenseOutput, classes: Tensor, coverage: Tensor
) -> list[Tensor]:
    """Compare each mask's `coverage` [N, P] with its class's mask: around it, and at the peak."""
    surroundings = compute_surroundings(coverage.unflatten(1, context.grid_shape)).flatten(1)
    class_coverage = compute_patch_coverage(dense.mask_logits.sigmoid())[classes]
    text_logits = dense.patch_logits[classes, 0]
    return [
        2 * (F.normalize(surroundings, p=1, dim=1) * class_coverage).sum(1),
        2 * ((F.normalize(coverage, p=1, dim=1) * text_logits).sum(1) - text_logits.amax(1)),
    ]


class ObjectDecoder(nn.Module):
    """Scores the best (class, proposal) pairs, and the parts of each class's mask that they miss.

    Attributes:
        scorer: Scores the candidates. `compute_scorer_targets` defines what a score means.
    """

    def __init__(self) -> None:
        super().__init__()
        feature_count = COMPETITOR_FEATURE_COUNT + CANDIDATE_FEATURE_COUNT + 2 * STATE_WIDTH
        self.scorer = ObjectScorer(feature_count)

    def propose_candidates(
        self, context: ImageContext, dense: DenseOutput, settings: PostprocessingSettings
    ) -> tuple[Candidates, ScorerInputs]:
        """Build the candidate masks and the scorer's input.

        Args:
            context: The image.
            dense: The per-class predictions, with a mask for every class.
            settings: The slot counts and thresholds.

        Returns:
            N candidates, pairs first, whose score is 1, or 0 for an unused slot; and the
            scorer's input.
        """
        pairs = _select_pairs(context, dense, settings)
        covered = dilate_maps(_compute_covered_maps(pairs, dense, settings.pair_threshold))
        components = _select_components(dense, covered, settings.component_slots)
        candidates = concatenate_candidates((pairs.candidates, components))
        classes, is_inside = candidates.classes, candidates.mask_logits > 0
        masks = is_inside.flatten(1).float()
        coverage = compute_patch_coverage(is_inside)
        pooling = F.normalize(coverage, p=1, dim=1)

        padding = 0, components.classes.shape[0]  # pair features are 0 for a component
        pair_probabilities = dense.pair_logits.T[pairs.proposal_indices].sigmoid()
        is_other = _find_competing_classes(dense, classes)
        competitor_features = _compute_competitor_features(
            dense, classes, is_other, masks, pooling, F.pad(pair_probabilities, (0, 0, *padding))
        )
        features = (
            F.pad(torch.ones_like(pairs.logits), padding),
            F.pad(pairs.logits.clamp(min=-10), padding) / 2,
            *F.pad(context.source_scores[pairs.proposal_indices].T, padding).unbind(),
            dense.presence_logits[classes] / 2,
            dense.pair_logits.amax(1)[classes] / 2,
            *_compute_mask_features(
                masks,
                dense.mask_logits.flatten(1)[classes],
                dilate_maps(covered).flatten(1)[classes],
                pooling,
            ),
            *_compute_contrasts(context, dense, classes, coverage),
            dense.flags[classes, FLAGS.index("is_thing")],
            dense.flags[classes, FLAGS.index("is_part")],
            dense.flags[classes, FLAGS.index("is_trained")],
        )
        states = (pooling[:, None] @ dense.patch_states[classes])[:, 0]
        pair_states = dense.proposal_states[pairs.candidates.classes, pairs.proposal_indices]
        states = torch.cat((states, F.pad(pair_states, (0, 0, *padding))), 1)
        is_used = candidates.scores * masks.amax(1)
        slots = torch.arange(classes.shape[0], device=classes.device)
        return candidates._replace(scores=is_used), ScorerInputs(
            features=torch.cat((torch.stack(features, 1), states / 4), 1),
            competitor_features=torch.stack(competitor_features, 1),
            intersections=matmul_transposed(masks, masks),
            is_used=is_used,
            is_same_class=((classes[:, None] == classes) & (slots[:, None] != slots)).float(),
            is_competitor=is_other[:, classes],
        )

    def forward(
        self, context: ImageContext, dense: DenseOutput, settings: PostprocessingSettings
    ) -> Candidates:
        """Build and score the candidates. The arguments are those of `propose_candidates`.

        Returns:
            The candidates. The score of a broad class excludes the subclasses in the list.
        """
        candidates, inputs = self.propose_candidates(context, dense, settings)
        scores = candidates.scores * self.scorer(inputs)[1].sigmoid()
        # P(animal and not cat) = P(animal) - P(cat), so a likely subclass gets the object.
        is_contained = inputs.compute_overlaps()[1] > settings.nms_threshold
        hyponymy = dense.hyponymy[candidates.classes][:, candidates.classes]
        subclass_scores = (hyponymy * is_contained * scores).amax(1)
        return candidates._replace(scores=(scores - subclass_scores).clamp(min=0))
