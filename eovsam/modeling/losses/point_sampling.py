"""Samplers that select the points at which predicted masks are compared with target masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

# PointRend's importance sampling, with Mask2Former's values.
OVERSAMPLE_RATIO, IMPORTANCE_SAMPLE_RATIO = 3, 0.75


class MaskSampler(Protocol):
    """The interface through which `Criterion` samples masks.

    Attributes:
        matching_stride: The model subsamples the rows and columns of the logits that it passes to
            `prepare_masks` and `sample_for_matching` by this factor.
    """

    matching_stride: ClassVar[int]

    def prepare_masks(self, masks: Tensor, logits: Tensor) -> Tensor:
        """Convert the target masks to the form that the sampling methods take.

        Args:
            masks: [T, H, W], bool.
            logits: The subsampled mask logits, [..., h, w].

        Returns:
            T float masks, at a resolution that the sampler chooses.
        """

    def sample_for_matching(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Sample all queries and all targets of one image at the same P points.

        Args:
            logits: The subsampled mask logits, [layers, N, h, w].
            targets: The result of `prepare_masks`.

        Returns:
            Logits [layers, N, P] and targets [layers or 1, T, P].
        """

    def sample_for_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Sample each matched pair at P points.

        Args:
            logits: The logits of each target's query, [layers, T, h, w], not subsampled.
            targets: The result of `prepare_masks`.

        Returns:
            Logits [layers, T, P] and targets [layers or 1, T, P].
        """


def _sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """Interpolate `maps` [n, C, h, w] at `points` [n, a, b, (x, y)] in [0, 1], to [n, C, a, b]."""
    return F.grid_sample(maps.float(), 2 * points - 1, align_corners=False)


@dataclass(frozen=True)
class RandomPointSampler:
    """Mask2Former's `MaskSampler`: uniform points for matching, importance sampling for the loss.

    Attributes:
        point_count: The number of points per mask.
        draw_points: Returns uniform samples, with the signature of `torch.rand`. The last two
            dimensions are the number of points and 2.
    """

    matching_stride: ClassVar[int] = 1
    point_count: int = 12544
    draw_points: Callable[..., Tensor] = torch.rand

    def prepare_masks(self, masks: Tensor, logits: Tensor) -> Tensor:
        """Keep the input resolution. See `MaskSampler.prepare_masks`."""
        return masks.float()

    def sample_for_matching(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Draw uniform points for each layer. See `MaskSampler.sample_for_matching`."""
        points = self.draw_points(len(logits), self.point_count, 2, device=logits.device)
        sampled_logits = _sample_points(logits, points[:, None])[:, :, 0]
        return sampled_logits, _sample_points(targets[None], points[None])[0].transpose(0, 1)

    def sample_for_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Draw mostly points whose logit is near 0. See `MaskSampler.sample_for_loss`."""
        layer_count, target_count = logits.shape[:2]
        candidate_count = OVERSAMPLE_RATIO * self.point_count
        uncertain_count = int(IMPORTANCE_SAMPLE_RATIO * self.point_count)
        total_count = candidate_count + self.point_count - uncertain_count
        points = self.draw_points(
            layer_count * target_count, 1, total_count, 2, device=logits.device
        )
        maps = logits.flatten(0, 1)[:, None]
        certainty = _sample_points(maps.detach(), points[:, :, :candidate_count])[:, 0].abs()
        uncertain_indices = certainty.topk(uncertain_count, largest=False, sorted=False).indices
        uncertain_points = points.take_along_dim(uncertain_indices[..., None], 2)
        points = torch.cat((uncertain_points, points[:, :, candidate_count:]), 2)
        shape = layer_count, target_count, self.point_count
        points_by_target = points.view(*shape, 2).transpose(0, 1)
        sampled_logits = _sample_points(maps, points).view(shape)
        sampled_targets = _sample_points(targets[:, None], points_by_target)[:, 0].transpose(0, 1)
        return sampled_logits, sampled_targets


class DenseGridSampler:
    """A `MaskSampler` that uses every mask pixel. On small masks it is cheaper than sampling."""

    matching_stride: ClassVar[int] = 2  # sufficient to distinguish masks

    def prepare_masks(self, masks: Tensor, logits: Tensor) -> Tensor:
        """Average-pool to the resolution of F_seg. See `MaskSampler.prepare_masks`."""
        kernel_size = masks.shape[-1] // (self.matching_stride * logits.shape[-1])
        return F.avg_pool2d(masks[:, None].float(), kernel_size)[:, 0]

    def sample_for_matching(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Subsample the targets like the logits. See `MaskSampler.sample_for_matching`."""
        stride = self.matching_stride
        return self.sample_for_loss(logits, targets[..., ::stride, ::stride])

    def sample_for_loss(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Flatten both grids. See `MaskSampler.sample_for_loss`."""
        return logits.float().flatten(2), targets.flatten(1)[None]
