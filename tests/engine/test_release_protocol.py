"""The inputs and the precision of MODEL.PROTOCOL release, against detectron2's reader."""

import shutil

import numpy as np
import pytest
import torch
from detectron2.data.detection_utils import read_image
from PIL import Image

from eovsam.engine import EOVSAMTrainer, build_test_loader
from eovsam.engine.config import load_config
from eovsam.text.encoder import TextEncoder
from tests.data.io.test_color_profiles import build_swapped_rgb_profile
from tests.engine.helpers import MEAN_COLOR_OVERRIDES, build_arguments


@pytest.mark.parametrize("protocol", ["default", "release"])
def test_only_release_ignores_profiles_and_keeps_heads_in_fp32(
    shapes, tmp_path, monkeypatch, protocol
):
    monkeypatch.setattr(TextEncoder, "encode_siglip", lambda _, names: torch.ones(len(names), 768))
    is_release, root = protocol == "release", shutil.copytree(shapes, tmp_path / "data")
    for path in root.glob("*_images/*.jpg"):
        Image.open(path).save(path, icc_profile=build_swapped_rgb_profile())
    overrides = *MEAN_COLOR_OVERRIDES, "MODEL.PROTOCOL", protocol, "MODEL.PRECISION", "bf16"
    _, name, *opts = build_arguments(root, tmp_path, *overrides)
    trainer = EOVSAMTrainer(load_config(name, opts))
    predictor = trainer.model.predictor

    (model_input,) = next(iter(build_test_loader(trainer.cfg, "own_test")))
    path = model_input["file_name"]
    for pixels in (model_input["image"].permute(1, 2, 0), predictor.load_image(path).original):
        assert np.array_equal(pixels, read_image(path, "RGB")) == is_release
    # The blue backdrop has more green than red, until the profile swaps those channels.
    red, green, _ = next(iter(trainer.data_loader))[0]["image"][:, 0].median(1).values
    assert (green > red) == is_release
    assert trainer.data_loader.with_replacement == is_release

    head_dtype = torch.float32 if is_release else torch.bfloat16
    assert predictor.model.backbone_dtype == torch.bfloat16
    assert predictor.model.decoder.layers[0].linear1.weight.dtype == head_dtype
    assert predictor.text_encoder.dtype == head_dtype
