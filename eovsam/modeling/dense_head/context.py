"""The dense head's class-independent inputs for one image, which have no trained parameters.

A single patch's embedding is noisy and includes its surroundings. So the context also holds the
embeddings averaged over similar patches, and those of the queries, which serve as proposals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.dense_head.proposals import Proposals
from eovsam.modeling.dense_head.upsampling import (
    UPSAMPLING_FACTOR,
    compute_patch_coverage,
    compute_upsampling_weights,
    upsample_maps,
)
from eovsam.modeling.neck import depth_to_space
from eovsam.runtime.packed_linear import matmul_transposed
from eovsam.structures.predictions import Features, Prediction

# The dense head is trained on contexts with these values.
# Smoothing mixes two kernels over cosine similarity: a linear one above MIN_SIMILARITY, and a
# softmax, with weight SOFTMAX_KERNEL_WEIGHT, that favors the nearest neighbors.
MIN_SIMILARITY = 0.3
SOFTMAX_KERNEL_WEIGHT = 0.3
SOFTMAX_INVERSE_TEMPERATURE = 12.0
AFFINITY_INVERSE_TEMPERATURES = (15.0, 10.0)
MASK_POOLING_WEIGHT = 0.3  # in a proposal's embedding; Attentional Aggregation has the remainder
# Some names are similar to every object. Subtracting part of the mean object embedding from the
# image embeddings reduces that bias.
MEAN_EMBEDDING_WEIGHT = 0.5
COLOR_CHANNEL_COUNT = 3


class ImageContext(NamedTuple):
    """Everything that the dense head reads of one image, in fp32.

    Attributes:
        embeddings: [2P + 2Q, C]: the patches, the smoothed patches, the proposals, and the
            proposals after the SAM classifier's correction.
        affinities: [2, P, P], two kinds of patch similarity. Each row sums to 1.
        upsampling_weights: From `compute_upsampling_weights`.
        guide: [channels, H, W]: standardized high-resolution features, then RGB.
        objectness: [Q], 0 for an unused slot.
        source_scores: [Q, 2], as in `Proposals`.
        mask_logits: [Q, H, W], the proposals' masks.
        coverage: [Q, P], the fraction of each patch that each proposal covers.
        query_indices: [Q], as in `Proposals`.
    """

    embeddings: Tensor
    affinities: Tensor
    upsampling_weights: Tensor
    guide: Tensor
    objectness: Tensor
    source_scores: Tensor
    mask_logits: Tensor
    coverage: Tensor
    query_indices: Tensor

    @property
    def grid_shape(self) -> tuple[int, int]:
        """(h, w), in patches."""
        return self.guide.shape[1] // UPSAMPLING_FACTOR, self.guide.shape[2] // UPSAMPLING_FACTOR

    def split_sources(self, values: Tensor, dim: int = 0) -> Sequence[Tensor]:
        """Split axis `dim` of `values`, of size 2P + 2Q, into the four parts of `embeddings`."""
        proposal_count, patch_count = self.coverage.shape
        return values.split([patch_count, patch_count, proposal_count, proposal_count], dim)

    def upsample_maps(self, maps: Tensor) -> Tensor:
        """Upsample `maps` from [N, P] to [N, H, W], following the image's edges."""
        return upsample_maps(maps.unflatten(1, self.grid_shape), self.upsampling_weights)


def _center_and_normalize(features: Tensor) -> Tensor:
    """Subtract the spatial mean of `features` [h, w, channels], and L2-normalize each location."""
    return F.normalize(features - features.mean((0, 1)), dim=-1)


def _select_guidance(
    features: Features, layout: Sequence[int], colors: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Return two patch cosine matrices [P, P], and the upsampling guide [channels, H, W]."""
    if layout:
        first, second, *_, finest = features.sam[0].float().split(list(layout), -1)
        texture = _center_and_normalize(depth_to_space(finest[None], UPSAMPLING_FACTOR)[0])
        texture = texture.permute(2, 0, 1)
    else:
        first, second, texture = features.sam[0].float(), features.siglip[0].float(), colors / 2
    keys = (_center_and_normalize(maps).flatten(0, 1) for maps in (first, second))
    return [matmul_transposed(key, key) for key in keys], texture


def _smooth_embeddings(embeddings: Tensor, cosines: Tensor) -> Tensor:
    """Average `embeddings` [P, C] over the patches that have high `cosines` [P, P]."""
    linear_kernel = F.normalize((cosines - MIN_SIMILARITY).relu(), p=1, dim=1)
    softmax_kernel = (SOFTMAX_INVERSE_TEMPERATURE * cosines).softmax(1)
    weights = linear_kernel.lerp(softmax_kernel, SOFTMAX_KERNEL_WEIGHT)
    return matmul_transposed(weights, embeddings.T)


@torch.no_grad()
def encode_image_context(
    prediction: Prediction, proposals: Proposals, layout: Sequence[int], mean_embedding: Tensor
) -> ImageContext:
    """Compute the context of one image.

    Args:
        prediction: The queries' output without targets, as a batch of one.
        proposals: The Q proposals of the image.
        layout: The backbone's `sam_layout`. Its first two maps give the affinities and its last
            guides upsampling. If it is empty, F_sam, F_siglip and the pixels do.
        mean_embedding: [C], the mean embedding of objects.

    Returns:
        The context.
    """
    features, pixels = prediction.features, prediction.pixels
    assert features and pixels is not None and prediction.aggregation_weights is not None
    colors = F.avg_pool2d(pixels.float(), UPSAMPLING_FACTOR)[0]
    colors = (colors - colors.mean((1, 2), keepdim=True)) / (colors.std() + 0.02)
    cosines, texture = _select_guidance(features, layout, colors)
    scaled_cosines = map(torch.mul, cosines, AFFINITY_INVERSE_TEMPERATURES, strict=True)
    f_siglip = features.siglip[0].float().flatten(0, 1)
    patches = F.normalize(f_siglip)

    source_scores, mask_logits, query_weights, query_indices = proposals
    aggregated = corrected = F.normalize(prediction.aggregation_weights[0].float() @ f_siglip)
    if prediction.corrected_embeddings is not None:
        corrected = F.normalize(prediction.corrected_embeddings[0].float())
    pooled = F.normalize(compute_patch_coverage(mask_logits > 0) @ patches)
    pooled_only = (1 - query_weights.sum(1, keepdim=True)) * pooled  # without a decoder query
    embeddings = (
        patches,
        _smooth_embeddings(patches, cosines[0]),
        (query_weights @ aggregated + pooled_only).lerp(pooled, MASK_POOLING_WEIGHT),
        query_weights @ corrected + pooled_only,
    )
    return ImageContext(
        torch.cat(embeddings) - MEAN_EMBEDDING_WEIGHT * mean_embedding,
        torch.stack([logits.softmax(1) for logits in scaled_cosines]),
        compute_upsampling_weights(texture),
        torch.cat((texture / (texture.std((1, 2), keepdim=True) + 1e-3), colors)),
        source_scores.amax(1),
        source_scores,
        mask_logits,
        compute_patch_coverage(mask_logits.sigmoid()),
        query_indices,
    )
