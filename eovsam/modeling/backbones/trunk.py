"""The variable-resolution ViT trunk of the built-in backbones."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones.blocks import GeluApproximation, TransformerBlock, TransformerStack
from eovsam.runtime.precision import use_autocast
from eovsam.utils.state_dict import StateDict

MAX_CACHED_TABLE_COUNT = 16


def _interpolate_by_matmul(table: Tensor, rows: int, cols: int, mode: str) -> Tensor:
    """Resize `table` [1, C, size, size] to [1, rows, cols, C] with two matmuls.

    The result equals that of `F.interpolate`, whose CUDA kernel loops over the channels and
    takes 3 ms.
    """
    size = table.shape[-1]
    identity = torch.eye(size, device=table.device)[None, None]
    with use_autocast(table.device, torch.float32):
        row_weights, col_weights = (
            F.interpolate(identity, (length, size), mode=mode)[0, 0] for length in (rows, cols)
        )
        resized_rows = row_weights @ table[0].permute(1, 2, 0).flatten(1)
        return (col_weights.expand(rows, -1, -1) @ resized_rows.view(rows, size, -1))[None]


class PositionTableResizer:
    """Interpolates one table of position embeddings, and caches the results on a CPU."""

    def __init__(self) -> None:
        self._cache: dict[tuple[int, int], Tensor] = {}

    def __call__(self, table: Tensor, rows: int, cols: int, mode: str) -> Tensor:
        """Resize the table. The cache key is the size, so `table` and `mode` must not change.

        Args:
            table: [1, C, size, size].
            rows: The output height.
            cols: The output width.
            mode: "bilinear" or "bicubic".

        Returns:
            [1, rows, cols, C].
        """
        if torch.compiler.is_compiling():
            return F.interpolate(table, (rows, cols), mode=mode).permute(0, 2, 3, 1).contiguous()
        if table.is_cpu and (cached := self._cache.get((rows, cols))) is not None:
            return cached
        resized = _interpolate_by_matmul(table, rows, cols, mode)
        if table.is_cpu:
            if len(self._cache) >= MAX_CACHED_TABLE_COUNT:
                self._cache.clear()
            self._cache[rows, cols] = resized
        return resized


class Trunk(nn.Module):
    """A pre-norm ViT, without the final norm, for a patch grid of any shape.

    Args:
        width: The embedding dimension.
        depth: The number of blocks.
        head_count: The number of attention heads.
        patch_size: A patch's side in pixels.
        table_size: The side of the square table of position embeddings, in patches.
        hidden_width: The hidden width of each block's MLP; 0 means 4 * `width`.
        prefix_token_count: The number of class and register tokens.
        patch_bias: Give the patch embedding a bias.
        layer_scale: Use `LayerScale` in the blocks.
        gelu: The GELU variant.
    """

    def __init__(
        self,
        width: int,
        depth: int,
        head_count: int,
        patch_size: int,
        table_size: int,
        *,
        hidden_width: int = 0,
        prefix_token_count: int = 0,
        patch_bias: bool = True,
        layer_scale: bool = False,
        gelu: GeluApproximation = "none",
    ) -> None:
        super().__init__()
        self.patch_size, self._resizer = patch_size, PositionTableResizer()
        self.embed = nn.Linear(3 * patch_size * patch_size, width, bias=patch_bias)
        self.position_table = nn.Parameter(torch.empty(table_size, table_size, width))
        self.prefix = nn.Parameter(torch.empty(prefix_token_count, width))
        self.blocks = TransformerStack(
            *(
                TransformerBlock(
                    width, head_count, hidden_width, gelu=gelu, layer_scale=layer_scale
                )
                for _ in range(depth)
            )
        )

    def resize_position_table(self, rows: int, cols: int, mode: str) -> Tensor:
        """Interpolate the position embeddings to a patch grid.

        Args:
            rows: The grid's height.
            cols: The grid's width.
            mode: "bilinear" or "bicubic"; the same in every call.

        Returns:
            [1, rows, cols, width].
        """
        return self._resizer(self.position_table.permute(2, 0, 1)[None], rows, cols, mode)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        """Encode a batch of images.

        Args:
            pixels: Normalized RGB, [B, 3, h * patch_size, w * patch_size].
            positions: Position embeddings, [1 or B, h, w, width].

        Returns:
            The patch tokens, [B, h, w, width].
        """
        batch_size, (rows, cols) = pixels.shape[0], positions.shape[1:3]
        patches = pixels.reshape(batch_size, 3, rows, self.patch_size, cols, self.patch_size)
        tokens = self.embed(patches.permute(0, 2, 4, 1, 3, 5).flatten(3)) + positions
        tokens = torch.cat((self.prefix.expand(batch_size, -1, -1), tokens.flatten(1, 2)), 1)
        return self.blocks(tokens)[:, len(self.prefix) :].unflatten(1, (rows, cols))


def fuse_qkv(state: StateDict) -> StateDict:
    """Concatenate each block's `attn.q`, `attn.k` and `attn.v` tensors into `attn.qkv`.

    Args:
        state: A state dict, which is modified in place.

    Returns:
        `state`.
    """
    for key in [key for key in state if ".attn.q." in key]:
        projections = [state.pop(key.replace(".q.", f".{name}.")) for name in "qkv"]
        state[key.replace(".q.", ".qkv.")] = torch.cat(projections)
    return state


def convert_trunk_state(state: StateDict) -> StateDict:
    """Fuse the QKV projections, and reshape the patch and position embeddings for `Trunk`.

    Args:
        state: A state dict with keys under `trunk.`, which is modified in place.

    Returns:
        `state`.
    """
    state = fuse_qkv(state)
    state["trunk.embed.weight"] = state["trunk.embed.weight"].flatten(1)
    table = state["trunk.position_table"]
    state["trunk.position_table"] = table.unflatten(0, (math.isqrt(len(table)), -1))
    return state
