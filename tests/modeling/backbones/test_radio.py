"""Tests of the C-RADIO backbones against timm, and of their position jitter."""

import pytest
import timm
import torch
from timm.models.naflexvit import checkpoint_filter_fn

from eovsam.modeling.backbones import find_backbone
from eovsam.modeling.backbones.radio import sample_jittered_positions
from eovsam.utils.state_dict import assign_state_dict, rename_keys

TIMM_SO400M = "naflexvit_so400m_patch16_radio_v4"
# From the keys of `Radio` to those of NVIDIA's file.
NVIDIA_KEYS = [
    (r"^(mean|std)$", r"input_conditioner.norm_\1"),
    (r"^trunk\.embed", "base_model.patch_generator.embedder"),
    (r"^trunk\.position_table", "base_model.patch_generator.pos_embed"),
    (r"^trunk\.prefix", "base_model.patch_generator.cls_token.token"),
    (r"^trunk\.", "base_model."),
    (r"^sam_head", "_feature_projections.sam3"),
    (r"^siglip_head", "_heads.siglip2-g"),
]


@pytest.mark.parametrize(
    ("name", "timm_name"),
    [("c-radio-v4-h", "naflexvit_huge_patch16_radio_v4"), ("c-radio-v4-so400m", TIMM_SO400M)],
)
def test_trunk_parameter_count_matches_timm(name, timm_name):
    with torch.device("meta"):
        reference = timm.create_model(timm_name)
    reference.embeds.proj.bias = None  # timm sets it to zero; NVIDIA's model has none
    trunk = find_backbone(name)().radio.trunk
    actual, expected = (
        sum(parameter.numel() for parameter in module.parameters()) for module in (trunk, reference)
    )
    assert actual == expected


@torch.no_grad()
def test_so400m_trunk_matches_timm_on_seeded_weights(monkeypatch):
    backbone_class = find_backbone("c-radio-v4-so400m")
    monkeypatch.setattr(backbone_class, "shape", backbone_class.shape._replace(depth=1))
    backbone = backbone_class()
    nvidia_state = {
        key: 0.1 * (torch.rand(tensor.shape) - 0.5) + (".norm" in key and "bias" not in key)
        for key, tensor in rename_keys(backbone.radio.state_dict(), NVIDIA_KEYS).items()
    }
    table_key = "base_model.patch_generator.pos_embed"
    nvidia_state[table_key] = 20 * nvidia_state[table_key].flatten(0, 1)[None]
    weights = backbone_class.parts["radio"]
    assign_state_dict(backbone.radio, weights.convert(weights.select(nvidia_state)), "seeded")

    with torch.device("meta"):
        reference = timm.create_model(TIMM_SO400M, depth=1).eval()
    hub_state = rename_keys(nvidia_state, [(r"^base_model\.", "radio_model.model.")])
    reference.load_state_dict(checkpoint_filter_fn(hub_state, reference), assign=True)

    radio, pixels = backbone.radio, torch.rand(1, 3, 48, 80)
    tokens = reference.forward_features((pixels - radio.mean) / radio.std)
    tokens = tokens[:, reference.num_prefix_tokens :].unflatten(1, (3, 5))
    expected = radio.sam_head(tokens), radio.siglip_head(tokens)
    torch.testing.assert_close(tuple(backbone(pixels)), expected, rtol=1e-4, atol=1e-4)


def test_jittered_positions_have_expected_dropout_rate_and_crop_sizes():
    ramp = torch.linspace(0, 1, 128)
    # Each entry is its own (x, y) coordinate plus 1, so that only dropout gives zeros.
    table = 1 + torch.stack(torch.meshgrid(ramp, ramp, indexing="xy"), -1)
    crops = sample_jittered_positions(table, 2000, 3, 4)
    is_dropped = crops.flatten(1).eq(0).all(1)
    assert 0.07 < is_dropped.float().mean() < 0.13
    width, height = (crops[~is_dropped, -1, -1] - crops[~is_dropped, 0, 0]).T
    assert crops[~is_dropped].min() > 0.999
    assert (width * height).min() > 0.099
    assert (width * height).max() > 0.9
    assert (width / height).log().abs().max() <= 2 * torch.tensor(4 / 3).log() + 1e-3
