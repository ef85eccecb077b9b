"""Reading the exports of annotation tools, each of which contains the same dog mask."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from eovsam.data.dataset import find_record_error, read_record
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_builtin_vocabulary
from eovsam.text.class_list_file import read_class_file

DOG_MASK = np.zeros((20, 40), bool)
DOG_MASK[5:15, 10:30] = True
CORNERS = [[10, 5], [30, 5], [30, 15], [10, 15]]
IMAGE_ENTRY = {"id": 1, "file_name": "a.jpg", "height": 20, "width": 40}
POLYGON_ENTRY = {"image_id": 1, "category_id": 1, "segmentation": [np.ravel(CORNERS).tolist()]}
TRIANGLE_ENTRY = POLYGON_ENTRY | {"segmentation": [[0, 0, 4, 0, 4, 4]]}
RLE_COUNTS = [205, *[10, 10] * 19, 10, 205]
RLE_ENTRY = POLYGON_ENTRY | {"iscrowd": 1, "segmentation": {"size": [20, 40], "counts": RLE_COUNTS}}
ROBOFLOW_CATEGORIES = [
    {"id": 0, "name": "dogs", "supercategory": "none"},
    {"id": 1, "name": "dog", "supercategory": "dogs"},
]
LABELME_CLASSES = "__ignore__\n_background_\ndog"


@pytest.fixture(autouse=True)
def root(tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    Image.new("RGB", (40, 20)).save(tmp_path / "images/a.jpg")
    return tmp_path


def read_dataset(root, labels, classes=None, ignored=(), images="images"):
    if classes:
        (root / "classes.txt").write_text(classes)
    return read_custom_dataset(
        root / images, root / labels, classes and root / "classes.txt", ignored
    )


def build_coco_dataset(root, **overrides):
    defaults = {
        "images": [IMAGE_ENTRY],
        "annotations": [POLYGON_ENTRY],
        "categories": [{"id": 1, "name": "dog"}],
    }
    (root / "a.json").write_text(json.dumps(defaults | overrides))
    return read_dataset(root, "a.json")


def build_labelme_dataset(root, shapes, classes=None, directory="images"):
    content = {"shapes": shapes, "imagePath": "..\\a.jpg", "imageHeight": 20, "imageWidth": 40}
    (root / directory / "a.json").write_text(json.dumps(content))
    return read_dataset(root, directory, classes)


def build_shape(points, shape_type="polygon", label="dog", **extra_fields):
    return {
        "label": label,
        "points": points,
        "shape_type": shape_type,
        "group_id": None,
    } | extra_fields


def read_single_annotation(dataset):
    (record,) = dataset.records
    return read_record(record)[1]


def assert_one_dog(dataset):
    annotation = read_single_annotation(dataset)
    assert dataset.vocabulary.labels == ("dog",)
    assert (annotation.classes.tolist(), annotation.is_crowd.tolist()) == ([0], [False])
    assert (annotation.segment_map == DOG_MASK).all()
    assert (coco_mask.decode(annotation.full_masks[0]) == DOG_MASK).all()


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"categories": ROBOFLOW_CATEGORIES},
        {"categories": [{"id": 0, "name": "_background_"}, {"id": 1, "name": "dog"}]},
        {"annotations": [RLE_ENTRY]},
        {"images": [IMAGE_ENTRY | {"file_name": "images\\a.jpg"}]},
        {"images": [IMAGE_ENTRY | {"file_name": "C:\\Users\\me\\images\\a.jpg"}]},
        {"images": [IMAGE_ENTRY | {"file_name": "..\\images\\a.jpg"}]},
        {"images": [IMAGE_ENTRY | {"height": "20", "width": 40.0}]},
        {"annotations": [POLYGON_ENTRY | {"image_id": "1", "category_id": 1.0, "iscrowd": "0"}]},
        {
            "annotations": [
                RLE_ENTRY | {"segmentation": {"size": ["20", 40.0], "counts": RLE_COUNTS}}
            ]
        },
        {"annotations": [POLYGON_ENTRY | {"segmentation": [[1, 1, 8, 8]]}, POLYGON_ENTRY]},
        {"annotations": [POLYGON_ENTRY | {"segmentation": [[1, 1, 4, 1, 8, 1]]}, POLYGON_ENTRY]},
    ],
)
def test_coco_variants_decode_to_same_mask(root, overrides):
    assert_one_dog(build_coco_dataset(root, **overrides))


def test_coco_with_ade20k_names_keeps_commas_and_gains_synonyms(root):
    ade = load_builtin_vocabulary("ade20k_instance")
    categories = [{"id": k, "name": label} for k, label in enumerate(ade.labels)]
    vocabulary = build_coco_dataset(root, categories=categories).vocabulary
    assert vocabulary.synonyms == ade.synonyms
    assert any("," in label for label in vocabulary.labels)


def test_coco_file_name_keeps_unrelated_directory(root):
    (record,) = build_coco_dataset(
        root, images=[IMAGE_ENTRY | {"file_name": "night\\a.jpg"}]
    ).records
    assert record.image_path == root / "images/night/a.jpg"


def test_roboflow_project_category_is_dropped_unless_used(root):
    build_coco_dataset(root, categories=ROBOFLOW_CATEGORIES)
    classes = read_class_file(root / "a.json")
    assert (classes.labels, classes.ids) == (("dog",), (1,))
    dataset = build_coco_dataset(
        root, categories=ROBOFLOW_CATEGORIES, annotations=[POLYGON_ENTRY | {"category_id": 0}]
    )
    assert dataset.vocabulary.labels == read_class_file(root / "a.json").labels == ("dogs", "dog")


@pytest.mark.parametrize(
    ("overrides", "is_crowd"),
    [
        ({"annotations": [TRIANGLE_ENTRY, RLE_ENTRY]}, True),
        ({"annotations": [TRIANGLE_ENTRY, RLE_ENTRY | {"attributes": {"occluded": False}}]}, False),
        (
            {
                "annotations": [TRIANGLE_ENTRY, RLE_ENTRY],
                "licenses": [{"name": "", "id": 0, "url": ""}],
            },
            False,
        ),
    ],
)
def test_iscrowd_is_ignored_only_in_cvat_files(root, overrides, is_crowd):
    assert read_single_annotation(build_coco_dataset(root, **overrides)).is_crowd.tolist() == [
        False,
        is_crowd,
    ]


@pytest.mark.parametrize(
    ("image", "labels", "image_directory"),
    [
        ("train/images/a.jpg", "train/labels/a.txt", "train"),  # Roboflow
        ("train/images/a.jpg", "train/labels/a.txt", "train/images"),
        ("images/train/a.jpg", "labels/train/a.txt", "images/train"),  # Ultralytics and CVAT
        ("data/a.jpg", "data/a.txt", "data"),
    ],
)
def test_yolo_layouts_decode_to_same_mask(root, image, labels, image_directory):
    for name in (image, labels):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / "images/a.jpg").rename(root / image)
    (root / labels).write_text("0 0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75\r\n")
    (root / "data.yaml").write_text("nc: 1\nnames:\n  0: dog\n")
    assert_one_dog(read_dataset(root, "data.yaml", images=image_directory))


def encode_mask_crop():
    Image.new("L", (20, 10), 1).save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


@pytest.mark.parametrize(
    "shapes",
    [
        [
            build_shape(CORNERS),
            build_shape([[1, 1]], "point", "nose"),
            build_shape([[1, 1], [8, 8]]),
        ],
        [build_shape([[30, 15], [10, 5]], "rectangle")],
        [build_shape([[10, 5], [29, 14]], "mask", mask=encode_mask_crop())],
        [build_shape([[x, 5], [x + 10, 15]], "rectangle", group_id=0) for x in (10, 20)],
        [
            build_shape([[10, 5], [35, 15]], "rectangle"),
            build_shape([[30, 0], [40, 20]], "rectangle", "_background_"),
        ],
    ],
)
@pytest.mark.parametrize(("classes", "directory"), [(None, "images"), (LABELME_CLASSES, "labels")])
def test_labelme_shapes_decode_to_same_mask(root, shapes, classes, directory):
    Image.new("RGB", (4, 4)).save(root / "images/not labeled yet.png")
    assert_one_dog(build_labelme_dataset(root, shapes, classes, directory))


def test_labelme_circle_and_line_have_expected_area(root):
    shapes = [build_shape([[8, 10], [8, 16]], "circle"), build_shape([[20, 10], [39, 10]], "line")]
    areas = coco_mask.area(
        list(read_single_annotation(build_labelme_dataset(root, shapes)).full_masks)
    )
    assert areas.tolist() == pytest.approx([np.pi * 6.5**2, 20 * 10], rel=0.05)


def test_labelme_errors_name_the_cause(root):
    with pytest.raises(InputError, match=r"a\.json has the label 'cat'"):
        build_labelme_dataset(root, [build_shape(CORNERS, label="cat")], LABELME_CLASSES)
    assert "'star' is unknown" in find_record_error(
        build_labelme_dataset(root, [build_shape(CORNERS, "star")]).records[0]
    )
    with pytest.raises(InputError, match="Give the directory"):
        read_dataset(root, "images/a.json")


@pytest.mark.parametrize(
    ("file", "value", "classes"),
    [
        ("labels/a.png", 255, "background\ndog"),
        ("labels/a.png", 255, "0 background\n255 dog"),
        ("labels/a.png", 255, LABELME_CLASSES),
        ("labels/a.png", 1, LABELME_CLASSES),
        ("images/a_mask.png", 1, "Pixel Value, Class\n0, background\n1, dog"),  # Roboflow
    ],
)
def test_label_image_variants_decode_to_same_mask(root, file, value, classes):
    Image.fromarray(DOG_MASK * np.uint8(value)).save(root / file)
    dataset = read_dataset(root, file.split("/")[0], classes)
    assert dataset.vocabulary.labels == ("background", "dog")
    assert (read_single_annotation(dataset).labels == DOG_MASK).all()


def test_cvat_color_masks_decode_by_class_color(root):
    Image.fromarray(DOG_MASK[..., None] * np.uint8([250, 50, 83])).save(root / "labels/a.png")
    classes = "# label:color_rgb:parts:actions\nbackground:0,0,0::\ndog:250,50,83::\n"
    assert (read_single_annotation(read_dataset(root, "labels", classes)).labels == DOG_MASK).all()
    assert (
        read_single_annotation(read_dataset(root, "labels", classes, [0])).labels + 1 == DOG_MASK
    ).all()
    (record,) = read_dataset(root, "labels", classes.replace("83", "84")).records
    assert "the color (250, 50, 83), which no class has" in find_record_error(record)


def test_value_255_is_ignored_if_configured_or_labels_are_not_binary(root):
    Image.fromarray(DOG_MASK * np.uint8(255)).save(root / "labels/a.png")
    for classes in ("dog", "road\ncar"):
        with pytest.raises(InputError, match="contain only 0 and 255"):
            read_dataset(root, "labels", classes)
    assert (
        read_single_annotation(read_dataset(root, "labels", "road\ncar", [255])).labels
        == -1 * DOG_MASK
    ).all()
    Image.new("RGB", (40, 20)).save(root / "images/b.jpg")
    Image.new("L", (40, 20), 1).save(root / "labels/b.png")
    first = read_dataset(root, "labels", "background\ndog").records[0]
    assert (first.load_annotation().labels == -1 * DOG_MASK).all()


def test_dataset_without_targets_is_rejected(root):
    for annotations in ([], [POLYGON_ENTRY | {"segmentation": [[1, 1, 8, 8]]}]):
        with pytest.raises(InputError, match="no image has a non-crowd object"):
            build_coco_dataset(root, annotations=annotations)
    Image.new("L", (40, 20), 7).save(root / "labels/a.png")
    with pytest.raises(InputError, match="every pixel has an ignored value"):
        read_dataset(root, "labels", "road\ncar", [7])
