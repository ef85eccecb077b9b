"""End-to-end tests of training and evaluation with tools/train_net.py."""

import filecmp
import json
import re
import runpy
import shutil
import sys

import pytest
import torch
from PIL import ExifTags, Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint
from eovsam.data.datasets.synthetic_shapes import write_shapes
from eovsam.engine.loader import sample_batches
from eovsam.modeling import EOVSAM
from tests.engine.helpers import (
    MEAN_COLOR_OVERRIDES,
    REPOSITORY_ROOT,
    build_arguments,
    read_results,
    run_train_net,
    start_train_net,
    wait_for_exit,
)


@pytest.fixture(scope="module")
def finished_run(shapes, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    run_train_net(*build_arguments(shapes, output_directory, "TEST.EVAL_PERIOD", 2))
    return output_directory


def test_training_writes_checkpoints_results_and_tensorboard_events(finished_run):
    assert (finished_run / "last_checkpoint").read_text() == "model_final.safetensors"
    report = read_results(finished_run)["own_test"]
    assert report.keys() >= {"mIoU", "mIoU_labelled", "PQ", "SQ", "RQ", "AP", "protocol"}
    assert next(row["name"] for row in report["per_class"] if row["id"] == 4) == "blue backdrop"
    assert "eta:" in (finished_run / "log.txt").read_text()
    events = EventAccumulator(str(finished_run), {"images": 0, "scalars": 0}).Reload()
    assert {"total_loss", "lr", "sem_seg/mIoU"} <= set(events.Tags()["scalars"])
    assert [event.step for event in events.Images("own_test/0")] == [1, 3]


@pytest.mark.parametrize(
    ("relative_path", "expected_stem", "other_stem"),
    [
        ("", "model_final", "model_0000001"),
        ("model_0000001.safetensors", "model_0000001", "model_final"),
    ],
)
def test_segmenter_loads_run_directory_and_checkpoint(
    finished_run, relative_path, expected_stem, other_stem
):
    expected = read_checkpoint(finished_run / f"{expected_stem}.safetensors").model
    other = read_checkpoint(finished_run / f"{other_stem}.safetensors").model
    predictor = Segmenter.from_pretrained(finished_run / relative_path, precision="fp32").predictor
    torch.testing.assert_close(predictor.model.get_trained_state(), expected, rtol=0, atol=0)
    assert not torch.equal(expected["decoder.norm.weight"], other["decoder.norm.weight"])


@pytest.mark.parametrize("model_flags", [["--model"], ["--opts", "MODEL.WEIGHTS"]])
def test_demo_uses_training_classes_by_default(
    finished_run, shapes, tmp_path, monkeypatch, capsys, model_flags
):
    arguments = shapes / "test_images/0.jpg", "--output", tmp_path, *model_flags, finished_run
    monkeypatch.setattr(sys, "argv", ["demo.py", *map(str, arguments)])
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_path(REPOSITORY_ROOT / "demo" / "demo.py", run_name="__main__")
    assert exit_info.value.code == 0
    assert re.search(r"5 classes:\s+0 +.?triangle", capsys.readouterr().err)


def test_evaluation_with_more_processes_than_images_gives_same_results(finished_run, tmp_path):
    write_shapes(tmp_path, "test", 1)  # evaluation must not need the training files
    single_arguments, distributed_arguments = (
        build_arguments(
            tmp_path, tmp_path / name, "MODEL.WEIGHTS", finished_run, "TEST.SAVE_PREDICTIONS", True
        )
        for name in ("single", "distributed")
    )
    run_train_net("--eval-only", *single_arguments)
    wait_for_exit(start_train_net("--eval-only", "--num-gpus", 2, *distributed_arguments))
    assert read_results(tmp_path / "distributed") == read_results(tmp_path / "single")
    for name in ("index.html", "inference/own_test/coco_instances_results.json"):
        assert filecmp.cmp(tmp_path / "distributed" / name, tmp_path / "single" / name, False)


def test_ensemble_weight_sweep_runs_network_once_per_image_and_size(shapes, tmp_path, monkeypatch):
    call_count, original_forward = 0, EOVSAM.forward

    def count_forward_call(*args, **kwargs):
        nonlocal call_count
        call_count += 1
        return original_forward(*args, **kwargs)

    monkeypatch.setattr(EOVSAM, "forward", count_forward_call)
    overrides = "TEST.ENSEMBLE_WEIGHTS", "[[0, 0], [0.5, 1]]", "TEST.SIZES", "32,64"
    run_train_net(
        "--eval-only", *build_arguments(shapes, tmp_path, "MODEL.WEIGHTS", "lite", *overrides)
    )
    assert list(read_results(tmp_path)) == [
        f"own_test@{size}@{weights}" for size in (32, 64) for weights in ("0.0,0.0", "0.5,1.0")
    ]
    assert call_count == 2 * 3


def test_model_weights_start_new_schedule_and_preserve_source_run(finished_run, shapes, tmp_path):
    original_bytes = (finished_run / "model_final.safetensors").read_bytes()
    override = "MODEL.WEIGHTS", finished_run
    with pytest.raises(SystemExit, match="already contains a run"):
        run_train_net(*build_arguments(shapes, finished_run, *override))
    run_train_net(*build_arguments(shapes, tmp_path, *override, "SOLVER.MAX_ITER", 1))
    first_row = json.loads((tmp_path / "metrics.json").read_text().splitlines()[0])
    assert (first_row["iteration"], first_row["lr"]) == (0, pytest.approx(1e-6))
    listed_losses = [value for name, value in first_row.items() if name.startswith("loss_")]
    assert first_row["total_loss"] == pytest.approx(sum(listed_losses))
    assert (finished_run / "model_final.safetensors").read_bytes() == original_bytes


def test_later_commands_preserve_config_and_results(finished_run, shapes, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    original_config = (run / "config.yaml").read_text()
    original_results = (run / "results.json").read_text()
    run_train_net("--resume", *build_arguments(shapes, run, "SOLVER.MAX_ITER", 5))
    assert (run / "config.yaml").read_text() == original_config
    assert "MAX_ITER: 5" in (run / "config_1.yaml").read_text()

    overrides = "MODEL.WEIGHTS", "lite", "TEST.SIZES", 64
    run_train_net("--eval-only", *build_arguments(shapes, run, *overrides))
    assert original_results in [path.read_text() for path in run.glob("results*.json")]
    assert read_results(run) != read_results(finished_run)


def test_leave_out_file_excludes_images_from_evaluation(finished_run, shapes, tmp_path):
    (tmp_path / "excluded.txt").write_text("1.jpg\r\n\r\n2\r\n")
    overrides = "MODEL.WEIGHTS", finished_run, "DATASETS.LEAVE_OUT", tmp_path / "excluded.txt"
    run_train_net("--eval-only", *build_arguments(shapes, tmp_path, *overrides))
    report = read_results(tmp_path)["own_test"]
    assert (report["images"], report["images_left_out"]) == (1, 2)


def test_dataset_check_reports_each_invalid_file(shapes, tmp_path):
    dataset_directory = shutil.copytree(shapes, tmp_path / "data")
    image_directory = dataset_directory / "train_images"
    (image_directory / "0.jpg").unlink()
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(image_directory / "1.jpg").save(image_directory / "1.jpg", exif=exif)
    Image.new("RGB", (256, 192), (99, 0, 0)).save(dataset_directory / "train" / "2.png")
    with pytest.raises(SystemExit) as exit_info:
        run_train_net(*build_arguments(dataset_directory, tmp_path))
    for text in ("3 of 6", "0.jpg: No such file", "1.jpg is 192x256", "2.png has segment id 99"):
        assert text in str(exit_info.value)


def test_unreadable_image_stops_training_with_checkpoint(shapes, tmp_path):
    dataset_directory = shutil.copytree(shapes, tmp_path / "data")
    (index, _), _ = next(sample_batches(6, 2, seed=3407, start_step=2, rank=0, world_size=1))
    (dataset_directory / "train_images" / f"{index}.jpg").write_text("corrupt")
    overrides = "DATASETS.CHECK", False, "SOLVER.CHECKPOINT_PERIOD", 9
    with pytest.raises(SystemExit, match=rf"{index}\.jpg.*Stopped after 2 steps"):
        run_train_net(*build_arguments(dataset_directory, tmp_path, *overrides))
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000001.safetensors"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--eval-only"], "--eval-only requires MODEL.WEIGHTS"),
        (["SOLVER.MAX_ITERS", "3"], "Unknown config key SOLVER.MAX_ITERS"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER must be a value like .*, got 'many'"),
        (["DATASETS.ALWAYS_NAMED", "brige"], "'brige', which is not a training class"),
        (["--num-machines", "2"], "--num-machines 2 requires --dist-url"),
        (["SEED"], "KEY VALUE pairs"),
        (["MODEL.NETWORK.HEADS", "5"], "multiple of"),
        (["MODEL.PROTOCOL", "paper"], "MODEL.PROTOCOL must be .*, got 'paper'"),
        (
            ["--num-gpus", "8", "--num-machines", "2", "--dist-url", "tcp://127.0.0.1:1"],
            r"\(16\), got 2",
        ),
        (["SOLVER.REFERENCE_WORLD_SIZE", "4"], "multiple of SOLVER.REFERENCE_WORLD_SIZE"),
        (["SOLVER.IMS_PER_PASS", "0"], "SOLVER.IMS_PER_PASS must be at least 1, got 0"),
        (["SOLVER.OPTIMIZER", "SGD"], "SOLVER.OPTIMIZER must be one of"),
        (["SOLVER.LR_SCHEDULER_NAME", "Step"], "SOLVER.LR_SCHEDULER_NAME must be one of"),
        (["INPUT.IMAGE_SIZE", "100"], "INPUT.IMAGE_SIZE must be a positive multiple of 16"),
        (["INPUT.MIN_SCALE", "3"], "INPUT.MIN_SCALE must be in"),
        (["MODEL.POSITION_JITTER", "true"], "requires a C-RADIO backbone"),
        (["MODEL.PRECISION", "half"], "MODEL.PRECISION must be one of"),
        (["MODEL.NETWORK.SEEN_WEIGHT", "80"], r"SEEN_WEIGHT must be in \[0, 1\], got 80"),
        (["LOSS.RUNNERS_UP", "9"], "LOSS.RUNNERS_UP must be in"),
        (["TEST.SIZES", "64,4096"], "TEST.SIZES must be in .*, got 4096"),
        (["--dry-run", "--calibrate"], "--dry-run applies to training and --eval-only"),
        (["--config", "absent.yaml"], "'absent.yaml' not found"),
        (["FEATURE_CACHE.ENABLED", "true", "INPUT.VIEWS_PER_IMAGE", "0"], "repeatable views"),
    ],
)
def test_invalid_arguments_exit_before_checking_images_or_loading_weights(
    shapes, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.delattr("eovsam.engine.trainer.check_datasets")
    monkeypatch.delattr("eovsam.engine.trainer.build_model")
    with pytest.raises(SystemExit, match=message):
        run_train_net(*build_arguments(shapes, tmp_path, *arguments))


@pytest.mark.parametrize(
    ("flags", "message"), [([], "2 consecutive steps"), (["--dry-run"], "The loss of step 2 is")]
)
def test_divergence_exits_with_message(shapes, tmp_path, flags, message):
    overrides = *MEAN_COLOR_OVERRIDES, "SOLVER.BASE_LR", 1e30, "SOLVER.MAX_SKIPPED_STEPS", 2
    with pytest.raises(SystemExit, match=message):
        run_train_net(*flags, *build_arguments(shapes, tmp_path, *overrides))


def test_instance_dataset_with_empty_image_trains_and_evaluates(shapes, tmp_path):
    content = {
        "images": [
            {"id": index, "file_name": f"{index}.jpg", "height": 192, "width": 256}
            for index in range(2)
        ],
        "categories": [{"id": 7, "name": "box"}, {"id": 0, "name": "ball"}],
        "annotations": [{"image_id": 0, "category_id": 7, "segmentation": [[9, 9, 99, 9, 99, 99]]}],
    }
    labels_path = tmp_path / "instances.json"
    labels_path.write_text(json.dumps(content))
    overrides = (
        *("DATASETS.OWN.TRAIN_LABELS", labels_path, "DATASETS.OWN.TEST_LABELS", labels_path),
        *("INPUT.MAX_SCALE", 20),  # so that some crops contain no object
    )
    run_train_net(*build_arguments(shapes, tmp_path, *overrides))
    report = read_results(tmp_path)["own_test"]
    assert "mIoU" not in report
    assert [(row["name"], row["id"]) for row in report["per_class"]] == [("box", 7)]
