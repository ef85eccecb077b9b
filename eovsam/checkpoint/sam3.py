"""Conversion of the image model in `sam3.pt` to the state dict of transformers' `Sam3Model`."""

import re

from eovsam.utils.state_dict import RenameRules, StateDict, rename_keys

UNUSED_KEY_PATTERN = re.compile(
    r"tracker\.|.*\.freqs_cis$|detector\.backbone\.(language_backbone|vision_backbone\.(sam2_convs|convs\.3))\."
    r"|detector\.geometry_encoder\.points_"
)
VIT_PREFIX = "vision_encoder.backbone."
NECK_PREFIX = "vision_encoder.neck.fpn_layers."
SAM3_KEY_RENAMES: RenameRules = [
    (r"^detector\.", ""),
    (r"^backbone\.vision_backbone\.trunk\.", VIT_PREFIX),
    (r"^backbone\.vision_backbone\.convs\.", NECK_PREFIX),
    (r"pos_embed$", "embeddings.position_embeddings"),
    (r"patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"ln_pre", "layer_norm"),
    (r"\.(blocks|encode)\.", ".layers."),
    (r"\.attn\.proj", ".attention.o_proj"),
    (r"\.attn\.qkv\.", ".attention.in_proj_"),
    (r"dconv_2x2_1", "scale_layers.2"),
    (r"dconv_2x2(_0)?", "scale_layers.0"),
    (r"conv_1x1", "proj1"),
    (r"conv_3x3", "proj2"),
    (r"^transformer\.", "detr_"),
    (r"^(detr_decoder\.layers\.\d)\.cross_attn", r"\1.vision_cross_attn"),
    (r"^(detr_decoder\.layers\.\d)\.norm1", r"\1.vision_cross_attn_layer_norm"),
    (r"^(detr_decoder\.layers\.\d)\.norm2", r"\1.self_attn_layer_norm"),
    (r"^(detr_decoder\.layers\.\d)\.norm3", r"\1.mlp_layer_norm"),
    (r"ca_text", "text_cross_attn"),
    (r"catext_norm", "text_cross_attn_layer_norm"),
    (r"\.norm(\d)", r".layer_norm\1"),
    (r"cross_attn_image", "cross_attn"),
    (r"\.linear(\d)", r".mlp.fc\1"),
    (r"out_proj", "o_proj"),
    (r"^geometry_encoder\.norm", "geometry_encoder.prompt_layer_norm"),
    (r"img_pre_norm", "vision_layer_norm"),
    (r"encode_norm", "output_layer_norm"),
    (r"^detr_decoder\.norm", "detr_decoder.output_layer_norm"),
    (r"bbox_embed", "box_head"),
    (r"boxRPB", "box_rpb"),
    (r"presence_token_head", "presence_head"),
    (r"presence_token_out_norm", "presence_layer_norm"),
    (r"^dot_prod_scoring", "dot_product_scoring"),
    (r"prompt_mlp\.out_norm", "text_mlp_out_norm"),
    (r"prompt_(mlp|proj)", r"text_\1"),
    (r"hs_proj", "query_proj"),
    *((rf"(_head|_embed_[xy]|text_mlp)\.layers\.{i}", rf"\1.layer{i + 1}") for i in range(3)),
    (r"^segmentation_head", "mask_decoder"),
    (r"mask_predictor\.mask_embed", "mask_embedder"),
    (r"(instance|semantic)_seg_head", r"\1_projection"),
    (r"cross_attend_prompt", "prompt_cross_attn"),
    (r"\.cross_attn_norm", ".prompt_cross_attn_norm"),
]


def select_sam3_image(tensors: StateDict) -> StateDict:
    """Select the tensors of SAM 3's image model, except the rotary tables, which are computed.

    Args:
        tensors: A checkpoint's state dict.

    Returns:
        The tensors, with Meta's keys. Empty if there is no SAM 3 image encoder, as in `eovsam.pth`.
    """
    if "detector.backbone.vision_backbone.trunk.pos_embed" not in tensors:
        return {}
    return {key: tensor for key, tensor in tensors.items() if not UNUSED_KEY_PATTERN.match(key)}


def convert_sam3_image(tensors: StateDict) -> StateDict:
    """Rename Meta's keys to transformers', and split the fused QKV projections.

    Args:
        tensors: The result of `select_sam3_image`.

    Returns:
        The state dict for `Sam3Model`, without its text encoder.
    """
    state_dict = rename_keys(tensors, SAM3_KEY_RENAMES)
    for key in [key for key in state_dict if ".in_proj_" in key]:
        for name, projection in zip("qkv", state_dict.pop(key).chunk(3), strict=True):
            state_dict[key.replace("in_proj_", f"{name}_proj.")] = projection
    position_key = VIT_PREFIX + "embeddings.position_embeddings"
    state_dict[position_key] = state_dict[position_key][:, 1:]  # drop the class token's position
    return state_dict
