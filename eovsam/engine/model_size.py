"""The parameter and FLOP counts of a model."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from eovsam.modeling.eovsam import EOVSAM
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.predictions import Features

META_DEVICE = torch.device("meta")


class ModelSize(NamedTuple):
    """The size of a network, without its text encoders. A multiply-add counts as two FLOPs.

    Attributes:
        trained_parameters: The number of values that have gradients.
        frozen_parameters: The number of other values, including the backbone's.
        backbone_flops: The cost of the backbone on one image.
        head_flops: The cost of the rest of the forward pass on one image, as at inference.
    """

    trained_parameters: int
    frozen_parameters: int
    backbone_flops: int
    head_flops: int


def _count_parameters(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


@torch.no_grad()
def measure_model_size(
    model: EOVSAM, vocabulary: EncodedVocabulary, height: int, width: int
) -> ModelSize:
    """Count a network's parameters and FLOPs, on the meta device where possible.

    Args:
        model: The network, which is not modified.
        vocabulary: The classes, on the model's device.
        height: The image height in pixels, a multiple of 16.
        width: The image width in pixels, a multiple of 16.

    Returns:
        The counts.
    """
    backbone, device = model.backbone, vocabulary.is_thing.device
    if backbone.uses_builtin_blocks:  # its packed and quantized layers are opaque to both counts
        backbone, device = type(backbone)().to(META_DEVICE).requires_grad_(False), META_DEVICE
    pixels = torch.zeros(1, 3, height, width, device=device)
    with FlopCounterMode(display=False) as backbone_counter:
        features = backbone(pixels) if device == META_DEVICE else model.extract_features(pixels)

    head = copy.deepcopy(model, {id(model.backbone): nn.Identity()}).to(META_DEVICE).eval()
    trained_count = _count_parameters(x for x in head.parameters() if x.requires_grad)
    head.requires_grad_(False)  # the counter would register backward hooks
    text = head.prepare_text(vocabulary.to(META_DEVICE))
    features = Features(*(feature.to(META_DEVICE) for feature in features))
    with FlopCounterMode(display=False) as head_counter:
        head(pixels.to(META_DEVICE), text, features=features)
    return ModelSize(
        trained_count,
        _count_parameters(head.parameters())
        + _count_parameters(backbone.parameters())
        - trained_count,
        backbone_counter.get_total_flops(),
        head_counter.get_total_flops(),
    )
