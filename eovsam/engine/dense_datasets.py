"""The mixture of datasets that trains the dense head (DENSE_TRAINING.DATASETS), and its mapper."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path
from typing import Any, Self

import torch
from detectron2.config import CfgNode
from pydantic import (
    BaseModel,
    ConfigDict,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from eovsam.data.dataset import (
    PANOPTIC_TASKS,
    SEMANTIC_TASKS,
    Annotation,
    Dataset,
    DatasetRecord,
    read_record,
)
from eovsam.data.datasets.benchmarks import get_datasets_root
from eovsam.data.datasets.coco import read_coco
from eovsam.data.instance_masks import MOSAIC_TILE_COUNT, build_mosaic, resize_annotation
from eovsam.engine.catalog import get_dataset, get_dataset_names
from eovsam.engine.dataset_dicts import DatasetDict
from eovsam.engine.mapper import ModelInput
from eovsam.errors import InputError
from eovsam.inference.resizing import resize_image
from eovsam.structures.targets import Targets
from eovsam.training.dense_head.names import ImageClasses, Names
from eovsam.utils.validation import format_validation_error


class MixtureEntry(BaseModel):
    """One item of DENSE_TRAINING.DATASETS, whose keys are these fields in upper case.

    Attributes:
        name: A dataset name, as in DATASETS.TRAIN.
        directory: Instead of `name`, a directory with `images/` and a COCO `instances.json`, whose
            images may list absent classes in `neg_category_ids`. A relative path starts at
            `$DETECTRON2_DATASETS`.
        start: The index of the first image.
        stop: The index after the last image, or None for the end.
        step: Use every `step`-th image.
        hold_out_period: If positive, omit the last of every `hold_out_period` images.
        repeat: How often each image occurs in an epoch.
        exhaustive: Whether a class without a label in an image is absent. This does not apply to
            the stuff classes of a panoptic dataset, which overlap in meaning.
        semantic: Whether an instance file has one mask per class. As with label maps, each
            connected component is then an instance.
        mosaic: Whether each four consecutive selected images form one mosaic.
        teacher: Whether the patch queries also train on SAM 2.1's masks of these images.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=str.upper)

    name: str = ""
    directory: str = ""
    start: NonNegativeInt = 0
    stop: PositiveInt | None = None
    step: PositiveInt = 1
    hold_out_period: NonNegativeInt = 0
    repeat: PositiveInt = 1
    exhaustive: bool = False
    semantic: bool = False
    mosaic: bool = False
    teacher: bool = False

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if bool(self.name) == bool(self.directory):
            raise ValueError("exactly one of NAME and DIRECTORY must be set")
        return self

    def select_indices(self, image_count: int) -> list[int]:
        """Return the indices of the training images in a dataset of `image_count` images."""
        period = self.hold_out_period
        indices = range(image_count)[self.start : self.stop : self.step]
        return [index for index in indices if not period or (index + 1) % period]


@dataclass(frozen=True, slots=True)
class MixtureRecord:
    """A `DatasetRecord` with what is known about absent classes.

    Attributes:
        record: The record that reads the labels.
        synonyms: The names of each class of its dataset.
        listed_absent: The indices of the classes in the image's `neg_category_ids`.
        exhaustive_classes: The indices of the classes that are labeled wherever they occur.
        is_semantic: Whether each connected component of a class is an instance.
        uses_teacher: The entry's `teacher`.
        other_tiles: The records that form a mosaic with this one, if any.
    """

    record: DatasetRecord
    synonyms: Sequence[Names]
    listed_absent: Sequence[int]
    exhaustive_classes: Sequence[int]
    is_semantic: bool
    uses_teacher: bool
    other_tiles: Sequence[MixtureRecord] = ()

    @property
    def image_path(self) -> Path:
        """The path of the image file."""
        return self.record.image_path

    def load_annotation(self) -> Annotation:
        """Return the record's annotation."""
        return self.record.load_annotation()


def parse_mixture(cfg: CfgNode) -> list[MixtureEntry]:
    """Validate DENSE_TRAINING.DATASETS.

    Args:
        cfg: The config.

    Returns:
        The entries, in order.

    Raises:
        InputError: If an entry is invalid.
    """
    entries = []
    for index, settings in enumerate(cfg.DENSE_TRAINING.DATASETS):
        try:
            entries.append(MixtureEntry.model_validate(settings))
        except ValidationError as error:
            message = format_validation_error(error, f"DENSE_TRAINING.DATASETS[{index}]")
            raise InputError(message) from error
    return entries


