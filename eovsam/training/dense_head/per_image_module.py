"""The base class of the training modules that process one image at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eovsam.training.module import Example


class PerImageTrainingModule(nn.Module):
    """Averages the losses of `_compute_image_losses` over a list of examples.

    Attributes:
        dtype: The dtype that the module trains in.
    """

    dtype = torch.float32

    def _compute_image_losses(self, example: Example) -> dict[str, Tensor]:
        raise NotImplementedError

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Compute the losses.

        Args:
            examples: At least one example. Their shapes may differ.

        Returns:
            The mean of each weighted loss over the examples.
        """
        losses = list(map(self._compute_image_losses, examples))
        return {name: torch.stack([x[name] for x in losses]).mean() for name in losses[0]}
