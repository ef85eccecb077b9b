"""Patch queries: class-agnostic masks of the small objects and parts that the decoder misses.

Every patch has one query per anchor size, which predicts an objectness, a box and a mask embedding.
Each target supervises several of them, so they train in far fewer steps than a DETR decoder.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eovsam.modeling.backbones import Backbone
from eovsam.modeling.encoder import FusionEncoder
from eovsam.modeling.layers import MLP, get_grid_positions
from eovsam.modeling.mask_head import MaskHead
from eovsam.modeling.neck import build_neck
from eovsam.modeling.spec import Architecture
from eovsam.structures.predictions import Features, MaskProposals

# The sizes of the neck, the encoder and the mask head.
LAYER_SIZES = Architecture(
    width=128,
    mask_width=32,
    feed_forward_width=256,
    heads=4,
    encoder_layers=1,
    sam3_parts=False,
    prompt_attention=False,
    local_queries=True,
)
ANCHOR_SIZES = (1.25, 5.0)  # in patches
LOCAL_BLOCK_COUNT = 2
INITIAL_OBJECTNESS_LOGIT = -3.0
MAX_LOG_SIZE_RATIO = 3.0  # between a box and its anchor
INPUT_DROPOUT = 0.1


class PatchQueryOutput(NamedTuple):
    """The N = h * w * len(ANCHOR_SIZES) queries of each image, in row-major patch order.

    Attributes:
        objectness_logits: [B, N]. Their target is the IoU of the query's mask.
        boxes: [B, N, (cx, cy, w, h)], normalized by the padded input size.
        queries: [B, N, width].
        f_seg: [B, mask_width, 4h, 4w].
    """

    objectness_logits: Tensor
    boxes: Tensor
    queries: Tensor
    f_seg: Tensor


class LocalBlock(nn.Module):
    """A ConvNeXt block on [B, h, w, `width`] features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 5, padding=2, groups=width)
        self.norm = nn.LayerNorm(width)
        self.mlp = MLP(width, 2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.norm(x + self.conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)))


def _decode_boxes(deltas: Tensor) -> Tensor:
    """Apply R-CNN box `deltas` [B, h, w, anchors, 4] to the anchors; return [B, N, 4]."""
    _, rows, columns, _, _ = deltas.shape
    y, x = (torch.arange(side, device=deltas.device) + 0.5 for side in (rows, columns))
    dx, dy, dw, dh = deltas.unbind(-1)
    sizes = torch.stack([torch.full_like(dx[..., 0], size) for size in ANCHOR_SIZES], -1)
    limit = MAX_LOG_SIZE_RATIO
    boxes = (
        (x[:, None] + sizes * dx / 2) / columns,
        (y[:, None, None] + sizes * dy / 2) / rows,
        sizes * dw.clamp(-limit, limit).exp() / columns,
        sizes * dh.clamp(-limit, limit).exp() / rows,
    )
    return torch.stack(boxes, -1).flatten(1, 3)


class PatchQueries(nn.Module):
    """Proposes masks from the backbone's features alone, so fine-tuning the decoder keeps them.

    Args:
        backbone: Determines the input channels. It is not stored.
    """

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        width = LAYER_SIZES.width
        self.neck = build_neck(LAYER_SIZES, backbone, INPUT_DROPOUT)
        self.encoder = FusionEncoder(LAYER_SIZES, dropout=0.0)
        self.blocks = nn.Sequential(*(LocalBlock(width) for _ in range(LOCAL_BLOCK_COUNT)))
        self.norm = nn.LayerNorm(width)
        self.query_embed = nn.Linear(width, len(ANCHOR_SIZES) * width)
        self.detector = nn.Linear(width, 5)
        self.mask_head = MaskHead(LAYER_SIZES)
        for parameter in self.detector.parameters():
            nn.init.zeros_(parameter)

    def forward(self, features: Features, pixels: Tensor) -> PatchQueryOutput:
        """Predict every query's objectness and box.

        Args:
            features: The backbone's output, in fp32.
            pixels: RGB in [0, 1], [B, 3, 16h, 16w].

        Returns:
            The queries, from which `predict_masks` computes any subset of the masks.
        """
        levels = self.neck(features, pixels)
        width, rows, columns = levels[2].shape[1:]
        positions = get_grid_positions(rows, columns, width, pixels.device)
        x = self.encoder(levels[2].flatten(2).mT, positions, None)
        x = self.norm(self.blocks(x.unflatten(1, (rows, columns))))
        queries = F.gelu(self.query_embed(x)).unflatten(3, (len(ANCHOR_SIZES), width))
        outputs = self.detector(queries)
        return PatchQueryOutput(
            outputs[..., 0].flatten(1) + INITIAL_OBJECTNESS_LOGIT,
            _decode_boxes(outputs[..., 1:]),
            queries.flatten(1, 3),
            self.mask_head(x.flatten(1, 2), levels, None),
        )

    def predict_masks(self, output: PatchQueryOutput, indices: Tensor) -> Tensor:
        """Compute the masks of some queries.

        Args:
            output: The result of `forward`.
            indices: [B, M] query indices.

        Returns:
            [B, M, 4h, 4w] logits.
        """
        queries, boxes = (
            x.gather(1, indices[..., None].expand(-1, -1, x.shape[2]))
            for x in (output.queries, output.boxes)
        )
        return self.mask_head.predict_masks(queries, boxes, output.f_seg).compute_logits()

    def propose_masks(self, features: Features, pixels: Tensor, count: int) -> MaskProposals:
        """Predict the masks of the queries with the highest objectness.

        Args:
            features: As for `forward`.
            pixels: As for `forward`.
            count: M. It is limited to the number of queries.

        Returns:
            The proposals, with a leading batch axis.
        """
        output = self(features, pixels)
        logits = output.objectness_logits
        logits, indices = logits.topk(torch.sym_min(count, logits.shape[1]))
        return MaskProposals(logits.sigmoid(), self.predict_masks(output, indices))
