"""Concept banks that earlier releases wrote, and the labels that those releases gave with them.

format_1/ is from release 0.1.0, with the `lite` of that release. Its PNG holds the labels.

format_2/ is from commit b5579af, with `lite` in fp32 at size 128. Its PNGs hold the labels plus 1.
`calibrated` is from `calibrate` on two mosaics of scikit-image's grass, gravel and brick textures.
`learned` is from `learn` on one box around the face in scikit-image's astronaut.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from skimage import data
from typer.testing import CliRunner

from eovsam import ConceptBank, Segmenter
from eovsam.checkpoint.stored_model import find_bundled_model
from eovsam.cli.main import app
from eovsam.errors import WeightsError
from tests.inference.helpers import assert_result_consistent

FORMAT_1_BANK_PATH = Path(__file__).parent / "format_1" / "calibrated.safetensors"
FORMAT_2_DIRECTORY = Path(__file__).parent / "format_2"


def read_expected_labels(bank_path):
    return np.asarray(Image.open(bank_path.with_suffix(".png")), np.int64)


def build_texture_mosaic():
    textures = data.gravel(), data.brick(), data.grass()
    return np.concatenate([texture[300:396, 300:348] for texture in textures], 1)


def build_mirrored_astronaut():
    return data.astronaut()[:400:2, :50:-2]


@pytest.fixture(scope="module")
def fp32_lite():
    return Segmenter.from_pretrained("lite", device="cpu", precision="fp32")


def test_format_1_bank_identifies_bundled_model():
    assert find_bundled_model(ConceptBank.load(FORMAT_1_BANK_PATH).header.model) == "lite-0.1"


def test_format_1_bank_via_cli_gives_expected_labels(tmp_path):
    image_path = tmp_path / "cat.png"
    Image.fromarray(data.chelsea()[:, ::-1]).save(image_path)
    options = "--bank", FORMAT_1_BANK_PATH, "--output", tmp_path, "--precision", "fp32"
    assert CliRunner().invoke(app, list(map(str, ("segment", image_path, *options)))).exit_code == 0
    actual = np.asarray(Image.open(tmp_path / "labels/cat.png"))
    assert (actual == read_expected_labels(FORMAT_1_BANK_PATH)).mean() > 0.999


def test_format_1_bank_with_current_lite_gives_expected_labels(fp32_lite):
    result = fp32_lite(data.chelsea()[:, ::-1], ConceptBank.load(FORMAT_1_BANK_PATH))
    assert (result.labels == read_expected_labels(FORMAT_1_BANK_PATH)).mean() > 0.999
    assert_result_consistent(result)


def test_format_1_bank_does_not_inherit_auto_int8_precision(monkeypatch):
    monkeypatch.setattr("eovsam.runtime.precision.has_native_bf16", lambda device: False)
    segmenter = Segmenter.from_pretrained("lite", device="cpu")
    decoder = segmenter.prepare(ConceptBank.load(FORMAT_1_BANK_PATH))
    assert decoder.bank_predictor.precision_name == "fp32"


def test_format_1_bank_saved_as_format_2_keeps_fingerprint(tmp_path):
    original = ConceptBank.load(FORMAT_1_BANK_PATH)
    original.save(tmp_path / "bank.safetensors")
    reloaded = ConceptBank.load(tmp_path / "bank.safetensors")
    assert (reloaded.header.format, reloaded.header.covers_image) == (2, True)
    assert reloaded.compute_fingerprint() == original.compute_fingerprint()


@pytest.mark.parametrize(
    ("name", "expected_fingerprint"),
    [
        ("calibrated", "22805487de186b1d4015ffc941ef1ded"),
        ("learned", "46a157e5b343ccaf7b853dca673b3983"),
    ],
)
def test_format_2_bank_loads_every_field_and_tensor(name, expected_fingerprint):
    path = FORMAT_2_DIRECTORY / f"{name}.safetensors"
    bank = ConceptBank.load(path)
    with safe_open(path, "pt") as file:
        keys = set(file.keys()) - {"eovsam_crc32"}
        expected_tensors = {key: file.get_tensor(key) for key in keys}
        expected_header = json.loads(file.metadata()["eovsam_bank"])
    actual_tensors = {
        f"{class_index}.{key}": tensor
        for class_index, concept in enumerate(bank.concepts)
        for key, tensor in concept.items()
    } | {"visual": bank.visual}
    torch.testing.assert_close(actual_tensors, expected_tensors, rtol=0, atol=0)
    assert bank.header.model_dump(mode="json") == expected_header
    assert bank.compute_fingerprint() == expected_fingerprint


@pytest.mark.parametrize(
    ("name", "build_image"),
    [("calibrated", build_texture_mosaic), ("learned", build_mirrored_astronaut)],
)
def test_format_2_bank_gives_expected_labels(fp32_lite, name, build_image):
    path = FORMAT_2_DIRECTORY / f"{name}.safetensors"
    result = fp32_lite(Image.fromarray(build_image()), ConceptBank.load(path))
    assert (result.labels == read_expected_labels(path) - 1).mean() > 0.999
    assert_result_consistent(result)


def test_bank_for_other_model_raises(fp32_lite):
    bank = ConceptBank.load(FORMAT_1_BANK_PATH)
    with pytest.raises(WeightsError, match="built for another model"):
        fp32_lite.prepare(replace(bank, header=bank.header.copy_with(model="0123")))
