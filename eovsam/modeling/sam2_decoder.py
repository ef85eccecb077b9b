"""SAM 2.1's prompt encoder and mask decoder, applied to the features of `lite`'s backbone.

The outputs match those of `transformers`, which takes longer to import than `lite` takes to load.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones import STRIDE
from eovsam.modeling.backbones.blocks import LayerNorm
from eovsam.modeling.layers import MLP
from eovsam.runtime.attention_kernels import compute_attention
from eovsam.utils.state_dict import RenameRules, StateDict, rename_keys

# SAM's point labels. A box is given as its two corners.
NEGATIVE_POINT_LABEL, POSITIVE_POINT_LABEL, TOP_LEFT_LABEL, BOTTOM_RIGHT_LABEL = range(4)
WIDTH, HEAD_COUNT = 256, 8
MASK_COUNT = 4  # the single-mask output, then the three multimask outputs
# Channels of the stride-16, stride-8 and stride-4 maps at the end of F_sam; see `Sam2Encoder`.
FEATURE_LAYOUT = (WIDTH, 4 * 64, 16 * 32)
STABILITY_LOGIT_OFFSET, MIN_STABILITY_SCORE = 0.05, 0.98
# From the state-dict keys of `transformers` to those of `Sam2Decoder`.
DECODER_RENAMES: RenameRules = [
    (r"^(mask_decoder\.(transformer\.)?|prompt_encoder\.(shared_embedding\.)?)", ""),
    (r"(_token|_tokens|_embed)\.weight$", r"\1"),
    (r"mlp\.proj_out", "mlp.layers.1"),
    (r"(mlps\.\d|head)\.layers\.0", r"\1.layers.1"),
    (r"proj_in", "layers.0"),
    (r"proj_out", "layers.2"),
]
UNUSED_PREFIXES = ("mask_embed.", "conv_s", "pred_obj_score_head.")


def convert_sam2_decoder(tensors: StateDict) -> StateDict:
    """Extract the state dict of `Sam2Decoder`.

    Args:
        tensors: The state dict of a `transformers.Sam2Model`.

    Returns:
        The tensors that `Sam2Decoder` uses, under its keys.
    """
    prefixes = ("mask_decoder.", "prompt_encoder.", "no_memory_embedding")
    selected = {key: tensor for key, tensor in tensors.items() if key.startswith(prefixes)}
    state = rename_keys(selected, DECODER_RENAMES)
    return {key: tensor for key, tensor in state.items() if not key.startswith(UNUSED_PREFIXES)}


class Sam2Attention(nn.Module):
    """Multi-head attention whose projections may reduce the width.

    Args:
        inner_width: The width of the projected queries, keys and values.
    """

    def __init__(self, inner_width: int = WIDTH // 2) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(WIDTH, inner_width) for _ in range(3))
        self.o_proj = nn.Linear(inner_width, WIDTH)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend. An input with batch size 1 is projected once and broadcast to all prompts.

        Args:
            query: [B or 1, query_count, WIDTH].
            key: [B or 1, key_count, WIDTH].
            value: [B or 1, key_count, WIDTH].

        Returns:
            [B, query_count, WIDTH].
        """
        batch_size = max(len(query), len(key))
        qkv = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        q, k, v = (x.expand(batch_size, -1, -1).unflatten(-1, (HEAD_COUNT, -1)) for x in qkv)
        return self.o_proj(compute_attention(q, k, v))


