"""The backbone of `lite`: SigLIP 2 and DINOv2, plus SAM 2.1's encoder for object boundaries."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones.base import FrozenWeights, register_backbone
from eovsam.modeling.backbones.hiera import Hiera
from eovsam.modeling.backbones.siglip_dino import SiglipDinoBackbone, normalize_imagenet
from eovsam.structures.predictions import Features
from eovsam.utils.state_dict import RenameRules, StateDict, rename_keys, skip_parameter_init

HIERA_STRIDE = 32  # input pixels per token of the last stage
SAM2_REPOSITORY = "hf://facebook/sam2.1-hiera-tiny@de431c4043854a71d8101e17995dfe596bf101a5"
SAM2_FILE = f"{SAM2_REPOSITORY}/model.safetensors"
# From the state-dict keys of `transformers` to those of `Sam2Encoder`.
SAM2_RENAMES: RenameRules = [
    (r"^vision_encoder\.backbone", "trunk"),
    (r"patch_embed\.projection", "patch_embed"),
    (r"layer_norm(\d)", r"norm\1"),
    (r"mlp\.proj_in", "mlp.fc1"),
    (r"mlp\.proj_out", "mlp.fc2"),
]


class Sam2Encoder(nn.Module):
    """SAM 2.1's trunk and FPN, which give the three feature maps that its mask decoder takes.

    Args:
        width: The width of Hiera's first stage.
    """

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.trunk = Hiera(width)
        self.lateral = nn.ModuleList(
            nn.Linear(width * 2**stage, out_width)
            for stage, out_width in enumerate((32, 64, 256, 256))
        )

    def forward(self, pixels: Tensor, rows: int, cols: int) -> Tensor:
        """Encode a batch of images.

        Args:
            pixels: RGB in [0, 1], [B, 3, 16 * rows, 16 * cols].
            rows: The height of the patch grid.
            cols: The width of the patch grid.

        Returns:
            [B, rows, cols, 256 + 4 * 64 + 16 * 32]: the stride-16 map, then the stride-8 and
            stride-4 maps in space-to-depth form, which `depth_to_space` inverts.
        """
        padding = 0, -pixels.shape[3] % HIERA_STRIDE, 0, -pixels.shape[2] % HIERA_STRIDE
        stage_outputs = self.trunk(F.pad(normalize_imagenet(pixels), padding))
        stride4, stride8, stride16, stride32 = (
            layer(x) for layer, x in zip(self.lateral, stage_outputs, strict=True)
        )
        stride16 = stride16 + stride32.repeat_interleave(2, 1).repeat_interleave(2, 2)
        high_resolution_maps = (
            x.unflatten(2, (-1, block_size))
            .unflatten(1, (-1, block_size))
            .transpose(2, 3)
            .flatten(3)
            for x, block_size in ((stride8, 2), (stride4, 4))
        )
        return torch.cat((stride16, *high_resolution_maps), -1)[:, :rows, :cols]


def select_sam2(tensors: StateDict) -> StateDict:
    """Select the tensors that `Sam2Encoder` uses.

    Args:
        tensors: The state dict of a `transformers.Sam2Model`.

    Returns:
        The image encoder and the mask decoder's two high-resolution projections.
    """
    prefixes = ("vision_encoder.", "mask_decoder.conv_s")
    return {key: tensor for key, tensor in tensors.items() if key.startswith(prefixes)}


def convert_sam2(tensors: StateDict) -> StateDict:
    """Convert SAM 2.1's weights, folding the two consecutive 1x1 convolutions at strides 4 and 8.

    Args:
        tensors: The result of `select_sam2`.

    Returns:
        The state dict of `Sam2Encoder`.
    """
    state = rename_keys(tensors, SAM2_RENAMES)

    def pop_conv(name: str) -> tuple[Tensor, Tensor]:
        return state.pop(f"{name}.weight").flatten(1), state.pop(f"{name}.bias")

    for level in range(4):
        weight, bias = pop_conv(f"vision_encoder.neck.convs.{3 - level}")
        if level < 2:
            second_weight, second_bias = pop_conv(f"mask_decoder.conv_s{level}")
            weight, bias = second_weight @ weight, second_weight @ bias + second_bias
        state[f"lateral.{level}.weight"], state[f"lateral.{level}.bias"] = weight, bias
    return state


@register_backbone("siglip2-dinov2-sam2")
class SiglipDinoSam2Backbone(SiglipDinoBackbone):
    """`SiglipDinoBackbone` with the output of `Sam2Encoder` appended to F_sam."""

    sam_layout = (384, 256, 4 * 64, 16 * 32)
    sam_width = sum(sam_layout)
    is_accurate_in_int8 = True
    parts = {
        **SiglipDinoBackbone.parts,
        "sam2": FrozenWeights("sam2", SAM2_FILE, select_sam2, convert_sam2),
    }

    def __init__(self) -> None:
        super().__init__()
        with skip_parameter_init():
            self.sam2 = Sam2Encoder()

    def forward(self, pixels: Tensor) -> Features:
        dino_features, f_siglip = super().forward(pixels)
        sam2_features = self.sam2(pixels, *dino_features.shape[1:3])
        return Features(torch.cat((dino_features, sam2_features), -1), f_siglip)
