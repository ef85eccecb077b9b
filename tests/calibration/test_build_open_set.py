"""Calibration on labels that cover only the objects, which gives an open-set bank."""

import json

import numpy as np
import pytest
from PIL import Image
from skimage import data

from eovsam import ConceptBank
from eovsam.structures.rle import coco_mask
from tests.calibration.synthetic_scenes import CUP, EYE, build_scene, compute_iou
from tests.engine.helpers import read_results, run_train_net
from tests.inference.helpers import assert_result_consistent

SUPPORT_SCENE = build_scene(data.grass(), (EYE, 40, 60), (CUP, 280, 200))
QUERY_SCENE = build_scene(data.gravel(), (EYE, 300, 30), (CUP, 170, 110), diameter=84)


def test_single_class_bank_leaves_background_unlabeled(lite):
    image, (eye, _) = SUPPORT_SCENE
    bank = lite.calibrate([(image, eye - 1)], ["qzx"])
    assert compute_iou(lite(QUERY_SCENE[0], bank).labels == 0, QUERY_SCENE[1][0]) > 0.75


@pytest.mark.parametrize("visual", [True, False])
def test_class_without_examples_is_found_by_name(lite, visual):
    wall_pair = np.full((64, 64, 3), 200, np.uint8), np.zeros((64, 64), int)
    bank = lite.calibrate([wall_pair], "wall, cat", unlabelled="background", visual=visual)
    result = lite(data.chelsea(), bank)
    assert_result_consistent(result)
    assert (result.labels == 1).mean() > 0.7
    assert (lite(data.coffee(), bank).labels == -1).mean() > 0.9


def write_instances(directory, split, image, masks):
    """Write a one-image COCO instances dataset, and return the overrides that select it."""
    Image.fromarray(image).save(directory / f"{split}.png")
    rles = [coco_mask.encode(np.asfortranarray(mask, np.uint8)) for mask in masks]
    content = {
        "images": [{"id": 0, "file_name": f"{split}.png", "height": 320, "width": 416}],
        "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "cat"}],
        "annotations": [
            {
                "image_id": 0,
                "category_id": category_id,
                "segmentation": rle | {"counts": rle["counts"].decode()},
            }
            for category_id, rle in enumerate(rles, 1)
        ],
    }
    (directory / f"{split}.json").write_text(json.dumps(content))
    prefix = f"DATASETS.OWN.{split.upper()}"
    return f"{prefix}_IMAGES", directory, f"{prefix}_LABELS", directory / f"{split}.json"


def test_instance_dataset_with_void_objects_gives_open_set_bank(lite, tmp_path):
    run_train_net(
        *("--calibrate", "--config", "eovsam_lite.yaml", "MODEL.WEIGHTS", "lite"),
        *write_instances(tmp_path, "train", *SUPPORT_SCENE),
        *write_instances(tmp_path, "test", *QUERY_SCENE),
        *("DATASETS.VOID_OBJECTS", ["own_train"], "DATASETS.ALWAYS_NAMED", []),
        *("OUTPUT_DIR", tmp_path / "out"),
    )
    assert read_results(tmp_path / "out")["own_test"]["AP"] > 50
    labels = lite(QUERY_SCENE[0], ConceptBank.load(tmp_path / "out/bank.safetensors")).labels
    eye, cup = QUERY_SCENE[1]
    assert min(compute_iou(labels == 0, eye), compute_iou(labels == 1, cup)) > 0.75
    assert (labels[~eye & ~cup] == -1).mean() > 0.98
