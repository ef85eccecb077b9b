"""Readers of stored predictions: the output of `eovsam segment`, or a dataset in any format."""

import json
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import SEMANTIC_TASKS, Annotation, Dataset, DatasetRecord
from eovsam.data.datasets.coco import InstanceRecord
from eovsam.data.datasets.custom import read_custom_dataset
from eovsam.data.datasets.segmentation import to_rle
from eovsam.data.io.images import read_label_values
from eovsam.errors import InputError
from eovsam.export.corrected_results import read_result
from eovsam.export.result_files import ResultFiles
from eovsam.structures.regions import Region
from eovsam.structures.result import Result
from eovsam.structures.segments import build_label_map

# (file that identifies an exported dataset, its labels, its class file), relative to its directory.
EXPORT_LAYOUTS = (
    ("annotations.json", "annotations.json", None),
    ("data.yaml", "data.yaml", None),
    ("classes.json", "labels", "classes.json"),
    ("labels.txt", "images", "labels.txt"),
)


class StoredObject(NamedTuple):
    """One predicted mask.

    Attributes:
        class_index: Index into the image's `class_names`.
        score: The confidence from 0 to 1, or 1 if the file has none.
        region: The unoccluded mask.
    """

    class_index: int
    score: float
    region: Region


class StoredPrediction(NamedTuple):
    """The decoded prediction of one image.

    Attributes:
        shape: The image's (height, width).
        objects: The masks, which may overlap.
        labels: [H, W] class indices with -1 for unlabeled pixels, or None if `objects` define them.
    """

    shape: tuple[int, ...]
    objects: list[StoredObject]
    labels: NDArray | None = None


@dataclass(frozen=True)
class PredictedImage:
    """An image whose prediction is decoded on demand.

    Attributes:
        relative_path: The image's path, relative to the directory that was segmented.
        class_names: The classes that the model was asked for.
        load_prediction: Decodes the prediction, or raises `InputError`.
    """

    relative_path: PurePath
    class_names: tuple[str, ...]
    load_prediction: Callable[[], StoredPrediction]


class PredictionSet(NamedTuple):
    """The stored predictions of several images.

    Attributes:
        images: One item for each image.
        has_objects: False if there are only label maps.
    """

    images: list[PredictedImage]
    has_objects: bool = True


class DatasetFiles(NamedTuple):
    """The location of a labeled dataset.

    Attributes:
        image_directory: Root of the images.
        label_path: A file or a directory, as for `read_custom_dataset`.
        class_file: The class list, if there is one.
    """

    image_directory: Path
    label_path: Path
    class_file: Path | None

    @staticmethod
    def from_path(
        path: Path, image_directory: Path | None = None, class_file: Path | None = None
    ) -> DatasetFiles:
        """Complete a dataset's location with defaults.

        Args:
            path: The labels, or the directory of a dataset that eovsam exported.
            image_directory: Root of the images. The default is `images/` beside the labels if it
                exists, and otherwise the directory that contains the label files.
            class_file: The class list. The default is that of an exported dataset.

        Returns:
            The location.

        Raises:
            InputError: If `path` or `image_directory` does not exist.
        """
        if not path.exists():
            raise InputError(f"{path} does not exist.")
        if image_directory and not image_directory.is_dir():
            raise InputError(f"The image directory {image_directory} does not exist.")
        for marker_name, label_name, class_file_name in EXPORT_LAYOUTS:
            if (path / marker_name).is_file() and (path / label_name).exists():
                class_file = class_file or (path / class_file_name if class_file_name else None)
                path = path / label_name
                break
        if not image_directory:
            image_directory = path.parent / "images"
            if not image_directory.is_dir():
                image_directory = path if path.is_dir() else path.parent
        return DatasetFiles(image_directory, path, class_file)

    def read_dataset(self, ignored_values: Collection[int] = ()) -> Dataset:
        """Read the dataset.

        Args:
            ignored_values: Values to ignore in label images.

        Returns:
            The dataset, whose records load their labels lazily.

        Raises:
            InputError: If the labels are invalid.
        """
        return read_custom_dataset(*self, ignored_values, skip_unlabeled=True)


def list_relative_paths(dataset: Dataset, image_directory: Path) -> list[PurePath]:
    """List a dataset's images for `match_image_paths`.

    Args:
        dataset: The dataset.
        image_directory: Root of its images.

    Returns:
        Each record's image path, relative to `image_directory` if it is below it.
    """
    paths = (record.image_path for record in dataset.records)
    return [
        path.relative_to(image_directory) if path.is_relative_to(image_directory) else path
        for path in paths
    ]


