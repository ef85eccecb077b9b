"""Losses on matched (query, target) pairs, and their registry."""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.boxes import compute_generalized_iou
from eovsam.modeling.losses.matcher import compute_dice_loss


class Pairs(NamedTuple):
    """The T targets of a batch, each with its matched query in every decoder layer.

    Attributes:
        mask_logits: [layers, T, P], sampled at P points of each mask.
        target_masks: [layers or 1, T, P], in [0, 1], sampled at the same points.
        boxes: [layers, T, (cx, cy, w, h)], normalized to the input size.
        target_boxes: [T, 4], in the same format.
        sam_logits: [layers, T, classes + 1], void last.
        siglip_logits: [layers, T, classes].
        target_classes: [T, classes + 1], bool. An unnamed segment has several correct classes.
    """

    mask_logits: Tensor
    target_masks: Tensor
    boxes: Tensor
    target_boxes: Tensor
    sam_logits: Tensor
    siglip_logits: Tensor
    target_classes: Tensor

    def compute_mask_iou(self) -> Tensor:
        """Compute each pair's mask IoU over the sampled points.

        Returns:
            [layers, T], without gradients.
        """
        masks = (self.mask_logits > 0).float()
        intersection = (masks * self.target_masks).sum(-1)
        return intersection / (masks.sum(-1) + self.target_masks.sum(-1) - intersection + 1e-6)


type PairLoss = Callable[[Pairs], Tensor]  # returns the loss of each pair, [layers, T]
PAIR_LOSSES: dict[str, PairLoss] = {}


def register_loss(name: str) -> Callable[[PairLoss], PairLoss]:
    """Create a decorator that registers a function from `Pairs` to losses [layers, T].

    Args:
        name: Case-insensitive. The loss is used if the config has `LOSS.WEIGHTS.<NAME>`, and is
            logged as `loss_<name>`.

    Returns:
        The decorator, which returns the function unchanged.

    Raises:
        ValueError: From the decorator, if `name` is already registered.
    """

    def register_function(pair_loss: PairLoss) -> PairLoss:
        if name.lower() in PAIR_LOSSES:
            raise ValueError(f"A loss named {name!r} is already registered.")
        PAIR_LOSSES[name.lower()] = pair_loss
        return pair_loss

    return register_function


@register_loss("mask")
def _compute_mask_bce_loss(pairs: Pairs) -> Tensor:
    targets = pairs.target_masks.expand_as(pairs.mask_logits)
    return F.binary_cross_entropy_with_logits(pairs.mask_logits, targets, reduction="none").mean(-1)


@register_loss("dice")
def _compute_mask_dice_loss(pairs: Pairs) -> Tensor:
    masks, targets = pairs.mask_logits.sigmoid(), pairs.target_masks
    return compute_dice_loss((masks * targets).sum(-1), masks.sum(-1) + targets.sum(-1))


@register_loss("bbox")
def _compute_box_l1_loss(pairs: Pairs) -> Tensor:
    return (pairs.boxes - pairs.target_boxes).abs().sum(-1)


@register_loss("giou")
def _compute_box_giou_loss(pairs: Pairs) -> Tensor:
    return 1 - compute_generalized_iou(pairs.boxes, pairs.target_boxes)
