"""A small backbone: F_sam from DINOv2-small and F_siglip from SigLIP 2 base, on one patch grid."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones.base import (
    STRIDE,
    Backbone,
    FrozenWeights,
    TextTower,
    register_backbone,
)
from eovsam.modeling.backbones.blocks import GeluMLP, LayerNorm
from eovsam.modeling.backbones.trunk import Trunk, convert_trunk_state, fuse_qkv
from eovsam.structures.predictions import Features
from eovsam.utils.state_dict import (
    RenameRules,
    StateDict,
    rename_keys,
    select_by_prefix,
    skip_parameter_init,
)

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIGLIP_BASE_REPOSITORY = (
    "hf://google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"
)
SIGLIP_FILE = f"{SIGLIP_BASE_REPOSITORY}/model.safetensors"
DINO_REPOSITORY = "hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
DINO_FILE = f"{DINO_REPOSITORY}/model.safetensors"
# From the state-dict keys of `transformers` to those of the modules below.
SIGLIP_BLOCK_RENAMES: RenameRules = [
    (r"layer_norm(\d)", r"norm\1"),
    (r"self_attn\.out_proj", "attn.proj"),
    (r"self_attn\.([qkv])_proj", r"attn.\1"),
]
SIGLIP_VISION_RENAMES: RenameRules = [
    (r"^embeddings\.patch_embedding", "trunk.embed"),
    (r"^embeddings\.position_embedding\.weight", "trunk.position_table"),
    (r"^encoder\.layers", "trunk.blocks"),
    *SIGLIP_BLOCK_RENAMES,
    (r"^post_layernorm", "norm"),
    (r"^head\.attention\.in_proj_", "value."),
    (r"^head\.attention\.out_proj", "out"),
    (r"^head\.layernorm", "mlp_norm"),
    (r"^head\.mlp", "mlp"),
]
DINO_RENAMES: RenameRules = [
    (r"^embeddings\.patch_embeddings\.projection", "trunk.embed"),
    (r"^embeddings\.position_embeddings", "trunk.position_table"),
    (r"^embeddings\.cls_token", "trunk.prefix"),
    (r"^encoder\.layer", "trunk.blocks"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.attention\.([qkv])\w+", r"attn.\1"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
    (r"^layernorm", "norm"),
]


def normalize_imagenet(pixels: Tensor) -> Tensor:
    """Standardize RGB with ImageNet's mean and standard deviation.

    Each channel uses Python scalars, since a tensor of constants would need a host-to-device copy
    in every forward pass.

    Args:
        pixels: RGB in [0, 1], [B, 3, H, W].

    Returns:
        [B, 3, H, W].
    """
    channels = zip(pixels.unbind(1), IMAGENET_MEAN, IMAGENET_STD, strict=True)
    return torch.stack([(channel - mean) / std for channel, mean, std in channels], 1)


class DenseSiglip(nn.Module):
    """SigLIP's image encoder, with the attention pooling head applied to each patch separately.

    Args:
        width: The embedding dimension.
        depth: The number of blocks.
        head_count: The number of attention heads.
    """

    def __init__(self, width: int = 768, depth: int = 12, head_count: int = 12) -> None:
        super().__init__()
        self.trunk = Trunk(width, depth, head_count, STRIDE, table_size=14, gelu="tanh")
        self.norm = LayerNorm(width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = LayerNorm(width)
        self.mlp = GeluMLP(width, gelu="tanh")

    def forward(self, pixels: Tensor, rows: int, cols: int) -> Tensor:
        """Embed each patch in SigLIP's text space.

        Args:
            pixels: RGB in [0, 1], [B, 3, 16 * rows, 16 * cols].
            rows: The height of the patch grid.
            cols: The width of the patch grid.

        Returns:
            [B, rows, cols, width].
        """
        tokens = self.trunk(2 * pixels - 1, self.trunk.resize_position_table(rows, cols, "bicubic"))
        pooled = self.out(self.value(self.norm(tokens))).float()
        return pooled + self.mlp(self.mlp_norm(pooled))


class Dino(nn.Module):
    """DINOv2. Its patches are 14 pixels wide, so the input is resized to match the stride-16 grid.

    Args:
        width: The embedding dimension.
        depth: The number of blocks.
        head_count: The number of attention heads.
    """

    def __init__(self, width: int = 384, depth: int = 12, head_count: int = 6) -> None:
        super().__init__()
        self.trunk = Trunk(
            width,
            depth,
            head_count,
            patch_size=14,
            table_size=37,
            prefix_token_count=1,
            layer_scale=True,
        )
        self.norm = LayerNorm(width)

    def forward(self, pixels: Tensor, rows: int, cols: int) -> Tensor:
        """Compute the patch features.

        Args:
            pixels: RGB in [0, 1], [B, 3, H, W].
            rows: The height of the output grid.
            cols: The width of the output grid.

        Returns:
            [B, rows, cols, width].
        """
        size = rows * self.trunk.patch_size, cols * self.trunk.patch_size
        pixels = F.interpolate(pixels, size, mode="bilinear")
        positions = self.trunk.resize_position_table(rows, cols, "bicubic")
        return self.norm(self.trunk(normalize_imagenet(pixels), positions))


def convert_siglip_vision(tensors: StateDict) -> StateDict:
    """Convert the weights of SigLIP's image encoder.

    Args:
        tensors: The `vision_model.` tensors of a `transformers` checkpoint, without that prefix.

    Returns:
        The state dict of `DenseSiglip`.
    """
    state = convert_trunk_state(rename_keys(tensors, SIGLIP_VISION_RENAMES))
    # Attention over a single patch has weight 1, so only the value projection is needed.
    del state["head.probe"]
    for key in ("value.weight", "value.bias"):
        state[key] = state[key].chunk(3)[2]
    state["trunk.prefix"] = torch.empty(0, len(state["norm.weight"]))
    return state


def convert_siglip_text(tensors: StateDict) -> StateDict:
    """Convert the weights of SigLIP's text encoder.

    Args:
        tensors: The `text_model.` tensors of a `transformers` checkpoint, without that prefix.

    Returns:
        The state dict of the text encoder in `eovsam.text.siglip_encoder`.
    """
    renames = (r"^embeddings\.(\w+)\.weight", r"\1"), (r"^encoder\.layers", "blocks")
    return fuse_qkv(rename_keys(tensors, [*renames, *SIGLIP_BLOCK_RENAMES]))


def convert_dino(tensors: StateDict) -> StateDict:
    """Convert DINOv2's weights, folding the class token's position embedding into the token.

    Args:
        tensors: The contents of a `transformers` checkpoint.

    Returns:
        The state dict of `Dino`.
    """
    state = rename_keys(tensors, DINO_RENAMES)
    del state["embeddings.mask_token"]
    positions = state["trunk.position_table"][0]  # row 0 belongs to the class token
    state["trunk.prefix"] = state["trunk.prefix"][0] + positions[:1]
    state["trunk.position_table"] = positions[1:]
    return convert_trunk_state(state)


@register_backbone("siglip2-dinov2")
class SiglipDinoBackbone(Backbone):
    """`Dino` gives F_sam, and `DenseSiglip` gives F_siglip."""

    sam_width = 384
    siglip_width = 768
    uses_builtin_blocks = True
    text_tower = TextTower(
        FrozenWeights(
            "siglip",
            SIGLIP_FILE,
            partial(select_by_prefix, prefix="text_model."),
            convert_siglip_text,
        ),
        {
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": 12,
            "num_attention_heads": 12,
        },
    )
    parts: ClassVar[Mapping[str, FrozenWeights]] = {
        "dino": FrozenWeights("dino", DINO_FILE, convert=convert_dino),
        "siglip_vision": FrozenWeights(
            "siglip",
            SIGLIP_FILE,
            partial(select_by_prefix, prefix="vision_model."),
            convert_siglip_vision,
        ),
    }

    def __init__(self) -> None:
        super().__init__()
        with skip_parameter_init():
            self.dino = Dino()
            self.siglip_vision = DenseSiglip()

    def forward(self, pixels: Tensor) -> Features:
        grid_shape = pixels.shape[2] // STRIDE, pixels.shape[3] // STRIDE
        return Features(self.dino(pixels, *grid_shape), self.siglip_vision(pixels, *grid_shape))
