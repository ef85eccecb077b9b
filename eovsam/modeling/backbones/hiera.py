"""Hiera-tiny, SAM 2.1's trunk: a four-stage hierarchical ViT with windowed attention."""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones.blocks import GeluMLP, LayerNorm, SelfAttention, add_and_normalize
from eovsam.modeling.backbones.trunk import PositionTableResizer
from eovsam.runtime.attention_kernels import compute_attention

# Each block's window size in tokens, by stage; 0 means global attention. From the second stage
# on, a stage's first block halves the resolution.
WINDOW_SIZES = ((8,), (8, 4), (4, 14, 0, 14, 0, 14, 0), (14, 7))
PATCH_STRIDE = 4  # input pixels per token of the first stage


def _downsample_by_max_pooling(x: Tensor) -> Tensor:
    """Reduce [B, h, w, C] to [B, h / 2, w / 2, C]."""
    return F.max_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)


def _partition_windows(x: Tensor, size: int) -> Tensor:
    """Reshape [B, m * size, n * size, C] to [B * m * n, size * size, C]."""
    x = x.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)
    return x.flatten(3, 4).flatten(0, 2)


class HieraBlock(nn.Module):
    """A pre-norm block with windowed or global attention.

    Args:
        width: The input width.
        out_width: The output width. If it differs from `width`, the block halves the resolution by
            max-pooling the queries and the shortcut.
        head_count: The number of attention heads.
        window_size: The window's side in tokens, or 0 for global attention.
    """

    def __init__(self, width: int, out_width: int, head_count: int, window_size: int) -> None:
        super().__init__()
        self.window_size = window_size
        self.norm1, self.norm2 = LayerNorm(width), LayerNorm(out_width)
        self.attn = SelfAttention(width, out_width, head_count)
        self.mlp = GeluMLP(out_width)
        self.proj = nn.Linear(width, out_width) if width != out_width else None

    def _pad_to_windows(self, qkv: Tensor) -> Tensor:
        """Pad `qkv` [B, h, w, 3C] to a multiple of the window size.

        SAM 2 pads with zeros before the QKV projection, so the fill value here is the QKV bias.
        """
        batch_size, rows, cols, _ = qkv.shape
        size = self.window_size
        if size in (4, 8):  # the input image is already padded for these sizes
            return qkv
        padded_rows, padded_cols = ((length + size - 1) // size * size for length in (rows, cols))
        fill_value = cast(Tensor, self.attn.qkv.bias).to(qkv.dtype)
        right_padding = fill_value.expand(batch_size, rows, padded_cols - cols, -1)
        bottom_padding = fill_value.expand(batch_size, padded_rows - rows, padded_cols, -1)
        return torch.cat((torch.cat((qkv, right_padding), 2), bottom_padding), 1)

    def _attend_in_windows(self, qkv: Tensor) -> Tensor:
        """Map [B, h, w, 3C] to [B, h, w, C], or to half that resolution, plus window padding."""
        queries, keys, values = self._pad_to_windows(qkv).chunk(3, -1)
        size = self.window_size
        if self.proj:
            queries, size = _downsample_by_max_pooling(queries), self.window_size // 2
        windows = (
            _partition_windows(queries, size),
            *(_partition_windows(x, self.window_size) for x in (keys, values)),
        )
        output = compute_attention(*(x.unflatten(-1, (self.attn.head_count, -1)) for x in windows))
        batch_size, rows, cols, width = queries.shape
        output = output.reshape(batch_size, rows // size, cols // size, size, size, width)
        return output.transpose(2, 3).reshape(queries.shape)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block.

        Args:
            x: [B, h, w, width].

        Returns:
            [B, h, w, out_width], or [B, h / 2, w / 2, out_width] if the width changes.
        """
        x, normed = add_and_normalize(x, None, self.norm1)
        if self.proj:
            x = _downsample_by_max_pooling(self.proj(normed)).float()
        if self.window_size:
            attended = self._attend_in_windows(self.attn.qkv(normed))
            branch = self.attn.proj(attended[:, : x.shape[1], : x.shape[2]])
        else:
            branch = self.attn(normed.flatten(1, 2)).view_as(x)
        x, normed = add_and_normalize(x, branch, self.norm2)
        return x + self.mlp(normed)


class Hiera(nn.Module):
    """The Hiera trunk, with the blocks that `WINDOW_SIZES` lists.

    Args:
        width: The first stage's width. Each later stage doubles it.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.patch_embed = nn.Conv2d(3, width, 7, PATCH_STRIDE, 3)
        self.pos_embed = nn.Parameter(torch.empty(1, width, 7, 7))
        self.pos_embed_window = nn.Parameter(torch.empty(1, width, 8, 8))
        self._resizer = PositionTableResizer()
        self.blocks = nn.ModuleList()
        for stage, window_sizes in enumerate(WINDOW_SIZES):
            out_width = width * 2**stage
            for index, window_size in enumerate(window_sizes):
                in_width = out_width // 2 if stage and not index else out_width
                self.blocks.append(HieraBlock(in_width, out_width, 2**stage, window_size))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Encode a batch of images.

        Args:
            pixels: Normalized RGB, [B, 3, H, W], with H and W multiples of 32.

        Returns:
            Each stage's output [B, H / stride, W / stride, C], at strides 4, 8, 16 and 32.
        """
        rows, cols = pixels.shape[2] // PATCH_STRIDE, pixels.shape[3] // PATCH_STRIDE
        window_positions = self.pos_embed_window.permute(0, 2, 3, 1).tile((rows // 8, cols // 8, 1))
        positions = self._resizer(self.pos_embed, rows, cols, "bicubic") + window_positions
        x = self.patch_embed(pixels.contiguous(memory_format=torch.channels_last))
        x = x.permute(0, 2, 3, 1) + positions
        blocks, stage_outputs = iter(self.blocks), []
        for window_sizes in WINDOW_SIZES:
            for _ in window_sizes:
                x = next(blocks)(x)
            stage_outputs.append(x)
        return stage_outputs
