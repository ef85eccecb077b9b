"""Exported datasets, read back by Datumaro, pycocotools, supervision and eovsam's readers."""

import json
import os
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from scipy import ndimage

from eovsam import save_dataset
from eovsam.data.datasets.coco import read_coco
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.data.datasets.yolo import read_yolo
from eovsam.errors import InputError
from eovsam.export.yolo import split_images
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import Segment
from tests.export.overlapping_result import MASKS, OVERLAPPING_RESULT

CLASS_NAMES = ('ring: "big"', "sky", "café")
CLASS_INDEX_BY_ID = np.array([-1, 0, 2, 1])


def build_result():
    ids = np.zeros((40, 60), np.int32)
    ids[5:30, 5:30], ids[12:22, 12:22] = 1, 0  # with a hole
    ids[14:20, 14:20] = ids[:, 50:] = 2  # two components, one inside that hole
    ids[34:, :45] = 3
    segments = [
        Segment(
            i,
            k,
            CLASS_NAMES[k],
            0.5,
            (x.start, y.start, x.stop, y.stop),
            (ids == i).sum().item(),
            k != 1,
        )
        for i, k, (y, x) in zip((1, 2, 3), (0, 2, 1), ndimage.find_objects(ids), strict=True)
    ]
    image = Image.new("RGB", (60, 40))
    return Result(
        CLASS_NAMES, CLASS_INDEX_BY_ID[ids], ids, segments, None, (True, False, True), image
    )


RESULT = build_result()


@pytest.fixture
def dataset_saver(tmp_path):
    """A function that exports RESULT for three images and returns the output directory."""
    paths = [tmp_path / "inputs" / name for name in ("a.png", "a.jpg", "nested/b.png")]
    paths[-1].parent.mkdir(parents=True)
    for path in paths:
        RESULT.image.save(path)

    def save_images(format, **options):
        pairs = ((path, RESULT) for path in paths)
        save_dataset(pairs, format, tmp_path / "out", **{"images": tmp_path / "inputs"} | options)
        return tmp_path / "out"

    return save_images


@pytest.mark.parametrize("format", ["coco_panoptic", "COCO-instances", "yolo"])
def test_round_trip_preserves_holes_and_components(dataset_saver, format):
    output_directory = dataset_saver(format)
    dataset = (
        read_yolo(output_directory / "data.yaml", output_directory / "images")
        if format == "yolo"
        else read_coco(output_directory / "annotations.json", output_directory / "images")
    )
    assert dataset.vocabulary.labels == CLASS_NAMES
    assert len({record.image_path.resolve(strict=True) for record in dataset.records}) == 3
    for record in dataset.records:
        mismatch_count = (record.load_annotation().labels != RESULT.labels).sum()
        # pycocotools rounds a polygon's corners.
        assert mismatch_count <= (8 if format == "yolo" else 0)
    if format == "coco_panoptic":
        assert dataset.vocabulary.is_thing == RESULT.class_is_thing


@pytest.mark.parametrize(
    ("format", "labels"),
    [("coco_instances", "annotations.json"), ("yolo", "data.yaml"), ("labelme", "images")],
)
def test_round_trip_preserves_full_masks_of_overlapping_objects(result_saver, format, labels):
    output_directory = result_saver(format, pickle.loads(pickle.dumps(OVERLAPPING_RESULT)))
    dataset = read_custom_dataset(output_directory / "images", output_directory / labels, None, ())
    annotation = dataset.records[0].load_annotation()
    assert dataset.vocabulary.labels == OVERLAPPING_RESULT.class_names
    assert sorted(annotation.classes) == [0, 1, 2]
    for index, rle in zip(annotation.classes, annotation.full_masks, strict=True):
        assert (coco_mask.decode(rle) != MASKS[index]).sum() <= 0.05 * MASKS[index].sum()


