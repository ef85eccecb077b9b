"""Tests of --dry-run, of the model's size, and of the images in the logs."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from PIL import Image

from eovsam.engine import DatasetMapper, EOVSAMTrainer, dry_run, dry_run_training
from eovsam.engine.config import load_config
from eovsam.engine.model_size import measure_model_size
from eovsam.engine.sample_images import CELL_MARGIN, CELL_SIZE, draw_sample_sheet
from eovsam.modeling import EOVSAM, find_backbone
from eovsam.modeling.spec import Architecture
from eovsam.structures.encoded_vocabulary import EncodedVocabulary
from eovsam.structures.targets import UNNAMED_STUFF_LABEL, Targets
from eovsam.structures.vocabulary import Category
from eovsam.training.step import TrainStep
from tests.engine.helpers import MEAN_COLOR_OVERRIDES, build_arguments, read_results, run_train_net


def test_dry_run_leaves_output_directory_unused(shapes, tmp_path):
    arguments = build_arguments(shapes, tmp_path, *MEAN_COLOR_OVERRIDES, "TEST.EVAL_PERIOD", 1)
    run_train_net("--dry-run", *arguments, "SOLVER.CHECKPOINT_PERIOD", 1, "WANDB.PROJECT", "unused")
    assert {path.name for path in tmp_path.iterdir()} == {"dry_run", "log.txt"}
    assert Image.open(tmp_path / "dry_run" / "samples.png").width > 4 * CELL_SIZE
    log = (tmp_path / "log.txt").read_text()
    assert re.search(r"Schedule: +4 steps of 2 images", log)
    assert re.search(r"of training, and 4 x \S+ of evaluation", log)


def test_dry_run_of_evaluation_scores_one_image(shapes, tmp_path):
    weights_path = Path(__file__).parent / "format_2" / "weights.safetensors"
    arguments = build_arguments(shapes, tmp_path, "MODEL.WEIGHTS", weights_path)
    run_train_net("--eval-only", "--dry-run", *arguments)
    assert read_results(tmp_path / "dry_run")["own_test"]["images"] == 1
    assert not (tmp_path / "results.json").exists()
    assert "Expected duration" in (tmp_path / "log.txt").read_text()


def test_dry_run_estimates_rates_and_duration_from_clock(shapes, tmp_path, monkeypatch):
    """With a mock clock, loading an image takes 2 s and a step takes 1 s."""
    clock = SimpleNamespace(seconds=0)

    def add_duration(method, seconds):
        def call_and_advance_clock(*args):
            clock.seconds += seconds
            return method(*args)

        return call_and_advance_clock

    monkeypatch.setattr(dry_run, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    monkeypatch.setattr(DatasetMapper, "__call__", add_duration(DatasetMapper.__call__, 2))
    monkeypatch.setattr(TrainStep, "__call__", add_duration(TrainStep.__call__, 1))
    overrides = "SOLVER.MAX_ITER", 720, "TEST.EVAL_PERIOD", 300, "FEATURE_CACHE.ENABLED", False
    _, name, *opts = build_arguments(shapes, tmp_path, *MEAN_COLOR_OVERRIDES, *overrides)
    trainer = EOVSAMTrainer(load_config(name, opts))
    predict_results = add_duration(trainer.model.predict_results, 10)
    monkeypatch.setattr(trainer.model, "predict_results", predict_results)
    rows = dry_run_training(trainer)
    assert rows["Loader"].startswith("0.5 images/s, which limits the run")
    assert rows["Model"] == "2.0 images/s"
    assert rows["Expected duration"] == "1:00:00 of training, and 3 x 0:00:30 of evaluation"


def test_model_size_of_paper_model_matches_hand_count():
    backbone = find_backbone("c-radio-v4-h")()
    with torch.device("meta"):
        model = EOVSAM(Architecture(), backbone)
        flags = torch.ones(3, dtype=torch.bool)
        embeddings = torch.ones(3, 1536), torch.ones(3, 256), torch.ones(9, 256)
        vocabulary = EncodedVocabulary(torch.arange(3), flags, flags, *embeddings)
    size = measure_model_size(model, vocabulary, 1152, 1152)
    assert size.trained_parameters == 31_335_015 + 256  # the authors' count, and the void embedding
    assert 650e6 < size.frozen_parameters < 700e6
    tokens, width = 72 * 72 + 10, 1280
    trunk_flops = 32 * 2 * tokens * (12 * width**2 + 2 * tokens * width)
    assert trunk_flops < size.backbone_flops < 1.03 * trunk_flops  # the two heads add 1.6%
    assert 500e9 < size.head_flops < 750e9  # the authors' code takes 710 GFLOPs


def test_sample_sheet_colors_only_target_pixels():
    masks = torch.zeros(3, 32, 32, dtype=torch.bool)  # the last mask stays empty
    masks[0, 4:12, 4:12] = masks[1, 20:, 16:] = True
    targets = Targets(torch.tensor([0, UNNAMED_STUFF_LABEL, 0]), masks)
    model = SimpleNamespace(
        get_rgb_image=lambda example: example["image"],
        stored_model=SimpleNamespace(training_classes=(Category(("cat",), True),)),
    )
    example = {"image": torch.full((3, 32, 32), 128, dtype=torch.uint8), "targets": targets}
    sheet = np.asarray(draw_sample_sheet(model, [example]))
    assert (sheet[:, :CELL_SIZE] == 128).all()
    is_drawn = (sheet[8::16, CELL_SIZE + CELL_MARGIN + 8 :: 16] != 128).any(2)
    assert (is_drawn == masks.any(0).numpy()).mean() > 0.99
