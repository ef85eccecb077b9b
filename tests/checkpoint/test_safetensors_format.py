"""Reading and writing the eovsam weights format."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from eovsam.checkpoint.safetensors_format import read_checkpoint, save_checkpoint
from eovsam.checkpoint.stored_model import PRETRAINED_SOURCES, load_model
from eovsam.checkpoint.tensor_files import read_safetensors
from eovsam.errors import EovsamError, WeightsError
from eovsam.utils.state_dict import compute_fingerprint

LITE_PATH = Path(PRETRAINED_SOURCES["lite"])


def test_lite_file_is_small_and_identifies_frozen_parts():
    spec = read_checkpoint(LITE_PATH).spec
    assert LITE_PATH.stat().st_size <= 17e6  # of which the patch queries take 2.7 MB
    assert all(source.startswith("hf://") for source in spec.frozen.values())
    assert spec.fingerprints.keys() == {"dino", "sam2", "siglip_vision", "siglip_text"}


def test_fingerprint_is_stable_and_independent_of_dtype():
    tensors = {"b": torch.arange(300.0).view(3, 100), "a": torch.tensor(0.5)}
    half_tensors = {key: tensor.half() for key, tensor in tensors.items()}
    assert compute_fingerprint(tensors) == compute_fingerprint(half_tensors) == "a39c8ec4cc6bcbf2"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"format": 4}, "Upgrade eovsam"), ({"spec": {}}, "cannot read"), (None, "no model spec")],
)
def test_load_model_with_invalid_header_raises(tmp_path, overrides, message):
    tensors, metadata = read_safetensors(LITE_PATH)
    header = overrides and {"eovsam": json.dumps(json.loads(metadata["eovsam"]) | overrides)}
    save_file(tensors, tmp_path / "model.safetensors", header)
    with pytest.raises(WeightsError, match=message):
        load_model(tmp_path)


def test_load_model_with_truncated_file_raises(tmp_path):
    path = tmp_path / "model.safetensors"
    save_checkpoint(read_checkpoint(LITE_PATH), path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(WeightsError, match="is truncated"):
        load_model(path)


def test_save_checkpoint_failure_names_path_once(tmp_path):
    (tmp_path / "file").touch()
    path = tmp_path / "file" / "model.safetensors"
    with pytest.raises(EovsamError) as error_info:
        save_checkpoint(read_checkpoint(LITE_PATH), path)
    assert str(error_info.value).count(f"Cannot write {path}") == 1
