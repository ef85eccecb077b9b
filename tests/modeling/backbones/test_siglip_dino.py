"""Tests of the SigLIP and DINOv2 encoders against `transformers`, with the same random weights."""

import pytest
import torch
import torch.nn.functional as F
from transformers import Dinov2Config, Dinov2Model, SiglipVisionConfig, SiglipVisionModel

from eovsam.checkpoint.tensor_files import read_tensors
from eovsam.modeling.backbones.siglip_dino import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    DenseSiglip,
    Dino,
    convert_dino,
    convert_siglip_vision,
)
from eovsam.utils.state_dict import assign_state_dict

SMALL_CONFIG = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def randomize_and_reload_weights(model, directory):
    """Add noise to every parameter, and return the tensors with the keys of a hub checkpoint."""
    for parameter in model.eval().parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(directory)
    tensors = read_tensors(directory)
    return {key.removeprefix("vision_model."): tensor for key, tensor in tensors.items()}


@torch.no_grad()
@pytest.mark.parametrize("grid_shape", [(14, 14), (3, 5), (18, 24)])
def test_dense_siglip_matches_pooling_head_on_single_patches(tmp_path, grid_shape):
    reference = SiglipVisionModel(SiglipVisionConfig(intermediate_size=128, **SMALL_CONFIG))
    model = DenseSiglip(32, 2, 4)
    tensors = randomize_and_reload_weights(reference, tmp_path)
    assign_state_dict(model, convert_siglip_vision(tensors), "")
    pixels = torch.rand(2, 3, 16 * grid_shape[0], 16 * grid_shape[1])
    tokens = reference(2 * pixels - 1, interpolate_pos_encoding=True).last_hidden_state
    expected = reference.head(tokens.flatten(0, 1)[:, None]).view(2, *grid_shape, -1)
    torch.testing.assert_close(model(pixels, *grid_shape), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("grid_shape", [(3, 5), (24, 18)])
def test_dino_matches_transformers(tmp_path, grid_shape):
    reference = Dinov2Model(Dinov2Config(image_size=518, patch_size=14, **SMALL_CONFIG))
    model = Dino(32, 2, 4)
    assign_state_dict(model, convert_dino(randomize_and_reload_weights(reference, tmp_path)), "")
    pixels = torch.rand(2, 3, 16 * grid_shape[0], 16 * grid_shape[1])
    mean, std = torch.tensor((IMAGENET_MEAN, IMAGENET_STD))[..., None, None]
    resized = F.interpolate(pixels, scale_factor=14 / 16, mode="bilinear")
    expected = reference((resized - mean) / std).last_hidden_state[:, 1:].view(2, *grid_shape, -1)
    torch.testing.assert_close(model(pixels, *grid_shape), expected, atol=1e-4, rtol=1e-4)