def test_fully_occluded_object_is_exported_as_instance_but_not_as_panoptic_segment(tmp_path):
    regions = [
        Region(left, 5, np.ones((10, width), bool)) for left, width in ((0, 20), (0, 10), (10, 10))
    ]
    objects = zip(RESULT.segments, regions, strict=True)
    result = Result.from_regions(CLASS_NAMES, objects, 40, 60, keep_occluded=True)
    result = replace(result, class_is_thing=RESULT.class_is_thing, image=RESULT.image)
    for format in ("coco_instances", "coco_panoptic", "yolo"):
        save_dataset([(tmp_path / "a.png", result)], format, tmp_path / format, images=tmp_path)
    instances = COCO(tmp_path / "coco_instances/annotations.json").anns.values()
    assert [entry["area"] for entry in instances] == [200, 100, 100]
    assert len((tmp_path / "yolo/labels/a.txt").read_text().splitlines()) == 3
    panoptic = json.loads((tmp_path / "coco_panoptic/annotations.json").read_text())
    assert [entry["id"] for entry in panoptic["annotations"][0]["segments_info"]] == [2, 3]


def test_pycocotools_reads_instances_with_custom_ids(dataset_saver):
    coco = COCO(dataset_saver("coco_instances", ids=[7, 0, 3]) / "annotations.json")
    entries = coco.loadAnns(coco.getAnnIds(imgIds=3))
    assert coco.imgs[3]["file_name"] == "nested/b.png"
    assert [entry["category_id"] for entry in entries] == [7, 3, 0]
    for id_, entry in enumerate(entries, 1):
        assert (coco.annToMask(entry) == (RESULT.segment_map == id_)).all()
        assert coco_mask.toBbox(entry["segmentation"]).tolist() == entry["bbox"]


def test_supervision_reads_yolo(dataset_saver):
    from supervision import DetectionDataset

    output_directory = dataset_saver("yolo")
    paths = (
        str(output_directory / name) for name in ("images/nested", "labels/nested", "data.yaml")
    )
    dataset = DetectionDataset.from_yolo(*paths, force_masks=True)
    (detections,) = dataset.annotations.values()
    assert (dataset.classes, detections.class_id.tolist()) == (list(CLASS_NAMES), [0, 2, 1])
    assert detections.mask[0, 8, 8]
    assert not detections.mask[0, 17, 17]


@pytest.mark.parametrize("format", ["coco_instances", "coco_panoptic"])
@pytest.mark.parametrize("ids", [None, [7, 0, 3]])
def test_datumaro_reads_every_coco_image_and_label(dataset_saver, format, ids):
    import datumaro

    dataset = datumaro.Dataset.import_from(str(dataset_saver(format, ids=ids)), format)
    labels = dataset.categories()[datumaro.AnnotationType.label]
    assert sorted(item.id for item in dataset) == ["a", "a.jpg", "nested/b"]
    for item in dataset:
        assert item.media.data.shape == (40, 60, 3)
        masks = [a for a in item.annotations if a.type == datumaro.AnnotationType.mask]
        masks_by_name = {labels[mask.label].name: mask.image for mask in masks}
        assert masks_by_name.keys() == set(CLASS_NAMES)
        for index, name in enumerate(CLASS_NAMES):
            assert np.array_equal(masks_by_name[name], np.equal(RESULT.labels, index))


def test_datumaro_reads_duplicate_names_and_default_subdirectory(tmp_path):
    import datumaro

    result = replace(RESULT, class_names=("door", "sky", "door"))
    pairs = [(tmp_path / name, result) for name in ("default/a.jpg", "b.jpg")]
    save_dataset(pairs, "coco_instances", tmp_path / "out", images=tmp_path)
    dataset = datumaro.Dataset.import_from(str(tmp_path / "out"), "coco")
    assert [item.media.data.shape for item in dataset] == [(40, 60, 3)] * 2
    labels = dataset.categories()[datumaro.AnnotationType.label]
    assert [label.name for label in labels] == ["door", "sky", "door (2)"]


