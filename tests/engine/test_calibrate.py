"""Tests of `train_net.py --calibrate`."""

import pytest
import torch
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from eovsam import ConceptBank
from eovsam.calibration import build
from eovsam.cli.main import app
from eovsam.data.datasets.synthetic_shapes import get_shapes_overrides, write_shapes
from tests.engine.helpers import read_results, run_train_net, start_train_net, wait_for_exit


def build_calibration_arguments(dataset_directory, output_directory, *extra_arguments):
    return [
        *("--config", "calibrate"),
        *("INPUT.MAX_SIZE_TEST", 64, "MODEL.PRECISION", "fp32", "CALIBRATION.TOP_K", 2),
        *get_shapes_overrides(dataset_directory),
        *("OUTPUT_DIR", output_directory),
        *extra_arguments,
    ]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_calibrate_resumed_after_interrupt_matches_two_process_bank(tmp_path_factory, monkeypatch):
    shapes, resumed, distributed, evaluated, segmented = map(
        tmp_path_factory.mktemp, ("shapes", "resumed", "distributed", "evaluated", "segmented")
    )
    for split in ("train", "test"):
        write_shapes(shapes, split, 2)
    arguments = build_calibration_arguments(shapes, distributed)
    log = wait_for_exit(start_train_net("--calibrate", "--num-gpus", 2, *arguments))
    assert "IoU before" in log
    assert "blue backdrop (1.00)" in log

    class_indices, original_calibrate_class = [], build.calibrate_class

    def interrupt_third_call(model, index, *args):
        class_indices.append(index)
        if len(class_indices) == 3:
            raise KeyboardInterrupt
        return original_calibrate_class(model, index, *args)

    monkeypatch.setattr(build, "calibrate_class", interrupt_third_call)
    arguments = build_calibration_arguments(shapes, resumed)
    with pytest.raises(KeyboardInterrupt):
        run_train_net("--calibrate", *arguments)
    run_train_net("--calibrate", *arguments)
    assert class_indices == [0, 1, 2, 2, 3, 4]

    bank_path = resumed / "bank.safetensors"
    actual, expected = ConceptBank.load(bank_path), ConceptBank.load(distributed / bank_path.name)
    torch.testing.assert_close(actual.concepts, expected.concepts)
    assert actual.vocabulary == expected.vocabulary
    assert read_results(resumed)["own_test"]["mIoU"] == pytest.approx(
        read_results(distributed)["own_test"]["mIoU"], abs=1
    )

    evaluation_arguments = build_calibration_arguments(shapes, evaluated)
    run_train_net("--eval-only", "--bank", bank_path, *evaluation_arguments)
    assert read_results(evaluated) == read_results(resumed)
    image_path = shapes / "test_images/0.jpg"
    result = invoke_cli("segment", image_path, "--bank", bank_path, "--output", segmented)
    assert result.exit_code == 0
    assert '"blue backdrop"' in (segmented / "segments/0.json").read_text()
    with pytest.raises(SystemExit, match="already exists"):
        run_train_net("--calibrate", *arguments)


def test_calibrate_rejects_support_images_in_test_set(shapes, tmp_path):
    override = "DATASETS.OWN.TEST_IMAGES", shapes / "train_images"
    with pytest.raises(SystemExit, match="both a support and a test image"):
        run_train_net("--calibrate", *build_calibration_arguments(shapes, tmp_path, *override))


def test_calibrate_with_pseudo_labels_needs_no_label_files(tmp_path):
    Image.fromarray(data.chelsea()).save(tmp_path / "cat.png")
    (tmp_path / "names.txt").write_text("cat\nbus")
    result = invoke_cli(
        "calibrate",
        *("DATASETS.OWN.TRAIN_IMAGES", tmp_path, "DATASETS.OWN.CLASSES", tmp_path / "names.txt"),
        *("OUTPUT_DIR", tmp_path, "CALIBRATION.PSEUDO_LABELS", True),
    )
    assert result.exit_code == 0
    classes = ConceptBank.load(tmp_path / "bank.safetensors").header.classes
    assert [entry.supports for entry in classes] == [1, 0]
