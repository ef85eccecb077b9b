"""Tests of dataset lookup, and of the conversion of detectron2's dicts and metadata."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from eovsam.data.datasets.coco import read_coco
from eovsam.engine import catalog
from eovsam.engine.config import load_config
from eovsam.engine.dataset_dicts import convert_metadata_to_vocabulary
from tests.engine.helpers import flatten_overrides


def test_lite_config_excludes_lite_training_images_from_evaluation(monkeypatch):
    training_stems = catalog.LITE_TRAINING_IMAGES_FILE.read_text().split()
    stems = training_stems[0], "1", training_stems[-1]
    records = [SimpleNamespace(image_path=Path(f"{stem}.jpg")) for stem in stems]
    monkeypatch.setattr(catalog, "get_dataset", lambda _: SimpleNamespace(records=records))
    assert len(training_stems) == 252
    for config_name, expected in (("eovsam_lite", [1]), ("eovsam_1152", [0, 1, 2])):
        cfg = load_config(config_name)
        assert catalog.select_evaluation_indices(cfg, "coco_2017_val_panoptic") == expected


def test_label_map_training_set_splits_thing_classes_into_instances(tmp_path):
    labels = np.zeros((32, 48), np.uint8)
    labels[4:14, 4:14] = labels[18:28, 30:44] = 1
    for directory_name, image in (
        ("images", Image.new("RGB", (48, 32))),
        ("labels", Image.fromarray(labels)),
    ):
        (tmp_path / directory_name).mkdir()
        image.save(tmp_path / directory_name / "a.png")
    (tmp_path / "classes.txt").write_text("grass\ndog\n")
    overrides = {
        "DATASETS.OWN.TRAIN_IMAGES": str(tmp_path / "images"),
        "DATASETS.OWN.TRAIN_LABELS": str(tmp_path / "labels"),
        "DATASETS.OWN.CLASSES": str(tmp_path / "classes.txt"),
    }
    cfg = load_config("finetune_lite", flatten_overrides(overrides))
    dataset = catalog.load_merged_training_set(cfg, as_targets=True)
    assert catalog.get_thing_flags(dataset.vocabulary) == [False, True]
    assert sorted(dataset.records[0].load_annotation().classes) == [0, 1, 1]


def test_registered_panoptic_dataset_matches_coco_reader(shapes):
    expected = read_coco(shapes / "test.json", shapes / "test_images")
    dataset_dicts = [
        {
            "file_name": str(record.image_path),
            "pan_seg_file_name": str(record.label_path),
            "segments_info": [
                {"id": segment_id, "category_id": class_index}
                for segment_id, class_index, _ in record.segments.tolist()
            ],
        }
        for record in expected.records
    ]
    DatasetCatalog.register("registered_shapes", lambda: dataset_dicts)
    MetadataCatalog.get("registered_shapes").set(
        thing_classes=expected.vocabulary.labels[:3],
        stuff_classes=expected.vocabulary.labels,
        thing_dataset_id_to_contiguous_id={1: 0, 2: 1, 3: 2},
        stuff_dataset_id_to_contiguous_id={4: 3, 5: 4},
    )
    actual = catalog.get_dataset("registered_shapes")
    assert actual.vocabulary == expected.vocabulary
    assert (
        actual.records[1].load_annotation().labels == expected.records[1].load_annotation().labels
    ).all()


def test_metadata_to_vocabulary_with_interleaved_things_and_commas_in_names():
    metadata = MetadataCatalog.get("my_panoptic").set(
        thing_classes=["bottle, glass", "person,child"],
        stuff_classes=["wall", "bottle, glass", "sky", "person,child"],
        thing_dataset_id_to_contiguous_id={2: 1, 4: 3},
        stuff_dataset_id_to_contiguous_id={1: 0, 3: 2},
    )
    vocabulary = convert_metadata_to_vocabulary(metadata)
    assert vocabulary.synonyms == (("wall",), ("bottle, glass",), ("sky",), ("person", "child"))
    assert vocabulary.is_thing == (False, True, False, True)
