"""SAM 3's fusion encoder, by default without text attention, and its geometry encoder."""

from torch import Tensor, nn

from eovsam.modeling.layers import Attention, FeedForwardLayer
from eovsam.modeling.spec import Architecture


class EncoderLayer(FeedForwardLayer):
    """Pre-norm layer: self-attention, optional text attention and FFN.

    Args:
        arch: The network's hyperparameters.
        dropout: The dropout probability.
        text_attention: Add cross-attention to the prompt tokens.
    """

    def __init__(self, arch: Architecture, dropout: float, text_attention: bool = False) -> None:
        super().__init__(arch.width, arch.feed_forward_width, dropout)
        self.self_attn = Attention(arch.width, arch.heads, dropout)
        self.norm1 = nn.LayerNorm(arch.width)
        self.norm3 = nn.LayerNorm(arch.width)
        if text_attention:
            self.norm2 = nn.LayerNorm(arch.width)
            # SAM 3's attribute name; it attends to the prompt.
            self.cross_attn_image = Attention(arch.width, arch.heads, dropout)

    def forward(
        self, x: Tensor, positions: Tensor | float = 0.0, prompt_tokens: Tensor | None = None
    ) -> Tensor:
        """Update the tokens.

        Args:
            x: [B, tokens, width].
            positions: Positional embeddings for the queries and keys, [tokens, width].
            prompt_tokens: [1, prompt_length, width] for text attention, or None to skip it.

        Returns:
            [B, tokens, width].
        """
        normed = self.norm1(x)
        normed_with_positions = normed + positions
        x = x + self.drop(self.self_attn(normed_with_positions, normed_with_positions, normed))
        if prompt_tokens is not None:
            x = x + self.drop(self.cross_attn_image(self.norm2(x), prompt_tokens, prompt_tokens))
        return x + self.apply_feed_forward(self.norm3(x))


class FusionEncoder(nn.Module):
    """Transformer encoder over the neck's stride-16 feature map.

    Args:
        arch: The network's hyperparameters.
        dropout: The dropout probability.
    """

    def __init__(self, arch: Architecture, dropout: float) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            EncoderLayer(arch, dropout, arch.text_attention) for _ in range(arch.encoder_layers)
        )

    def forward(self, x: Tensor, positions: Tensor, prompt_tokens: Tensor | None) -> Tensor:
        """Encode the image tokens.

        Args:
            x: [B, h * w, width].
            positions: Positional embeddings, [h * w, width].
            prompt_tokens: [1, tokens, width] for text attention, or None to skip it.

        Returns:
            F_enh, [B, h * w, width].
        """
        for layer in self.layers:
            x = layer(x, positions, prompt_tokens)
        return x


class GeometryToken(nn.Module):
    """SAM 3's geometry encoder without box or point prompts, which reduces to a constant token.

    Args:
        arch: The network's hyperparameters.
        dropout: The dropout probability.
    """

    def __init__(self, arch: Architecture, dropout: float) -> None:
        super().__init__()
        self.cls_embed = nn.Embedding(1, arch.width)
        self.final_proj = nn.Linear(arch.width, arch.width)
        self.norm = nn.LayerNorm(arch.width)
        self.encode = nn.Sequential(*(EncoderLayer(arch, dropout) for _ in range(3)))
        self.encode_norm = nn.LayerNorm(arch.width)

    def forward(self) -> Tensor:
        """Encode the class token.

        Returns:
            The prompt token, [1, width].
        """
        token = self.norm(self.final_proj(self.cls_embed.weight).float())
        return self.encode_norm(self.encode(token[None]))[0]
