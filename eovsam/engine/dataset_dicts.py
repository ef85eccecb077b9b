"""Conversions between eovsam's datasets and detectron2's standard dataset dicts and metadata."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import Metadata
from detectron2.structures import BoxMode
from pycocotools import mask as coco_mask

from eovsam.data.dataset import (
    INSTANCE_TASKS,
    PANOPTIC_TASKS,
    SEMANTIC_TASKS,
    Annotation,
    Dataset,
    DatasetRecord,
)
from eovsam.data.datasets.coco import InstanceRecord, PanopticRecord
from eovsam.data.datasets.label_maps import IGNORE_INDEX, LabelEncoding, LabelMapRecord
from eovsam.data.datasets.segmentation import to_rle
from eovsam.data.io.images import read_image_size
from eovsam.errors import InputError
from eovsam.structures.vocabulary import Vocabulary, to_vocabulary
from eovsam.visualization.colors import build_palette

type DatasetDict = dict[str, Any]


@dataclass(frozen=True, slots=True)
class RegisteredRecord:
    """A `Record` of a dataset that a user registered in DatasetCatalog.

    Attributes:
        dataset_dict: The original dict, since a custom mapper may read its other keys.
        record: The record that reads its labels.
    """

    dataset_dict: DatasetDict
    record: DatasetRecord

    @property
    def image_path(self) -> Path:
        """The path of the image file."""
        return self.record.image_path

    def load_annotation(self) -> Annotation:
        """Read the image's labels.

        Returns:
            The annotation of the wrapped record.
        """
        return self.record.load_annotation()


def _convert_dict_to_record(
    dataset_dict: DatasetDict, tasks: tuple[str, ...], encoding: LabelEncoding
) -> DatasetRecord:
    image_path = Path(dataset_dict["file_name"])
    for segment in dataset_dict.get("segments_info") or dataset_dict.get("annotations") or ():
        if encoding.class_indices.get(segment["category_id"], -1) < 0:
            raise InputError(
                f"{image_path} has category_id {segment['category_id']}, which is not a "
                "contiguous class id of its dataset."
            )
    if tasks == PANOPTIC_TASKS:
        segments = [
            (segment["id"], segment["category_id"], segment.get("iscrowd", 0))
            for segment in dataset_dict["segments_info"]
        ]
        label_path = Path(dataset_dict["pan_seg_file_name"])
        return PanopticRecord(image_path, label_path, np.array(segments, np.int64).reshape(-1, 3))
    if tasks == SEMANTIC_TASKS:
        return LabelMapRecord(image_path, Path(dataset_dict["sem_seg_file_name"]), encoding)
    if "height" in dataset_dict:
        shape = dataset_dict["height"], dataset_dict["width"]
    else:
        shape = read_image_size(image_path)[::-1]
    objects = [
        (annotation["category_id"], bool(annotation.get("iscrowd")), annotation["segmentation"])
        for annotation in dataset_dict["annotations"]
    ]
    return InstanceRecord(image_path, shape, objects)


def _infer_tasks_from_dict(dataset_dict: DatasetDict) -> tuple[str, ...]:
    if "pan_seg_file_name" in dataset_dict:
        return PANOPTIC_TASKS
    return INSTANCE_TASKS if "annotations" in dataset_dict else SEMANTIC_TASKS


def _infer_tasks_from_metadata(metadata: Metadata) -> tuple[str, ...]:
    if not metadata.get("thing_classes"):
        return SEMANTIC_TASKS
    # A "separated" panoptic dataset numbers its stuff classes separately, after a "things" class.
    stuff_classes = metadata.get("stuff_classes") or ["things"]
    has_id_map = metadata.get("thing_dataset_id_to_contiguous_id")
    return PANOPTIC_TASKS if has_id_map and stuff_classes[0] != "things" else INSTANCE_TASKS


def _split_synonyms(names: Sequence[str]) -> list[list[str]]:
    """Split at "|", and at FC-CLIP's commas ("person,child"). "bottle, glass" is one name."""
    return [re.split(r"\||,(?! )", name) for name in names]


