"""Transformer blocks for the frozen backbones, with timm's parameter names.

timm takes longer to import than PyTorch does, and its attention is half as fast in bf16 on a CPU.
"""

from collections.abc import Iterable
from typing import Literal, cast

import torch
from torch import Tensor, nn

from eovsam.runtime.attention_kernels import compute_attention
from eovsam.runtime.triton_support import can_use_triton

type GeluApproximation = Literal["none", "tanh"]  # the `approximate` argument of `nn.GELU`


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` with the ViT default of eps=1e-6.

    Args:
        width: The number of channels.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)


class LayerScale(nn.Module):
    """A learned per-channel scale for a residual branch.

    Args:
        width: The number of channels.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        """Scale the channels.

        Args:
            x: [..., width].

        Returns:
            [..., width].
        """
        return x * self.gamma


def add_and_normalize(
    x: Tensor, branch: Tensor | None, norm: nn.LayerNorm, scale: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """Add a branch to the residual stream, and normalize the sum. On a GPU this is one kernel.

    Args:
        x: The residual stream, [..., width].
        branch: The output of a branch, with the shape of `x`. None adds nothing.
        norm: The next branch's normalization.
        scale: A `LayerScale` to apply to `branch`. Any other value is ignored.

    Returns:
        The sum, and its normalization, which may already be cast to the autocast dtype.
    """
    gamma = scale.gamma if isinstance(scale, LayerScale) else None
    if can_use_triton(x) and x.dtype == torch.float32 and not torch.is_grad_enabled():
        from eovsam.runtime import triton_kernels

        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
        return triton_kernels.add_and_normalize(x, branch, gamma, norm, dtype)
    if branch is not None:
        x = x + (branch if gamma is None else branch * gamma)
    return x, norm(x)


class GeluMLP(nn.Module):
    """The two-layer MLP of a ViT block.

    Args:
        width: The input and output width.
        hidden_width: The hidden width; 0 means 4 * `width`.
        gelu: The GELU variant.
    """

    def __init__(self, width: int, hidden_width: int = 0, gelu: GeluApproximation = "none") -> None:
        super().__init__()
        self.fc1: nn.Module = nn.Linear(width, hidden_width or 4 * width)
        self.act: nn.Module = nn.GELU(gelu)
        self.fc2: nn.Module = nn.Linear(hidden_width or 4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the MLP.

        Args:
            x: [..., width].

        Returns:
            [..., width].
        """
        return self.fc2(self.act(self.fc1(x)))


class SelfAttention(nn.Module):
    """Multi-head self-attention with a fused QKV projection.

    Args:
        width: The input width.
        out_width: The width of the queries, keys, values and output.
        head_count: The number of heads.
    """

    def __init__(self, width: int, out_width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv: nn.Module = nn.Linear(width, 3 * out_width)
        self.proj: nn.Module = nn.Linear(out_width, out_width)

    def forward(self, x: Tensor) -> Tensor:
        """Attend over all tokens.

        Args:
            x: [B, tokens, width].

        Returns:
            [B, tokens, out_width].
        """
        q, k, v = self.qkv(x).unflatten(-1, (3, self.head_count, -1)).unbind(2)
        return self.proj(compute_attention(q, k, v))


class TransformerBlock(nn.Module):
    """A pre-norm ViT block.

    Args:
        width: The embedding dimension.
        head_count: The number of attention heads.
        hidden_width: The MLP's hidden width; 0 means 4 * `width`.
        gelu: The GELU variant.
        layer_scale: Apply `LayerScale` to both residual branches.
    """

    def __init__(
        self,
        width: int,
        head_count: int,
        hidden_width: int = 0,
        gelu: GeluApproximation = "none",
        layer_scale: bool = False,
    ) -> None:
        super().__init__()
        self.norm1, self.norm2 = LayerNorm(width), LayerNorm(width)
        self.attn = SelfAttention(width, width, head_count)
        self.mlp = GeluMLP(width, hidden_width, gelu)
        self.ls1 = LayerScale(width) if layer_scale else nn.Identity()
        self.ls2 = LayerScale(width) if layer_scale else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the block.

        Args:
            x: [B, tokens, width].

        Returns:
            [B, tokens, width].
        """
        x, branch = self.compute_branches(x, self.norm1(x))
        return x + self.ls2(branch)

    def compute_branches(self, x: Tensor, normed: Tensor) -> tuple[Tensor, Tensor]:
        """Apply the block, except for its first normalization and its last residual sum.

        Args:
            x: [B, tokens, width].
            normed: `norm1(x)`.

        Returns:
            The residual stream after attention, and the MLP's output before `ls2`.
        """
        x, normed = add_and_normalize(x, self.attn(normed), self.norm2, self.ls1)
        return x, self.mlp(normed)


class TransformerStack(nn.Sequential):
    """Consecutive `TransformerBlock`s. On a GPU, a block's last sum is fused with the next norm."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the blocks.

        Args:
            x: [B, tokens, width].

        Returns:
            [B, tokens, width].
        """
        if not can_use_triton(x):
            return super().forward(x)
        branch = None
        scale: nn.Module = nn.Identity()
        for block in cast(Iterable[TransformerBlock], self):
            x, branch = block.compute_branches(*add_and_normalize(x, branch, block.norm1, scale))
            scale = block.ls2
        return x + scale(branch)
