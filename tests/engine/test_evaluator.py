"""The evaluator's saved predictions and page, checked with pycocotools and by reading them back."""

import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from eovsam.data.datasets.benchmarks import BENCHMARKS, infer_image_id
from eovsam.data.datasets.coco import read_coco
from eovsam.data.datasets.synthetic_shapes import write_shapes
from eovsam.evaluation.panoptic import compute_panoptic_metrics, count_matches
from eovsam.evaluation.semantic import compute_semantic_metrics, count_pixels
from tests.engine.helpers import read_results, run_train_net

IMAGE_IDS = (70, 30)


@pytest.fixture(scope="module")
def evaluation(tmp_path_factory):
    """Evaluate lite on shapes whose ids differ from their indices and names."""
    root = tmp_path_factory.mktemp("evaluation")
    write_shapes(root, "test", len(IMAGE_IDS))
    content = json.loads((root / "test.json").read_text())
    for image, entry, id_ in zip(content["images"], content["annotations"], IMAGE_IDS, strict=True):
        image["id"] = entry["image_id"] = id_
    content["categories"][0]["name"] = "frisbee"  # the only seen class
    (root / "test.json").write_text(json.dumps(content))
    (root / "index.html").write_text("an earlier page")
    run_train_net(
        *("--eval-only", "--config", "eovsam_lite.yaml", "MODEL.WEIGHTS", "lite"),
        *("MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32", "TEST.SIZES", 128),
        *("DATASETS.OWN.TEST_IMAGES", root / "test_images"),
        *("DATASETS.OWN.TEST_LABELS", root / "test.json"),
        *("TEST.SAVE_PREDICTIONS", True, "OUTPUT_DIR", root),
    )
    return root, read_coco(root / "test.json", root / "test_images"), read_results(root)["own_test"]


def test_evaluation_writes_page_and_keeps_earlier_one(evaluation):
    root, _, report = evaluation
    page = (root / "index.html").read_text()
    assert f"<dd>{report['mIoU']:.1f}</dd>" in page
    assert page.count("data:image/jpeg") == 4 * len(IMAGE_IDS)
    assert (root / "index_1.html").read_text() == "an earlier page"
    assert [row["name"] for row in report["per_class"] if row["seen"]] == ["frisbee"]
    assert [path.name for path in (root / "inference").iterdir()] == ["own_test"]


def test_saved_instances_give_same_ap_in_pycocotools(evaluation):
    root, dataset, report = evaluation
    coco, entries = COCO(), []
    for image_id, record in zip(IMAGE_IDS, dataset.records, strict=True):
        annotation = record.load_annotation()
        for index, class_index in enumerate(annotation.classes.tolist()):
            rle = coco_mask.encode(np.asfortranarray(annotation.segment_map == index + 1, np.uint8))
            entry = {"id": len(entries) + 1, "image_id": image_id, "category_id": class_index + 1}
            entries.append(entry | {"iscrowd": 0, "segmentation": rle, "area": 1})
    height, width = annotation.segment_map.shape
    categories = json.loads((root / "test.json").read_text())["categories"]
    coco.dataset = {
        "info": {},
        "images": [{"id": id_, "height": height, "width": width} for id_ in IMAGE_IDS],
        "categories": [category for category in categories if category["isthing"]],
        "annotations": entries,
    }
    coco.createIndex()
    results = coco.loadRes(str(root / "inference/own_test/coco_instances_results.json"))
    reference = COCOeval(coco, results, "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0 < report["AP"] == pytest.approx(100 * reference.stats[0])


def test_saved_panoptic_and_semantic_predictions_give_same_scores(evaluation):
    root, dataset, report = evaluation
    directory, class_count = root / "inference/own_test", len(dataset.vocabulary)
    panoptic = read_coco(directory / "panoptic_predictions.json", Path())
    assert panoptic.image_ids == dataset.image_ids
    entries = json.loads((directory / "sem_seg_predictions.json").read_text())
    match_counts = pixel_counts = 0
    for image_id, *records in zip(IMAGE_IDS, dataset.records, panoptic.records, strict=True):
        true, predicted = (record.load_annotation() for record in records)
        match_counts += count_matches(true, predicted.segment_map, predicted.classes, class_count)
        category_ids = sum(
            entry["category_id"] * coco_mask.decode(entry["segmentation"]).astype(np.int32)
            for entry in entries
            if entry["image_id"] == image_id
        )
        pixel_counts += count_pixels(true.segment_map, true.classes, category_ids - 1, class_count)
    is_thing = np.array(dataset.vocabulary.is_thing)
    assert 0 < report["PQ"] == compute_panoptic_metrics(match_counts, is_thing)[0]["PQ"]
    assert 0 < report["mIoU"] == compute_semantic_metrics(pixel_counts)[0]["mIoU"]


@pytest.mark.parametrize(
    ("name", "expected_first_id", "expected_last_id"),
    [
        ("coco_2017_val_panoptic", 1, 200),
        ("openvocab_coco_2017_test_stuff_sem_seg", 1, 182),
        ("openvocab_cityscapes_fine_panoptic_val", 7, 33),
        ("openvocab_ade20k_panoptic_val", 0, 149),
        ("openvocab_ade20k_instance_val", 7, 149),
    ],
)
def test_benchmark_category_ids_are_those_of_its_files(name, expected_first_id, expected_last_id):
    category_ids = BENCHMARKS[name].list_category_ids()
    assert (category_ids[0], category_ids[-1]) == (expected_first_id, expected_last_id)


def test_benchmark_image_ids_are_those_of_its_files():
    names = "000000000139.jpg", "2007_000032.jpg", "ADE_val_1.jpg", "ulm_1_2_leftImg8bit.png"
    image_ids = [infer_image_id(Path(name)) for name in names]
    assert image_ids == [139, "2007_000032", "ADE_val_1", "ulm_1_2"]
