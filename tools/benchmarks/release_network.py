"""The network as the authors' release (commit 621a541) runs it, written from its description.

This is the fixed baseline for speed claims, so do not optimize it. Code that is marked
"discarded" is work that the release also does without using the result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class ReleaseVocabulary:
    """Precomputed text features, in fp32.

    Attributes:
        siglip_text: [names, 1536].
        sam_text: [names, 256].
        sam_tokens: [prompt tokens, 256].
        names_per_class: The number of synonyms of each class.
        is_seen: [classes], bool.
        is_thing: One flag per class.
    """

    siglip_text: Tensor  # names x 1536
    sam_text: Tensor  # names x 256
    sam_tokens: Tensor  # prompt tokens x 256
    names_per_class: Sequence[int]
    is_seen: Tensor  # classes, bool
    is_thing: Sequence[bool]

    def to(self, device: torch.device) -> ReleaseVocabulary:
        """Return a copy with the tensors on `device`."""
        return replace(
            self,
            siglip_text=self.siglip_text.to(device),
            sam_text=self.sam_text.to(device),
            sam_tokens=self.sam_tokens.to(device),
            is_seen=self.is_seen.to(device),
        )


@dataclass(frozen=True)
class WeightScope:
    """The tensors under one key prefix, applied as layers. `scope / "name"` is a child scope.

    Attributes:
        tensors: The full state dict.
        prefix: The scope's key prefix.
    """

    tensors: Mapping[str, Tensor]
    prefix: str = ""

    def __truediv__(self, name: str) -> WeightScope:
        return WeightScope(self.tensors, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[self.prefix + name]

    def get_parameters(self, name: str) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of the layer `name`."""
        return self[f"{name}.weight"], self[f"{name}.bias"]

    def apply_linear(self, name: str, x: Tensor) -> Tensor:
        """Apply the linear layer `name` to `x` [..., C]."""
        return F.linear(x, *self.get_parameters(name))

    def apply_norm(self, name: str, x: Tensor, eps: float = 1e-5) -> Tensor:
        """Apply the layer norm `name` to `x` [..., C]."""
        return F.layer_norm(x, x.shape[-1:], *self.get_parameters(name), eps)

    def apply_conv(self, name: str, x: Tensor, padding: int = 0) -> Tensor:
        """Apply the convolution `name` to `x` [1, C, h, w]."""
        return F.conv2d(x, *self.get_parameters(name), padding=padding)

    def apply_mlp(self, name: str, x: Tensor, depth: int) -> Tensor:
        """Apply the `depth` layers of the ReLU MLP `name` to `x` [..., C]."""
        for i in range(depth):
            x = self.apply_linear(f"{name}.layers.{i}", F.relu(x) if i else x)
        return x

    def apply_attention(
        self,
        name: str,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        need_weights: bool = False,
        bias: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Apply `nn.MultiheadAttention` to [tokens, width], unfused if `need_weights`."""
        return F.multi_head_attention_forward(  # type: ignore[return-value]
            q,
            k,
            v,
            q.shape[-1],
            8,
            self[f"{name}.in_proj_weight"],
            self[f"{name}.in_proj_bias"],
            None,
            None,
            False,
            0.0,
            *self.get_parameters(f"{name}.out_proj"),
            training=False,
            need_weights=need_weights,
            attn_mask=bias,
            average_attn_weights=False,
        )


def resize_bilinear(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize `x` [B, C, h, w] to `size` (height, width)."""
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=False)


def _to_tokens(x: Tensor) -> Tensor:
    """Reshape [1, C, h, w] to [h * w, C]."""
    return x[0].flatten(1).T


