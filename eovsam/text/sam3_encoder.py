"""SAM 3's text encoder, which maps names to prompt tokens."""

from collections.abc import Sequence

import torch
from open_clip.tokenizer import SimpleTokenizer
from open_clip.transformer import TextTransformer
from torch import Tensor, nn

CONTEXT_LENGTH = 32  # tokens


class Sam3TextEncoder(nn.Module):
    """A CLIP-style causal text transformer, with its tokenizer and a projection to 256 channels."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer = SimpleTokenizer(context_length=CONTEXT_LENGTH)
        self.encoder = TextTransformer(
            CONTEXT_LENGTH, width=1024, heads=16, layers=24, proj_type="none"
        )
        self.encoder.attn_mask = None  # `forward` builds it for each batch's sequence length
        self.resizer = nn.Linear(1024, 256)

    def forward(self, names: Sequence[str]) -> list[Tensor]:
        """Encode a batch of names.

        Args:
            names: The names.

        Returns:
            Each name's L2-normalized tokens, [tokens, 256] on the CPU, including the start and end
            tokens and excluding padding.
        """
        token_ids = self.tokenizer(list(names))
        # Attention is causal, so trimming the padding after the longest name changes no output.
        length = int(token_ids.any(0).nonzero().max()) + 1
        token_ids = token_ids[:, :length].to(self.resizer.weight.device)
        causal_mask = torch.full((length, length), -torch.inf, device=token_ids.device).triu(1)
        x = self.encoder.token_embedding(token_ids) + self.encoder.positional_embedding[:length]
        x = self.resizer(self.encoder.ln_final(self.encoder.transformer(x, attn_mask=causal_mask)))
        x = x / (x.norm(dim=-1, keepdim=True) + 1e-6)
        is_token = token_ids.cpu() != 0
        return [tokens[mask] for tokens, mask in zip(x.cpu(), is_token, strict=True)]
