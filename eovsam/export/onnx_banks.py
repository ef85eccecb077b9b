"""The part of an exported graph that runs a concept bank whose classes cover the image."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.inference.concept_bank.linear_probe import DenseProbeFeatures
from eovsam.inference.heads.concept_bank import (
    ClosedSetBankHead,
    LinearProbeBankHead,
    blend_probe_maps,
)
from eovsam.inference.heads.query import QueryHead
from eovsam.inference.onnx_format import BankInputs, count_probe_inputs
from eovsam.structures.predictions import Queries


def build_bank_inputs(head: QueryHead) -> BankInputs:
    """Build the graph's bank inputs.

    Args:
        head: A prepared class list or bank.

    Returns:
        The bank's linear probe, which has no weight for a bank with only text. If `head` is not a
        closed-set bank, inputs that turn this part of the graph off.
    """
    input_count = count_probe_inputs(head.runner.model)
    if not isinstance(head, ClosedSetBankHead):
        return BankInputs.build_disabled(input_count)
    class_count, is_enabled = len(head.categories.is_thing), torch.ones(1, dtype=torch.bool)
    weights, blend_weights = torch.zeros(class_count, input_count), torch.zeros(class_count)
    if isinstance(head, LinearProbeBankHead):
        stored_weights, blend_weights = head.probe.weights, head.probe.class_blend_weights
        # Banks in format 1 have no weights for the last input channels. The bias is last.
        weights[:, : stored_weights.shape[1] - 1] = stored_weights[:, :-1]
        weights[:, -1] = stored_weights[:, -1]
    return BankInputs(is_enabled, weights, blend_weights)


def compute_bank_masks(
    queries: Queries, features: DenseProbeFeatures, bank: BankInputs, pixels: Tensor
) -> tuple[Tensor, Tensor]:
    """Give every pixel one of the bank's K classes.

    Args:
        queries: The image's queries, whose first K classes are the bank's.
        features: The image's probe inputs.
        bank: The bank.
        pixels: The input image, [1, 3, H, W].

    Returns:
        Masks [K, H, W], and the mean confidence [K] in each. It is 0 for an empty mask, and for
        all masks if the bank is not enabled.
    """
    class_indices = torch.arange(bank.weights.shape[0])
    probabilities = F.pad(queries.probabilities[:, class_indices], (0, 1))
    blended = blend_probe_maps(
        Queries(probabilities, queries.mask_logits, queries.boxes),
        features.compute_logits(bank.weights),
        bank.blend_weights,
        is_thing=class_indices < 0,  # the semantic scores do not depend on it
    )
    # `Segmenter` resizes each query's logits to full size. Half size takes a quarter of the memory.
    logits = F.interpolate(blended.mask_logits[None], scale_factor=2.0, mode="bilinear")[0]
    scores = torch.einsum("nk,nhw->khw", blended.class_weights, logits.sigmoid())
    scores = F.interpolate(scores[None], pixels.shape[2:], mode="bilinear")[0]
    best_scores, labels = scores.max(0)
    masks = labels == class_indices[:, None, None]
    confidence = best_scores / scores.sum(0).clamp(min=1e-12)
    mean_confidence = (masks * confidence).sum((1, 2)) / masks.sum((1, 2)).clamp(min=1)
    return masks, mean_confidence * bank.is_enabled
