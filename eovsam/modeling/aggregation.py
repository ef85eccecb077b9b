"""Attentional Aggregation: per-query weights for pooling F_siglip, from decoder cross-attention."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.layers import compute_clamped_scale
from eovsam.modeling.spec import Architecture


class AttentionalAggregation(nn.Module):
    """Mixes cross-attention heads with learned weights, and applies a learned temperature.

    Args:
        arch: The network's hyperparameters.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.head_logits = nn.Parameter(torch.zeros(arch.decoder_layers, arch.heads))
        self.sharpness = nn.Parameter(torch.zeros(()))  # log of the inverse temperature

    def forward(self, attention: Sequence[Tensor]) -> Tensor:
        """Compute the pooling weights.

        Args:
            attention: Cross-attention of the last L decoder layers, each [B, heads, N, h * w].

        Returns:
            [B, L * N, h * w], summing to 1 over the last axis.
        """
        head_weights = self.head_logits[-len(attention) :].softmax(-1)[..., None, None]
        pooled = [
            (weights * layer_attention).sum(1)
            for weights, layer_attention in zip(head_weights, attention, strict=True)
        ]
        inverse_temperature = compute_clamped_scale(self.sharpness)
        return (inverse_temperature * (torch.cat(pooled, 1) + 1e-6).log()).softmax(-1)


def compute_mask_pooling_weights(mask_logits: Tensor, rows: int) -> Tensor:
    """Weight each patch by the fraction of it that a mask covers.

    Args:
        mask_logits: [B, N, H, W], where H is a multiple of `rows`.
        rows: The height h of the patch grid.

    Returns:
        [B, N, h * w], summing to 1 over the last axis, or 0 for an empty mask.
    """
    coverage = F.avg_pool2d((mask_logits > 0).float(), mask_logits.shape[2] // rows)
    return F.normalize(coverage.flatten(2), p=1, dim=-1)
