"""Network outputs, from backbone features to classified queries.

In shapes, B is the batch size, N the query count, C a channel count, and h by w the patch grid.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.export import register_dataclass

from eovsam.structures.candidates import Candidates


class Features(NamedTuple):
    """The two feature maps of a backbone.

    Attributes:
        sam: F_sam, [B, h, w, sam_width]. Used for localization.
        siglip: F_siglip, [B, h, w, siglip_width]. Aligned with SigLIP's text embeddings, and used
            for classification.
    """

    sam: Tensor
    siglip: Tensor


class MaskFactors(NamedTuple):
    """Mask logits in factorized form, so that training backpropagates through few masks only.

    Attributes:
        embeddings: Mask embeddings [..., N, C].
        row_bias: [..., N, rows or 1], added to the logits of each row.
        column_bias: [..., N, columns or 1], added to the logits of each column.
        features: Per-pixel embeddings [..., C, rows, columns].
    """

    embeddings: Tensor
    row_bias: Tensor
    column_bias: Tensor
    features: Tensor

    def compute_logits(self) -> Tensor:
        """Multiply the mask embeddings by the per-pixel embeddings, and add the biases.

        Returns:
            Mask logits [..., N, rows, columns].
        """
        product = self.embeddings @ self.features.flatten(-2)
        logits = product.unflatten(-1, self.features.shape[-2:])
        row_bias = self.row_bias[..., :, None].to(logits.dtype)
        column_bias = self.column_bias[..., None, :].to(logits.dtype)
        if logits.requires_grad:
            return logits + row_bias + column_bias
        return logits.add_(row_bias).add_(column_bias)

    def subsample(self, stride: int) -> MaskFactors:
        """Reduce the spatial resolution by strided slicing.

        Args:
            stride: Step between the retained rows and columns.

        Returns:
            Factors that are views of these tensors.
        """
        return MaskFactors(
            self.embeddings,
            self.row_bias[..., ::stride],
            self.column_bias[..., ::stride],
            self.features[..., ::stride, ::stride],
        )


class MaskProposals(NamedTuple):
    """Class-agnostic masks by descending objectness, including duplicates.

    Attributes:
        objectness: [..., M] in [0, 1].
        mask_logits: [..., M, 4h, 4w].
    """

    objectness: Tensor
    mask_logits: Tensor


class Prediction(NamedTuple):
    """The output of `EOVSAM.forward`. The `layers` axis holds every decoder layer, or the last.

    Attributes:
        sam_logits: SAM classifier logits [B, layers, N, classes + 1]. The last class is void.
        siglip_logits: SigLIP classifier logits [B, layers, N, classes].
        mask_logits: [B, layers, N, 4h, 4w], without gradients.
        boxes: [B, layers, N, 4] as (cx, cy, w, h), normalized by the padded input size.
        mask_factors: The same masks with gradients, with leading axes [B, layers * N].
        aggregation_weights: [B, layers * N, h * w], the weights that pool F_siglip per query.
        features: The backbone features that the prediction was computed from.
        corrected_embeddings: [B, layers * N, C], pooled F_siglip after the SAM classifier's
            learned correction. None if the classifier has no correction.
        pixels: The input images [B, 3, 16h, 16w].
        candidates: The dense head's scored masks for each image, if the vocabulary has a
            `class_table`. Their classes are rows of that table, and unused slots have score 0.
        patch_proposals: The patch queries' masks. `EOVSAM.add_patch_proposals` sets them for the
            dense head, and `forward` does not return them.
    """

    sam_logits: Tensor
    siglip_logits: Tensor
    mask_logits: Tensor
    boxes: Tensor
    mask_factors: MaskFactors
    aggregation_weights: Tensor | None = None
    features: Features | None = None
    corrected_embeddings: Tensor | None = None
    pixels: Tensor | None = None
    candidates: tuple[Candidates, ...] = ()
    patch_proposals: MaskProposals | None = None

    def select_image(self, index: int) -> Prediction:
        """Select one image of the batch. `aggregation_weights` and `features` must be set.

        Args:
            index: Non-negative index on the batch axis.

        Returns:
            A prediction with batch size 1.
        """
        batch_slice = slice(index, index + 1)
        assert self.aggregation_weights is not None and self.features is not None
        corrected_embeddings, pixels = (
            None if tensor is None else tensor[batch_slice]
            for tensor in (self.corrected_embeddings, self.pixels)
        )
        return Prediction(
            self.sam_logits[batch_slice],
            self.siglip_logits[batch_slice],
            self.mask_logits[batch_slice],
            self.boxes[batch_slice],
            MaskFactors(*(factor[batch_slice] for factor in self.mask_factors)),
            self.aggregation_weights[batch_slice],
            Features(*(features[batch_slice] for features in self.features)),
            corrected_embeddings,
            pixels,
            self.candidates[batch_slice],
            self.patch_proposals and MaskProposals(*(x[batch_slice] for x in self.patch_proposals)),
        )


@dataclass(frozen=True)
class Queries:
    """The classified queries of one image, which are the input of post-processing.

    Attributes:
        probabilities: [N, classes + 1]. The last class is void.
        mask_logits: [N, rows, columns].
        boxes: [N, 4].
        semantic_weights: [N, classes]. If set, replaces `probabilities` in `class_weights`.
    """

    probabilities: Tensor
    mask_logits: Tensor
    boxes: Tensor
    semantic_weights: Tensor | None = None

    @property
    def class_weights(self) -> Tensor:
        """[N, classes], the weight of each mask in each class's semantic score."""
        weights = self.semantic_weights
        return self.probabilities[:, :-1] if weights is None else weights


register_dataclass(Queries)  # so that it can be an output of a CUDA graph
