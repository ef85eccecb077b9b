"""Training targets: the ground-truth labels and masks of an image."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

UNNAMED_STUFF_LABEL = -1  # stuff that has a mask but no class
OUT_OF_VOCABULARY_LABEL = -2  # an object that belongs to none of the dataset's classes


@dataclass(frozen=True)
class Targets:
    """The T ground-truth segments of one training image.

    Attributes:
        labels: [T] class indices, `UNNAMED_STUFF_LABEL` or `OUT_OF_VOCABULARY_LABEL`.
        masks: [T, H, W] bool.
        things_only: The image's stuff is not annotated, so stuff predictions are not penalized.
    """

    labels: Tensor
    masks: Tensor
    things_only: bool = False

    def __len__(self) -> int:
        return len(self.labels)

    def select_largest(self, max_count: int) -> Targets:
        """Drop the smallest targets, because at most one target per query can be matched.

        Args:
            max_count: Maximum number of targets to keep.

        Returns:
            The largest targets by mask area, in their original order.
        """
        if len(self) <= max_count:
            return self
        area_order = self.masks.flatten(1).sum(1).argsort(descending=True, stable=True)
        indices = area_order[:max_count].sort().values
        return replace(self, labels=self.labels[indices], masks=self.masks[indices])

    def pin_memory(self) -> Targets:
        """Copy the tensors to pinned memory. `DataLoader` calls this method.

        Returns:
            The pinned targets.
        """
        return replace(self, labels=self.labels.pin_memory(), masks=self.masks.pin_memory())

    def to(self, device: torch.device) -> Targets:
        """Move the tensors to a device with non-blocking copies.

        Args:
            device: The target device.

        Returns:
            The targets on `device`.
        """
        labels = self.labels.to(device, non_blocking=True)
        return replace(self, labels=labels, masks=self.masks.to(device, non_blocking=True))


class GlobalBatchCounts(NamedTuple):
    """Loss normalizers, summed over all ranks and gradient accumulation steps.

    Attributes:
        image_count: Number of images.
        target_count: Number of targets.
    """

    image_count: int
    target_count: int
