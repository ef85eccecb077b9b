"""Tests of the SAM 2.1 mask decoder against `transformers`, with the same random weights."""

import pytest
import torch
from transformers import Sam2Config, Sam2Model

from eovsam.modeling.neck import depth_to_space
from eovsam.modeling.sam2_decoder import Sam2Decoder, convert_sam2_decoder
from eovsam.utils.state_dict import assign_state_dict


@torch.no_grad()
@pytest.mark.parametrize("multimask_output", [True, False])
def test_sam2_decoder_matches_transformers(multimask_output):
    reference = Sam2Model(Sam2Config(prompt_encoder_config={"image_size": 64})).eval()
    model = Sam2Decoder()
    for parameter in reference.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    # The two embeddings are tied in Meta's checkpoints.
    reference.shared_image_embedding = reference.prompt_encoder.shared_embedding
    assign_state_dict(model, convert_sam2_decoder(reference.state_dict()), "")
    f_sam = torch.randn(1, 4, 4, 1024)
    points, point_labels = 64 * torch.rand(3, 2, 2), torch.randint(4, (3, 2))
    stride16, stride8, stride4 = f_sam.split([256, 256, 512], -1)
    feature_maps = (
        depth_to_space(stride4, 4),
        depth_to_space(stride8, 2),
        stride16 + reference.no_memory_embedding,
    )
    output = reference(
        image_embeddings=[x.permute(0, 3, 1, 2) for x in feature_maps],
        input_points=points[None] - 0.5,
        input_labels=point_labels[None],
        multimask_output=multimask_output,
    )
    expected = output.pred_masks[0], output.iou_scores[0]
    actual = model(f_sam, points, point_labels, multimask_output)
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