class TwoWayLayer(nn.Module):
    """SAM's two-way block: self-attention, token-to-image attention, MLP, image-to-token attention.

    Args:
        is_first: The first layer's self-attention has no positional embeddings and no residual.
    """

    def __init__(self, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.self_attn = Sam2Attention(WIDTH)
        self.cross_attn_token_to_image = Sam2Attention()
        self.cross_attn_image_to_token = Sam2Attention()
        self.mlp = MLP(WIDTH, 2048, WIDTH)
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.layer_norm3, self.layer_norm4 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(
        self, tokens: Tensor, image_tokens: Tensor, prompt: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Update the prompt tokens and the image tokens.

        Args:
            tokens: [B, token_count, WIDTH].
            image_tokens: [B or 1, h * w, WIDTH].
            prompt: The initial `tokens`, which serve as their positional embeddings.
            positions: Positional embeddings of `image_tokens`, [h * w, WIDTH].

        Returns:
            `tokens` [B, token_count, WIDTH] and `image_tokens` [B, h * w, WIDTH].
        """
        if self.is_first:
            tokens = self.self_attn(tokens, tokens, tokens).float()
        else:
            tokens = tokens + self.self_attn(tokens + prompt, tokens + prompt, tokens)
        tokens, image_with_positions = self.layer_norm1(tokens), image_tokens + positions
        update = self.cross_attn_token_to_image(tokens + prompt, image_with_positions, image_tokens)
        tokens = self.layer_norm2(tokens + update)
        tokens = self.layer_norm3(tokens + self.mlp(tokens))
        image_update = self.cross_attn_image_to_token(image_with_positions, tokens + prompt, tokens)
        return tokens, self.layer_norm4(image_tokens + image_update)


def _apply_transposed_conv(layer: nn.ConvTranspose2d, x: Tensor) -> Tensor:
    """Apply a 2x2, stride-2 `layer` as one matmul, from [..., C] to [..., 2, 2, out_channels]."""
    assert layer.bias is not None
    weight = layer.weight.permute(2, 3, 1, 0).flatten(0, 2)
    return F.linear(x, weight, layer.bias.repeat(4)).unflatten(-1, (2, 2, -1))


def _create_embedding(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(*shape, WIDTH))


class Sam2Decoder(nn.Module):
    """Predicts masks from point and box prompts. Its weights come from `convert_sam2_decoder`."""

    def __init__(self) -> None:
        super().__init__()
        self.positional_embedding = nn.Parameter(torch.empty(2, WIDTH // 2))
        self.point_embed, self.not_a_point_embed = _create_embedding(4), _create_embedding(1)
        self.no_memory_embedding, self.no_mask_embed = _create_embedding(1, 1), _create_embedding(1)
        self.obj_score_token, self.iou_token = _create_embedding(1), _create_embedding(1)
        self.mask_tokens = _create_embedding(MASK_COUNT)
        self.layers = nn.ModuleList(TwoWayLayer(is_first) for is_first in (True, False))
        self.final_attn_token_to_image = Sam2Attention()
        self.layer_norm_final_attn = nn.LayerNorm(WIDTH)
        self.upscale_conv1 = nn.ConvTranspose2d(WIDTH, 64, 2, 2)
        self.upscale_layer_norm = LayerNorm(64)
        self.upscale_conv2 = nn.ConvTranspose2d(64, 32, 2, 2)
        self.output_hypernetworks_mlps = nn.ModuleList(
            MLP(WIDTH, WIDTH, WIDTH, 32) for _ in range(MASK_COUNT)
        )
        self.iou_prediction_head = MLP(WIDTH, WIDTH, WIDTH, MASK_COUNT)

    def _encode_positions(self, coordinates: Tensor) -> Tensor:
        """Embed `coordinates` [..., (x, y)] as [..., WIDTH].

        Each axis is normalized to [0, 1] separately, since SAM 2 was trained on images that were
        resized to a square.
        """
        projections = ((2 * coordinates[..., None] - 1) * self.positional_embedding).sum(-2)
        angles = 2 * math.pi * projections
        return torch.cat((angles.sin(), angles.cos()), -1)

    def _encode_prompt(self, coordinates: Tensor, point_labels: Tensor) -> Tensor:
        """Return [B, token_count, WIDTH]: the output tokens, the points, and one padding token."""
        output_tokens = torch.cat((self.obj_score_token, self.iou_token, self.mask_tokens))
        output_tokens, padding_token = (
            x.expand(len(coordinates), -1, -1) for x in (output_tokens, self.not_a_point_embed)
        )
        point_tokens = self._encode_positions(coordinates) + self.point_embed[point_labels]
        return torch.cat((output_tokens, point_tokens, padding_token), 1)

    def _predict_masks(
        self, tokens: Tensor, image_tokens: Tensor, stride8: Tensor, stride4: Tensor
    ) -> Tensor:
        """Return logits [B, MASK_COUNT, 4h, 4w], working in patch-major order until the end."""
        rows, cols = stride4.shape[1:3]
        x = _apply_transposed_conv(self.upscale_conv1, image_tokens) + stride8.reshape(-1, 2, 2, 64)
        x = _apply_transposed_conv(self.upscale_conv2, F.gelu(self.upscale_layer_norm(x)))
        x = F.gelu(x.add_(stride4.reshape(-1, 2, 2, 2, 2, 32).transpose(2, 3).to(x.dtype)))
        mask_embeddings = torch.stack(
            [mlp(tokens[:, 2 + i]) for i, mlp in enumerate(self.output_hypernetworks_mlps)], 1
        )
        masks = (mask_embeddings @ x.flatten(1, -2).mT).view(-1, MASK_COUNT, rows, cols, 2, 2, 2, 2)
        return masks.permute(0, 1, 2, 4, 6, 3, 5, 7).reshape(-1, MASK_COUNT, 4 * rows, 4 * cols)

    def forward(
        self, f_sam: Tensor, points: Tensor, point_labels: Tensor, multimask_output: bool
    ) -> tuple[Tensor, Tensor]:
        """Decode B prompts of P points each on one image.

        Args:
            f_sam: [1, h, w, C], whose last channels follow `FEATURE_LAYOUT`.
            points: [B, P, (x, y)], in input pixels.
            point_labels: [B, P], int64, with values from the `*_LABEL` constants.
            multimask_output: Return M = 3 masks per prompt instead of 1, for ambiguous prompts.

        Returns:
            Mask logits [B, M, 4h, 4w], and each mask's predicted IoU [B, M].
        """
        sam2_features = f_sam[..., -sum(FEATURE_LAYOUT) :].float()
        stride16, stride8, stride4 = sam2_features.split(list(FEATURE_LAYOUT), -1)
        rows, cols = stride16.shape[1:3]
        y, x = ((torch.arange(n, device=f_sam.device) + 0.5) / n for n in (rows, cols))
        positions = self._encode_positions(torch.cartesian_prod(y, x).flip(1))
        coordinates = torch.stack((points[..., 0] / cols, points[..., 1] / rows), -1) / STRIDE
        tokens = prompt = self._encode_prompt(coordinates, point_labels)
        image_tokens = stride16.flatten(1, 2) + self.no_memory_embedding + self.no_mask_embed
        for layer in self.layers:
            tokens, image_tokens = layer(tokens, image_tokens, prompt, positions)
        update = self.final_attn_token_to_image(
            tokens + prompt, image_tokens + positions, image_tokens
        )
        tokens = self.layer_norm_final_attn(tokens + update)
        masks = self._predict_masks(tokens, image_tokens, stride8, stride4)
        ious = self.iou_prediction_head(tokens[:, 1]).float().sigmoid()
        if multimask_output:
            return masks[:, 1:], ious[:, 1:]
        # If the single-mask output has a low stability score, use the best multimask output.
        inner_area, outer_area = (
            (masks[:, 0] > threshold).sum((1, 2))
            for threshold in (STABILITY_LOGIT_OFFSET, -STABILITY_LOGIT_OFFSET)
        )
        is_stable = inner_area >= MIN_STABILITY_SCORE * outer_area
        mask_indices = torch.where(is_stable, 0, 1 + ious[:, 1:].argmax(1))
        prompt_indices = torch.arange(len(mask_indices), device=mask_indices.device)
        return masks[prompt_indices, mask_indices, None], ious[prompt_indices, mask_indices, None]
