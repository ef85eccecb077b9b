"""A concept bank's appearance models: a dense linear probe, and class prototypes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from eovsam.modeling.backbones import Backbone
from eovsam.modeling.neck import depth_to_space
from eovsam.structures.predictions import Prediction

UNSUPPORTED_CLASS_BIAS = -1e4  # marks a class without support images, so that it never wins
DETAIL_FEATURE_NORM = 0.6


def sample_maps_at_points(maps: Tensor, points: Tensor) -> Tensor:
    """Sample feature maps bilinearly.

    Args:
        maps: [C, h, w].
        points: [P, (y, x)], as fractions of the maps' height and width.

    Returns:
        [P, C] float32, on the CPU.
    """
    grid = (2 * points - 1).flip(1)[None, None].to(maps.device)
    values = F.grid_sample(maps[None].float(), grid, padding_mode="border", align_corners=False)
    return values[0, :, 0].T.cpu()


def list_detail_scales(map_count: int) -> list[int]:
    """List the cells per patch side of `map_count` detail maps. The last two have 2 and 4."""
    return [1] * (map_count - 2) + [2, 4][:map_count]


class DenseProbeFeatures(NamedTuple):
    """The linear probe's input maps for one image, scaled to similar magnitudes.

    Attributes:
        coarse: [C, h, w], from the backbone.
        fine: [C', 4h, 4w], from F_seg.
        details: If F_sam concatenates several maps, all but the first, each at its resolution.
    """

    coarse: Tensor
    fine: Tensor
    details: tuple[Tensor, ...] = ()

    @staticmethod
    def from_prediction(backbone: Backbone, prediction: Prediction) -> DenseProbeFeatures:
        """Collect and normalize the features.

        Args:
            backbone: The backbone, which defines the layout of F_sam.
            prediction: The network's output for one image.

        Returns:
            The features, in float32.
        """
        features, f_seg = prediction.features, prediction.mask_factors.features[0]
        assert features is not None
        layout = backbone.sam_layout or backbone.sam_width
        first_map, *detail_maps = features.sam.float().split(layout, -1)
        normalized = [F.normalize(x[0], dim=-1) for x in (first_map, features.siglip.float())]
        scales = list_detail_scales(len(detail_maps))
        details = tuple(
            DETAIL_FEATURE_NORM * F.normalize(depth_to_space(x, scale)[0], dim=-1).permute(2, 0, 1)
            for x, scale in zip(detail_maps, scales, strict=True)
        )
        fine = f_seg.float() / len(f_seg) ** 0.5
        return DenseProbeFeatures(torch.cat(normalized, -1).permute(2, 0, 1), fine, details)

    @property
    def maps(self) -> tuple[Tensor, ...]:
        """All feature maps, in the order of the probe's input channels."""
        return self.coarse, self.fine, *self.details

    def sample_at_points(self, points: Tensor) -> Tensor:
        """Sample the probe's input vectors.

        Args:
            points: [P, (y, x)], as fractions of the maps' height and width.

        Returns:
            [P, channels], on the CPU.
        """
        return torch.cat([sample_maps_at_points(maps, points) for maps in self.maps], 1)

    def embed_masks(self, masks: Tensor) -> Tensor:
        """Pool the coarse features under each mask.

        Args:
            masks: [N, 4h, 4w], binary or soft.

        Returns:
            [N, C] unit embeddings.
        """
        if len(masks) == 0:
            return self.coarse.new_empty(0, len(self.coarse))
        rows, columns = self.coarse.shape[1:]
        weights = F.adaptive_avg_pool2d(masks.float(), (rows, columns))
        return F.normalize(weights.flatten(1) @ self.coarse.flatten(1).T)

    def compute_logits(self, weights: Tensor) -> Tensor:
        """Apply a linear classifier at every position.

        Args:
            weights: [classes, channels + 1], with the bias last.

        Returns:
            [classes, 4h, 4w] logits.
        """
        weights, bias = weights[:, :-1], weights[:, -1, None, None]
        # Banks in format 1 have no weights for the detail maps.
        has_details = weights.shape[1] > len(self.coarse) + len(self.fine)
        inputs = self.maps if has_details else self.maps[:2]
        channel_counts = [len(maps) for maps in inputs]
        logits = bias
        for maps, map_weights in zip(inputs, weights.split(channel_counts, 1), strict=True):
            term = torch.tensordot(map_weights, maps, 1)
            logits = logits + F.interpolate(term[None], self.fine.shape[1:], mode="bilinear")[0]
        return logits


class LinearProbe(NamedTuple):
    """The multi-class visual classifier of a bank that covers the image.

    Attributes:
        weights: [classes, channels + 1], with the bias last.
        blend_weight: The probe's weight in the semantic score. The queries have the remainder.
    """

    weights: Tensor
    blend_weight: float

    @property
    def class_blend_weights(self) -> Tensor:
        """[classes]: `blend_weight`, or 0 for a class without support images."""
        return self.blend_weight * (self.weights[:, -1] > UNSUPPORTED_CLASS_BIAS / 2)


class Prototypes(NamedTuple):
    """The example embeddings of one class. Unlike a linear probe, they can reject novel objects.

    Attributes:
        embeddings: [examples, C] unit vectors.
        baseline_cosine: The model's typical cosine similarity between unrelated features.
    """

    embeddings: Tensor
    baseline_cosine: float

    def compute_similarity(self, embeddings: Tensor) -> Tensor:
        """Compute the rescaled cosine similarity to the nearest example or to their mean.

        Args:
            embeddings: [N, C] unit vectors.

        Returns:
            [N]: about 0 for an unrelated embedding, and 1 for an exact match.
        """
        mean = F.normalize(self.embeddings.mean(0, keepdim=True))
        cosines = (embeddings @ torch.cat((self.embeddings, mean)).T).amax(1)
        return (cosines - self.baseline_cosine) / max(1 - self.baseline_cosine, 1e-3)
