"""The set-prediction criterion: matching, classification losses and pair losses on every layer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.errors import InputError
from eovsam.modeling.boxes import compute_mask_boxes
from eovsam.modeling.losses.matcher import (
    compute_box_cost,
    compute_mask_cost,
    match_auxiliary_queries,
    solve_assignments,
)
from eovsam.modeling.losses.pair_losses import PAIR_LOSSES, Pairs
from eovsam.modeling.losses.point_sampling import MaskSampler, RandomPointSampler
from eovsam.structures.predictions import MaskFactors, Prediction
from eovsam.structures.targets import (
    OUT_OF_VOCABULARY_LABEL,
    UNNAMED_STUFF_LABEL,
    GlobalBatchCounts,
    Targets,
)

# The first five also weight the matching costs. "cls" is the SAM classifier's loss and "attn_cls"
# the SigLIP classifier's. "void" weights unmatched queries within "cls" (DETR's `eos_coef`).
LOSS_WEIGHTS = {
    "cls": 3.0,
    "mask": 5.0,
    "dice": 5.0,
    "bbox": 5.0,
    "giou": 2.0,
    "attn_cls": 1.0,
    "void": 0.1,
}
# A matched query's void target rises linearly as its mask IoU falls from the high to the low value.
LOW_IOU_THRESHOLD, HIGH_IOU_THRESHOLD = 0.2, 0.7


class PreparedTargets(NamedTuple):
    """The T targets of a batch of B images, concatenated in image order.

    Attributes:
        counts: The number of targets of each image.
        image_indices: [T], the image of each target.
        classes: [T, classes + 1], bool: the set of correct classes of each target.
        background_classes: [B, classes + 1], bool: the correct classes of an unmatched query.
        masks: Float masks from `MaskSampler.prepare_masks`.
        boxes: [T, (cx, cy, w, h)], normalized.
    """

    counts: list[int]
    image_indices: Tensor
    classes: Tensor
    background_classes: Tensor
    masks: Tensor
    boxes: Tensor


def _compute_partial_label_loss(logits: Tensor, is_correct: Tensor) -> Tensor:
    """Return -log of the total probability of the correct classes; cross-entropy for one class."""
    return logits.logsumexp(-1) - logits.masked_fill(~is_correct, -torch.inf).logsumexp(-1)


def _flatten_match(prediction: Prediction, targets: PreparedTargets, match: Tensor) -> Tensor:
    """Convert query indices [..., layers, T] to indices into the B * layers * N queries."""
    layer_count, query_count = prediction.boxes.shape[1:3]
    layer_indices = torch.arange(layer_count, device=match.device)[:, None]
    return match + (targets.image_indices * layer_count + layer_indices) * query_count


def _gather_matched(values: Tensor, flat_match: Tensor) -> Tensor:
    """Select from `values` [..., C] by `flat_match` [layers, T]; return [layers, T, C]."""
    # The backward pass of `index_select` is one kernel, while that of indexing also sorts.
    rows = values.flatten(0, -2).index_select(0, flat_match.flatten())
    return rows.view(*flat_match.shape, values.shape[-1])


def _compute_matched_masks(factors: MaskFactors, counts: list[int], flat_match: Tensor) -> Tensor:
    """Return the logits [layers, T, h, w] of the matched queries, with gradients."""
    embeddings, row_bias, column_bias = (_gather_matched(x, flat_match) for x in factors[:3])
    image_factors = zip(embeddings.split(counts, 1), factors.features.flatten(2), strict=True)
    products = torch.cat([queries @ features for queries, features in image_factors], 1)
    logits = products.unflatten(-1, factors.features.shape[2:])
    return logits + row_bias[..., None].to(logits) + column_bias[..., None, :].to(logits)


class Criterion(nn.Module):
    """Matches queries to targets and computes the weighted losses of every decoder layer.

    All images and layers are processed together. Only the mask costs and one matmul run per image,
    because padding to a common target count would waste memory and arithmetic.

    Args:
        weights: Overrides of `LOSS_WEIGHTS`, and weights of losses added with `register_loss`.
        sampler: Selects the points at which masks are compared; `RandomPointSampler` by default.
        is_always_named: [classes], bool: the stuff classes that the dataset always labels, and
            that an unnamed segment therefore cannot have (`DATASETS.ALWAYS_NAMED`).
        auxiliary_query_count: Additional queries per target that receive the pair losses, while
            their class target remains void (`LOSS.RUNNERS_UP`).
        low_iou_void_weight: The fraction of a matched query's class target that moves to void when
            its mask IoU is at most `LOW_IOU_THRESHOLD` (`LOSS.POOR_MASK_VOID`).

    Raises:
        InputError: If `weights` names a loss that is not registered.
    """

    def __init__(
        self,
        weights: Mapping[str, float] | None = None,
        sampler: MaskSampler | None = None,
        *,
        is_always_named: Tensor | bool = False,
        auxiliary_query_count: int = 0,
        low_iou_void_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.weights = LOSS_WEIGHTS | dict(weights or {})
        if unknown_names := self.weights.keys() - LOSS_WEIGHTS.keys() - PAIR_LOSSES.keys():
            raise InputError(
                f"LOSS.WEIGHTS has a weight for {min(unknown_names)!r}, but no such loss is "
                "registered. Import the module that calls register_loss for it."
            )
        self.pair_losses = {name: PAIR_LOSSES[name] for name in self.weights if name in PAIR_LOSSES}
        self.sampler = sampler or RandomPointSampler()
        self.is_always_named = is_always_named
        self.auxiliary_query_count = auxiliary_query_count
        self.low_iou_void_weight = low_iou_void_weight

    def prepare_targets(
        self, prediction: Prediction, targets: Sequence[Targets], is_thing: Tensor
    ) -> PreparedTargets:
        """Convert a batch's labels to sets of correct classes, and derive boxes from its masks.

        Args:
            prediction: The outputs of every decoder layer for B images.
            targets: Each image's ground truth, with at most one target per query.
            is_thing: [classes], bool.

        Returns:
            The converted targets.
        """
        class_indices = torch.arange(len(is_thing) + 1, device=is_thing.device)
        is_excluded = is_thing | self.is_always_named
        # If every class is excluded, an unnamed segment may have any class.
        unnamed_classes = F.pad(~is_excluded | is_excluded.all(), (0, 1))
        labels = torch.cat([x.labels for x in targets])[:, None]
        classes = torch.where(
            labels == UNNAMED_STUFF_LABEL, unnamed_classes, labels == class_indices
        )
        is_void = class_indices == len(is_thing)
        classes |= (labels == OUT_OF_VOCABULARY_LABEL) & ~is_void
        is_void_or_stuff = F.pad(~is_thing, (0, 1), value=True)
        masks = torch.cat([x.masks for x in targets])
        return PreparedTargets(
            [len(x) for x in targets],
            torch.cat([class_indices.new_full([len(x)], i) for i, x in enumerate(targets)]),
            classes,
            torch.stack([is_void_or_stuff if x.things_only else is_void for x in targets]),
            self.sampler.prepare_masks(masks, prediction.mask_logits),
            compute_mask_boxes(masks),
        )

    @torch.no_grad()
    def compute_costs(self, prediction: Prediction, targets: PreparedTargets) -> Tensor:
        """Compute the matching cost between each target and the queries of its image.

        Args:
            prediction: The outputs of every decoder layer for B images.
            targets: The result of `prepare_targets`.

        Returns:
            [2, layers, N, T]: the cost with the classification term, and the cost without it.
        """
        if len(targets.boxes) == 0:
            return prediction.boxes.new_empty(2, *prediction.boxes.shape[1:3], 0)
        image_masks = zip(prediction.mask_logits, targets.masks.split(targets.counts), strict=True)
        mask_costs = [
            compute_mask_cost(*self.sampler.sample_for_matching(logits, masks), self.weights)
            for logits, masks in image_masks
            if len(masks)
        ]
        boxes = prediction.boxes[targets.image_indices].permute(1, 2, 0, 3)
        cost = torch.cat(mask_costs, -1) + compute_box_cost(boxes, targets.boxes, self.weights)
        probabilities = prediction.sam_logits.softmax(-1) @ targets.classes.T.float()
        target_probabilities = probabilities.gather(0, targets.image_indices.expand(1, *cost.shape))
        return torch.stack((cost - self.weights["cls"] * target_probabilities[0], cost))

    def _build_pairs(
        self, prediction: Prediction, targets: PreparedTargets, flat_match: Tensor
    ) -> Pairs:
        """Pair each target with its query in `flat_match` [layers, T]."""
        mask_logits = _compute_matched_masks(prediction.mask_factors, targets.counts, flat_match)
        return Pairs(
            *self.sampler.sample_for_loss(mask_logits, targets.masks),
            _gather_matched(prediction.boxes, flat_match),
            targets.boxes,
            _gather_matched(prediction.sam_logits, flat_match),
            _gather_matched(prediction.siglip_logits, flat_match),
            targets.classes,
        )

    def _compute_sam_class_loss(
        self, prediction: Prediction, targets: PreparedTargets, flat_match: Tensor, pairs: Pairs
    ) -> Tensor:
        """Return the SAM classifier's loss [layers], summed over matched and unmatched queries."""
        background_classes = targets.background_classes[:, None, None]
        unmatched_losses = _compute_partial_label_loss(prediction.sam_logits, background_classes)
        weights = unmatched_losses.new_full(unmatched_losses.shape, self.weights["void"])
        weights.view(-1).index_fill_(0, flat_match.flatten(), 0)
        matched_losses = _compute_partial_label_loss(pairs.sam_logits, targets.classes)
        loss = (weights * unmatched_losses).sum((0, 2)) + matched_losses.sum(1)
        if self.low_iou_void_weight:
            # Moving a fraction f of the target from "object" to void adds f * object_logits.
            iou_deficit = HIGH_IOU_THRESHOLD - pairs.compute_mask_iou()
            ramp = (iou_deficit / (HIGH_IOU_THRESHOLD - LOW_IOU_THRESHOLD)).clamp(0, 1)
            object_logits = pairs.sam_logits[..., :-1].logsumexp(-1) - pairs.sam_logits[..., -1]
            loss = loss + (self.low_iou_void_weight * ramp * object_logits).sum(1)
        return loss

    def _compute_loss_sums(
        self, prediction: Prediction, targets: PreparedTargets
    ) -> dict[str, Tensor]:
        """Match the targets, and return the unweighted loss sums, each [layers].

        The SigLIP classifier's loss uses the class-agnostic match, which does not depend on the
        SAM classifier.
        """
        costs = self.compute_costs(prediction, targets)
        matches = solve_assignments(costs, targets.counts)
        flat_match, class_agnostic_match = _flatten_match(prediction, targets, matches)
        pairs = self._build_pairs(prediction, targets, flat_match)
        losses = {"cls": self._compute_sam_class_loss(prediction, targets, flat_match, pairs)}
        losses |= {name: pair_loss(pairs).sum(1) for name, pair_loss in self.pair_losses.items()}
        image_count, auxiliary_count = len(targets.counts), self.auxiliary_query_count
        auxiliary_matches = match_auxiliary_queries(
            costs[1], matches[0], targets.image_indices, image_count, auxiliary_count
        )
        for match, is_valid in zip(*auxiliary_matches, strict=True):
            flat_match = _flatten_match(prediction, targets, match)
            pairs = self._build_pairs(prediction, targets, flat_match)
            for name, pair_loss in self.pair_losses.items():
                losses[name] = losses[name] + (pair_loss(pairs) * is_valid).sum(1) / auxiliary_count
        siglip_logits = _gather_matched(prediction.siglip_logits, class_agnostic_match)
        siglip_losses = _compute_partial_label_loss(siglip_logits, targets.classes[:, :-1])
        losses["attn_cls"] = siglip_losses.sum(1)
        return losses

    def forward(
        self,
        prediction: Prediction,
        targets: Sequence[Targets],
        is_thing: Tensor,
        batch: GlobalBatchCounts | None = None,
    ) -> dict[str, Tensor]:
        """Compute the losses of a batch.

        Args:
            prediction: The outputs of every decoder layer for B images.
            targets: Each image's ground truth. With more targets than queries, the largest count.
            is_thing: [classes], bool.
            batch: The size of the global batch, if this is one of its micro-batches. The mean of
                the micro-batches' losses, weighted by image count, equals the global batch's loss.

        Returns:
            Weighted scalar losses: `loss_<name>` for the last layer, and `loss_<name>_<i>` for each
            earlier layer i.
        """
        query_count = prediction.boxes.shape[2]
        targets = [image_targets.select_largest(query_count) for image_targets in targets]
        batch = batch or GlobalBatchCounts(len(targets), sum(map(len, targets)))
        prepared_targets = self.prepare_targets(prediction, targets, is_thing)
        loss_sums = self._compute_loss_sums(prediction, prepared_targets)

        unmatched_count = batch.image_count * query_count - batch.target_count
        void_weight = self.weights["void"]
        weighted_query_count = max(batch.target_count + void_weight * unmatched_count, 1e-6)
        losses: dict[str, Tensor] = {}
        for name, layer_sums in loss_sums.items():
            normalizer = weighted_query_count if name == "cls" else max(batch.target_count, 1)
            scale = self.weights[name] / normalizer * (batch.image_count / len(targets))
            *intermediate_losses, final_loss = (scale * layer_sums).unbind()
            losses |= {f"loss_{name}_{i}": loss for i, loss in enumerate(intermediate_losses)}
            losses[f"loss_{name}"] = final_loss
        return losses
