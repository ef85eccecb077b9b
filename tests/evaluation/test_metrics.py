"""Tests of mIoU, PQ and mask AP against known values and reference implementations."""

import numpy as np
import pytest
from hotcoco import COCO, panoptic
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO as PyCoco
from pycocotools.cocoeval import COCOeval

from eovsam.data.dataset import Annotation
from eovsam.evaluation.instance import compute_instance_metrics, count_objects, match_instances
from eovsam.evaluation.panoptic import compute_panoptic_metrics, count_matches
from eovsam.evaluation.semantic import compute_semantic_metrics, count_pixels
from eovsam.structures.segments import Instance

IS_THING = np.array([True, True, False])


def test_semantic_metrics_match_known_values():
    segment_map = np.array([[1, 1, 1, 2, 2, 0, 3]])  # class 0, class 1, void, no class
    predicted_labels = np.array([[0, 0, 2, 1, -1, 3, 3]])
    counts = count_pixels(segment_map, np.array([0, 1, -1]), predicted_labels, 4)
    overall, per_class = compute_semantic_metrics(counts)
    np.testing.assert_allclose(per_class["IoU"], [200 / 3, 50, 0, np.nan])
    assert overall == pytest.approx(
        {"mIoU": 350 / 9, "mIoU_labelled": 175 / 3, "pixel_accuracy": 60}
    )


def generate_annotation_pair(seed):
    """Return ground truth with void and a crowd, and a copy with noisy masks and classes."""
    rng = np.random.default_rng(seed)
    block_ids = rng.permutation(np.arange(16) % 7).reshape(4, 4)
    segment_map = block_ids.repeat(6, 0).repeat(6, 1).astype(np.int32)
    ground_truth = Annotation(segment_map, rng.integers(0, 3, 6), np.arange(6) == 0)
    is_noise = rng.random(segment_map.shape) < rng.uniform(0, 0.7, 7)[segment_map]
    noisy_classes = np.where(rng.random(6) < 0.8, ground_truth.classes, rng.integers(0, 3, 6))
    noisy_map = np.where(is_noise, rng.integers(0, 7, segment_map.shape), segment_map)
    return ground_truth, Annotation(noisy_map, noisy_classes, np.zeros(6, bool))


def to_coco_dataset(annotations):
    entries = []
    for image_id, annotation in enumerate(annotations):
        for index, class_index in enumerate(annotation.classes.tolist()):
            rle = coco_mask.encode(np.asfortranarray(annotation.segment_map == index + 1, np.uint8))
            entries.append(
                {
                    "id": len(entries) + 1,
                    "image_id": image_id,
                    "category_id": class_index,
                    "iscrowd": int(annotation.is_crowd[index]),
                    "segmentation": rle | {"counts": rle["counts"].decode()},
                    "area": int(coco_mask.area(rle)),
                    "bbox": coco_mask.toBbox(rle).tolist(),
                    "score": 1 / (1 + len(entries) * 7 % 601),
                }
            )
    images = [
        {"id": image_id, "height": 24, "width": 24, "file_name": f"{image_id}.jpg"}
        for image_id in range(len(annotations))
    ]
    categories = [
        {"id": index, "name": str(index), "isthing": int(is_thing)}
        for index, is_thing in enumerate(IS_THING)
    ]
    return {"images": images, "categories": categories, "annotations": entries}


def test_panoptic_quality_matches_hotcoco():
    ground_truths, predictions = zip(*map(generate_annotation_pair, range(40)), strict=True)
    reference = panoptic.PanopticEval(
        COCO(to_coco_dataset(ground_truths)), COCO(to_coco_dataset(predictions))
    )
    reference.evaluate()
    counts = sum(
        count_matches(ground_truth, prediction.segment_map, prediction.classes, 3)
        for ground_truth, prediction in zip(ground_truths, predictions, strict=True)
    )
    assert counts.min() > 0
    overall, _ = compute_panoptic_metrics(counts, IS_THING)
    actual = [overall[name] / 100 for name in ("PQ", "SQ", "RQ")]
    assert actual == pytest.approx(list(reference.stats[:3]))


def to_instance(entry):
    class_index, score, rle = entry["category_id"], entry["score"], entry["segmentation"]
    return Instance(class_index, "", score, (0, 0, 0, 0), 0, rle, 0)


def test_mask_ap_matches_pycocotools():
    ground_truths, predictions = zip(*map(generate_annotation_pair, range(40)), strict=True)
    entries = to_coco_dataset(predictions)["annotations"]
    entries += [entry | {"score": entry["score"] / 3} for entry in entries[::4]]  # duplicates
    coco = PyCoco()
    coco.dataset = to_coco_dataset(ground_truths) | {"info": {}}
    coco.createIndex()
    reference = COCOeval(coco, coco.loadRes(entries), "segm")
    reference.params.catIds = [0, 1]
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    detections = []
    for image_id, ground_truth in enumerate(ground_truths):
        instances = [to_instance(entry) for entry in entries if entry["image_id"] == image_id]
        instances.sort(key=lambda instance: -instance.score)
        detections.append(match_instances(image_id, ground_truth, instances))
    object_counts = sum(count_objects(ground_truth, IS_THING) for ground_truth in ground_truths)
    overall, _ = compute_instance_metrics(np.concatenate(detections[::-1]), object_counts)
    assert 0 < reference.stats[0] < 1
    assert [value / 100 for value in overall.values()] == pytest.approx(list(reference.stats[:3]))
