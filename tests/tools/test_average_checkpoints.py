"""Averaging of checkpoints, on hand-computed tensors."""

import sys

import torch

from eovsam.checkpoint.safetensors_format import Checkpoint, read_checkpoint, save_checkpoint
from eovsam.modeling.spec import Architecture, ModelSpec
from tools import average_checkpoints


def test_average_includes_extra_tensors_and_keeps_counters(tmp_path, monkeypatch):
    spec = ModelSpec(architecture=Architecture(), training_classes=(), frozen={})
    monkeypatch.chdir(tmp_path)
    for value in (1, 4):
        extra = {"head": torch.tensor([10.0 * value]), "count": torch.tensor([value])}
        checkpoint = Checkpoint(spec, {"weight": torch.tensor([1.0 * value])}, extra=extra)
        save_checkpoint(checkpoint, tmp_path / f"{value}.safetensors")
    argv = ["average", "1.safetensors", "4.safetensors", "--output", "mean.safetensors"]
    monkeypatch.setattr(sys, "argv", argv)
    average_checkpoints.main()
    mean = read_checkpoint(tmp_path / "mean.safetensors")
    values = {key: tensor.item() for key, tensor in (mean.model | mean.extra).items()}
    assert values == {"weight": 2.5, "head": 25.0, "count": 1}
