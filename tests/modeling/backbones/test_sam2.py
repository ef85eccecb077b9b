"""Tests of the SAM 2.1 image encoder against `transformers`, with the same random weights."""

import torch
import torch.nn.functional as F
from transformers import Sam2Config, Sam2Model

from eovsam.modeling.backbones.sam2 import Sam2Encoder, convert_sam2, select_sam2
from eovsam.modeling.backbones.siglip_dino import normalize_imagenet
from eovsam.modeling.neck import depth_to_space
from eovsam.utils.state_dict import assign_state_dict


@torch.no_grad()
def test_sam2_encoder_matches_transformers_mask_decoder_inputs():
    reference, model = Sam2Model(Sam2Config()).eval(), Sam2Encoder()
    for parameter in reference.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    assign_state_dict(model, convert_sam2(select_sam2(reference.state_dict())), "")
    pixels = torch.rand(1, 3, 48, 64)
    padded = F.pad(normalize_imagenet(pixels), (0, 0, 0, 16))  # the reference needs multiples of 32
    stride4, stride8, stride16 = reference.vision_encoder(padded).fpn_hidden_states
    decoder = reference.mask_decoder
    expected_maps = stride16, decoder.conv_s1(stride8), decoder.conv_s0(stride4)
    actual_maps = model(pixels, 3, 4).split([256, 256, 512], -1)
    for actual, expected, block_size in zip(actual_maps, expected_maps, (1, 2, 4), strict=True):
        cropped = expected[:, :, : 3 * block_size].permute(0, 2, 3, 1)
        torch.testing.assert_close(
            depth_to_space(actual, block_size), cropped, atol=1e-3, rtol=1e-3
        )
