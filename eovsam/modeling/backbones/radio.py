"""C-RADIOv4 with its SAM 3 and SigLIP 2 adaptor heads: the paper's H, and the smaller SO400M."""

import math
import re
from typing import ClassVar, NamedTuple, cast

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
from eovsam.modeling.backbones.siglip_dino import convert_siglip_text
from eovsam.modeling.backbones.trunk import Trunk
from eovsam.structures.predictions import Features
from eovsam.utils.state_dict import (
    RenameRules,
    StateDict,
    rename_keys,
    select_by_prefix,
    skip_parameter_init,
)

HEAD_WIDTH = 1520
RADIO_FILE = "hf://nvidia/C-RADIOv4-H/c-radio_v4-h_half.pth.tar"
RADIO_SO400M_FILE = "hf://nvidia/C-RADIOv4-SO400M/c-radio_v4-so400m_half.pth.tar"
SIGLIP_GIANT_REPOSITORY = "hf://google/siglip2-giant-opt-patch16-384"
# Key prefixes of C-RADIO and of SigLIP's text encoder in the official eovsam.pth.
RADIO_PREFIX = "radio_adaptor.student."
SIGLIP_TEXT_PREFIX = f"{RADIO_PREFIX}adaptors.siglip2-g.text_model."
UNUSED_KEY_PATTERN = re.compile(
    r"summary_idxs$|model\.blocks\.tuner\."
    r"|adaptors\.(dino_v3_7b|sam3\.head_mlp|siglip2-g\.(feat_mlp|text_model))\."
)
# From the keys of NVIDIA's file to those of eovsam.pth.
NVIDIA_RENAMES: RenameRules = [
    (r"^base_model\.", "model."),
    (r"^input_conditioner\.", "input_conditioner."),
    (r"^_heads\.([^.]+)\.", r"adaptors.\1.head_mlp."),
    (r"^_feature_projections\.([^.]+)\.", r"adaptors.\1.feat_mlp."),
]
# From the keys of eovsam.pth to those of `Radio`.
RADIO_RENAMES: RenameRules = [
    (r"^input_conditioner\.norm_", ""),
    (r"^model\.patch_generator\.embedder", "trunk.embed"),
    (r"^model\.patch_generator\.pos_embed", "trunk.position_table"),
    (r"^model\.patch_generator\.cls_token\.token", "trunk.prefix"),
    (r"^model\.blocks", "trunk.blocks"),
    (r"^adaptors\.sam3\.feat_mlp", "sam_head"),
    (r"^adaptors\.siglip2-g\.head_mlp", "siglip_head"),
]


class RadioShape(NamedTuple):
    """The dimensions in which the C-RADIOv4 trunks differ.

    Attributes:
        width: The embedding dimension.
        depth: The number of blocks.
        hidden_width: The hidden width of each block's MLP.
    """

    width: int
    depth: int
    hidden_width: int


def _build_head_stage(out_width: int) -> nn.Sequential:
    return nn.Sequential(nn.LayerNorm(HEAD_WIDTH), nn.GELU(), nn.Linear(HEAD_WIDTH, out_width))


