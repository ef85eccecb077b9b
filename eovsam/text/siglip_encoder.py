"""SigLIP 2's text tower, its tokenizer, and the prompt templates that names are averaged over."""

import string
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones.blocks import LayerNorm, TransformerBlock

TOKEN_VOCABULARY_SIZE = 256_000
CONTEXT_LENGTH = 64  # the tower pools its last position, so padding cannot be trimmed
PROMPT_TEMPLATES = {  # by the value of `Architecture.templates`
    # ViLD's (Gu et al., 2022), as MAFT+ lists them.
    "vild": (
        "a photo of a {}.",
        "This is a photo of a {}",
        "There is a {} in the scene",
        "There is the {} in the scene",
        "a photo of a {} in the scene",
        *(
            template.replace("{}", size + " {}")
            for template in (
                "a photo of a {}.",
                "This is a photo of a {}.",
                "There is a {} in the scene.",
            )
            for size in ("small", "medium", "large")
        ),
    ),
    "photo": ("This is a photo of a {}", "There is a {} in the scene"),
}
PUNCTUATION_REMOVAL_TABLE = str.maketrans("_", " ", string.punctuation.replace("_", ""))


def build_prompts(name: str, template_set: str) -> list[str]:
    """Insert a name into each prompt template.

    Args:
        name: A class name.
        template_set: A key of `PROMPT_TEMPLATES`.

    Returns:
        One prompt per template, in lower case and without punctuation.
    """
    prompts = (template.format(name) for template in PROMPT_TEMPLATES[template_set])
    return [
        " ".join(prompt.translate(PUNCTUATION_REMOVAL_TABLE).lower().split()) for prompt in prompts
    ]


def average_template_embeddings(embeddings: Tensor) -> Tensor:
    """Average each name's L2-normalized prompt embeddings.

    Args:
        embeddings: [names, templates, C].

    Returns:
        [names, C] unit-length float32 embeddings.
    """
    return F.normalize(F.normalize(embeddings.float(), dim=-1).mean(1), dim=-1)


class SiglipTokenizer:
    """A tokenizer with the same ids as transformers', which takes seconds to load.

    Args:
        path: The SentencePiece `tokenizer.model` file.
    """

    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        self.processor = SentencePieceProcessor(model_file=str(path))

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Tokenize texts.

        Args:
            texts: The texts. Long ones are truncated.

        Returns:
            [texts, CONTEXT_LENGTH] int64 token ids, each row with an end token and then padding.
        """
        token_ids = torch.full((len(texts), CONTEXT_LENGTH), self.processor.pad_id())
        for row, text_ids in zip(token_ids, self.processor.encode(list(texts)), strict=True):
            truncated_ids = [*text_ids[: CONTEXT_LENGTH - 1], self.processor.eos_id()]
            row[: len(truncated_ids)] = torch.tensor(truncated_ids)
        return token_ids


class SiglipTextTower(nn.Module):
    """The equivalent of transformers' `SiglipTextModel`, which takes seconds to import.

    Args:
        config: The size fields of transformers' `SiglipTextConfig`.
        output_width: The number of channels of the embeddings.
    """

    def __init__(self, config: Mapping[str, int], output_width: int) -> None:
        super().__init__()
        width, num_heads = config["hidden_size"], config["num_attention_heads"]
        self.token_embedding = nn.Parameter(torch.empty(TOKEN_VOCABULARY_SIZE, width))
        self.position_embedding = nn.Parameter(torch.empty(CONTEXT_LENGTH, width))
        self.blocks = nn.Sequential(
            *(
                TransformerBlock(width, num_heads, config["intermediate_size"], "tanh")
                for _ in range(config["num_hidden_layers"])
            )
        )
        self.final_layer_norm = LayerNorm(width)
        self.head = nn.Linear(width, output_width)

    def forward(self, token_ids: Tensor) -> Tensor:
        """Encode tokenized texts.

        Args:
            token_ids: [texts, CONTEXT_LENGTH] int64.

        Returns:
            [texts, output_width] unnormalized embeddings.
        """
        tokens = self.blocks(self.token_embedding[token_ids] + self.position_embedding)
        return self.head(self.final_layer_norm(tokens[:, -1]))
