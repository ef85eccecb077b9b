"""Query classification: the SAM and SigLIP classifiers, and their geometric ensemble."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.layers import MLP, Attention, compute_clamped_scale, get_grid_positions
from eovsam.modeling.spec import Architecture
from eovsam.runtime.precision import use_autocast
from eovsam.structures.encoded_vocabulary import EncodedVocabulary

INITIAL_LOG_SCALE = math.log(1 / 0.07)
# For unadapted SigLIP embeddings: close to SigLIP's pretrained value, and below the clamp at 100.
SIGLIP_LOG_SCALE = 4.5


def _compute_norms(embeddings: Tensor) -> Tensor:
    """Return fp32 L2 norms [..., 1]. Dividing logits by them trains faster than `F.normalize`."""
    return embeddings.float().norm(dim=-1, keepdim=True).clamp(min=1e-12)


def compute_cosine_logits(embeddings: Tensor, text_embeddings: Tensor, log_scale: Tensor) -> Tensor:
    """Compute scaled cosine similarities, in fp32 because the scale amplifies rounding errors.

    Args:
        embeddings: [B, N, C].
        text_embeddings: [names, C] or [B, names, C].
        log_scale: Scalar log of the scale, which is clamped to 100.

    Returns:
        [B, N, names].
    """
    with use_autocast(embeddings.device, torch.float32):
        embeddings = embeddings.float()
        text_embeddings = F.normalize(text_embeddings.float(), dim=-1)
        products = embeddings @ text_embeddings.mT
        return products * (compute_clamped_scale(log_scale) / _compute_norms(embeddings))


class SamClassifier(nn.Module):
    """The in-vocabulary classifier, which works in SAM 3's text space.

    It is trained on the seen classes, and unlike the SigLIP classifier it predicts void
    ("no object").

    Args:
        arch: The network's hyperparameters.
    """

    def __init__(self, arch: Architecture) -> None:
        super().__init__()
        self.pixel_proj = nn.Linear(arch.mask_width, arch.width)
        self.void_embedding = nn.Embedding(1, arch.width)
        self.logit_scale = nn.Parameter(torch.tensor(INITIAL_LOG_SCALE))

    def forward(
        self,
        queries: Tensor,
        mask_pooled: Tensor,
        object_embeddings: Tensor,
        vocabulary: EncodedVocabulary,
    ) -> tuple[Tensor, None]:
        """Classify the queries.

        Args:
            queries: Decoder output, [B, N, width].
            mask_pooled: F_seg averaged over each query's mask, [B, N, mask_width].
            object_embeddings: Unused; the signature matches `ResidualClassifier.forward`.
            vocabulary: The classes, with `sam_embeddings`.

        Returns:
            Logits [B, N, classes + 1] with void last, and None, since this classifier has no
            embeddings in SigLIP's space.
        """
        assert vocabulary.sam_embeddings is not None
        text_embeddings = torch.cat((vocabulary.sam_embeddings, self.void_embedding.weight))
        logits = compute_cosine_logits(
            queries + self.pixel_proj(mask_pooled), text_embeddings, self.logit_scale
        )
        class_logits = vocabulary.reduce_synonym_logits(logits[..., :-1])
        return torch.cat((class_logits, logits[..., -1:]), -1), None


class ResidualClassifier(nn.Module):
    """Replaces `SamClassifier` in models without SAM 3's text encoder.

    It adds a zero-initialized residual to the object embedding, so it initially classifies as
    SigLIP does. The void logit depends on the query alone, and not on the vocabulary.

    Args:
        arch: The network's hyperparameters.
        siglip_width: The number of channels of F_siglip.
    """

    def __init__(self, arch: Architecture, siglip_width: int) -> None:
        super().__init__()
        self.pixel_proj = nn.Linear(arch.mask_width, arch.width)
        self.correction = nn.Linear(arch.width, siglip_width)
        self.void = MLP(arch.width, arch.width, 1)
        self.logit_scale = nn.Parameter(torch.tensor(SIGLIP_LOG_SCALE))
        # Without aggregation, `correction` predicts the embedding itself.
        self.is_residual = arch.aggregation != "none"
        if self.is_residual:
            nn.init.zeros_(self.correction.weight)
            nn.init.zeros_(self.correction.bias)

    def forward(
        self,
        queries: Tensor,
        mask_pooled: Tensor,
        object_embeddings: Tensor,
        vocabulary: EncodedVocabulary,
    ) -> tuple[Tensor, Tensor]:
        """Classify the queries.

        Args:
            queries: Decoder output, [B, N, width].
            mask_pooled: F_seg averaged over each query's mask, [B, N, mask_width].
            object_embeddings: Aggregated F_siglip, [B, N, siglip_width].
            vocabulary: The classes.

        Returns:
            Logits [B, N, classes + 1] with void last, and the corrected embeddings
            [B, N, siglip_width].
        """
        x = queries + self.pixel_proj(mask_pooled)
        corrected = self.correction(x).float()
        if self.is_residual:
            residual_scale = 0.02 * _compute_norms(object_embeddings)
            corrected = object_embeddings.float().addcmul(residual_scale, corrected)
        logits = compute_cosine_logits(corrected, vocabulary.siglip_embeddings, self.logit_scale)
        class_log_probabilities = vocabulary.reduce_synonym_logits(logits).log_softmax(-1)
        return torch.cat((class_log_probabilities, self.void(x)), -1), corrected


class ContentDependentTransfer(nn.Module):
    """CDT from MAFT+: adapts each text embedding by cross-attention to the image.

    The official release uses it, although the paper does not mention it.

    Args:
        width: The number of channels of F_siglip.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = Attention(width, head_count=8)
        self.linear = nn.Linear(width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, text_embeddings: Tensor, text_queries: Tensor, f_siglip: Tensor) -> Tensor:
        """Adapt the text embeddings to each image.

        Args:
            text_embeddings: [names, C].
            text_queries: Their precomputed query projections, [1, heads, names, C / heads].
            f_siglip: [B, h, w, C].

        Returns:
            [B, names, C].
        """
        _, rows, cols, width = f_siglip.shape
        positions = get_grid_positions(rows, cols, width, f_siglip.device)
        image_tokens = f_siglip.flatten(1, 2)
        key_value = self.attention.project_key_value(image_tokens + positions, image_tokens)
        attended = self.attention.attend_projected(text_queries, key_value)
        return self.norm(text_embeddings + self.linear(attended))


def compute_geometric_ensemble(
    sam_logits: Tensor, siglip_logits: Tensor, is_seen: Tensor, weights: tuple[float, float]
) -> Tensor:
    """Combine the two classifiers by a weighted geometric mean, as FC-CLIP does.

    Args:
        sam_logits: [..., classes + 1], void last. They alone determine the void probability.
        siglip_logits: [..., classes].
        is_seen: [classes], bool: whether each class is a training class.
        weights: The exponent of SigLIP's probability for seen and for unseen classes.

    Returns:
        Probabilities [..., classes + 1], void last.
    """
    void_probability = sam_logits.softmax(-1)[..., -1:]
    log_sam, log_siglip = (
        (logits.softmax(-1) + 1e-7).log() for logits in (sam_logits[..., :-1], siglip_logits)
    )
    ensembled = torch.lerp(log_sam, log_siglip, torch.where(is_seen, *weights)).softmax(-1)
    probabilities = torch.cat(((1 - void_probability) * ensembled, void_probability), -1) + 1e-8
    return probabilities / probabilities.sum(-1, keepdim=True)
