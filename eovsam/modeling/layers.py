"""Layers and positional embeddings shared by the encoder, the decoder and the heads."""

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.runtime.attention_kernels import compute_attention
from eovsam.runtime.experimental import is_experimental_cuda_enabled


class MLP(nn.Module):
    """Linear layers with ReLUs between them, as in DETR.

    Args:
        *widths: The input width, the hidden widths and the output width.
    """

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Linear(in_width, out_width) for in_width, out_width in pairwise(widths)
        )

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layers.

        Args:
            x: [..., widths[0]].

        Returns:
            [..., widths[-1]].
        """
        for index, layer in enumerate(self.layers):
            x = layer(F.relu(x) if index else x)
        return x


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm` with an experimental CUDA path.

    PyTorch's kernel reduces each group on a single streaming multiprocessor, which is five times
    slower than reducing per channel.
    """

    def normalize_from_channel_moments(self, x: Tensor) -> Tensor:
        """Apply group normalization, deriving the group statistics from per-channel ones.

        Args:
            x: [B, C, h, w].

        Returns:
            [B, C, h, w], fp32.
        """
        x = x.float()
        channel_variances, channel_means = (
            moment.view(len(x), self.num_groups, -1)
            for moment in torch.var_mean(x, (2, 3), correction=0)
        )
        mean = channel_means.mean(-1, keepdim=True)
        variance = (channel_variances + (channel_means - mean).square()).mean(-1, keepdim=True)
        scales = self.weight.view(self.num_groups, -1) * (variance + self.eps).rsqrt()
        shifts = self.bias.view(self.num_groups, -1) - mean * scales
        return torch.addcmul(shifts.view(len(x), -1, 1, 1), x, scales.view(len(x), -1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        if is_experimental_cuda_enabled(x.device):
            return self.normalize_from_channel_moments(x)
        return super().forward(x)


class ProjectedKeyValue(NamedTuple):
    """Keys and values after the input projection of an `Attention`.

    Attributes:
        keys: [B, heads, key_count, head_width].
        values: Same shape as `keys`.
    """

    keys: Tensor
    values: Tensor


class Attention(nn.Module):
    """`nn.MultiheadAttention` with separate projection steps, so constant inputs can be cached.

    Args:
        width: The embedding dimension.
        head_count: The number of heads.
        dropout: The dropout probability of the attention weights.
    """

    def __init__(self, width: int, head_count: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.head_count, self.dropout = head_count, dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def _project_input(self, x: Tensor, index: int) -> Tensor:
        """Apply the query (`index` 0), key (1) or value (2) projection, and split the heads."""
        x = F.linear(x, self.in_proj_weight.chunk(3)[index], self.in_proj_bias.chunk(3)[index])
        return x.unflatten(-1, (self.head_count, -1)).transpose(1, 2)

    def project_query(self, query: Tensor) -> Tensor:
        """Apply the query projection.

        Args:
            query: [B, query_count, width].

        Returns:
            [B, heads, query_count, head_width].
        """
        return self._project_input(query, 0)

    def project_key_value(self, key: Tensor, value: Tensor) -> ProjectedKeyValue:
        """Apply the key and value projections.

        Args:
            key: [B, key_count, width].
            value: [B, key_count, width].

        Returns:
            Both projections, split into heads.
        """
        return ProjectedKeyValue(self._project_input(key, 1), self._project_input(value, 2))

    def attend_projected(self, queries: Tensor, key_value: ProjectedKeyValue) -> Tensor:
        """Attend with the fastest kernel. A batch size of 1 on either side is broadcast.

        Args:
            queries: The result of `project_query`.
            key_value: The result of `project_key_value`.

        Returns:
            [B, query_count, width].
        """
        batch_size = torch.sym_max(queries.shape[0], key_value.keys.shape[0])
        q, k, v = (x.expand(batch_size, -1, -1, -1) for x in (queries, *key_value))
        if q.is_cpu and q.requires_grad and q.dtype == torch.bfloat16 and k.shape[2] <= 1024:
            # The unfused backward pass is twice as fast as the fused one here.
            return self.attend_with_bias(q, ProjectedKeyValue(k, v))[0]
        if not self.training and not q.requires_grad:
            return self.out_proj(compute_attention(*(x.transpose(1, 2) for x in (q, k, v))))
        attended = F.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout if self.training else 0.0
        )
        return self.out_proj(attended.transpose(1, 2).flatten(2))

    def attend_with_bias(
        self, queries: Tensor, key_value: ProjectedKeyValue, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Attend with unfused matmuls, which exposes the attention weights.

        Args:
            queries: The result of `project_query`.
            key_value: The result of `project_key_value`.
            bias: Added to the logits, [B, heads, query_count, key_count].

        Returns:
            The output [B, query_count, width], and the attention weights after dropout,
            [B, heads, query_count, key_count].
        """
        logits = (queries * queries.shape[-1] ** -0.5) @ key_value.keys.mT
        logits = logits if bias is None else logits + bias
        weights = F.dropout(logits.softmax(-1), self.dropout, self.training)
        return self.out_proj((weights @ key_value.values).transpose(1, 2).flatten(2)), weights

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Project the inputs and attend.

        Args:
            query: [B or 1, query_count, width].
            key: [B or 1, key_count, width].
            value: Same shape as `key`.

        Returns:
            [B, query_count, width].
        """
        return self.attend_projected(self.project_query(query), self.project_key_value(key, value))


class FeedForwardLayer(nn.Module):
    """Base class that gives the encoder and decoder layers their feed-forward network (FFN).

    Args:
        width: The input and output width.
        hidden_width: The hidden width.
        dropout: The dropout probability.
    """

    def __init__(self, width: int, hidden_width: int, dropout: float) -> None:
        super().__init__()
        self.linear1 = nn.Linear(width, hidden_width)
        self.linear2 = nn.Linear(hidden_width, width)
        self.drop = nn.Dropout(dropout)

    def apply_feed_forward(self, x: Tensor) -> Tensor:
        """Apply the FFN, without normalization or a residual connection.

        Args:
            x: [..., width].

        Returns:
            [..., width].
        """
        return self.drop(self.linear2(self.drop(F.relu(self.linear1(x), inplace=True))))


def compute_sine_embedding(coordinates: Tensor, width: int) -> Tensor:
    """Compute DETR's sinusoidal embedding of each coordinate.

    Args:
        coordinates: [...], in [0, 1].
        width: The embedding dimension, an even number.

    Returns:
        [..., width], with sines and cosines interleaved.
    """
    periods = 10000 ** (torch.arange(0, width, 2, device=coordinates.device) / width)
    angles = 2 * math.pi * coordinates[..., None] / periods
    return torch.stack((angles.sin(), angles.cos()), -1).flatten(-2)


def get_grid_positions(rows: int, cols: int, width: int, device: torch.device) -> Tensor:
    """Get the 2D sinusoidal positional embeddings of a grid.

    Args:
        rows: The grid's height.
        cols: The grid's width.
        width: The embedding dimension: the first half encodes the row, the second the column.
        device: The result's device.

    Returns:
        [rows * cols, width]. It may be cached, so it must not be modified in place.
    """
    # The cache must not hold a tracer's fake tensors, nor evict a tensor that a CUDA graph reads.
    if torch.compiler.is_compiling() or device.type == "cuda":
        return _compute_grid_positions(rows, cols, width, device)
    return _get_cached_grid_positions(rows, cols, width, device)


def _compute_grid_positions(rows: int, cols: int, width: int, device: torch.device) -> Tensor:
    y, x = (
        compute_sine_embedding(
            torch.arange(1, length + 1, device=device) / (length + 1e-6), width // 2
        )
        for length in (rows, cols)
    )
    return torch.cat(torch.broadcast_tensors(y[:, None], x[None]), -1).flatten(0, 1)


_get_cached_grid_positions = lru_cache(maxsize=8)(_compute_grid_positions)


def compute_clamped_scale(log_scale: Tensor) -> Tensor:
    """Convert a learned log scale to a logit scale, as CLIP does.

    Args:
        log_scale: A scalar.

    Returns:
        `exp(log_scale)`, at most 100.
    """
    return log_scale.exp().clamp(max=100)