def test_supervision_reads_coco(dataset_saver):
    from supervision import DetectionDataset

    output_directory = dataset_saver("coco_instances", ids=[7, 0, 3])
    dataset = DetectionDataset.from_coco(
        str(output_directory / "images"),
        str(output_directory / "annotations/instances_default.json"),
        force_masks=True,
    )
    assert len(dataset) == 3
    for _, image, detections in dataset:
        assert image.shape == (40, 60, 3)
        names = [dataset.classes[k] for k in detections.class_id]
        assert names == [segment.name for segment in RESULT.segments]
        assert np.array_equal(detections.mask, [RESULT.segment_map == id_ for id_ in (1, 2, 3)])


@pytest.mark.parametrize("format", ["yolo", "coco_instances"])
def test_overwriting_image_copy_leaves_source_unchanged(dataset_saver, tmp_path, format):
    original = (tmp_path / "inputs/a.png").read_bytes()
    copy = dataset_saver(format) / "images/a.png"
    assert copy.read_bytes() == original
    copy.write_bytes(b"repaired")
    assert (tmp_path / "inputs/a.png").read_bytes() == original


def test_yolo_paths_follow_ultralytics_rules(tmp_path):
    """Follow `get_img_files` and `img2label_paths` of Ultralytics 8.4."""
    names = ["images/a.jpg", "b.gif", "c\nd.png", os.fsdecode(b"\xff.png"), "e" * 250 + ".jpeg"]
    (tmp_path / "images").mkdir()
    for name in names:
        RESULT.image.save(tmp_path / name)
    output_directory = tmp_path / "out"
    save_dataset(
        [(tmp_path / name, RESULT) for name in names], "yolo", output_directory, images=tmp_path
    )
    settings = yaml.safe_load((output_directory / "data.yaml").read_bytes())
    train, val = (
        (output_directory / settings[key]).read_text("utf-8").splitlines()
        for key in ("train", "val")
    )
    assert train
    assert val
    assert len({*train, *val}) == len(train + val) == len(names)
    for line in train + val:
        image = line.replace("./", f"{output_directory}/", 1)
        assert Image.open(image).format in ("JPEG", "PNG")
        labels = "/labels/".join(image.rsplit("/images/", 1)).rsplit(".", 1)[0] + ".txt"
        assert len(Path(labels).read_text().splitlines()) == 3


def test_split_images_is_stable_when_images_are_added():
    names = [f"{number}.jpg" for number in range(2000)]
    small_split, large_split = split_images(names[:50]), split_images(names[::-1])
    assert set(small_split["val"]) < set(large_split["val"])
    assert set(small_split["train"]) < set(large_split["train"])
    assert sorted(large_split["train"] + large_split["val"]) == sorted(names)
    assert len(large_split["val"]) == pytest.approx(400, abs=50)
    assert [len(split) for split in split_images(names[:2]).values()] == [1, 1]


def test_save_dataset_is_atomic_and_rejects_nonempty_directory(dataset_saver, tmp_path):
    with pytest.raises(InputError, match="is not in"):
        dataset_saver("yolo", images=tmp_path / "inputs/nested")
    assert [path.name for path in tmp_path.iterdir()] == ["inputs"]
    content = json.loads((dataset_saver("coco_panoptic") / "annotations.json").read_text())
    assert len({entry["file_name"] for entry in content["annotations"]}) == 3
    with pytest.raises(InputError, match="not empty"):
        dataset_saver("yolo")


@pytest.mark.parametrize("line", ["0 0.5 0.5 0.2 0.2", "3 0 0 1 0 1 1", "0 0 0 50 0 50 30", "x"])
def test_read_yolo_reports_invalid_line_number(dataset_saver, line):
    output_directory = dataset_saver("yolo")
    (output_directory / "labels/nested/b.txt").write_text(f"\n{line}\n")
    dataset = read_yolo(output_directory / "data.yaml", output_directory / "images/nested")
    with pytest.raises(InputError, match=r"Line 2 of .*b\.txt"):
        dataset.records[0].load_annotation()
