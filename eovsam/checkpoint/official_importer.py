"""State-dict key mappings for the official `eovsam.pth` and Meta's `sam3.pt`."""

import re

import torch

from eovsam.errors import WeightsError
from eovsam.modeling.backbones.radio import RADIO_PREFIX
from eovsam.utils.state_dict import RenameRules, StateDict, check_shapes, rename_keys

OFFICIAL_FILE_NAME = "eovsam.pth"
OFFICIAL_REPO_ID = "HaominPeng/EOVSAM"
OFFICIAL_REVISION = "51a9003a32aa87254675e492f94087eaa55c4f6b"
OFFICIAL_URI = f"hf://{OFFICIAL_REPO_ID}@{OFFICIAL_REVISION}/{OFFICIAL_FILE_NAME}"
# The authors' current configs use 0.8. The paper, and their first release, use 0.7.
OFFICIAL_SEEN_WEIGHT = 0.8
# The key prefixes of each part, in both files. A key belongs to the first part that matches.
PART_PREFIXES = {
    "backbone": (RADIO_PREFIX,),  # the backbone selects its tensors from these
    "sam3_text": ("detector.backbone.language_backbone.",),
    "sam3_fixed": ("detector.backbone.vision_backbone.convs.", "detector.geometry_encoder."),
    "trained": (
        "detector.transformer.",
        "detector.segmentation_head.",
        "cdt.",
        "pixel_proj.",
        "void_embedding.",
        "cross_attn_head_pool_logits",
        "attn_pool_logit_scale",
        "out_vocab_logit_scale",
        "logit_scale",
    ),
}
# Tensors that the published model never reads.
UNUSED_KEY_PATTERN = re.compile(
    r"""
      tracker\. | detector\.dot_prod_scoring\.
    # C-RADIO's aliases in eovsam.pth; SAM 3's image encoder in sam3.pt
    | radio_adaptor\.sig2_adaptor\. | detector\.backbone\.vision_backbone\.trunk\.
    | detector\.backbone\.vision_backbone\.(sam2_convs|convs\.3)\.
    | detector\.backbone\.language_backbone\.encoder\.text_projection$
    | detector\.geometry_encoder\.(label_embed|img_pre_norm|(points|boxes)_\w+_project)\.
    | detector\.geometry_encoder\.encode\.\d\.(cross_attn_image|norm2)\.
    | detector\.transformer\.decoder\.presence_token
    | detector\.segmentation_head\.(semantic_seg_head|pixel_decoder\.(conv_layers|norms)\.2)\.
    """,
    re.VERBOSE,
)
# Unused by the published model. They initialize the `text_attention` ablation.
TEXT_ATTENTION_KEY_PATTERN = re.compile(
    r"detector\.transformer\."
    r"(encoder\.layers\.\d\.(cross_attn_image|norm2)|decoder\.layers\.\d\.ca_text)\."
)
# Official keys -> the keys of `eovsam.modeling.EOVSAM`.
OFFICIAL_KEY_RENAMES: RenameRules = [
    (r"^detector\.(transformer\.)?", ""),
    (r"^backbone\.vision_backbone\.convs", "neck"),
    (r"^geometry_encoder", "geometry"),
    (r"boxRPB_embed_([xy])", r"box_bias.\1"),
    (r"^segmentation_head\.(mask_predictor\.|pixel_decoder\.)?", "mask_head."),
    (r"^cdt\.cross_atten", "cdt"),
    (r"^cdt\.multihead_attn", "cdt.attention"),
    (r"^cdt\.MLP", "cdt.linear"),
    (r"^(pixel_proj|void_embedding|logit_scale)", r"sam_classifier.\1"),
    (r"^cross_attn_head_pool_logits", "aggregation.head_logits"),
    (r"^attn_pool_logit_scale", "aggregation.sharpness"),
    (r"^out_vocab_logit_scale", "siglip_logit_scale"),
]
# Neck level -> the name, input channels and output channels of its last transposed convolution.
NECK_LAST_DECONVS = {0: ("dconv_2x2_1", 512, 256), 1: ("dconv_2x2", 1024, 512)}


def split_into_parts(tensors: StateDict, source: str = "The file") -> dict[str, StateDict]:
    """Group the tensors of `eovsam.pth` or `sam3.pt` by part, dropping the unused ones.

    Args:
        tensors: The file's state dict.
        source: The file's name, for error messages.

    Returns:
        A state dict for each part that is present: the keys of `PART_PREFIXES`, and
        `text_attention`. Tensor keys are unchanged, except that `sam3_text` loses its prefix.

    Raises:
        WeightsError: If a tensor belongs to no part.
    """
    parts: dict[str, StateDict] = {}
    unknown_keys = []
    for key, tensor in tensors.items():
        if UNUSED_KEY_PATTERN.match(key):
            continue
        part = next(
            (name for name, prefixes in PART_PREFIXES.items() if key.startswith(prefixes)), None
        )
        if part is None:
            unknown_keys.append(key)
            continue
        if TEXT_ATTENTION_KEY_PATTERN.match(key):
            part = "text_attention"
        elif part == "sam3_text":
            key = key.removeprefix(PART_PREFIXES[part][0])
        parts.setdefault(part, {})[key] = tensor
    if unknown_keys:
        raise WeightsError(
            f"{source} has {len(unknown_keys)} unknown tensors, such as {unknown_keys[0]}. "
            "Check that it is eovsam.pth or sam3.pt."
        )
    return parts


def convert_sam3_fixed(tensors: StateDict, source: str) -> StateDict:
    """Convert SAM 3's neck and geometry encoder to the state dict of `EOVSAM`.

    In each upsampling level, the last transposed convolution is fused with the 1x1 convolution that
    follows it.

    Args:
        tensors: The `sam3_fixed` part from `split_into_parts`.
        source: The file's name, for error messages.

    Returns:
        The `neck.*` and `geometry.*` tensors.

    Raises:
        WeightsError: If a tensor to be fused is missing or has the wrong shape.
    """
    state_dict = rename_keys(tensors, OFFICIAL_KEY_RENAMES)
    for level, (name, in_channels, out_channels) in NECK_LAST_DECONVS.items():
        expected_shapes = {
            f"neck.{level}.{name}.weight": (in_channels, out_channels, 2, 2),
            f"neck.{level}.{name}.bias": (out_channels,),
            f"neck.{level}.conv_1x1.weight": (256, out_channels, 1, 1),
            f"neck.{level}.conv_1x1.bias": (256,),
        }
        unfused = {key: state_dict.pop(key).float() for key in expected_shapes if key in state_dict}
        check_shapes(unfused, expected_shapes, source)
        deconv_weight, deconv_bias, conv_weight, conv_bias = unfused.values()
        projection = conv_weight.flatten(1)  # [256, out_channels]
        fused_weight = torch.einsum("imyx,om->ioyx", deconv_weight, projection)
        state_dict[f"neck.{level}.project.weight"] = fused_weight
        state_dict[f"neck.{level}.project.bias"] = projection @ deconv_bias + conv_bias
    return rename_keys(state_dict, [(r"conv_1x1", "project"), (r"dconv_2x2_0", "expand.0")])
