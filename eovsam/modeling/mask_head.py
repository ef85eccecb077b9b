"""The pixel decoder, per-query mask prediction, and mask pooling."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.boxes import compute_distance_outside
from eovsam.modeling.layers import MLP, Attention, GroupNorm, ProjectedKeyValue
from eovsam.modeling.spec import Architecture
from eovsam.structures.predictions import MaskFactors

MASK_STRIDE = 4  # input pixels per mask pixel


class MaskHead(nn.Module):
    """SAM 3's segmentation head: an FPN pixel decoder and MaskFormer-style mask embeddings.

    Args:
        arch: The network's hyperparameters.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        width, mask_width = arch.width, arch.mask_width
        if arch.prompt_attention:
            self.cross_attn_norm = nn.LayerNorm(width)
            self.cross_attend_prompt = Attention(width, arch.heads)
        self.narrow = nn.Identity() if width == mask_width else nn.Linear(width, mask_width)
        self.conv_layers = nn.ModuleList(
            nn.Conv2d(mask_width, mask_width, 3, 1, 1) for _ in range(2)
        )
        self.norms = nn.ModuleList(GroupNorm(8, mask_width) for _ in range(2))
        self.mask_embed = MLP(width, width, width, mask_width)
        self.instance_seg_head = nn.Conv2d(mask_width, mask_width, 1)
        self.box_falloff = nn.Linear(width, 1) if arch.local_queries else None

    def forward(
        self, f_enh: Tensor, levels: Sequence[Tensor], prompt_key_value: ProjectedKeyValue | None
    ) -> Tensor:
        """Run the pixel decoder.

        Args:
            f_enh: The fusion encoder's output, [B, h * w, width].
            levels: The neck's feature maps at strides 4, 8 and 16.
            prompt_key_value: The projected prompt tokens, or None to skip prompt attention.

        Returns:
            F_seg, [B, mask_width, 4h, 4w].
        """
        if prompt_key_value is not None:
            queries = self.cross_attend_prompt.project_query(self.cross_attn_norm(f_enh))
            f_enh = f_enh + self.cross_attend_prompt.attend_projected(queries, prompt_key_value)
        x = self.narrow(f_enh).unflatten(1, levels[2].shape[2:]).permute(0, 3, 1, 2)
        for level, conv, norm in zip(levels[1::-1], self.conv_layers, self.norms, strict=True):
            x = F.relu(norm(conv(level + F.interpolate(x.to(level.dtype), scale_factor=2.0))))
        return x

    def predict_masks(self, queries: Tensor, boxes: Tensor, f_seg: Tensor) -> MaskFactors:
        """Predict one mask per query.

        Args:
            queries: [B, N, width].
            boxes: [B, N, 4]. With `local_queries`, logits decrease with the distance outside them.
            f_seg: The output of `forward`.

        Returns:
            The mask logits [B, N, 4h, 4w] in factored form.
        """
        embeddings, (rows, cols) = self.mask_embed(queries), f_seg.shape[2:]
        # The 1x1 convolution is folded into the N embeddings instead of running on every pixel.
        weight, bias = self.instance_seg_head.parameters()
        row_bias = column_bias = (embeddings * bias).sum(-1, keepdim=True) / 2
        if self.box_falloff is not None:
            falloff = 8 * F.softplus(self.box_falloff(queries).float())
            row_bias = row_bias - falloff * compute_distance_outside(boxes.detach(), 1, rows)
            column_bias = column_bias - falloff * compute_distance_outside(boxes.detach(), 0, cols)
        embeddings = embeddings @ weight.flatten(1)
        return MaskFactors(embeddings, row_bias, column_bias, f_seg.to(embeddings.dtype))


def pool_mask_features(mask_logits: Tensor, features: Tensor) -> Tensor:
    """Average the features over each mask's positive logits.

    Args:
        mask_logits: [B, N, H, W]. They receive no gradient.
        features: [B, C, H, W].

    Returns:
        [B, N, C], fp32; zeros for an empty mask.
    """
    masks = mask_logits.detach().flatten(2).sign().clamp_(min=0)
    # The sum would overflow fp16, so it is scaled by a power of two, which adds no rounding error.
    feature_sums = (masks @ (features.flatten(2).mT / 256)).float() * 256
    return feature_sums / masks.sum(-1, keepdim=True, dtype=torch.float32).clamp(min=1)
