"""Splitting semantic labels into connected components."""

from pathlib import Path

import numpy as np
from PIL import Image

from eovsam.data.components import split_things
from eovsam.data.dataset import PANOPTIC_TASKS, SEMANTIC_TASKS, Dataset
from eovsam.data.datasets.label_maps import LabelEncoding, LabelMapRecord
from eovsam.structures.vocabulary import to_vocabulary


def test_split_things_splits_only_thing_classes_of_semantic_datasets(tmp_path):
    values = np.zeros((200, 200), np.uint8)
    values[90:110] = 255  # splits the road into two components
    values[10:20, 10:20] = values[20:30, 20:30] = 1  # one car, connected diagonally
    values[150:160, 150:160] = values[150, 163] = 1  # another car, with a one-pixel fragment
    values[50, 50] = 2  # a bird whose only component is one pixel
    Image.fromarray(values).save(tmp_path / "a.png")
    record = LabelMapRecord(
        Path("a.jpg"), tmp_path / "a.png", LabelEncoding.from_class_values(range(3), [255])
    )
    dataset = Dataset(to_vocabulary("road, car, bird"), [record], SEMANTIC_TASKS)

    split_dataset = split_things(dataset, [False, True, True])
    annotation = split_dataset.records[0].load_annotation()
    assert split_dataset.vocabulary.is_thing == (False, True, True)
    assert (annotation.labels == record.load_annotation().labels).all()
    assert annotation.classes.tolist() == [0, 1, 2, 1]
    assert not annotation.is_crowd.any()
    assert np.bincount(annotation.segment_map.ravel())[2:].tolist() == [200, 1, 101]

    panoptic = Dataset(dataset.vocabulary, [record], PANOPTIC_TASKS)
    assert split_things(panoptic, [False, True, True]) is panoptic
