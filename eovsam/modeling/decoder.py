"""SAM 3's detector decoder, without the presence token and, by default, without text attention."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.boxes import compute_distance_outside, refine_boxes, to_corners
from eovsam.modeling.layers import MLP, Attention, FeedForwardLayer, compute_sine_embedding
from eovsam.modeling.spec import Architecture


class DecoderOutput(NamedTuple):
    """Outputs of the last L decoder layers: all of them in training, and one at inference.

    Attributes:
        queries: [B, L, N, width].
        boxes: [B, L, N, (cx, cy, w, h)], normalized.
        attention: L tensors of cross-attention weights, each [B, heads, N, h * w].
    """

    queries: Tensor
    boxes: Tensor
    attention: list[Tensor]


class BoxBias(nn.Module):
    """Box relative position bias: a cross-attention bias from each patch's offset to a box's edges.

    Args:
        arch: The network's hyperparameters. `local_queries` adds a per-head penalty that grows
            with the distance outside the box.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        hidden_width = 32 if arch.local_queries else arch.width
        self.x, self.y = MLP(2, hidden_width, arch.heads), MLP(2, hidden_width, arch.heads)
        # Initial receptive fields range from nearly global (first head) to the box (last head).
        log_falloff = torch.linspace(0, math.log(16), arch.heads)
        self.log_falloff = nn.Parameter(log_falloff) if arch.local_queries else None

    def _compute_axis_bias(self, boxes: Tensor, axis: int, length: int) -> Tensor:
        """Return the bias [B, heads, N, length] of each column (`axis` 0) or row (`axis` 1)."""
        starts = torch.arange(length, device=boxes.device) / length  # patch corners, not centers
        offsets = 8 * (starts[:, None] - to_corners(boxes)[..., None, axis::2])
        bias = (self.x, self.y)[axis](offsets.sign() * torch.log2(offsets.abs() + 1) / 3).float()
        if self.log_falloff is not None:
            distances = compute_distance_outside(boxes, axis, length)
            bias = bias - distances[..., None] * self.log_falloff.exp()
        return bias.permute(0, 3, 1, 2).contiguous()

    def forward(self, boxes: Tensor, rows: int, cols: int) -> Tensor:
        """Compute the bias as the sum of a row term and a column term.

        Args:
            boxes: Reference boxes, [B, N, 4].
            rows: The height of the patch grid.
            cols: The width of the patch grid.

        Returns:
            [B, heads, N, rows * cols].
        """
        row_bias = self._compute_axis_bias(boxes, 1, rows)
        column_bias = self._compute_axis_bias(boxes, 0, cols)
        return (row_bias[..., :, None] + column_bias[..., None, :]).flatten(3)


