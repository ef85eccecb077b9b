"""Training the dense head with tools/train_net.py, and its mixture of datasets."""

import json
import shutil

import pytest
import torch
from PIL import Image

from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.checkpoint.stored_model import find_weights
from eovsam.engine.config import load_config
from eovsam.engine.dense_datasets import load_mixture, map_dense_example, parse_mixture
from eovsam.errors import InputError
from eovsam.text.encoder import TextEncoder
from tests.engine.helpers import assert_final_checkpoints_equal, run_train_net
from tests.tiny_model import encode_names_randomly

PATCH_QUERY_CONFIG, CONFIG = "patch_queries_lite.yaml", "dense_head_lite.yaml"


def build_rectangle(x0, y0, x1, y1):
    return [x0, y0, x1, y0, x1, y1, x0, y1]


@pytest.fixture
def dataset_directory(tmp_path):
    """Six 96x64 images of a wall with one mask of two windows. `door` is listed as absent."""
    directory = tmp_path / "walls"
    (directory / "images").mkdir(parents=True)
    polygons = {
        1: [build_rectangle(0, 0, 96, 32)],
        2: [build_rectangle(8, 8, 24, 24), build_rectangle(48, 8, 64, 24)],
    }
    names = "wall", "window", "door", "car"
    content = {
        "categories": [{"id": i + 1, "name": name} for i, name in enumerate(names)],
        "images": [
            {"id": i, "file_name": f"{i}.png", "width": 96, "height": 64, "neg_category_ids": [3]}
            for i in range(6)
        ],
        "annotations": [
            {"image_id": i, "category_id": category_id, "segmentation": segmentation}
            for i in range(6)
            for category_id, segmentation in polygons.items()
        ],
    }
    for i in range(6):
        Image.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 10 + i).save(
            directory / f"images/{i}.png"
        )
    (directory / "instances.json").write_text(json.dumps(content))
    return directory


def build_overrides(directory, **options):
    return ["DENSE_TRAINING.DATASETS", json.dumps([{"DIRECTORY": str(directory)} | options])]


def load_entry_records(directory, **options):
    return load_mixture(load_config(CONFIG, build_overrides(directory, **options)))[0][1].records


@pytest.mark.parametrize("config", [PATCH_QUERY_CONFIG, CONFIG])
def test_shipped_recipe_names_no_test_set(config):
    sources = [entry.name or entry.directory for entry in parse_mixture(load_config(config))]
    test_sets = "/lvis", "/litter", "/grapes", "/cracks", "/car_parts", "/objects", "val"
    assert len(sources) > 5
    assert [source for source in sources if any(name in source for name in test_sets)] == []


def test_entry_selects_images(dataset_directory):
    records = load_entry_records(dataset_directory, START=1, STOP=5, HOLD_OUT_PERIOD=3)
    assert [record.image_path.stem for record in records] == ["1", "3", "4"]


def test_mapper_keeps_overlapping_masks_and_absent_classes(dataset_directory):
    example = map_dense_example({"record": load_entry_records(dataset_directory)[0]}, size=48)
    assert example["resized_image"].shape == (32, 48, 3)
    assert example["targets"].masks.sum((1, 2)).tolist() == [48 * 16, 2 * 8 * 8]
    classes = example["image_classes"]
    assert (classes.present, classes.listed_absent, classes.unlabeled) == ([0, 1], [2], [])


def test_semantic_and_exhaustive_options(dataset_directory):
    record = load_entry_records(dataset_directory, SEMANTIC=True, EXHAUSTIVE=True)[0]
    example = map_dense_example({"record": record}, size=48)
    assert example["targets"].labels.tolist() == [0, 1, 1]
    assert example["targets"].masks.sum((1, 2)).tolist() == [48 * 16, 8 * 8, 8 * 8]
    assert example["image_classes"].unlabeled == [2, 3]


def test_mosaic_option_combines_four_images(dataset_directory):
    (record,) = load_entry_records(dataset_directory, MOSAIC=True)
    example = map_dense_example({"record": record}, size=64)
    assert example["resized_image"].shape == (48, 64, 3)
    assert example["targets"].labels.tolist() == [0, 1] * 4
    assert example["image_classes"].listed_absent == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"REPEAT": 0}, r"DATASETS\[0\].REPEAT: .* got 0"),
        ({"WEIGHT": 2}, r"DATASETS\[0\].WEIGHT"),
        ({"NAME": "own_train"}, "exactly one of NAME and DIRECTORY"),
        ({"START": 6}, "selects none of the 6 images"),
    ],
)
def test_invalid_entry_is_rejected(dataset_directory, options, message):
    with pytest.raises(InputError, match=message):
        load_entry_records(dataset_directory, **options)


@pytest.mark.parametrize(
    ("config", "module"), [(PATCH_QUERY_CONFIG, "patch_queries"), (CONFIG, "dense_head")]
)
def test_run_changes_only_its_module_and_resumes_exactly(
    dataset_directory, tmp_path, monkeypatch, config, module
):
    monkeypatch.setattr(TextEncoder, "encode_siglip", lambda _, names: encode_names_randomly(names))
    full_directory, resumed_directory = tmp_path / "full", tmp_path / "resumed"
    overrides = (
        *build_overrides(dataset_directory, STOP=2, TEACHER=True),
        *("MODEL.WEIGHTS", "lite", "MODEL.PRECISION", "fp32", "INPUT.MAX_SIZE_TEST", 64),
        *("FEATURE_CACHE.DIR", tmp_path, "SOLVER.IMS_PER_BATCH", 2),
        *("SOLVER.MAX_ITER", 4, "SOLVER.CHECKPOINT_PERIOD", 2),
    )
    run_train_net("--config", config, *overrides, "OUTPUT_DIR", full_directory)
    resumed_directory.mkdir()
    shutil.copy(full_directory / "model_0000001.safetensors", resumed_directory)
    run_train_net("--config", config, "--resume", *overrides, "OUTPUT_DIR", resumed_directory)
    assert_final_checkpoints_equal(resumed_directory, full_directory)

    initial = read_checkpoint(find_weights("lite"))
    final = read_checkpoint(full_directory / "model_final.safetensors")
    assert final.spec.training_classes == initial.spec.training_classes
    assert {key for key, x in final.model.items() if not torch.equal(x, initial.model[key])} == {
        key for key in final.model if key.startswith(module)
    }
    # A dense head does not fit new patch queries.
    assert final.spec.architecture.dense_head == (module == "dense_head")