def _read_listed_absent(json_path: Path, dataset: Dataset) -> list[list[int]]:
    """Return the class indices in each image's `neg_category_ids`."""
    class_indices = {id_: index for index, id_ in enumerate(dataset.vocabulary.ids or ())}
    images: list[dict[str, Any]] = json.loads(json_path.read_bytes())["images"]
    try:
        return [[class_indices[i] for i in image.get("neg_category_ids", ())] for image in images]
    except KeyError as error:
        raise InputError(
            f"{json_path} has {error} in neg_category_ids, which is not a category id."
        ) from error


def _load_entry(entry: MixtureEntry) -> Dataset:
    if entry.name:
        dataset = get_dataset(entry.name)
        listed_absent: list[list[int]] = [[]] * len(dataset.records)
    else:
        directory = get_datasets_root() / Path(entry.directory).expanduser()
        dataset = read_coco(directory / "instances.json", directory / "images")
        listed_absent = _read_listed_absent(directory / "instances.json", dataset)
    exhaustive_classes = [
        index
        for index, is_thing in enumerate(dataset.vocabulary.is_thing)
        if entry.exhaustive and (is_thing or dataset.tasks != PANOPTIC_TASKS)
    ]
    is_semantic, synonyms = (
        entry.semantic or dataset.tasks == SEMANTIC_TASKS,
        dataset.vocabulary.synonyms,
    )
    records = [
        MixtureRecord(
            dataset.records[i],
            synonyms,
            listed_absent[i],
            exhaustive_classes,
            is_semantic,
            entry.teacher,
        )
        for i in entry.select_indices(len(dataset.records))
    ]
    if entry.mosaic:
        records = [
            replace(first, listed_absent=(), other_tiles=others)
            for first, *others in batched(records, MOSAIC_TILE_COUNT, strict=False)
            if len(others) == MOSAIC_TILE_COUNT - 1
        ]
    if not records:
        raise InputError(
            f"DENSE_TRAINING.DATASETS selects none of the {len(dataset.records)} images of "
            f"{entry.name or entry.directory}, with START={entry.start}, STOP={entry.stop} and "
            f"HOLD_OUT_PERIOD={entry.hold_out_period}."
        )
    return replace(dataset, records=records)


def load_mixture(cfg: CfgNode) -> list[tuple[MixtureEntry, Dataset]]:
    """Load DENSE_TRAINING.DATASETS.

    Args:
        cfg: The config. An entry's NAME may be `own_train`, for the paths under DATASETS.OWN.

    Returns:
        Each entry with a dataset of its selected images, as `MixtureRecord`s.

    Raises:
        InputError: If an entry is invalid or selects no image, or a dataset cannot be read.
    """
    get_dataset_names(cfg, "TRAIN")  # registers own_train
    return [(entry, _load_entry(entry)) for entry in parse_mixture(cfg)]


def map_dense_example(dataset_dict: DatasetDict, size: int) -> ModelInput:
    """Load a whole image at the inference size, with its instances and absent classes.

    Args:
        dataset_dict: A dict whose "record" is a `MixtureRecord`.
        size: The longer side of the resized image, in pixels.

    Returns:
        An example for `DenseTrainingModule`.

    Raises:
        InputError: If the image or its labels cannot be read.
    """
    record = dataset_dict["record"]
    samples = list(map(read_record, (record, *record.other_tiles)))
    if record.other_tiles:
        mosaic, instances = build_mosaic(samples, size)
        resized = resize_image(mosaic, size)
    else:
        ((image, annotation),) = samples
        resized = resize_image(image, size)
        instances = resize_annotation(annotation, resized.shape[0], resized.shape[1])
    masks, labels, is_crowd = map(
        torch.from_numpy, instances.split_components() if record.is_semantic else instances
    )
    present = sorted(set(labels.tolist()))
    # A class whose only masks were cropped or resized away is neither present nor absent.
    labeled = {index for _, annotation in samples for index in annotation.classes.tolist()}
    unlabeled = [index for index in record.exhaustive_classes if index not in labeled]
    return {
        "image": resized.permute(2, 0, 1),
        "resized_image": resized,
        "targets": Targets(labels, masks),
        "is_crowd": is_crowd,
        "uses_teacher": record.uses_teacher,
        "image_classes": ImageClasses(record.synonyms, present, record.listed_absent, unlabeled),
    }
