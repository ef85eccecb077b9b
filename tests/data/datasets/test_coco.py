"""Reading COCO instance annotations."""

import json

import pytest
from PIL import Image

from eovsam.data.dataset import find_record_error
from eovsam.data.datasets.coco import read_coco
from eovsam.data.datasets.synthetic_shapes import write_shapes
from eovsam.errors import InputError

SQUARE = {"image_id": "x", "category_id": 40, "segmentation": [[0, 0, 4, 0, 4, 4, 0, 4]]}
COLUMN = {
    "image_id": "x",
    "category_id": 0,
    "iscrowd": 1,
    "segmentation": {"size": [4, 5], "counts": [4, 4, 12]},
}


def build_instance_dataset(directory, annotations):
    content = {
        "images": [{"id": "x", "file_name": "x.jpg", "height": 4, "width": 5}],
        "categories": [{"id": 40, "name": "box"}, {"id": 0, "name": "pole"}],
        "annotations": annotations,
    }
    (directory / "a.json").write_text(json.dumps(content), encoding="utf-8-sig")
    return read_coco(directory / "a.json", directory)


def test_read_coco_puts_smaller_mask_on_top(tmp_path):
    dataset = build_instance_dataset(tmp_path, [COLUMN, SQUARE])
    annotation = dataset.records[0].load_annotation()
    assert (dataset.vocabulary.labels, dataset.vocabulary.ids) == (("pole", "box"), (0, 40))
    assert annotation.labels.tolist() == [[1, 0, 1, 1, -1]] * 4
    assert annotation.is_crowd.tolist() == [True, False]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"category_id": 3}, "category id 3"),
        ({"image_id": 9}, "image id 9"),
        ({"segmentation": []}, "no mask"),
    ],
)
def test_read_coco_rejects_invalid_annotation(tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        build_instance_dataset(tmp_path, [SQUARE | override])


def test_find_record_error_reports_short_rle_and_truncated_image(tmp_path):
    short_rle = COLUMN | {"segmentation": {"size": [4, 5], "counts": [4, 4]}}
    Image.effect_noise((5, 4), 50).save(tmp_path / "x.jpg")
    assert "RLE counts do not sum to the image area" in find_record_error(
        build_instance_dataset(tmp_path, [short_rle]).records[0]
    )
    (tmp_path / "x.jpg").write_bytes((tmp_path / "x.jpg").read_bytes()[:-9])
    assert "truncated" in find_record_error(build_instance_dataset(tmp_path, [COLUMN]).records[0])


def test_panoptic_pngs_are_found_one_level_above_json(tmp_path):
    write_shapes(tmp_path, "val", 1)
    (tmp_path / "annotations").mkdir()
    json_path = (tmp_path / "val.json").move_into(tmp_path / "annotations")
    (record,) = read_coco(json_path, tmp_path / "val_images").records
    assert record.label_path == tmp_path / "val/0.png"
