"""Tests of config loading and of the shipped configs."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
import yaml
from detectron2.config import get_cfg

from eovsam.engine import add_eovsam_config
from eovsam.engine.config import (
    CONFIG_DIRECTORY,
    load_config,
    parse_architecture,
    to_lowercase_dict,
)
from eovsam.engine.meta_arch import build_stored_model
from eovsam.evaluation.paper import PAPER_SCORES
from eovsam.modeling.losses.criterion import Criterion
from eovsam.modeling.losses.point_sampling import RandomPointSampler
from eovsam.structures.predictions import Features
from eovsam.training.module import TrainingModule
from eovsam.training.optimizers import build_optimizer
from eovsam.training.step import TrainStep
from tests import tiny_model
from tests.published_files import RADIO_FILE_NAME, save_eovsam, save_radio
from tools.benchmarks.synthetic_weights import (
    build_state_dict,
    generate_constant_tensor,
    generate_seeded_tensor,
    read_manifest,
)


@pytest.fixture(scope="module")
def synthetic_frozen_models(tmp_path_factory):
    """Overrides that select synthetic SAM 3 and C-RADIO files, and SAM 3's query embeddings."""

    def build_tensor(row):
        is_used = row["use"] == "image" or row["key"].startswith("detector.transformer.")
        return generate_seeded_tensor(row) if is_used else generate_constant_tensor(row)

    tensors = build_state_dict(read_manifest("sam3"), build_tensor)
    sam3_path = tmp_path_factory.mktemp("sam3") / "sam3.pt"
    torch.save(tensors, sam3_path)
    radio_path = save_radio(
        build_state_dict(read_manifest("radio"), generate_constant_tensor),
        sam3_path.with_name(RADIO_FILE_NAME),
    )
    overrides = ["MODEL.FROZEN.SAM3", str(sam3_path), "MODEL.FROZEN.RADIO", str(radio_path)]
    return overrides, tensors["detector.transformer.decoder.query_embed.weight"]


@pytest.mark.parametrize(
    ("name", "expected_zero_losses"),
    [
        ("eovsam_1152", set()),
        ("ablations/no_sam3_weights", set()),
        ("ablations/no_aggregation", {"loss_attn_cls"}),
        ("ablations/no_box_loss", {"loss_bbox", "loss_giou"}),
        ("ablations/text_attention", set()),
        ("ablations/mask_pooling", set()),
    ],
)
def test_paper_config_trains_one_step(synthetic_frozen_models, name, expected_zero_losses):
    """The network is full size, and only the backbone is mocked."""
    overrides, sam3_query_embeddings = synthetic_frozen_models
    cfg = load_config(name, overrides)
    model = build_stored_model(cfg).model
    has_sam3_weights = torch.equal(model.decoder.query_embed.weight, sam3_query_embeddings)
    assert has_sam3_weights == ("no_sam3" not in name)
    assert hasattr(model.decoder.layers[0], "ca_text") == ("text_attention" in name)

    siglip, sam, tokens = (F.normalize(torch.randn(5, width)) for width in (1536, 256, 256))
    encoded_vocabulary = replace(
        tiny_model.build_vocabulary(),
        siglip_embeddings=siglip,
        sam_embeddings=sam,
        prompt_tokens=tokens,
    )
    features = Features(torch.randn(1, 3, 4, 1024), torch.randn(1, 3, 4, 1536))
    model.backbone.forward = lambda pixels: features
    model.criterion = Criterion(to_lowercase_dict(cfg.LOSS.WEIGHTS), RandomPointSampler(64))
    optimizer = build_optimizer(model, 1e-4, 0)
    step = TrainStep(TrainingModule(model, encoded_vocabulary), optimizer, max_targets=200)
    losses, gradient_norm = step([tiny_model.build_example(0, 3)])
    assert math.isfinite(gradient_norm)
    zero_losses = {key.rstrip("_01234") for key, loss in losses.items() if not loss}
    assert zero_losses == expected_zero_losses
    for parameter in model.parameters():  # DDP needs a gradient for every trainable parameter
        assert (parameter.grad is not None) == parameter.requires_grad


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.rglob("*.yaml")), ids=lambda path: path.stem
)
def test_shipped_config_loads_identically_with_merge_from_file(path):
    stock_cfg = get_cfg()
    add_eovsam_config(stock_cfg)
    stock_cfg.merge_from_file(str(path))
    assert yaml.safe_load(stock_cfg.dump()) == yaml.safe_load(load_config(path).dump())
    assert parse_architecture(stock_cfg).queries in (144, 200)


def test_paper_tables_config_lists_every_paper_benchmark():
    expected = {dataset_name for _, dataset_name, _ in PAPER_SCORES}
    assert set(load_config("eval/paper_tables").DATASETS.TEST) == expected


def test_load_config_coerces_values_and_reloads_its_dump(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text(
        "_BASE_: finetune_lite.yaml\nMODEL: {DROPOUT: 0}\nDATASETS:\n  TEST:\n  OWN: {IGNORE: 11}"
    )
    cfg = load_config(path, ["DATASETS.TRAIN", '("a",)', "SOLVER.STEPS", "1e3,2000"])
    assert (cfg.MODEL.WEIGHTS, cfg.DATASETS.TEST, cfg.DATASETS.OWN.IGNORE) == ("lite", (), (11,))
    assert (cfg.DATASETS.TRAIN, cfg.SOLVER.STEPS) == (("a",), (1000, 2000))
    (tmp_path / "config.yaml").write_text(cfg.dump())
    assert load_config(tmp_path / "config.yaml") == cfg


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (0.8, 1.0)),
        (["MODEL.NETWORK.SEEN_WEIGHT", "0.7"], (0.7, 1.0)),
        (["MODEL.NETWORK.UNSEEN_WEIGHT", "0"], (0.8, 0.0)),
    ],
)
def test_ensemble_weights_in_config_override_those_of_eovsam(tmp_path, overrides, expected):
    tensors = build_state_dict(read_manifest("eovsam"), generate_constant_tensor)
    path = save_eovsam(tensors, tmp_path / "eovsam.pth")
    cfg = load_config("eval/paper_tables", ["MODEL.WEIGHTS", str(path), *overrides])
    architecture = build_stored_model(cfg).architecture
    assert (architecture.seen_weight, architecture.unseen_weight) == expected