def _compute_sine_embedding(coordinates: Tensor, width: int) -> Tensor:
    indices = torch.arange(width, device=coordinates.device)
    angle = 2 * math.pi * coordinates[..., None] / 10000 ** (2 * (indices // 2) / width)
    return torch.stack((angle[..., 0::2].sin(), angle[..., 1::2].cos()), -1).flatten(-2)


def _compute_grid_positions(rows: int, columns: int, width: int, device: torch.device) -> Tensor:
    y, x = (
        torch.arange(1, length + 1, device=device) / (length + 1e-6) for length in (rows, columns)
    )
    return _compute_sine_embedding(torch.cartesian_prod(y, x), width // 2).flatten(1)


def _compute_logit_scale(log_scale: Tensor) -> Tensor:
    return log_scale.exp().clamp(max=100)


def _run_vit_block(weights: WeightScope, x: Tensor, in_head: bool = False) -> Tensor:
    """Run a trunk block, or one of SigLIP's patch head, with layer scales and no qkv bias."""
    bias = None if in_head else weights["attn.qkv.bias"]
    qkv = F.linear(weights.apply_norm("norm1", x, 1e-6), weights["attn.qkv.weight"], bias)
    y = F.scaled_dot_product_attention(*qkv.view(1, len(x), 3, 16, -1).permute(2, 0, 3, 1, 4))
    y = weights.apply_linear("attn.proj", y.transpose(1, 2).reshape(x.shape))
    x = x + (y * weights["ls1.gamma"] if in_head else y)
    y = weights.apply_linear(
        "mlp.fc2", F.gelu(weights.apply_linear("mlp.fc1", weights.apply_norm("norm2", x, 1e-6)))
    )
    return x + (y * weights["ls2.gamma"] if in_head else y)


def _run_radio_head(weights: WeightScope, x: Tensor, blocks: int = 2) -> Tensor:
    z = weights.apply_linear("fc1", x)
    for i in range(blocks):
        z = z + weights.apply_linear(
            f"blocks.{i}.2", F.gelu(weights.apply_norm(f"blocks.{i}.0", z))
        )
    return weights.apply_linear("final.2", F.gelu(weights.apply_norm("final.0", z)))


def _run_backbone(
    weights: WeightScope, pixels: Tensor, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    """Return F_sam and F_siglip, as tokens."""
    x = (pixels - weights["input_conditioner.norm_mean"]) / weights["input_conditioner.norm_std"]
    x = x.view(3, rows, 16, columns, 16).permute(1, 3, 0, 2, 4).reshape(rows * columns, 768)
    patch, heads = weights / "model.patch_generator", weights / "adaptors"
    table = patch["pos_embed"].view(1, 128, 128, -1).permute(0, 3, 1, 2)
    positions = _to_tokens(resize_bilinear(table, [max(rows, columns)] * 2)[..., :rows, :columns])
    x = torch.cat((patch["cls_token.token"], F.linear(x, patch["embedder.weight"]) + positions))
    for i in range(32):
        x = _run_vit_block(weights / f"model.blocks.{i}", x)
    x = x[10:]
    # Discarded. This head's structure is inferred from the checkpoint's shapes, assuming 16
    # attention heads. The release skips the DINOv3 heads.
    y = _run_vit_block(heads / "siglip2-g.feat_mlp.blocks.0", x, in_head=True)
    y = _run_vit_block(heads / "siglip2-g.feat_mlp.blocks.1", y, in_head=True)
    _run_radio_head(heads / "siglip2-g.feat_mlp.mlp", y, blocks=0)
    return _run_radio_head(heads / "sam3.feat_mlp", x), _run_radio_head(
        heads / "siglip2-g.head_mlp", x
    )


def _run_neck(weights: WeightScope, x: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return the x4, x2 and x1 levels, and the positions of the x1 level."""
    x4 = F.gelu(F.conv_transpose2d(x, *weights.get_parameters("0.dconv_2x2_0"), stride=2))
    x4 = F.conv_transpose2d(x4, *weights.get_parameters("0.dconv_2x2_1"), stride=2)
    x2 = F.conv_transpose2d(x, *weights.get_parameters("1.dconv_2x2"), stride=2)
    half = F.max_pool2d(x, 2, ceil_mode=True)  # discarded
    levels = [weights.apply_conv(f"{i}.conv_1x1", y) for i, y in enumerate((x4, x2, x, half))]
    levels = [weights.apply_conv(f"{i}.conv_3x3", y, padding=1) for i, y in enumerate(levels)]
    positions = [
        _compute_grid_positions(y.shape[2], y.shape[3], 256, x.device) for y in levels
    ]  # three discarded
    return levels[:3], positions[2]


def _run_encoder_layer(weights: WeightScope, x: Tensor, position: Tensor | None = None) -> Tensor:
    y = weights.apply_norm("norm1", x)
    qk = y if position is None else y + position
    x = x + weights.apply_attention("self_attn", qk, qk, y)[0]
    return x + weights.apply_linear(
        "linear2", F.relu(weights.apply_linear("linear1", weights.apply_norm("norm3", x)))
    )


def _compute_box_bias(weights: WeightScope, boxes: Tensor, rows: int, columns: int) -> Tensor:
    """Return the cross-attention bias [heads, queries, patches]."""
    edges = torch.stack((boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2), -1)
    terms = []
    for axis, (name, length) in enumerate((("x", columns), ("y", rows))):
        offsets = 8 * (
            torch.arange(length, device=boxes.device)[:, None] / length - edges[:, axis, None]
        )
        terms.append(
            weights.apply_mlp(
                f"boxRPB_embed_{name}", offsets.sign() * torch.log2(offsets.abs() + 1) / 3, 2
            )
        )
    return (terms[0][:, None] + terms[1][:, :, None]).flatten(1, 2).permute(2, 0, 1).contiguous()


def _run_decoder(
    weights: WeightScope, x: Tensor, position: Tensor, rows: int, columns: int
) -> tuple[Tensor, Tensor]:
    """Return the queries of all six layers, and the last layer's attention."""
    q, boxes, outputs = (
        weights["query_embed.weight"],
        weights["reference_points.weight"].sigmoid(),
        [],
    )
    for i in range(6):
        layer = weights / f"layers.{i}"
        cx, cy, width, height = _compute_sine_embedding(boxes, 128).unbind(1)
        query_positions = weights.apply_mlp(
            "ref_point_head", torch.cat((cy, cx, width, height), -1), 2
        )
        bias, qk = _compute_box_bias(weights, boxes, rows, columns), q + query_positions
        q = layer.apply_norm(
            "catext_norm",
            layer.apply_norm("norm2", q + layer.apply_attention("self_attn", qk, qk, q)[0]),
        )
        y, attention = layer.apply_attention(
            "cross_attn", q + query_positions, x + position, x, need_weights=True, bias=bias
        )
        q = layer.apply_norm("norm1", q + y)
        q = layer.apply_norm(
            "norm3", q + layer.apply_linear("linear2", F.relu(layer.apply_linear("linear1", q)))
        )
        outputs.append(weights.apply_norm("norm", q))
        logit = (boxes.clamp(min=1e-3) / (1 - boxes).clamp(min=1e-3)).log()
        boxes = (logit + weights.apply_mlp("bbox_embed", outputs[-1], 3)).sigmoid()
    return torch.stack(outputs), attention


def _build_prompt(weights: WeightScope, sam_tokens: Tensor) -> Tensor:
    """Append the geometry token to the text tokens."""
    z = weights.apply_norm("norm", weights.apply_linear("final_proj", weights["cls_embed.weight"]))
    for i in range(3):
        z = _run_encoder_layer(weights / f"encode.{i}", z)
    return torch.cat((sam_tokens, weights.apply_norm("encode_norm", z)))


def _run_discarded_scoring(weights: WeightScope, queries: Tensor, prompt: Tensor) -> None:
    """Run SAM 3's scoring and box heads, with a structure inferred from the checkpoint."""
    s = weights / "dot_prod_scoring"
    pooled = s.apply_norm(
        "prompt_mlp.out_norm", prompt + s.apply_mlp("prompt_mlp", prompt, 2)
    ).mean(0)
    torch.matmul(s.apply_linear("hs_proj", queries), s.apply_linear("prompt_proj", pooled))
    weights.apply_mlp("transformer.decoder.bbox_embed", queries, 3).sigmoid()


def _run_mask_head(
    weights: WeightScope, x: Tensor, levels: list[Tensor], prompt: Tensor, queries: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the mask logits and F_seg."""
    x = (
        x
        + weights.apply_attention(
            "cross_attend_prompt", weights.apply_norm("cross_attn_norm", x), prompt, prompt
        )[0]
    )
    x = x.T.reshape(levels[2].shape)
    for i, level in enumerate((levels[1], levels[0])):
        x = weights.apply_conv(
            f"pixel_decoder.conv_layers.{i}", level + F.interpolate(x, scale_factor=2.0), 1
        )
        x = F.relu(F.group_norm(x, 8, *weights.get_parameters(f"pixel_decoder.norms.{i}")))
    weights.apply_conv("semantic_seg_head", x)  # discarded
    embeddings = weights.apply_mlp("mask_predictor.mask_embed", queries, 3)
    return torch.einsum(
        "qc,chw->qhw", embeddings, weights.apply_conv("instance_seg_head", x)[0]
    ), x[0]


def _compute_class_logits(
    x: Tensor, names: Tensor, log_scale: Tensor, counts: Sequence[int]
) -> Tensor:
    """Compute scaled cosines, and select each class's best name in a loop, as the release does."""
    logits = _compute_logit_scale(log_scale) * (
        F.normalize(x, dim=-1) @ F.normalize(names, dim=-1).T
    )
    return torch.stack([part.max(-1).values for part in logits.split(list(counts), -1)], -1)


def _run_sam_classifier(
    weights: WeightScope,
    queries: Tensor,
    masks: Tensor,
    f_seg: Tensor,
    vocabulary: ReleaseVocabulary,
) -> Tensor:
    """Return logits [queries, classes + 1], void last."""
    inside = (masks > 0).flatten(1).float()
    pooled = inside @ f_seg.flatten(1).T / (inside.sum(1, keepdim=True) + 1e-8)
    x, names = (
        queries + weights.apply_linear("pixel_proj", pooled),
        (vocabulary.sam_text, weights["void_embedding.weight"]),
    )
    return _compute_class_logits(
        x, torch.cat(names), weights["logit_scale"], [*vocabulary.names_per_class, 1]
    )


def _run_siglip_classifier(
    weights: WeightScope,
    attention: Tensor,
    f_siglip: Tensor,
    position: Tensor,
    vocabulary: ReleaseVocabulary,
) -> Tensor:
    """Apply CDT and Attentional Aggregation, and return logits [queries, classes]."""
    cdt, text = weights / "cdt.cross_atten", vocabulary.siglip_text
    y, _ = cdt.apply_attention(
        "multihead_attn", text, f_siglip + position, f_siglip, need_weights=True
    )
    text = cdt.apply_norm("norm", text + cdt.apply_linear("MLP", y))
    pooled = (weights["cross_attn_head_pool_logits"][-1].softmax(0)[:, None, None] * attention).sum(
        0
    )
    sharpened = (
        _compute_logit_scale(weights["attn_pool_logit_scale"]) * (pooled + 1e-6).log()
    ).softmax(-1)
    return _compute_class_logits(
        sharpened @ f_siglip, text, weights["out_vocab_logit_scale"], vocabulary.names_per_class
    )


def _compute_ensemble(sam: Tensor, siglip: Tensor, is_seen: Tensor) -> Tensor:
    void, siglip_weight = sam.softmax(-1)[:, -1:], 1 - 0.3 * is_seen.float()
    sam_probabilities, s = sam[:, :-1].softmax(-1), siglip.softmax(-1)
    class_probabilities = (
        (1 - siglip_weight) * (sam_probabilities + 1e-7).log() + siglip_weight * (s + 1e-7).log()
    ).softmax(-1)
    return (torch.cat(((1 - void) * class_probabilities, void), -1) + 1e-8).log().softmax(-1)


def run_release_network(
    weights: WeightScope, pixels: Tensor, vocabulary: ReleaseVocabulary, use_bf16: bool
) -> tuple[Tensor, Tensor]:
    """Run the network on one image.

    Args:
        weights: The root scope of the official checkpoint.
        pixels: RGB in [0, 1], [1, 3, 16h, 16w].
        vocabulary: The classes, on the same device.
        use_bf16: Run the backbone under bf16 autocast.

    Returns:
        Mask logits [queries, 4h, 4w] and probabilities [queries, classes + 1].
    """
    detector = weights / "detector"
    rows, columns = pixels.shape[2] // 16, pixels.shape[3] // 16
    with torch.autocast(pixels.device.type, torch.bfloat16, enabled=use_bf16):
        f_sam, f_siglip = _run_backbone(weights / "radio_adaptor.student", pixels, rows, columns)
    f_sam = f_sam.float().T.contiguous().view(1, -1, rows, columns)
    levels, position = _run_neck(detector / "backbone.vision_backbone.convs", f_sam)
    prompt, x = (
        _build_prompt(detector / "geometry_encoder", vocabulary.sam_tokens),
        _to_tokens(levels[2]),
    )
    for i in range(6):
        x = _run_encoder_layer(detector / f"transformer.encoder.layers.{i}", x, position)
    queries, attention = _run_decoder(detector / "transformer.decoder", x, position, rows, columns)
    _run_discarded_scoring(detector, queries, prompt)
    masks, f_seg = _run_mask_head(detector / "segmentation_head", x, levels, prompt, queries[-1])
    sam = _run_sam_classifier(weights, queries[-1], masks, f_seg, vocabulary)
    position = _compute_grid_positions(rows, columns, 1536, pixels.device)
    siglip = _run_siglip_classifier(weights, attention, f_siglip.float(), position, vocabulary)
    return masks, _compute_ensemble(sam, siglip, vocabulary.is_seen)
