"""Tests of finding moved and renamed images by their hash."""

import json

import pytest
from PIL import Image

from tests.server.helpers import build_box_object, run_export, save_objects

NAMES = ("1.bmp", "2.bmp", "3.bmp")


@pytest.fixture
def annotated_client(client, image_directory):
    """Three files of equal size. Each has one object that is named after the file."""
    for index, name in enumerate(NAMES):
        Image.new("L", (9, 9), index).save(image_directory / name)
        item = build_box_object("a", name, (0, 0, 5, 5), (9, 9))
        save_objects(client, name, [item], checked=True)
    return client


@pytest.mark.parametrize(
    "new_names",
    [
        ("more/1.bmp", "renamed.bmp", "3.bmp"),
        ("2.bmp", "3.bmp", "4.bmp"),
        ("2.bmp", "3.bmp", "1.bmp"),
    ],
)
def test_export_follows_moved_images(annotated_client, image_directory, new_names):
    staged_paths = [(image_directory / name).rename(image_directory / f".{name}") for name in NAMES]
    for path, name in zip(staged_paths, new_names, strict=True):
        path.rename(image_directory / name)
    archive, warnings = run_export(annotated_client, "coco_instances")
    coco = json.loads(archive.read("annotations.json"))
    file_names = {image["id"]: image["file_name"] for image in coco["images"]}
    class_names = {category["id"]: category["name"] for category in coco["categories"]}
    actual = {
        class_names[entry["category_id"]]: file_names[entry["image_id"]]
        for entry in coco["annotations"]
    }
    assert (actual, warnings) == (dict(zip(NAMES, new_names, strict=True)), [])


def test_overwritten_image_is_reported_and_keeps_its_annotations(annotated_client, image_directory):
    overwritten_bytes = (image_directory / "2.bmp").read_bytes()
    (image_directory / "1.bmp").replace(image_directory / "2.bmp")
    [warning] = run_export(annotated_client, "coco_instances")[1]
    assert "is left out: There is no photo" in warning
    (image_directory / "restored.bmp").write_bytes(overwritten_bytes)
    assert run_export(annotated_client, "coco_instances")[1] == []
    annotations = annotated_client.get("/annotations?image_key=restored.bmp").json()
    assert annotations["objects"][0]["name"] == "2.bmp"
