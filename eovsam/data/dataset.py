"""The format-independent types of a labeled dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.data.io.images import read_image, read_image_size
from eovsam.errors import InputError
from eovsam.structures.vocabulary import Vocabulary

# The tasks that each type of annotation can evaluate.
SEMANTIC_TASKS = ("semantic",)
INSTANCE_TASKS = ("instance",)
PANOPTIC_TASKS = ("semantic", "panoptic", "instance")


@dataclass(frozen=True)
class Annotation:
    """The ground truth of one image.

    Attributes:
        segment_map: [H, W]; 0 is void, and i + 1 is segment i.
        classes: [segments] class indices; -1 for a segment without a category.
        is_crowd: [segments] crowd flags.
        things_only: Whether stuff is present in the image but labeled void.
        full_masks: The RLE of each segment, occluded pixels included, if masks can overlap.
        semantic: The ground truth for mIoU, if it differs from these segments.
    """

    segment_map: NDArray[np.int32]
    classes: NDArray[np.int64]
    is_crowd: NDArray[np.bool_]
    things_only: bool = False
    full_masks: Sequence[dict[str, Any]] | None = None
    semantic: Annotation | None = None

    @property
    def labels(self) -> NDArray[np.int64]:
        """[H, W] class indices; -1 for ignored pixels."""
        return np.concatenate(([-1], self.classes))[self.segment_map]


class DatasetRecord(Protocol):
    """One image with a lazily loaded annotation. Each label format has an implementation."""

    @property
    def image_path(self) -> Path:
        """Path of the image file."""
        ...

    def load_annotation(self) -> Annotation:
        """Read and decode the labels.

        Returns:
            The ground truth at the image's resolution.

        Raises:
            InputError: If the labels are unreadable or invalid.
        """
        ...


@dataclass(frozen=True)
class Dataset:
    """A labeled dataset.

    Attributes:
        vocabulary: The classes that the annotations index.
        records: One record per image.
        tasks: The tasks that the annotations can evaluate.
        image_ids: The id of each image path, if the labels are a COCO JSON file.
    """

    vocabulary: Vocabulary
    records: Sequence[DatasetRecord]
    tasks: tuple[str, ...]
    image_ids: Mapping[Path, int | str] = field(default_factory=dict)


def find_unique_values(values: NDArray) -> tuple[NDArray, NDArray[np.int32]]:
    """Compute `np.unique` with its inverse from runs of equal pixels, which a label map has few of.

    Args:
        values: Non-empty integer array, typically [H, W].

    Returns:
        The sorted unique values, and each element's index into them, in the shape of `values`.
    """
    flat = values.ravel()
    run_starts = np.concatenate(([0], np.flatnonzero(flat[1:] != flat[:-1]) + 1))
    unique_values, inverse = np.unique(flat[run_starts], return_inverse=True)
    run_lengths = np.diff(run_starts, append=len(flat))
    return unique_values, inverse.astype(np.int32).repeat(run_lengths).reshape(values.shape)


def _check_annotation_size(
    record: DatasetRecord, image_size: tuple[int, int], annotation: Annotation
) -> None:
    height, width = annotation.segment_map.shape
    if image_size != (width, height):
        raise InputError(
            f"{record.image_path} is {image_size[0]}x{image_size[1]} (after any EXIF rotation), "
            f"but its labels are {width}x{height}."
        )


def read_record(
    record: DatasetRecord, use_color_profile: bool = True
) -> tuple[Image.Image, Annotation]:
    """Load a record's image and annotation.

    Args:
        record: The record to load.
        use_color_profile: Whether to apply the image's ICC profile.

    Returns:
        The RGB image and its annotation.

    Raises:
        InputError: If either is unreadable, or their sizes differ.
    """
    image, annotation = read_image(record.image_path, use_color_profile), record.load_annotation()
    _check_annotation_size(record, image.size, annotation)
    return image, annotation


def find_record_error(record: DatasetRecord) -> str | None:
    """Validate a record, more cheaply than `read_record` does.

    Args:
        record: The record to validate.

    Returns:
        The message of the `InputError` that `read_record` would raise, or None.
    """
    try:
        _check_annotation_size(record, read_image_size(record.image_path), record.load_annotation())
    except InputError as error:
        return str(error)
    return None
