"""Tests of dataset exports from the annotation page."""

import json
import tempfile

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from eovsam.data.dataset import read_record
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.server.annotation.archives import STAGING_DIRECTORY_NAME
from tests.server.helpers import build_box_object, create_page_client, run_export, save_objects

IMAGE_SIZE = 600, 5000  # height and width; wider than the page's preview
BOXES = {"cat": (100, 100, 4900, 500), "dog": (200, 150, 301, 251)}


@pytest.fixture
def annotated_client(client, image_directory):
    """A project with one checked image, in which a dog overlaps a cat. Only `cat` is listed."""
    Image.new("RGB", IMAGE_SIZE[::-1], "teal").save(image_directory / "wide.png")
    client.post("/classes", json={"text": "cat"})
    objects = [build_box_object(name, name, box, IMAGE_SIZE) for name, box in BOXES.items()]
    save_objects(client, "wide.png", objects, checked=True)
    return client


def test_coco_instances_export_keeps_overlapping_full_resolution_masks(annotated_client):
    coco = json.loads(run_export(annotated_client, "coco_instances")[0].read("annotations.json"))
    assert [category["name"] for category in coco["categories"]] == ["cat", "dog"]
    assert [image["file_name"] for image in coco["images"]] == ["wide.png"]
    areas = [coco_mask.area(entry["segmentation"]) for entry in coco["annotations"]]
    assert areas == [4800 * 400, 101 * 101]


def test_masks_and_yolo_exports_match_stored_objects(annotated_client):
    archive = run_export(annotated_client, "masks")[0]
    expected = np.full(IMAGE_SIZE, 255)
    expected[100:500, 100:4900], expected[150:251, 200:301] = 0, 1
    assert np.array_equal(Image.open(archive.open("labels/wide.png")), expected)
    assert json.loads(archive.read("classes.json")) == ["cat", "dog"]
    lines = run_export(annotated_client, "yolo")[0].read("labels/wide.txt").splitlines()
    class_index, *coordinates = map(float, lines[1].split())
    points = np.reshape(coordinates, (-1, 2)) * IMAGE_SIZE[::-1]
    actual = [class_index, *points.min(0), *points.max(0)]
    assert actual == pytest.approx([1, *BOXES["dog"]], abs=0.01)


@pytest.mark.parametrize(
    ("export_format", "labels_name"),
    [
        ("coco_instances", "annotations.json"),
        ("coco_panoptic", "annotations.json"),
        ("yolo", "data.yaml"),
        ("masks", "labels"),
    ],
)
def test_export_loads_as_training_dataset(annotated_client, tmp_path, export_format, labels_name):
    directory = tmp_path / "export"
    run_export(annotated_client, export_format)[0].extractall(directory)
    classes_path = directory / "classes.json" if export_format == "masks" else None
    dataset = read_custom_dataset(directory / "images", directory / labels_name, classes_path, ())
    [record] = dataset.records
    assert sorted(record.load_annotation().classes.tolist()) == [0, 1]


@pytest.mark.parametrize("export_format", ["coco_instances", "coco_panoptic"])
def test_export_of_converted_and_rotated_images_loads_for_training(
    client, image_directory, tmp_path, export_format
):
    upright = Image.new("RGB", (48, 32))
    upright.paste("white", (0, 0, 16, 16))
    file_names = ["a.gif", "a.png", "b.heic", "c.avif", "d.jfif", "rotated.jpg"]
    for name in ("a.gif", "a.png", "c.avif", "d.jfif"):
        upright.save(image_directory / name)
    pillow_heif.from_pillow(upright).save(image_directory / "b.heic")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    upright.rotate(90, expand=True).save(image_directory / "rotated.jpg", exif=exif)
    for name in file_names:
        item = build_box_object("a", "cat", (0, 0, 16, 16), (32, 48))
        save_objects(client, name, [item], checked=True)

    directory = tmp_path / "export"
    run_export(client, export_format)[0].extractall(directory)
    dataset = read_custom_dataset(directory / "images", directory / "annotations.json", None, ())
    assert len(dataset.records) == len(file_names)
    for record in dataset.records:
        image, annotation = read_record(record)
        is_object = annotation.labels == 0
        assert np.array_equal(np.asarray(image)[..., 0] > 127, is_object)
        with Image.open(record.image_path) as stored:  # Pillow ignores the EXIF orientation
            assert np.array_equal(np.asarray(stored.convert("L")) > 127, is_object)


def test_cutouts_export_has_full_resolution(annotated_client):
    archive = run_export(annotated_client, "cutouts")[0]
    images = [
        Image.open(archive.open(name)) for name in archive.namelist() if name.endswith(".png")
    ]
    actual = sorted((image.mode, image.size) for image in images)
    assert actual == [("RGBA", (101, 101)), ("RGBA", (4800, 400))]


def test_export_all_adds_suggestions_and_reports_skipped_images(annotated_client, image_directory):
    (image_directory / "bad.png").write_text("not an image")
    Image.new("RGB", (9, 9)).save(image_directory / "wide.png")
    archive, warnings = run_export(annotated_client, "coco_instances", "all")
    coco = json.loads(archive.read("annotations.json"))
    assert [image["file_name"] for image in coco["images"]] == ["cat.jpg", "more/person.tif"]
    assert (coco["annotations"][0]["image_id"], coco["annotations"][0]["category_id"]) == (1, 1)
    assert "bad.png is left out" in warnings[0] and "has changed since" in warnings[1]


def test_fully_occluded_object_is_exported_or_reported(client):
    boxes = (0, 0, 40, 20), (0, 0, 20, 20), (20, 0, 40, 20)
    objects = [build_box_object(str(index), "cat", box) for index, box in enumerate(boxes)]
    save_objects(client, "cat.jpg", objects, checked=True)
    archive, warnings = run_export(client, "coco_instances")
    entries = json.loads(archive.read("annotations.json"))["annotations"]
    assert [entry["segmentation"] for entry in entries] == [item.mask.rle for item in objects]
    assert (entries[0]["area"], entries[0]["bbox"], warnings) == (800, [0, 0, 40, 20], [])
    assert len(run_export(client, "yolo")[0].read("labels/cat.txt").splitlines()) == 3
    assert "left out 1" in run_export(client, "coco_panoptic")[1][0]


def test_export_leaves_no_named_temporary_file(
    executor, image_directory, store, tmp_path, monkeypatch
):
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    staging_directory = store.directory / STAGING_DIRECTORY_NAME
    (staging_directory / "dataset").mkdir(parents=True)  # as a killed process leaves it
    with create_page_client(executor, image_directory) as client:
        assert not staging_directory.exists()
        save_objects(client, "cat.jpg", [build_box_object("a", "cat", (0, 0, 9, 9))], checked=True)
        assert run_export(client, "coco_instances")[0].testzip() is None
        assert list(temporary_directory.iterdir()) == []
        assert not staging_directory.exists()


@pytest.mark.parametrize("export_format", ["coco_panoptic", "cutouts"])
@pytest.mark.parametrize("subdirectory", ["", "export"])
def test_extracted_export_is_not_listed_as_images(
    client, image_directory, export_format, subdirectory
):
    save_objects(client, "cat.jpg", [build_box_object("a", "cat", (0, 0, 9, 9))], checked=True)
    run_export(client, export_format)[0].extractall(image_directory / subdirectory)
    names = [image["name"] for image in client.get("/project").json()["images"]]
    assert names == ["cat.jpg", "more/person.tif"]