class RadioHead(nn.Module):
    """A C-RADIO adaptor: a residual MLP from the trunk's tokens to one teacher's feature space.

    Args:
        in_width: The trunk's width.
        out_width: The teacher's feature width.
    """

    def __init__(self, in_width: int, out_width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(in_width, HEAD_WIDTH)
        self.blocks = nn.ModuleList(_build_head_stage(HEAD_WIDTH) for _ in range(2))
        self.final = _build_head_stage(out_width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Apply the adaptor to each token.

        Args:
            tokens: [..., in_width].

        Returns:
            [..., out_width].
        """
        x = self.fc1(tokens).float()
        for block in self.blocks:
            x = x + block(x)
        return self.final(x)


def sample_jittered_positions(table: Tensor, batch_size: int, rows: int, cols: int) -> Tensor:
    """Sample position embeddings as C-RADIO does in training mode.

    Each image gets a random crop of the table, or all zeros with probability 0.1.

    Args:
        table: The position embeddings, [size, size, C].
        batch_size: The number of images.
        rows: The height of the patch grid.
        cols: The width of the patch grid.

    Returns:
        [batch_size, rows, cols, C].
    """
    uniform = torch.rand(batch_size, 5, device=table.device)
    scale = math.sqrt(0.1) + (1 - math.sqrt(0.1)) * uniform[:, 0]
    aspect = (4 / 3) ** (2 * uniform[:, 1] - 1)
    crop_size = torch.stack((scale * aspect, scale / aspect), 1).clamp(max=1)  # [B, (x, y)]
    crop_origin = uniform[:, 2:4] * (1 - crop_size)
    x, y = (torch.linspace(0, 1, length, device=table.device) for length in (cols, rows))
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)  # [h, w, (x, y)]
    grid = grid * crop_size[:, None, None] + crop_origin[:, None, None]
    tables = table.permute(2, 0, 1).expand(batch_size, -1, -1, -1)
    crops = F.grid_sample(tables, 2 * grid - 1, align_corners=True).permute(0, 2, 3, 1)
    return crops * (uniform[:, 4] >= 0.1)[:, None, None, None]


class Radio(nn.Module):
    """Container for C-RADIO's input normalization, ViT trunk and two adaptor heads.

    Args:
        shape: The trunk's dimensions.
    """

    def __init__(self, shape: RadioShape) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.empty(3, 1, 1))
        self.std = nn.Parameter(torch.empty(3, 1, 1))
        self.trunk = Trunk(
            shape.width,
            shape.depth,
            head_count=16,
            patch_size=STRIDE,
            table_size=128,
            hidden_width=shape.hidden_width,
            prefix_token_count=10,
            patch_bias=False,
        )
        self.sam_head = RadioHead(shape.width, RadioBackbone.sam_width)
        self.siglip_head = RadioHead(shape.width, RadioBackbone.siglip_width)


def select_radio(tensors: StateDict) -> StateDict:
    """Select the C-RADIO tensors that EOVSAM uses.

    Args:
        tensors: The contents of NVIDIA's file or of eovsam.pth.

    Returns:
        The tensors under their keys in eovsam.pth, without `RADIO_PREFIX`.
    """
    if any(key.startswith("base_model.") for key in tensors):
        # NVIDIA's file also holds a few float64 tensors, while every weight is fp16 or fp32.
        weights = {key: tensor for key, tensor in tensors.items() if tensor.dtype != torch.float64}
        state = rename_keys(weights, NVIDIA_RENAMES)
    else:
        state = rename_keys(
            select_by_prefix(tensors, RADIO_PREFIX), [(r"\.original_blocks\.", ".")]
        )
    return {key: tensor for key, tensor in state.items() if not UNUSED_KEY_PATTERN.match(key)}


def convert_radio(tensors: StateDict) -> StateDict:
    """Convert C-RADIO's weights.

    Args:
        tensors: The result of `select_radio`.

    Returns:
        The state dict of `Radio`.
    """
    state = rename_keys(tensors, RADIO_RENAMES)
    state["trunk.position_table"] = state["trunk.position_table"][0].unflatten(0, (128, 128))
    return state


def select_giant_text(tensors: StateDict) -> StateDict:
    """Select the text encoder of SigLIP 2 giant.

    Args:
        tensors: The contents of Google's files or of eovsam.pth.

    Returns:
        The text encoder's tensors, without their key prefix.
    """
    return select_by_prefix(tensors, "text_model.") or select_by_prefix(tensors, SIGLIP_TEXT_PREFIX)


@register_backbone("c-radio-v4-h")
class RadioBackbone(Backbone):
    """One C-RADIOv4-H trunk, whose SAM 3 head gives F_sam and SigLIP 2 head gives F_siglip."""

    shape: ClassVar[RadioShape] = RadioShape(width=1280, depth=32, hidden_width=5120)
    sam_width = 1024
    siglip_width = 1536
    text_tower = TextTower(
        FrozenWeights("siglip", SIGLIP_GIANT_REPOSITORY, select_giant_text, convert_siglip_text),
        {
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
        },
    )
    parts = {"radio": FrozenWeights("radio", RADIO_FILE, select_radio, convert_radio)}
    uses_builtin_blocks = can_jitter_positions = True

    def __init__(self) -> None:
        super().__init__()
        with skip_parameter_init():
            self.radio = Radio(self.shape)

    def _get_positions(self, rows: int, cols: int) -> Tensor:
        """Resize the table to a square and crop it, so all aspect ratios reuse one cached table."""
        size = cast(int, torch.sym_max(rows, cols))
        return self.radio.trunk.resize_position_table(size, size, "bilinear")[:, :rows, :cols]

    def forward(self, pixels: Tensor, jitter_positions: bool = False) -> Features:
        """Encode a batch of images.

        Args:
            pixels: RGB in [0, 1], [B, 3, 16h, 16w].
            jitter_positions: Take the position embeddings from `sample_jittered_positions`.

        Returns:
            F_sam [B, h, w, 1024] and F_siglip [B, h, w, 1536].
        """
        radio, rows, cols = self.radio, pixels.shape[2] // STRIDE, pixels.shape[3] // STRIDE
        if jitter_positions:
            table = radio.trunk.position_table
            positions = sample_jittered_positions(table, len(pixels), rows, cols)
        else:
            positions = self._get_positions(rows, cols)
        tokens = radio.trunk((pixels - radio.mean) / radio.std, positions)
        return Features(radio.sam_head(tokens), radio.siglip_head(tokens))


@register_backbone("c-radio-v4-so400m")
class RadioSo400mBackbone(RadioBackbone):
    """C-RADIOv4-SO400M, which has the same teachers as C-RADIOv4-H and a smaller trunk."""

    shape = RadioShape(width=1152, depth=27, hidden_width=4304)
    parts = {"radio": FrozenWeights("radio", RADIO_SO400M_FILE, select_radio, convert_radio)}
