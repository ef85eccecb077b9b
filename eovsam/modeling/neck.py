"""Necks, which turn backbone features into a feature pyramid at strides 4, 8 and 16."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones import Backbone
from eovsam.modeling.spec import Architecture
from eovsam.structures.predictions import Features


class NeckLevel(nn.Module):
    """One level of `Sam3Neck`: `expand`, `project` and a 3x3 convolution.

    Args:
        project: Maps to `width` channels, and may upsample.
        width: The number of output channels.
        expand: An optional upsampling stage before `project`.
    """

    def __init__(self, project: nn.Module, width: int, expand: nn.Module | None = None) -> None:
        super().__init__()
        self.expand = expand or nn.Identity()
        self.project = project
        self.conv_3x3 = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        """Compute the level.

        Args:
            x: F_sam, [B, sam_width, h, w].

        Returns:
            [B, width, s * h, s * w], where the scale s is 4, 2 or 1.
        """
        return self.conv_3x3(self.project(self.expand(x)))


class Sam3Neck(nn.ModuleList):
    """SAM 3's frozen neck, with each 1x1 convolution folded into the transposed one before it.

    Args:
        sam_width: The number of channels of F_sam.
        width: The number of output channels.
    """

    def __init__(self, sam_width: int, width: int) -> None:
        half_width = sam_width // 2
        expand = nn.Sequential(nn.ConvTranspose2d(sam_width, half_width, 2, 2), nn.GELU())
        levels = [
            NeckLevel(nn.ConvTranspose2d(half_width, width, 2, 2), width, expand),
            NeckLevel(nn.ConvTranspose2d(sam_width, width, 2, 2), width),
            NeckLevel(nn.Conv2d(sam_width, width, 1), width),
        ]
        super().__init__(levels)

    def forward(self, features: Features, pixels: Tensor) -> list[Tensor]:
        """Compute the feature pyramid.

        Args:
            features: The backbone's output, of which only F_sam is used.
            pixels: Unused; all necks have the same signature.

        Returns:
            [B, width, 4h, 4w], [B, width, 2h, 2w] and [B, width, h, w].
        """
        return [level(features.sam.permute(0, 3, 1, 2)) for level in self]


class TrainedNeck(nn.Module):
    """Trainable neck for a single-scale backbone. A convolutional stem adds sub-patch detail.

    Args:
        sam_width: The number of channels of F_sam.
        siglip_width: The number of channels of F_siglip.
        width: Output channels at stride 16.
        mask_width: Output channels at strides 4 and 8.
        dropout: The dropout probability of the input features.
    """

    def __init__(
        self, sam_width: int, siglip_width: int, width: int, mask_width: int, dropout: float
    ) -> None:
        super().__init__()
        self.drop = nn.Dropout(dropout)
        self.project = nn.Linear(sam_width + siglip_width, width)
        self.subpatch = nn.Linear(sam_width, 4 * mask_width)
        self.stem = nn.Conv2d(48, mask_width, 1)
        self.edges = nn.Conv2d(mask_width, mask_width, 3, padding=1)
        self.coarse_edges = nn.Conv2d(mask_width, mask_width, 2, 2)
        # Small initial weights keep the untrained detail from dominating the semantic features.
        for layer in (self.subpatch, self.edges):
            layer.weight.data *= 0.1

    def forward(self, features: Features, pixels: Tensor) -> list[Tensor]:
        """Compute the feature pyramid.

        Args:
            features: The backbone's output.
            pixels: RGB in [0, 1], [B, 3, 16h, 16w].

        Returns:
            [B, mask_width, 4h, 4w], [B, mask_width, 2h, 2w] and [B, width, h, w].
        """
        f_sam, f_siglip = (F.layer_norm(x, x.shape[-1:]) for x in features)
        level16 = self.project(self.drop(torch.cat((f_sam, f_siglip), -1))).permute(0, 3, 1, 2)
        blocks = F.pixel_unshuffle(4 * pixels - 2, 4).contiguous(memory_format=torch.channels_last)
        level4 = self.edges(F.relu(self.stem(blocks)))
        level8 = self.coarse_edges(level4)
        level8 = level8 + F.pixel_shuffle(self.subpatch(f_sam).permute(0, 3, 1, 2), 2)
        return [level4, level8, level16]


def depth_to_space(x: Tensor, block_size: int) -> Tensor:
    """Rearrange channels into spatial blocks, like TensorFlow's operator of this name.

    Args:
        x: [B, h, w, block_size * block_size * C], with each block in row-major order.
        block_size: The upsampling factor.

    Returns:
        [B, block_size * h, block_size * w, C].
    """
    blocks = x.unflatten(3, (block_size, block_size, -1))
    return blocks.transpose(2, 3).flatten(3, 4).flatten(1, 2)


class PyramidNeck(nn.Module):
    """Trainable neck for a backbone whose F_sam includes stride-8 and stride-4 feature maps.

    Args:
        layout: The backbone's `sam_layout`.
        siglip_width: The number of channels of F_siglip.
        width: Output channels at stride 16.
        mask_width: Output channels at strides 4 and 8.
        dropout: The dropout probability of the input features.
    """

    def __init__(
        self, layout: Sequence[int], siglip_width: int, width: int, mask_width: int, dropout: float
    ) -> None:
        super().__init__()
        self.layout, self.drop = list(layout), nn.Dropout(dropout)
        self.project = nn.Linear(sum(layout[:-1]) + siglip_width, width)
        self.subpatch = nn.Linear(sum(layout[:-2]), 4 * mask_width)
        self.fine = nn.Linear(layout[-2] // 4, mask_width)
        self.finest = nn.Linear(layout[-1] // 16, mask_width)
        self.subpatch.weight.data *= 0.3

    def forward(self, features: Features, pixels: Tensor) -> list[Tensor]:
        """Compute the feature pyramid.

        Args:
            features: The backbone's output.
            pixels: Unused; all necks have the same signature.

        Returns:
            [B, mask_width, 4h, 4w], [B, mask_width, 2h, 2w] and [B, width, h, w].
        """
        maps = *features.sam.split(self.layout, -1), features.siglip
        *stride16_maps, stride8, stride4, f_siglip = (F.layer_norm(x, x.shape[-1:]) for x in maps)
        level16 = self.project(self.drop(torch.cat((*stride16_maps, stride8, f_siglip), -1)))
        level8 = self.fine(depth_to_space(stride8, 2))
        level8 = level8 + depth_to_space(self.subpatch(torch.cat(stride16_maps, -1)), 2)
        level4 = self.finest(depth_to_space(stride4, 4))
        return [level.permute(0, 3, 1, 2) for level in (level4, level8, level16)]


def build_neck(arch: Architecture, backbone: Backbone, dropout: float) -> nn.Module:
    """Build the neck for an architecture and a backbone.

    Args:
        arch: The network's hyperparameters.
        backbone: Determines the input channels.
        dropout: The dropout probability of a trainable neck.

    Returns:
        A frozen `Sam3Neck` if `arch.sam3_parts` is set, a `PyramidNeck` if the backbone has a
        `sam_layout`, and a `TrainedNeck` otherwise.
    """
    if arch.sam3_parts:
        return Sam3Neck(backbone.sam_width, arch.width).requires_grad_(False)
    widths = backbone.siglip_width, arch.width, arch.mask_width
    if backbone.sam_layout:
        return PyramidNeck(backbone.sam_layout, *widths, dropout)
    return TrainedNeck(backbone.sam_width, *widths, dropout)
