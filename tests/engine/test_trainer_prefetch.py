"""Tests, on a CPU, of the trainer's prefetching of backbone features."""

import shutil

import torch

from eovsam.engine import trainer
from eovsam.modeling.eovsam import EOVSAM
from tests.engine.helpers import (
    MEAN_COLOR_OVERRIDES,
    assert_final_checkpoints_equal,
    build_arguments,
    run_train_net,
)

OVERRIDES = (
    *MEAN_COLOR_OVERRIDES,
    *("MODEL.DROPOUT", 0.1, "LOSS.POINTS", 64, "INPUT.VIEWS_PER_IMAGE", 0),
    *("DATASETS.OWN.TEST_IMAGES", "", "DATASETS.OWN.TEST_LABELS", "", "DATASETS.TEST", "[]"),
)


def test_prefetching_keeps_the_weights_and_resumes_with_the_same_seeds(
    shapes, tmp_path, monkeypatch
):
    plain, prefetched, resumed = (tmp_path / name for name in ("plain", "prefetched", "resumed"))
    run_train_net(*build_arguments(shapes, plain, *OVERRIDES))

    seeds, extract_features = [], EOVSAM.extract_features
    monkeypatch.setattr(trainer, "is_experimental_cuda_enabled", lambda device: True)
    monkeypatch.setattr(
        EOVSAM,
        "extract_features",
        lambda *arguments: seeds.append(torch.initial_seed()) or extract_features(*arguments),
    )
    run_train_net(*build_arguments(shapes, prefetched, *OVERRIDES))
    assert_final_checkpoints_equal(prefetched, plain)
    assert len(seeds) == len(set(seeds)) == 5  # four steps, and one batch ahead

    resumed.mkdir()
    shutil.copy(prefetched / "model_0000001.safetensors", resumed)
    run_train_net("--resume", *build_arguments(shapes, resumed, *OVERRIDES))
    assert_final_checkpoints_equal(resumed, plain)
    assert seeds[5:] == seeds[2:5]
