"""Detecting corruption that keeps a file's size."""

import hashlib
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.serialization import config as serialization_config

from eovsam.checkpoint.safetensors_format import read_checkpoint, save_checkpoint
from eovsam.checkpoint.stored_model import BUNDLED_MODEL_NAMES, PRETRAINED_SOURCES
from eovsam.checkpoint.tensor_files import read_safetensors, read_tensors
from eovsam.errors import WeightsError
from eovsam.text.encoder import BUNDLED_EMBEDDINGS_PATH


def corrupt_file(path):
    """Zero 64 bytes in the middle of the file, which no fingerprint covers."""
    with open(path, "r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(64))


@pytest.mark.parametrize(
    "source", [*map(PRETRAINED_SOURCES.get, BUNDLED_MODEL_NAMES), BUNDLED_EMBEDDINGS_PATH, None]
)
def test_corrupted_safetensors_file_raises(tmp_path, source):
    path = tmp_path / "model.safetensors"
    if source:
        shutil.copy(source, path)
    else:
        save_checkpoint(read_checkpoint(Path(PRETRAINED_SOURCES["lite"])), path)
    assert read_tensors(path)
    corrupt_file(path)
    with pytest.raises(WeightsError, match=r"model\.safetensors is corrupted"):
        read_tensors(path)


def test_torch_file_is_verified_again_only_when_modified(tmp_path, monkeypatch):
    path = tmp_path / "model.pth"
    torch.save({"weight": torch.rand(10_000)}, path)
    monkeypatch.setattr("eovsam.checkpoint.integrity.MIN_CACHED_VERIFICATION_BYTES", 0)
    read_tensors(path)
    with monkeypatch.context() as patch:
        patch.setattr("zipfile.ZipFile", None)
        assert read_tensors(path)
    corrupt_file(path)
    os.utime(path, (1, 1))
    with pytest.raises(WeightsError, match="is corrupted"):
        read_tensors(path)


def test_torch_file_with_published_sha256_overrides_crc_failure(tmp_path, monkeypatch):
    path = tmp_path / "model.pth"
    torch.save({"weight": torch.rand(10_000)}, path)
    corrupt_file(path)
    digests = [hashlib.sha256(path.read_bytes()).hexdigest()]
    monkeypatch.setattr("eovsam.checkpoint.integrity.PUBLISHED_SHA256_DIGESTS", digests)
    assert read_tensors(path)


def test_torch_file_without_crcs_loads(tmp_path):
    with serialization_config.patch("save.compute_crc32", False):
        torch.save({"weight": torch.ones(3)}, tmp_path / "model.pth")
    assert read_tensors(tmp_path / "model.pth")["weight"].tolist() == [1, 1, 1]


def test_safetensors_file_without_checksum_or_suffix_loads(tmp_path):
    save_file({"weight": torch.ones(3)}, tmp_path / "plain")
    assert read_safetensors(tmp_path / "plain")[0]["weight"].tolist() == [1, 1, 1]