class DecoderLayer(FeedForwardLayer):
    """Post-norm layer: self-attention, optional text attention, image cross-attention and FFN.

    Args:
        arch: The network's hyperparameters.
        dropout: The dropout probability.
    """

    def __init__(self, arch: Architecture, dropout: float) -> None:
        super().__init__(arch.width, arch.feed_forward_width, dropout)
        self.self_attn = Attention(arch.width, arch.heads, dropout)
        self.cross_attn = Attention(arch.width, arch.heads, dropout)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(arch.width) for _ in range(3))
        self.catext_norm = nn.LayerNorm(arch.width)  # applied even without text attention
        if arch.text_attention:
            self.ca_text = Attention(arch.width, arch.heads, dropout)

    def forward(
        self,
        x: Tensor,
        positions: Tensor,
        keys: Tensor,
        values: Tensor,
        bias: Tensor,
        prompt_tokens: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Update the queries.

        Args:
            x: Queries, [B, N, width].
            positions: Their positional embeddings, [B, N, width].
            keys: F_enh plus its positional embeddings, [B, h * w, width].
            values: F_enh, [B, h * w, width].
            bias: Added to the cross-attention logits, [B, heads, N, h * w].
            prompt_tokens: [1, tokens, width] for text attention, or None to skip it.

        Returns:
            The updated queries [B, N, width], and the cross-attention weights [B, heads, N, h * w].
        """
        x_with_positions = x + positions
        x = self.norm2(x + self.drop(self.self_attn(x_with_positions, x_with_positions, x)))
        if prompt_tokens is not None:
            x = x + self.drop(self.ca_text(x + positions, prompt_tokens, prompt_tokens))
        x = self.catext_norm(x)
        attended, attention = self.cross_attn.attend_with_bias(
            self.cross_attn.project_query(x + positions),
            self.cross_attn.project_key_value(keys, values),
            bias,
        )
        x = self.norm1(x + self.drop(attended))
        return self.norm3(x + self.apply_feed_forward(x)), attention


def _build_grid_boxes(count: int) -> Tensor:
    """Return [count, 4] boxes on a square grid in row-major order, each about two steps wide."""
    grid_size = math.ceil(math.sqrt(count))
    centers = (torch.arange(grid_size) + 0.5) / grid_size
    return F.pad(
        torch.cartesian_prod(centers, centers)[:count].flip(1), (0, 2), value=2 / (grid_size + 2)
    )


class DetectorDecoder(nn.Module):
    """DETR-style decoder with learned queries and iteratively refined reference boxes.

    Args:
        arch: The network's hyperparameters.
        dropout: The dropout probability.
    """

    def __init__(self, arch: Architecture, dropout: float) -> None:
        super().__init__()
        width = arch.width
        self.query_embed = nn.Embedding(arch.queries, width)
        self.reference_points = nn.Embedding(arch.queries, 4)
        self.ref_point_head = MLP(2 * width, width, width)
        self.box_bias = BoxBias(arch)
        self.layers = nn.ModuleList(DecoderLayer(arch, dropout) for _ in range(arch.decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.bbox_embed = MLP(width, width, width, 4)
        for parameter in self.bbox_embed.layers[-1].parameters():
            nn.init.zeros_(parameter)
        # Normalizes the features that are sampled to initialize the queries.
        self.seed_norm = nn.LayerNorm(width) if arch.local_queries else None
        if arch.local_queries:
            nn.init.normal_(self.query_embed.weight, std=0.1)
            self.reference_points.weight.data = _build_grid_boxes(arch.queries).logit()

    def _initialize_queries(self, memory: Tensor, rows: int, cols: int) -> tuple[Tensor, Tensor]:
        """Return the initial queries [B, N, width] and reference boxes [B, N, 4]."""
        x = self.query_embed.weight.expand(memory.shape[0], -1, -1)
        boxes = self.reference_points.weight.sigmoid().expand(memory.shape[0], -1, -1)
        if self.seed_norm is not None:
            centers = 2 * boxes[:, None, :, :2].detach() - 1
            center_features = F.grid_sample(
                memory.mT.unflatten(2, (rows, cols)), centers, align_corners=False
            )
            x = x + self.seed_norm(center_features[:, :, 0].mT)
        return x, boxes

    def forward(
        self,
        memory: Tensor,
        positions: Tensor,
        rows: int,
        cols: int,
        prompt_tokens: Tensor | None,
        return_intermediate: bool,
    ) -> DecoderOutput:
        """Decode the queries.

        Args:
            memory: F_enh, [B, rows * cols, width].
            positions: Its positional embeddings, [rows * cols, width].
            rows: The height of the patch grid.
            cols: The width of the patch grid.
            prompt_tokens: [1, tokens, width] for text attention, or None to skip it.
            return_intermediate: Return every layer's outputs, for the auxiliary losses.

        Returns:
            The outputs of every layer, or of the last one.
        """
        x, boxes = self._initialize_queries(memory, rows, cols)
        keys, boxes_with_gradient = memory + positions, boxes
        layer_queries, layer_boxes, layer_attention = [], [], []
        for layer in self.layers:
            cx, cy, width, height = compute_sine_embedding(boxes, x.shape[-1] // 2).unbind(-2)
            query_positions = self.ref_point_head(torch.cat((cy, cx, width, height), -1))
            bias = self.box_bias(boxes, rows, cols)
            x, attention = layer(x, query_positions, keys, memory, bias, prompt_tokens)
            output = self.norm(x)
            delta = self.bbox_embed(output).float()
            refined_boxes = refine_boxes(boxes, delta)
            if return_intermediate or layer is self.layers[-1]:
                layer_queries.append(output)
                # Equal to `refined_boxes`, but the loss also reaches the previous layer's delta
                # (DINO's "look forward twice").
                layer_boxes.append(
                    refine_boxes(boxes_with_gradient, delta)
                    if return_intermediate
                    else refined_boxes
                )
                layer_attention.append(attention)
            boxes_with_gradient, boxes = refined_boxes, refined_boxes.detach()
        return DecoderOutput(
            torch.stack(layer_queries, 1), torch.stack(layer_boxes, 1), layer_attention
        )
