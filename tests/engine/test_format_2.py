"""Compatibility with the format-2 files that commit b5579af wrote in a run of four steps.

format_2/ holds the run's config.yaml, its checkpoint after two steps, and its final weights from
`save_pretrained`. Each PNG holds the labels that b5579af predicted with the file of the same stem.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from skimage import data

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides
from tests.engine.helpers import run_train_net

FIXTURE_DIRECTORY = Path(__file__).parent / "format_2"
MUON_PARAMETER = "neck.subpatch.weight"  # AdamW optimizes all other parameters of this network


def read_tensors(path, prefix):
    """Read the tensors under a prefix, without eovsam's reader."""
    tensors = load_file(path)
    return {key.removeprefix(prefix): tensors[key] for key in tensors if key.startswith(prefix)}


@pytest.mark.parametrize("stem", ["weights", "model_0000001"])
def test_from_pretrained_loads_every_tensor_and_predicts_same_labels(stem):
    path = FIXTURE_DIRECTORY / f"{stem}.safetensors"
    segmenter = Segmenter.from_pretrained(path, device="cpu", precision="fp32")
    loaded_state = segmenter.predictor.model.get_trained_state()
    torch.testing.assert_close(loaded_state, read_tensors(path, "model."), rtol=0, atol=0)

    result = segmenter(data.chelsea()[::4, ::4], ["cat", "sky", "grass", "wall"], exhaustive=True)
    expected_labels = np.asarray(Image.open(path.with_suffix(".png")))
    assert (result.labels == expected_labels).mean() > 0.999


def test_resume_from_checkpoint_reaches_original_final_weights(tmp_path, shapes):
    checkpoint_path = Path(shutil.copy(FIXTURE_DIRECTORY / "model_0000001.safetensors", tmp_path))
    config_path = shutil.copy(FIXTURE_DIRECTORY / "config.yaml", tmp_path)
    overrides = "OUTPUT_DIR", tmp_path, *get_shapes_overrides(shapes)
    run_train_net("--config", config_path, "--resume", *overrides)
    assert "after 2 steps" in (tmp_path / "log.txt").read_text()

    initial = read_checkpoint(checkpoint_path)
    final = read_checkpoint(tmp_path / "model_final.safetensors")
    assert initial.trainer == {"steps": 2, "seed": 3407, "scaler": {}}
    assert final.trainer == initial.trainer | {"steps": 4}
    assert final.spec == initial.spec
    assert final.optimizer.keys() == read_tensors(checkpoint_path, "optimizer.").keys()
    assert {int(step) for key, step in final.optimizer.items() if key.endswith("/step")} == {4}

    expected = read_tensors(FIXTURE_DIRECTORY / "weights.safetensors", "model.")

    def compute_relative_error(keys):
        """Divide by the size of the update, since the optimizers amplify rounding differences."""
        error, update_size = (
            sum((expected[key] - checkpoint.model[key]).abs().sum() for key in keys)
            for checkpoint in (final, initial)
        )
        return error / update_size

    assert compute_relative_error(expected.keys() - {MUON_PARAMETER}) < 0.01
    # The fixture's Muon iterated in bf16. A CPU without native bf16 iterates in fp32, which
    # gives an error of about 0.1. Losing the momentum buffer gives about 0.8.
    assert compute_relative_error([MUON_PARAMETER]) < 0.3
