"""When a batch job loads its model."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from eovsam import Segmenter
from eovsam.batch import lazy_model
from eovsam.inference.multiscale import MultiscaleSelector
from eovsam.inference.pipeline import Pipeline

ARGUMENTS = "images", "--classes", "cat", "--output", "out"


def test_rerun_adds_visualizations_and_formats_without_importing_pytorch(mocked_command):
    mocked_command(*ARGUMENTS, "--no-overlays")
    assert not Path("out/overlays").exists()
    code = (
        "import sys; from eovsam.cli.main import app; "
        "app(sys.argv[1:], standalone_mode=False); sys.exit('torch' in sys.modules)"
    )
    arguments = (
        "segment",
        *ARGUMENTS,
        "--blur",
        "--no-high-recall",
        "--format",
        "cutouts,csv,labelme",
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, "-c", code, *arguments], env=environment, check=True)
    original, blurred = (
        np.asarray(Image.open(path), int) for path in ("images/cat.png", "out/blurred/cat.jpg")
    )
    assert np.abs(blurred - original)[:, 250:].mean() < 4
    assert np.abs(np.diff(blurred[:, :225], axis=1)).mean() < 0.5
    assert Image.open("out/cutouts/cat/cat-1.png").size == (225, 300)
    assert Path("out/overlays/cat.jpg").exists()


def test_setup_cache_changed_weights_file_reloads_model(mocked_command, lite, monkeypatch):
    loads = []
    monkeypatch.setattr(Segmenter, "from_pretrained", lambda *_, **__: loads.append(1) or lite)
    Path("run").mkdir()
    Path("run/model.safetensors").write_text("first")
    for _ in range(2):
        mocked_command(*ARGUMENTS, "--model", "run")
    assert len(loads) == 1
    Path("run/model.safetensors").write_text("the second")
    monkeypatch.setattr(lite.predictor, "get_fingerprint", lambda: "another")
    assert "other settings" in mocked_command(*ARGUMENTS, "--model", "run", exit_code=2)


def test_results_of_other_release_are_outdated(mocked_command, monkeypatch):
    mocked_command(*ARGUMENTS)
    monkeypatch.setattr(lazy_model, "__version__", "99.0")
    assert "another release" in mocked_command(*ARGUMENTS, exit_code=2)


def test_setup_cache_missing_or_corrupt_keeps_results_current(mocked_command):
    mocked_command(*ARGUMENTS)
    cache_path = Path("out") / lazy_model.SETUP_CACHE_PATH
    cache_path.write_text("[]")
    assert "\n1 done before" in mocked_command(*ARGUMENTS)
    cache_path.unlink()
    assert "\n1 done before" in mocked_command(*ARGUMENTS)


@pytest.mark.parametrize(
    ("flags", "is_multiscale", "threshold_ratio"),
    [
        ("", False, 1),
        ("--multiscale", True, 1),
        ("--blur", True, 0.5),
        ("--blur --no-multiscale", False, 0.5),
        ("--blur --threshold 0", True, 0),
        ("--blur --no-high-recall", False, 1),
        ("--blur --exhaustive", False, 1),
    ],
)
def test_blur_defaults_to_multiscale_and_lower_threshold(
    mocked_command, lite, monkeypatch, flags, is_multiscale, threshold_ratio
):
    used_options, run_batch = [], Pipeline.run_batch
    monkeypatch.setattr(
        Pipeline,
        "run_batch",
        lambda self, images: used_options.append(self.options) or run_batch(self, images),
    )
    mocked_command(*ARGUMENTS, *flags.split())
    (options,) = used_options
    assert isinstance(options.select_objects, MultiscaleSelector) == is_multiscale
    assert options.candidate_threshold == threshold_ratio * lite.predictor.default_threshold


def test_blur_does_not_silently_reuse_results_of_lower_recall(mocked_command):
    mocked_command(*ARGUMENTS)
    assert "--no-high-recall" in mocked_command(*ARGUMENTS, "--blur", exit_code=2)
    assert "other settings" in mocked_command(*ARGUMENTS, "--multiscale", exit_code=2)
    assert "1 segmented" in mocked_command(*ARGUMENTS, "--blur", "--overwrite")