def _load_segment_result(files: ResultFiles) -> StoredPrediction:
    metadata = files.read_metadata() or {}
    segments = files.parse_segments(metadata)
    if "original" in metadata["origin"]:
        # Objects that the user painted stay separate here; the ground truth decides what is stuff.
        result = read_result(files, class_is_thing=(True,) * len(metadata["classes"]))
    else:  # earlier releases stored no original maps to compare corrections with
        segment_map = read_label_values(files.segment_map_path)
        result = Result(tuple(metadata["classes"]), segment_map=segment_map, segments=segments)
    assert result.segment_map is not None and result.segments is not None
    objects = [
        StoredObject(segment.class_index, segment.score, result.region(segment))
        for segment in result.segments
    ]
    labels = result.labels  # only a corrected result has them
    if labels is None:
        labels = read_label_values(files.label_path)
        labels[labels >= len(result.class_names)] = -1
    is_from_objects = np.array_equal(labels, build_label_map(result.segment_map, result.segments))
    return StoredPrediction(result.segment_map.shape, objects, None if is_from_objects else labels)


def _read_segment_output(output_directory: Path) -> PredictionSet:
    images = []
    class_lists: dict[tuple[str, ...], tuple[str, ...]] = {}  # one copy of each, to save memory
    for path in sorted((output_directory / "segments").rglob("*.json")):
        stem = path.relative_to(output_directory / "segments").with_suffix("")
        files = ResultFiles.from_stem(output_directory, stem)
        if not (metadata := files.read_metadata()):
            raise InputError(f"{path} is not a result of eovsam segment. Fix it or delete it.")
        files.parse_segments(metadata)
        class_names, image_name = tuple(metadata["classes"]), metadata["origin"]["image"]
        if stem.parent.name == image_name:  # a video frame, which has no file of its own
            image_name = f"{stem.name}.png"
        images.append(
            PredictedImage(
                stem.with_name(image_name),
                class_lists.setdefault(class_names, class_names),
                partial(_load_segment_result, files),
            )
        )
    return PredictionSet(images)


def _select_scores(
    record: InstanceRecord, annotation: Annotation, scores: Sequence[float]
) -> list[float]:
    """Return the score of each mask in `annotation`, which omits empty and repeated objects."""
    best_scores: dict[tuple[int, str], float] = {}
    for score, (class_index, _, segmentation) in zip(scores, record.objects, strict=True):
        key = class_index, os.fsdecode(to_rle(segmentation, *record.shape)["counts"])
        best_scores[key] = max(score, best_scores.get(key, 0))
    masks = zip(annotation.classes.tolist(), annotation.full_masks or (), strict=True)
    return [best_scores[class_index, os.fsdecode(rle["counts"])] for class_index, rle in masks]


def _load_record(
    record: DatasetRecord, scores: Sequence[float], is_semantic: bool
) -> StoredPrediction:
    annotation = record.load_annotation()
    shape = annotation.segment_map.shape
    if is_semantic:
        return StoredPrediction(shape, [], annotation.labels)
    if scores and isinstance(record, InstanceRecord):
        scores = _select_scores(record, annotation, scores)
    objects = []
    for index, class_index in enumerate(annotation.classes.tolist()):
        if class_index >= 0:
            if annotation.full_masks is None:
                region = Region.from_mask(annotation.segment_map == index + 1)
            else:
                region = Region.from_rle(annotation.full_masks[index])
            objects.append(StoredObject(class_index, scores[index] if scores else 1.0, region))
    return StoredPrediction(shape, objects)


def _read_coco_scores(json_path: Path) -> dict[str, list[float]]:
    """Return the scores of each image's annotations, by the text of the image's id."""
    scores: dict[str, list[float]] = {}
    for entry in json.loads(json_path.read_bytes())["annotations"]:
        for item in entry.get("segments_info", [entry]):
            score = item.get("score", 1.0)
            if not (isinstance(score, int | float) and 0 <= score <= 1):
                raise InputError(f"Scores in {json_path} must be from 0 to 1, got {score!r}.")
            scores.setdefault(str(entry["image_id"]).removesuffix(".0"), []).append(score)
    return scores


def read_predictions(path: Path) -> PredictionSet:
    """List the predictions in a file or directory.

    Args:
        path: The output directory of `eovsam segment`, the directory of an exported dataset, or a
            COCO JSON or YOLO YAML file.

    Returns:
        The predictions, which are decoded lazily.

    Raises:
        InputError: If `path` has no predictions, or they are invalid.
    """
    if (path / "segments").is_dir():
        return _read_segment_output(path)
    files = DatasetFiles.from_path(path)
    if files.label_path == path and path.is_dir():
        raise InputError(
            f"{path} is neither the output of eovsam segment nor an exported dataset. To score the "
            "labels of eovsam app, export them from the page."
        )
    dataset = files.read_dataset()
    scores = _read_coco_scores(files.label_path) if dataset.image_ids else {}
    is_semantic = dataset.tasks == SEMANTIC_TASKS
    images = []
    relative_paths = list_relative_paths(dataset, files.image_directory)
    for record, relative_path in zip(dataset.records, relative_paths, strict=True):
        image_id = str(dataset.image_ids.get(record.image_path)).removesuffix(".0")
        load_prediction = partial(_load_record, record, scores.get(image_id, ()), is_semantic)
        images.append(PredictedImage(relative_path, dataset.vocabulary.labels, load_prediction))
    return PredictionSet(images, has_objects=not is_semantic)
