"""ONNX export, through the `eovsam export` command."""

import os
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from eovsam import Segmenter
from eovsam.checkpoint.safetensors_format import read_checkpoint, save_checkpoint
from eovsam.checkpoint.stored_model import find_weights
from eovsam.cli.main import app
from eovsam.errors import InputError, WeightsError
from eovsam.inference.onnx_format import create_session
from eovsam.modeling.decoder import DetectorDecoder
from eovsam.modeling.eovsam import EOVSAM
from eovsam.structures.vocabulary import Category
from tests.tiny_model import truncate_trunks

IMAGE = np.asarray(Image.fromarray(data.chelsea()).resize((192, 144)))
THRESHOLD = 0  # the truncated model has very low scores


def run_export(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """Exports `lite` as if fine-tuned on `cat`, without repeated layers, which slow the export."""

    def copy_truncated_model(model, *arguments, copy_model=EOVSAM.copy_for_inference):
        copy = copy_model(model, *arguments)
        (decoder,) = (module for module in copy.modules() if isinstance(module, DetectorDecoder))
        del decoder.layers[2:]  # two layers still cover the box refinement between them
        return copy

    directory, checkpoint = tmp_path_factory.mktemp("onnx"), read_checkpoint(find_weights("lite"))
    spec = checkpoint.spec.model_copy(update={"training_classes": (Category(("cat",), True),)})
    save_checkpoint(replace(checkpoint, spec=spec), directory / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        truncate_trunks(patch)
        patch.setattr(EOVSAM, "copy_for_inference", copy_truncated_model)
        patch.setattr("torch.fx.config.do_not_emit_stack_traces", True)  # slow, and only metadata
        options = "--model", directory, "--size", 192, "--classes", "wall, cat, face, cat"
        run_export("--output", directory / "model.onnx", *options)
        yield directory


@pytest.fixture(scope="module")
def reference(export_directory):
    return Segmenter.from_pretrained(export_directory, device="cpu", size=192, precision="fp32")


@pytest.fixture(scope="module")
def exported(export_directory):
    return Segmenter.from_pretrained(export_directory / "model.onnx")


def assert_labels_agree(actual, expected):
    is_labeled = (actual >= 0) | (expected >= 0)
    assert is_labeled.any()
    assert (actual == expected)[is_labeled].mean() > 0.99


def run_graph(exported, arrays_path):
    """Return the label map, with smaller masks on top, and the scores."""
    session = exported.predictor.runner.session
    arrays = dict(np.load(arrays_path))
    arrays["pixels"] = IMAGE.transpose(2, 0, 1)[None].astype(np.float32) / 255
    arrays["threshold"][:] = THRESHOLD
    feeds = {entry.name: arrays[entry.name] for entry in session.get_inputs()}
    masks, scores, classes = session.run(["masks", "scores", "classes"], feeds)
    labels = np.full(IMAGE.shape[:2], -1)
    for index in np.argsort(-masks.sum((1, 2))):
        labels[masks[index]] = classes[index]
    return labels, scores


def test_graph_outputs_match_pytorch_objects(export_directory, reference, exported):
    labels, scores = run_graph(exported, export_directory / "model.npz")
    expected = reference(IMAGE, "wall, cat, face, cat", threshold=THRESHOLD)
    assert_labels_agree(labels, expected.labels)
    assert scores[0] == pytest.approx(max(x.score for x in expected.segments), abs=1e-3)


@pytest.mark.parametrize(
    ("classes", "options"),
    [
        ("cat", {"threshold": THRESHOLD}),
        ("cat, largest face, wall", {"threshold": THRESHOLD}),
        ("voc20", {"exhaustive": True}),
    ],
)
def test_segmenter_on_graph_matches_pytorch(reference, exported, classes, options):
    images = [IMAGE, IMAGE[:, :70]]
    results = exported.map(images, classes, batch_size=2, **options)
    for image, actual in zip(images, results, strict=True):
        assert_labels_agree(actual.labels, reference(image, classes, **options).labels)


def test_graph_takes_calibrated_bank(export_directory, reference, exported, tmp_path):
    ground_truth = np.zeros(IMAGE.shape[:2], int)
    ground_truth[:, 150:], ground_truth[110:, :150] = 1, 2
    bank = reference.calibrate([(IMAGE, ground_truth)], ["cat", "wall", "sofa"])
    bank.save(tmp_path / "bank.safetensors")
    options = "--model", export_directory / "model.onnx", "--bank", tmp_path / "bank.safetensors"
    run_export("--output", tmp_path / "bank.npz", *options)
    labels, scores = run_graph(exported, tmp_path / "bank.npz")
    assert len(scores) == 3
    assert_labels_agree(labels, reference(IMAGE, bank).labels)


def test_segmenter_on_graph_runs_learned_bank(export_directory, reference, exported, tmp_path):
    bank = reference.learn({"eye": [(IMAGE, (50, 35, 95, 75))]})
    assert_labels_agree(exported(IMAGE, bank).labels, reference(IMAGE, bank).labels)
    bank.save(tmp_path / "bank.safetensors")
    options = "--model", export_directory / "model.onnx", "--bank", tmp_path / "bank.safetensors"
    assert "learn" in run_export("--output", tmp_path / "bank.npz", *options, exit_code=2)


def test_description_cannot_be_exported(export_directory):
    options = "--model", export_directory / "model.onnx", "--classes", "largest face"
    output = run_export("--output", export_directory / "other.npz", *options, exit_code=2)
    assert "description" in output


def test_graph_without_metadata_raises_and_telemetry_is_off(tmp_path, monkeypatch):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    )
    onnx.save(model, tmp_path / "other.onnx")
    create_session(tmp_path / "other.onnx")  # initializes ONNX Runtime while the variable is set
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    with pytest.raises(WeightsError, match="Export it again"):
        Segmenter.from_pretrained(tmp_path / "other.onnx")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_graph_with_other_precision_raises():
    with pytest.raises(InputError, match="precision='int8'"):
        Segmenter.from_pretrained("model.onnx", precision="int8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "m.onnx"], "--overwrite"),
        (["--output", "m.npz"], "if classes are given"),
        (["--aspect", "wide"], "16:9"),
    ],
)
def test_export_rejects_invalid_arguments(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.onnx").touch()
    assert message in run_export(*arguments, exit_code=2)