def convert_metadata_to_vocabulary(metadata: Metadata, tasks: tuple[str, ...] = ()) -> Vocabulary:
    """Build a vocabulary from detectron2 metadata.

    Args:
        metadata: An entry of MetadataCatalog.
        tasks: The tasks that the dataset has labels for. If empty, they are inferred.

    Returns:
        The classes, whose indices equal detectron2's contiguous ids.
    """
    tasks = tasks or _infer_tasks_from_metadata(metadata)
    thing_id_map = metadata.get("thing_dataset_id_to_contiguous_id", {})
    stuff_id_map = metadata.get("stuff_dataset_id_to_contiguous_id", {})
    is_thing: list[bool | None]
    if tasks == PANOPTIC_TASKS:
        id_map, thing_indices = stuff_id_map | thing_id_map, set(thing_id_map.values())
        is_thing = [index in thing_indices for index in range(max(id_map.values()) + 1)]
        names = list(metadata.stuff_classes)
        if len(names) != len(is_thing):  # `stuff_classes` lists only the stuff, in order
            thing_names, stuff_names = iter(metadata.thing_classes), iter(names)
            names = [next(thing_names if flag else stuff_names) for flag in is_thing]
    elif tasks == INSTANCE_TASKS:
        id_map, names = thing_id_map, metadata.thing_classes
        is_thing = [True] * len(names)
    else:  # in a semantic dataset, `stuff_classes` lists both things and stuff
        id_map, names = stuff_id_map, metadata.stuff_classes
        is_thing = [None] * len(names)
    dataset_ids = tuple(sorted(id_map, key=id_map.get)) if len(id_map) == len(names) else None
    return replace(to_vocabulary(_split_synonyms(names)), is_thing=tuple(is_thing), ids=dataset_ids)


def convert_dicts_to_dataset(dataset_dicts: Sequence[DatasetDict], metadata: Metadata) -> Dataset:
    """Build a dataset from detectron2's standard dicts.

    Args:
        dataset_dicts: One dict for each image. The first one determines the tasks.
        metadata: The dataset's entry of MetadataCatalog.

    Returns:
        A dataset of `RegisteredRecord`s.

    Raises:
        InputError: If a category_id is not a contiguous class id.
    """
    tasks = _infer_tasks_from_dict(dataset_dicts[0])
    vocabulary = convert_metadata_to_vocabulary(metadata, tasks)
    encoding = LabelEncoding.from_class_values(
        range(len(vocabulary)), [metadata.get("ignore_label", 255)]
    )
    records = [
        RegisteredRecord(dataset_dict, _convert_dict_to_record(dataset_dict, tasks, encoding))
        for dataset_dict in dataset_dicts
    ]
    return Dataset(vocabulary, records, tasks)


def _build_annotation_dict(class_index: int, is_crowd: bool, rle: dict[str, Any]) -> dict[str, Any]:
    return {
        "category_id": class_index,
        "iscrowd": int(is_crowd),
        "segmentation": rle,
        "bbox": coco_mask.toBbox(rle).tolist(),
        "bbox_mode": BoxMode.XYWH_ABS,
    }


def _build_label_fields(record: DatasetRecord) -> DatasetDict:
    """Build the standard label keys, or none if detectron2 cannot read the label format."""
    match record:
        case RegisteredRecord():
            return record.dataset_dict
        case PanopticRecord():
            segments = [
                {"id": segment_id, "category_id": class_index, "iscrowd": is_crowd}
                for segment_id, class_index, is_crowd in record.segments.tolist()
                if class_index >= 0
            ]
            return {"pan_seg_file_name": str(record.label_path), "segments_info": segments}
        case InstanceRecord():
            height, width = record.shape
            annotations = [
                _build_annotation_dict(class_index, is_crowd, to_rle(segmentation, height, width))
                for class_index, is_crowd, segmentation in record.objects
            ]
            return {"height": height, "width": width, "annotations": annotations}
        case LabelMapRecord() if all(
            value == index or (index == IGNORE_INDEX and value >= 255)
            for value, index in record.encoding.class_indices.items()
        ):
            return {"sem_seg_file_name": str(record.label_path)}
    return {}


def convert_record_to_dict(record: DatasetRecord, image_id: int) -> DatasetDict:
    """Build the detectron2 dataset dict of one image.

    Args:
        record: The image and its labels.
        image_id: The value of "image_id", unless the record's registered dict has one.

    Returns:
        A dict with the standard keys and "record", which reads labels in any supported format.
    """
    image_fields = {"file_name": str(record.image_path), "image_id": image_id}
    return image_fields | _build_label_fields(record) | {"record": record}


def convert_vocabulary_to_metadata(vocabulary: Vocabulary) -> dict[str, Any]:
    """Build detectron2 metadata from a vocabulary.

    Args:
        vocabulary: The classes.

    Returns:
        Keyword arguments for `Metadata.set`. As in COCO Panoptic, the thing and stuff lists both
        hold every class, so any class index is valid in either.
    """
    names, colors = list(vocabulary.labels), build_palette(len(vocabulary)).tolist()
    return {
        "thing_classes": names,
        "stuff_classes": names,
        "thing_colors": colors,
        "stuff_colors": colors,
        "ignore_label": 255 if len(names) <= 255 else 65535,
    }
