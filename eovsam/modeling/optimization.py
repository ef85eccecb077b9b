"""In-place rewrites that speed up frozen modules: casting, packing, quantizing and compiling."""

import re

import torch
from torch import nn

from eovsam.errors import InputError
from eovsam.modeling.backbones.base import Backbone
from eovsam.modeling.backbones.blocks import GeluMLP, TransformerBlock
from eovsam.modeling.decoder import BoxBias, DecoderLayer
from eovsam.modeling.encoder import EncoderLayer
from eovsam.modeling.layers import Attention
from eovsam.modeling.mask_head import MaskHead
from eovsam.runtime.experimental import is_experimental_cuda_enabled
from eovsam.runtime.int8_linear import Int8Linear, Int8Weights
from eovsam.runtime.onednn_cache import configure_primitive_cache
from eovsam.runtime.packed_linear import (
    GeluLinear,
    PackedLinear,
    is_packing_faster,
    is_packing_supported,
)

COMPILED_TYPES = TransformerBlock, EncoderLayer, BoxBias, DecoderLayer, MaskHead
BLOCK_LINEAR_PATTERN = re.compile(r"\.(attn\.(qkv|proj)|mlp\.fc[12])$")
MIN_QUANTIZED_WIDTH = 384  # in narrower layers, quantizing the input costs more than it saves


def freeze_module[ModuleT: nn.Module](
    module: ModuleT, device: torch.device, dtype: torch.dtype
) -> ModuleT:
    """Move a module to a device for inference, and cast its weights so that autocast need not.

    On a CPU, this also calls `configure_primitive_cache`.

    Args:
        module: Modified in place.
        device: The target device.
        dtype: The autocast dtype, for linear, convolution and attention layers. All other
            parameters become fp32.

    Returns:
        `module`, in eval mode and without gradients.
    """
    if device.type == "cpu":
        configure_primitive_cache()
    for layer in module.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d | nn.ConvTranspose2d | Attention):
            layer.to(device, dtype)
        else:
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.to(device, torch.float32)
    return module.to(device).eval().requires_grad_(False)


def _fuse_gelu(mlp: GeluMLP) -> None:
    """Merge the activation into `mlp.fc1`, if a fused kernel exists for its device and dtype."""
    fc1, gelu = mlp.fc1, getattr(mlp.act, "approximate", "")
    if isinstance(fc1, PackedLinear) and gelu and is_packing_supported(fc1.dtype, gelu):
        fc1.fused_gelu, mlp.act = gelu, nn.Identity()
    elif (
        isinstance(fc1, nn.Linear)
        and is_experimental_cuda_enabled(fc1.weight.device)
        and fc1.weight.itemsize == 2
    ):
        mlp.fc1, mlp.act = GeluLinear(fc1), nn.Identity()


def pack_linears[ModuleT: nn.Module](module: ModuleT) -> ModuleT:
    """Replace linear layers by `PackedLinear` where that is faster, and fuse their GELUs.

    Args:
        module: A result of `freeze_module`. Modified in place.

    Returns:
        `module`, which can no longer be trained, moved or saved.
    """
    for name, child in module.named_children():
        if isinstance(child, nn.Linear) and is_packing_faster(child.weight):
            setattr(module, name, PackedLinear(child))
        else:
            pack_linears(child)
    if isinstance(module, GeluMLP):
        _fuse_gelu(module)
    return module


def quantize_backbone(backbone: Backbone, dtype: torch.dtype) -> None:
    """Replace the wide linear layers of a backbone's transformer blocks by int8 ones, for a CPU.

    Args:
        backbone: Modified in place.
        dtype: The autocast dtype of the operations that are not quantized.

    Raises:
        InputError: If `backbone.uses_builtin_blocks` is false.
    """
    if not backbone.uses_builtin_blocks:
        raise InputError(
            f"precision 'int8' supports only the built-in backbones, got {type(backbone).__name__}."
        )
    for name, layer in list(backbone.named_modules()):
        if not (isinstance(layer, nn.Linear) and BLOCK_LINEAR_PATTERN.search(name)):
            continue
        if min(layer.weight.shape) < MIN_QUANTIZED_WIDTH:
            continue
        output_dtype = dtype if name.endswith("qkv") else torch.float32
        backbone.set_submodule(
            name, Int8Linear(Int8Weights.from_float(layer.weight.data), layer.bias, output_dtype)
        )
        if name.endswith("fc1"):
            # The exact GELU is four times as fast as the tanh approximation, and within 0.0005.
            backbone.set_submodule(name.removesuffix("fc1") + "act", nn.GELU())


def compile_layers(model: nn.Module) -> None:
    """Apply `torch.compile`, with static shapes, to each module of a type in `COMPILED_TYPES`.

    Layers of one type and shape share a compilation, which Inductor also caches on disk. After
    `torch._dynamo.config.recompile_limit` shapes of one type, further shapes run eagerly.

    Args:
        model: Modified in place. A deep copy of it is not compiled.
    """
    for module in model.modules():
        if isinstance(module, COMPILED_TYPES):
            module.compile(dynamic=False)
