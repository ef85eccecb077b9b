"""`Segmenter.learn` with lite."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from eovsam import ConceptBank
from eovsam.cli.main import app
from eovsam.errors import InputError, WeightsError
from tests.calibration.synthetic_scenes import CUP, EYE, build_scene, compute_iou
from tests.inference.helpers import assert_result_consistent

FACE_BOX = 175, 65, 272, 180  # in scikit-image's astronaut


@pytest.fixture(scope="module")
def support_scene(lite):
    image, masks = build_scene(data.grass(), (EYE, 40, 60), (CUP, 280, 200))
    return lite.encode(image), masks


@pytest.fixture(scope="module")
def query_scene(lite):
    image, masks = build_scene(
        data.gravel(), (EYE, 300, 30), (EYE, 60, 210), (CUP, 170, 110), diameter=84
    )
    return lite.encode(image), masks


@pytest.fixture(scope="module")
def bank(lite, support_scene):
    image, (eye, _) = support_scene
    return lite.learn({"qzx": [(image, eye)]})


def test_learn_from_one_mask_finds_only_similar_objects(lite, bank, query_scene):
    image, (first_eye, second_eye, _) = query_scene
    result = lite(image, bank, tasks=["semantic", "panoptic", "instance"])
    assert_result_consistent(result)
    assert [segment.name for segment in result.segments] == ["qzx", "qzx"]
    assert compute_iou(result.labels == 0, first_eye | second_eye) > 0.8
    assert (lite(data.chelsea(), bank).labels == -1).all()
    assert lite(image, bank, threshold=1).segments == []


def test_learn_from_boxes_of_two_classes_needs_no_text_model(
    lite, support_scene, query_scene, monkeypatch
):
    monkeypatch.setattr(lite.predictor.text_encoder, "load_siglip", None)
    monkeypatch.setattr(lite.predictor, "encode_image", None)
    boxes = {
        "a": [(support_scene[0], (40, 60, 112, 132))],
        "b": [(support_scene[0], [352.0, 272, 280, 200])],
    }
    bank, (image, (first_eye, second_eye, cup)) = lite.learn(boxes), query_scene
    labels = lite(image, bank).labels
    assert compute_iou(labels == 0, first_eye | second_eye) > 0.75
    assert compute_iou(labels == 1, cup) > 0.75

    exhaustive_result = lite(image, bank, exhaustive=True, tasks=["semantic", "instance"])
    assert exhaustive_result.labels.min() == 0
    assert (exhaustive_result.labels[cup] == 1).mean() > 0.9
    top_instance = next(
        instance for instance in exhaustive_result.instances if instance.name == "b"
    )
    assert compute_iou(top_instance.mask, cup) > 0.75
    assert top_instance.box == pytest.approx((170, 110, 254, 194), abs=10)


def test_learn_with_unannotated_instances_finds_all_instances(lite):
    positions = [(x, y) for x in (20, 170, 320) for y in (40, 200)]
    image, masks = build_scene(data.grass(), *((EYE, x, y) for x, y in positions))
    image = lite.encode(image)
    result = lite(image, lite.learn({"qzx": [(image, masks[0])]}))
    assert len(result.segments) == 6
    assert compute_iou(result.labels == 0, np.any(masks, 0)) > 0.8


def test_learn_from_part_excludes_parent_object(lite):
    bank = lite.learn({"qzx": [(data.astronaut(), FACE_BOX)]})
    (segment,) = lite(data.astronaut()[:400, :50:-1], bank).segments
    assert segment.box == pytest.approx(
        (511 - FACE_BOX[2], FACE_BOX[1], 511 - FACE_BOX[0], FACE_BOX[3]), abs=20
    )


def test_learn_from_tiny_example_finds_objects_in_tiles(lite, support_scene, query_scene):
    large_image = np.tile(np.array(Image.fromarray(data.grass()).convert("RGB")), (6, 9, 1))
    large_image[1000:1320, 2000:2416] = support_scene[0].original
    bank = lite.learn({"qzx": [(large_image, (2040, 1060, 2112, 1132))]})
    image, (first_eye, second_eye, _) = query_scene
    result = lite(image, bank, tile=320)
    assert_result_consistent(result)
    assert len(result.segments) == 2
    assert compute_iou(result.labels == 0, first_eye | second_eye) > 0.75


def test_saved_bank_runs_via_cli_and_detects_corruption(lite, bank, query_scene, tmp_path):
    path, image_path = tmp_path / "bank.safetensors", tmp_path / "scene.png"
    bank.save(path)
    assert ConceptBank.load(path).compute_fingerprint() == bank.compute_fingerprint()
    query_scene[0].original.save(image_path)
    argv = "segment", image_path, "--bank", path, "--output", tmp_path / "out"
    assert CliRunner().invoke(app, list(map(str, argv))).exit_code == 0
    assert (
        json.dumps(json.loads((tmp_path / "out/segments/scene.json").read_text())).count("qzx") > 1
    )
    path.write_bytes(path.read_bytes()[:-999] + bytes(999))
    with pytest.raises(WeightsError, match="is corrupted"):
        ConceptBank.load(path)


def test_learn_accepts_shared_file_object_and_full_image_mask(lite):
    file = io.BytesIO()
    Image.fromarray(data.gravel()[:64, :64]).save(file, "PNG")
    file.seek(0)
    bank = lite.learn({"gravel": [(file, np.ones((64, 64), bool)), (file, np.full((64, 64), 255))]})
    assert bank.header.classes[0].supports == 2
    assert (lite(Image.fromarray(data.gravel()[99:163, 99:163]), bank).labels == 0).mean() > 0.9
    assert (lite(data.chelsea(), bank).labels == -1).all()


BLANK_IMAGE = np.zeros((8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ({}, "class list is empty"),
        ([(BLANK_IMAGE, (0, 0, 4, 4))], "by name"),
        ({"a": []}, r"examples\['a'\] must be a list"),
        ({"a": [(BLANK_IMAGE, (0, 0, 4, 4))] * 101}, "1 to 100"),
        ({"a": (BLANK_IMAGE, (0, 0, 4, 4))}, r"expected an \(image, mask or box\) pair"),
        (
            {"a": [(BLANK_IMAGE, (0, 0, 4, 4))], "A": [(BLANK_IMAGE, (0, 0, 4, 4))]},
            "2 classes are named",
        ),
        (
            {"a": [(BLANK_IMAGE, (0, 0, 4, 4)), (BLANK_IMAGE, None)]},
            r"examples\['a'\]\[1\]: expected an HxW mask",
        ),
        ({"a": [(BLANK_IMAGE, (0, 0, 4, np.nan))]}, "not finite"),
        ({"a": [(BLANK_IMAGE, (9, 0, 12, 4))]}, "no area"),
        ({"a": [(BLANK_IMAGE, np.zeros((8, 8), bool))]}, "empty"),
        (
            {"a": [(BLANK_IMAGE, np.ones((8, 9), bool))]},
            r"\(8, 8\), but the mask has shape \(8, 9\)",
        ),
        ({"a": [(BLANK_IMAGE, np.eye(8, dtype=int) - 1)]}, "one positive value"),
        ({"a": [(BLANK_IMAGE, np.diag(range(8)))]}, "one positive value"),
    ],
)
def test_learn_with_invalid_examples_raises(lite, examples, message):
    with pytest.raises(InputError, match=message):
        lite.learn(examples)
