"""Session-wide caches of the frozen backbone of `lite`, which many tests run on the same images."""

import hashlib

import torch
from cachetools import LRUCache

from eovsam.modeling import Features
from eovsam.modeling.backbones.sam2 import SiglipDinoSam2Backbone
from eovsam.runtime.int8_linear import Int8Weights

MAX_FEATURE_BYTES = 600 * 2**20
WEIGHT_SAMPLE_STRIDE = 97

_features = LRUCache(MAX_FEATURE_BYTES, lambda features: sum(x.nbytes for x in features))
_int8_weights = {}


def _compute_digest(*tensors):
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.detach().float().contiguous().numpy())
    return digest.digest()


def _run_backbone(backbone, pixels, forward=SiglipDinoSam2Backbone.forward):
    is_traced = torch.compiler.is_compiling() or type(pixels) is not torch.Tensor
    if is_traced or not pixels.is_cpu:
        return forward(backbone, pixels)
    key = (
        repr(backbone),  # differs for quantized, packed and truncated layers
        _compute_digest(pixels, *(x for x in backbone.parameters() if x.ndim == 1)),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
    )
    if (features := _features.get(key)) is None:
        features = _features[key] = forward(backbone, pixels)
    return Features(*(x.clone() for x in features))


def _quantize_weight(weight, from_float=Int8Weights.from_float):
    key = weight.shape, _compute_digest(weight.flatten()[::WEIGHT_SAMPLE_STRIDE])
    if key not in _int8_weights:
        _int8_weights[key] = from_float(weight)
    return _int8_weights[key]


def enable_backbone_cache(monkeypatch):
    """Reuse the backbone's features for equal pixels, and its int8 weights for equal weights."""
    monkeypatch.setattr(SiglipDinoSam2Backbone, "forward", _run_backbone)
    monkeypatch.setattr(Int8Weights, "from_float", staticmethod(_quantize_weight))
