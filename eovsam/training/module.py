"""The module that is trained: it maps a list of examples to a dict of losses."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from eovsam.modeling.eovsam import EOVSAM
from eovsam.runtime.precision import use_autocast
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features
from eovsam.training.feature_cache import FeatureCache

# The keys of a training example:
#   "image": RGB uint8 [3, H, W], with H and W multiples of 16.
#   "targets": `Targets` with masks of size [H, W].
#   "batch_size": the `GlobalBatchCounts` of the global batch; optional, and added by `TrainStep`.
#   "features": the image's `Features`, without a batch axis; optional, from `FeaturePrefetcher`.
type Example = Mapping[str, Any]


class TrainingModule(nn.Module):
    """Binds the network to its training vocabulary, precision and feature cache.

    Args:
        model: The network.
        vocabulary: The training classes, on the model's device.
        dtype: The autocast dtype of everything but the backbone.
        cache: If given, backbone features are read from it and written to it.
    """

    def __init__(
        self,
        model: EOVSAM,
        vocabulary: EncodedVocabulary,
        dtype: torch.dtype = torch.float32,
        cache: FeatureCache | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.vocabulary = vocabulary
        self.dtype = dtype
        self.cache = cache

    def forward(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Move a micro-batch to the device and compute its losses.

        Args:
            examples: Examples whose images all have the same shape.

        Returns:
            The weighted scalar losses, by name.
        """
        device = self.vocabulary.is_thing.device
        images = torch.stack([x["image"].to(device, non_blocking=True) for x in examples])
        # CPU convolutions are faster in the channels-last memory format.
        pixels = images.contiguous(memory_format=torch.channels_last) / 255
        targets = [example["targets"].to(device) for example in examples]
        features = None
        if "features" in examples[0]:
            features = Features(
                *map(torch.stack, zip(*(x["features"] for x in examples), strict=True))
            )
        elif self.cache:
            cached = self.cache(images, lambda missing: self.model.extract_features(missing / 255))
            features = Features(*(x.to(device, self.dtype) for x in cached))
        batch = examples[0].get("batch_size")
        with use_autocast(device, self.dtype):
            return self.model(pixels, self.vocabulary, targets, features=features, batch=batch)
