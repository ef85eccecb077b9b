"""Corrections to stored results, as they reach the exports and visualizations of a rerun."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
from PIL import Image
from pycocotools.coco import COCO

from eovsam.data.io.images import read_label_values

# The mock finds one cat, with id 1, in the left 225 columns of the 451x300 image.
ARGUMENTS = "images", "--classes", "dog, cat", "--output", "out"
FORMAT_ARGUMENTS = "--format", "csv,coco_panoptic,coco_instances,yolo"
CAT_AREA, PATCH = 225 * 300, np.s_[100:200, 300:400]


def paint_map(path, window, value, mode="P"):
    """Set the indices in `window`, and save the map in `mode` as an image editor would."""
    image = Image.open(path)
    values = np.array(image)
    values[window] = value
    edited = Image.fromarray(values)
    if mode != "L":
        edited.putpalette(image.getpalette())
    edited.convert(mode).save(path)


def read_objects():
    with open("out/csv/objects.csv", encoding="utf-8-sig") as file:
        return [(row["name"], int(row["area"]), int(row["x1"])) for row in csv.DictReader(file)]


def measure_detail(path):
    """Return the mean difference between neighboring pixels inside `PATCH`."""
    return np.abs(np.diff(np.asarray(Image.open(path).convert("L"), float)[PATCH])).mean()


@pytest.mark.parametrize(
    ("directory", "value", "mode", "expected"),
    [
        ("segments", 1, "P", [("cat", CAT_AREA + 10_000, 400)]),
        ("segments", 1, "RGBA", [("cat", CAT_AREA + 10_000, 400)]),
        ("labels", 0, "L", [("cat", CAT_AREA, 225), ("dog", 10_000, 400)]),
        ("labels", 1, "RGB", [("cat", CAT_AREA, 225), ("cat", 10_000, 400)]),
    ],
)
def test_painted_pixels_reach_every_export(mocked_command, directory, value, mode, expected):
    mocked_command(*ARGUMENTS, *FORMAT_ARGUMENTS)
    paint_map(f"out/{directory}/cat.png", PATCH, value, mode)
    edited_bytes = Path(f"out/{directory}/cat.png").read_bytes()
    mocked_command(*ARGUMENTS, *FORMAT_ARGUMENTS)
    assert read_objects() == expected
    areas = [area for _, area, _ in expected]
    coco = COCO("out/coco_instances/annotations.json")
    assert [coco.annToMask(entry).sum() for entry in coco.anns.values()] == areas
    panoptic = json.loads(Path("out/coco_panoptic/annotations.json").read_text())["annotations"][0]
    ids = read_label_values(Path("out/coco_panoptic/annotations", panoptic["file_name"]))
    assert [entry["area"] for entry in panoptic["segments_info"]] == areas
    assert np.bincount(ids.ravel())[1:].tolist() == areas
    assert f"{400 / 451:.6f}" in Path("out/yolo/labels/cat.txt").read_text()
    summary = json.loads(Path("out/eovsam-summary.json").read_text())
    assert sum(entry["objects"] for entry in summary) == len(expected)
    labels = read_label_values(Path("out/labels/cat.png"))
    assert (labels[PATCH] != labels[0, -1]).all()  # the top right pixel is unlabeled
    assert Path(f"out/{directory}/cat.png").read_bytes() == edited_bytes
    output = mocked_command(*ARGUMENTS, *FORMAT_ARGUMENTS)
    assert output.count("is up to date") == 4
    assert "1 done before" in output


@pytest.mark.parametrize(
    ("directory", "flag"), [("segments", "--blur"), ("labels", "--high-recall")]
)
def test_painted_pixels_reach_existing_blurred_copy(mocked_command, directory, flag):
    mocked_command(*ARGUMENTS, "--blur")
    assert measure_detail("out/blurred/cat.jpg") > 2
    paint_map(f"out/{directory}/cat.png", PATCH, 1)
    mocked_command(*ARGUMENTS, flag)
    assert measure_detail("out/blurred/cat.jpg") < 0.7


def test_correction_survives_rewrite_of_other_map(mocked_command):
    mocked_command(*ARGUMENTS, "--blur")
    paint_map("out/segments/cat.png", PATCH, 1)
    Path("out/labels/cat.png").unlink()
    assert "1 segmented" in mocked_command(*ARGUMENTS, "--blur")
    assert measure_detail("out/blurred/cat.jpg") < 0.7
    assert "1 done before" in mocked_command(*ARGUMENTS, "--blur")


def test_reverted_correction_restores_label_map(mocked_command):
    mocked_command(*ARGUMENTS, "--format", "csv")
    original_bytes = Path("out/labels/cat.png").read_bytes()
    paint_map("out/segments/cat.png", PATCH, 1)
    assert "csv still holds the earlier results" in mocked_command(*ARGUMENTS)
    assert Path("out/labels/cat.png").read_bytes() != original_bytes
    paint_map("out/segments/cat.png", PATCH, 0)
    mocked_command(*ARGUMENTS)
    assert Path("out/labels/cat.png").read_bytes() == original_bytes


def test_reordered_palette_changes_no_pixel(mocked_command):
    mocked_command(*ARGUMENTS)
    Image.open("out/labels/cat.png").convert("RGB").quantize().save("out/labels/cat.png")
    mocked_command(*ARGUMENTS, "--format", "csv")
    assert read_objects() == [("cat", CAT_AREA, 225)]


def test_corrections_in_geotiff_reach_exports(mocked_command):
    Path("images/cat.pgw").write_text("1\n0\n0\n-1\n100\n200\n")
    mocked_command(*ARGUMENTS)
    with rasterio.open("out/segments/cat.tif", "r+") as dataset:
        dataset.write(np.ones((100, 100), np.uint8), 1, window=((100, 200), (300, 400)))
    mocked_command(*ARGUMENTS, "--format", "csv")
    assert read_objects() == [("cat", CAT_AREA + 10_000, 400)]
    with rasterio.open("out/labels/cat.tif") as dataset:
        assert (dataset.read(1)[PATCH] == 1).all()
        assert dataset.transform.c == 99.5


@pytest.mark.parametrize(
    ("directory", "image", "message"),
    [
        ("labels", Image.new("L", (451, 300), 7), "has the value 7"),
        ("labels", Image.new("L", (45, 30)), "is 45x30"),
        ("segments", Image.new("RGB", (451, 300), (9, 200, 9)), "not in its palette"),
    ],
)
def test_invalid_correction_is_reported(mocked_command, directory, image, message):
    mocked_command(*ARGUMENTS)
    image.save(f"out/{directory}/cat.png")
    assert message in " ".join(mocked_command(*ARGUMENTS, exit_code=1).split())
