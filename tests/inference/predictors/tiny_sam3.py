"""SAM 3 with two ViT blocks on a 12 x 12 grid, and everything after them at full size.

Run this file where Meta's `sam3` package can be imported to record its outputs in tiny_sam3.npz.
"""

import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tools.benchmarks.synthetic_weights import (
    build_state_dict,
    generate_constant_tensor,
    generate_seeded_tensor,
    read_manifest,
)

GOLDEN_PATH = Path(__file__).with_name("tiny_sam3.npz")
VIT_CONFIG = {
    "image_size": 168,
    "pretrain_image_size": 56,
    "window_size": 4,
    "num_hidden_layers": 2,
    "global_attn_indexes": [1],
}


def build_weights():
    rows = [
        row | {"shape": "1x17x1024"} if row["key"].endswith("trunk.pos_embed") else row
        for row in read_manifest("sam3")
        if not re.search(r"^tracker|sam2_convs|freqs_cis|trunk\.blocks\.(?![01]\.)", row["key"])
    ]
    return build_state_dict(
        rows,
        lambda row: (
            generate_constant_tensor(row)
            if "language" in row["key"]
            else generate_seeded_tensor(row)
        ),
    )


def build_inputs():
    generator = torch.Generator().manual_seed(0)
    image = torch.randint(256, (12, 12, 3), generator=generator, dtype=torch.uint8)
    prompts = [torch.randn(token_count, 256, generator=generator) for token_count in (3, 6)]
    return image.repeat_interleave(14, 0).repeat_interleave(14, 1), prompts


@torch.no_grad()
def record_goldens():
    sys.modules |= {name: mock.MagicMock() for name in ("sam3.model.edt", "psutil")}
    from sam3 import model_builder as meta
    from sam3.model.data_misc import FindStage

    sizes = {
        "img_size": 168,
        "pretrain_img_size": 56,
        "window_size": 4,
        "depth": 2,
        "global_att_blocks": (1,),
    }
    vit, decoder = meta.ViT, meta.TransformerDecoder
    meta.ViT = lambda **options: vit(**options | sizes)
    meta.TransformerDecoder = lambda **options: decoder(
        **options | {"resolution": None}
    )  # otherwise it allocates a cache on CUDA
    torch.Tensor.pin_memory = lambda self: self
    neck = meta._create_vit_neck(meta._create_position_encoding(), meta._create_vit_backbone())
    model = meta._create_sam3_model(
        meta._create_vl_backbone(neck, None),
        meta._create_sam3_transformer(),
        meta._create_geometry_encoder(),
        meta._create_segmentation_head(),
        meta._create_dot_product_scoring(),
        None,
        True,
    ).eval()
    tensors = {
        k.removeprefix("detector."): t for k, t in build_weights().items() if "language" not in k
    }
    model.load_state_dict(
        tensors | {k: t for k, t in model.state_dict().items() if "freqs_cis" in k}
    )

    (image, prompts), goldens = build_inputs(), {}
    features = model.backbone.forward_image(image.permute(2, 0, 1)[None] / 127.5 - 1)
    for i, tokens in enumerate(prompts):
        padded = torch.nn.functional.pad(tokens, (0, 0, 0, 32 - len(tokens)))[:, None]
        text = {
            "language_features": padded,
            "language_mask": (torch.arange(32) >= len(tokens))[None],
        }
        stage = FindStage(torch.tensor([0]), torch.tensor([0]), None, None, None, None, None)
        output = model.forward_grounding(features | text, stage, None, model._get_dummy_prompt())
        presence = output["presence_logit_dec"].sigmoid().flatten()
        goldens[f"weights_{i}"] = torch.cat(
            (output["pred_logits"].sigmoid().flatten() * presence, presence)
        )
        goldens[f"logits_{i}"] = torch.cat(
            (output["pred_masks"][0, ::10], output["semantic_seg"][0])
        )[:, ::3, ::3]
    np.savez_compressed(GOLDEN_PATH, **goldens)


if __name__ == "__main__":
    record_goldens()
