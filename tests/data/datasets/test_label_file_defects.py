"""Label files with the defects and variations that annotation tools produce."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from eovsam.data.dataset import find_record_error
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.errors import InputError

CORNERS = [[10, 10], [30, 10], [30, 30], [10, 30]]  # 400 pixels
COORDINATES = np.ravel(CORNERS).tolist()
YOLO_LINE = "0 " + " ".join(map(str, (np.array(CORNERS) / (64, 48)).ravel())) + "\n"
SHAPE = {"label": "box", "points": CORNERS}


@pytest.fixture
def read_dataset(tmp_path):
    """Return a function that writes `files`, in which None is an image, and reads the dataset."""

    def write_and_read(files, images, labels):
        for name, content in ({"data.yaml": "names: [box]"} | files).items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                Image.new("RGB", (64, 48)).save(path)
            else:
                path.write_text(content if isinstance(content, str) else json.dumps(content))
        return read_custom_dataset(tmp_path / images, tmp_path / labels, None, ())

    return write_and_read


def get_areas(dataset):
    """Return the visible area of each object, by image name."""
    assert [find_record_error(record) for record in dataset.records] == [None] * len(
        dataset.records
    )
    annotations = {record.image_path.name: record.load_annotation() for record in dataset.records}
    return {
        name: np.bincount(labels.segment_map.ravel(), minlength=len(labels.classes) + 1)[
            1:
        ].tolist()
        for name, labels in annotations.items()
    }


def build_coco(segmentations, file_names=("a.png",), **image_fields):
    return {
        "images": [
            {"id": index, "file_name": name, "width": 64, "height": 48} | image_fields
            for index, name in enumerate(file_names)
        ],
        "categories": [{"id": 1, "name": "box"}],
        "annotations": [
            {"id": 7 + index, "image_id": 0, "category_id": 1, "segmentation": segmentation}
            for index, segmentation in enumerate(segmentations)
        ],
    }


@pytest.mark.parametrize(
    "segmentation", [CORNERS, [CORNERS], COORDINATES, [list(map(str, COORDINATES))]]
)
def test_coco_polygon_forms_give_same_mask(read_dataset, segmentation):
    files = {"images/a.png": None, "a.json": build_coco([segmentation])}
    assert get_areas(read_dataset(files, "images", "a.json")) == {"a.png": [400]}


@pytest.mark.parametrize("value", [None, float("nan"), float("inf"), 1e12, -1e9, "x"])
def test_invalid_coordinate_is_named(read_dataset, value):
    files = {"images/a.png": None, "a.json": build_coco([[[value, *COORDINATES[1:]]]])}
    with pytest.raises(InputError, match=r"a\.json: in annotation 7, the coordinate"):
        read_dataset(files, "images", "a.json")


@pytest.mark.parametrize("shape_type", ["polygon", "circle", "line"])
@pytest.mark.parametrize("value", [None, float("nan"), 1e12])
def test_invalid_labelme_coordinate_is_named(read_dataset, shape_type, value):
    shape = SHAPE | {"shape_type": shape_type, "points": [[value, 1], [5, 5]]}
    files = {"data/a.png": None, "data/a.json": {"shapes": [shape]}}
    with pytest.raises(InputError, match=r"a\.json.*(points|coordinate)"):
        read_dataset(files, "data", "data").records[0].load_annotation()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (build_coco([[COORDINATES[:-1]]]), "odd number of coordinates"),
        (build_coco([CORNERS], height=10**7), "image 0 is 64x10000000"),
        (build_coco([{"size": [48, 64], "counts": [-1, 3073]}]), "RLE.counts"),
        (build_coco([CORNERS], ["/x/a.png", "/y/a.png"]), "both match"),
        ([{"id": 1, "annotations": []}], "From Label Studio, export as COCO"),
    ],
)
def test_invalid_coco_file_is_rejected(read_dataset, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        dataset = read_dataset({"images/a.png": None, "a.json": content}, "images", "a.json")
        dataset.records[0].load_annotation()


@pytest.mark.parametrize(
    "file_name",
    [
        r"..\..\label-studio\media\upload\4\a b.png",
        "/data/upload/4/0a1b2c3d-a b.png",
        "https://example.invalid/bucket/a%20b.png",
    ],
)
def test_external_file_name_resolves_by_base_name(read_dataset, file_name):
    files = {"images/day/a b.png": None, "a.json": build_coco([CORNERS], [file_name])}
    assert get_areas(read_dataset(files, "images", "a.json")) == {"a b.png": [400]}


def test_ambiguous_base_name_resolves_by_directory_or_fails(read_dataset, tmp_path):
    content = build_coco([CORNERS], ["/old/night/a.png", "/old/a.png"])
    files = {"images/day/a.png": None, "images/night/a.png": None, "a.json": content}
    first, second = read_dataset(files, "images", "a.json").records
    assert first.image_path == tmp_path / "images/night/a.png"
    assert "No such file" in find_record_error(second)


def test_empty_and_repeated_objects_are_reported(read_dataset, caplog):
    files = {"images/a.png": None, "a.json": build_coco([CORNERS, [[1, 1, 8, 8]], COORDINATES])}
    assert get_areas(read_dataset(files, "images", "a.json")) == {"a.png": [400]}
    assert caplog.text.count("Skipping 2 of the 3 objects") == 1


def test_yolo_finds_every_label_and_reports_unpaired_files(read_dataset, caplog):
    files = {
        **dict.fromkeys(["data/a.png", "data/d.png", "data/b/images/b.png", "data/Images/c.png"]),
        **dict.fromkeys(["data/a.txt", "data/b/images/b.txt", "data/orphan.txt"], YOLO_LINE),
        "data/labels/c.TXT": 2 * YOLO_LINE,
        "data/classes.txt": "box",
    }
    areas = get_areas(read_dataset(files, "data", "data.yaml"))
    assert areas == {"a.png": [400], "b.png": [400], "c.png": [400], "d.png": []}
    assert re.search(r"1 image\(s\) have no label file.*d\.png", caplog.text)
    assert re.search(r"1 label file\(s\) with no image.*orphan\.txt", caplog.text)


@pytest.mark.parametrize("shape_type", [None, "rotation", "quadrilateral", "rectangle"])
def test_labelme_without_image_size_reads_polygon_shapes(read_dataset, shape_type):
    files = {"data/a.png": None, "data/a.JSON": {"shapes": [SHAPE | {"shape_type": shape_type}]}}
    assert get_areas(read_dataset(files, "data", "data")) == {"a.png": [400]}


@pytest.mark.parametrize("reference", ["../images/day/b.png", r"C:\old\b.png", None])
def test_labelme_flat_directory_pairs_nested_image(read_dataset, reference):
    files = {
        **dict.fromkeys(["images/a.png", "images/day/b.png"]),
        "labels/a.json": {"shapes": [SHAPE]},
        "labels/b.json": {"shapes": [SHAPE], "imagePath": reference},
        "labels/classes.json": ["box"],
    }
    assert get_areas(read_dataset(files, "images", "labels")) == {"a.png": [400], "b.png": [400]}


def test_unpaired_labelme_file_is_reported(read_dataset, caplog):
    files = {
        **dict.fromkeys(["images/a.png", "test/b.png"]),
        "labels/a.json": {"shapes": [SHAPE]},
        "labels/b.json": {"shapes": [SHAPE], "imagePath": "../test/b.png"},
    }
    assert get_areas(read_dataset(files, "images", "labels")) == {"a.png": [400]}
    assert re.search(r"Skipping .*b\.json", caplog.text)
    with pytest.raises(InputError, match=r"c\.json has no image"):
        read_dataset({"labels/c.json": {"shapes": [SHAPE]}}, "images", "labels")
