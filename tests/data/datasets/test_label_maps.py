"""Reading directories of semantic label images."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from eovsam.data.dataset import find_record_error
from eovsam.data.datasets.label_maps import read_label_maps
from eovsam.errors import InputError
from eovsam.structures.vocabulary import to_vocabulary


@pytest.fixture
def directories(tmp_path):
    for name in ("images/day", "labels/day"):
        (tmp_path / name).mkdir(parents=True)
    Image.new("RGB", (3, 1)).save(tmp_path / "images/day/a.JPG")
    return tmp_path / "images", tmp_path / "labels"


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "I;16"])
def test_label_values_follow_class_ids(directories, mode):
    Image.fromarray(np.array([[9, 2, 255]], np.uint8)).convert(mode).save(
        directories[1] / "day/a.png"
    )
    vocabulary = to_vocabulary("road, car")
    (record,) = read_label_maps(*directories, replace(vocabulary, ids=(2, 9)), [255]).records
    assert record.load_annotation().labels.tolist() == [[1, 0, -1]]
    assert "a.png contains the value 2" in find_record_error(
        read_label_maps(*directories, vocabulary, [255]).records[0]
    )


def test_ignored_value_is_removed_from_vocabulary(directories):
    Image.fromarray(np.array([[0, 2, 255]], np.uint8)).save(directories[1] / "day/a.png")
    dataset = read_label_maps(*directories, to_vocabulary("void, road, car"), [0])
    assert (dataset.vocabulary.labels, dataset.vocabulary.ids) == (("road", "car"), (1, 2))
    assert dataset.records[0].load_annotation().labels.tolist() == [[-1, 1, -1]]


def test_unpaired_image_and_color_labels_are_rejected(directories):
    with pytest.raises(InputError, match=r"a\.JPG has no labels"):
        read_label_maps(*directories, to_vocabulary("road"), [])
    Image.new("RGB", (3, 1), "red").save(directories[1] / "day/a.png")
    assert "contains colors" in find_record_error(
        read_label_maps(*directories, to_vocabulary("road"), []).records[0]
    )
