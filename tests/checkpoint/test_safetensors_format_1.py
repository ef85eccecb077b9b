"""Files from a four-step training run of release 0.2, and the labels that it gave with them.

The run read DINOv2 from a local directory, whose path in the files is replaced by a placeholder.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from skimage import data

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides
from tests.engine.helpers import run_train_net

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"


def test_format_1_weights_give_expected_labels_and_save_without_path(tmp_path):
    weights_path = FORMAT_1_DIRECTORY / "weights.safetensors"
    segmenter = Segmenter.from_pretrained(weights_path, device="cpu", precision="fp32")
    result = segmenter(data.chelsea()[::4, ::4], ["cat", "sky", "grass", "wall"], exhaustive=True)
    expected_labels = np.asarray(Image.open(FORMAT_1_DIRECTORY / "labels.png"))
    assert (result.labels == expected_labels).mean() > 0.999

    saved_path = segmenter.save_pretrained(tmp_path)
    assert b"/home/someone" in weights_path.read_bytes()
    assert b"/home/someone" not in saved_path.read_bytes()
    tensors = {f"model.{key}": tensor for key, tensor in read_checkpoint(saved_path).model.items()}
    torch.testing.assert_close(tensors, load_file(weights_path), rtol=0, atol=0)


def test_format_1_checkpoint_resumes_with_saved_config(tmp_path, shapes, monkeypatch):
    # The reference run used `torch.optim.Muon`, whose bf16 rounding `Float32Muon` does not repeat.
    monkeypatch.setattr("eovsam.training.optimizers.has_native_bf16", lambda device: True)
    checkpoint_path = Path(shutil.copy(FORMAT_1_DIRECTORY / "model_0000001.safetensors", tmp_path))
    config_path = shutil.copy(FORMAT_1_DIRECTORY / "config.yaml", tmp_path)
    overrides = "OUTPUT_DIR", tmp_path, "MODEL.FROZEN.DINO", "", *get_shapes_overrides(shapes)
    run_train_net("--config", config_path, "--resume", *overrides)
    assert "after 2 steps" in (tmp_path / "log.txt").read_text()

    before = read_checkpoint(checkpoint_path)
    after = read_checkpoint(tmp_path / "model_final.safetensors")
    assert after.trainer["steps"] == 4
    assert after.trainer["seed"] == before.trainer["seed"]
    assert after.optimizer.keys() == before.optimizer.keys()
    assert {int(step) for key, step in after.optimizer.items() if key.endswith("/step")} == {4}
    uninterrupted = read_checkpoint(FORMAT_1_DIRECTORY / "weights.safetensors")
    # Adam amplifies rounding errors in a few values, so the bound is relative to the total update.
    resume_error, update_size = (
        sum(
            (uninterrupted.model[key] - other.model[key]).abs().sum() for key in uninterrupted.model
        )
        for other in (after, before)
    )
    assert resume_error < 0.01 * update_size
