"""The backbone's features of whole training images, and a disk cache for what derives from them."""

from collections.abc import Callable

import torch
from torch import Tensor

from eovsam.inference.resizing import to_network_input
from eovsam.modeling.eovsam import EOVSAM
from eovsam.structures.predictions import Features
from eovsam.training.feature_cache import FeatureCache
from eovsam.utils.state_dict import StateDict


def _cast_floats(tensors: StateDict, dtype: torch.dtype) -> StateDict:
    return {key: x.to(dtype) if x.is_floating_point() else x for key, x in tensors.items()}


class FeatureLoader:
    """Rounds tensors to fp16 with or without a cache, so that both give the same run.

    Args:
        model: The network, whose backbone is run.
        cache: If given, tensors are read from it and written to it.

    Attributes:
        device: The device of the model and of the loaded tensors.
    """

    def __init__(self, model: EOVSAM, cache: FeatureCache | None) -> None:
        self.model, self.cache = model, cache
        self.device = model.siglip_logit_scale.device

    def load_tensors(self, image: Tensor, key: str, compute: Callable[[], StateDict]) -> StateDict:
        """Load or compute tensors that derive from an image's features.

        Args:
            image: [rows, columns, 3] uint8 RGB, at the inference size and without padding.
            key: Identifies everything else that the tensors depend on, apart from the backbone.
            compute: Returns the tensors.

        Returns:
            The tensors, with floats in fp32.
        """

        def compute_entry() -> StateDict:
            tensors = _cast_floats(compute(), torch.float16)
            return {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}

        entry = self.cache.load_entry(image, key, compute_entry) if self.cache else compute_entry()
        return _cast_floats({name: x.to(self.device) for name, x in entry.items()}, torch.float32)

    def load_features(self, image: Tensor) -> tuple[Features, Tensor]:
        """Load or compute the backbone's output.

        Args:
            image: As for `load_tensors`.

        Returns:
            The features and the padded pixels [1, 3, 16h, 16w].
        """
        pixels = to_network_input(image, self.device)
        tensors = self.load_tensors(
            image, "features-fp16", lambda: self.model.extract_features(pixels)._asdict()
        )
        return Features(**tensors), pixels
