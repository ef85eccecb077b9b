"""Reader for YOLO segmentation labels: a text file per image, with one polygon per line."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import INSTANCE_TASKS, Annotation, Dataset
from eovsam.data.datasets.coco import InstanceRecord
from eovsam.data.io.image_discovery import find_image_files
from eovsam.data.io.images import read_image_size
from eovsam.errors import InputError
from eovsam.text.class_list_file import read_class_file
from eovsam.utils.logging import warn_once

# Text files that YOLO tools write beside label files.
NON_LABEL_PATTERN = re.compile(r"classes|labels|train|valid|val|test|readme.*|\..*", re.I)


@dataclass(frozen=True, slots=True)
class YoloRecord:
    """A `DatasetRecord` in YOLO segmentation format.

    Attributes:
        image_path: Image file.
        label_path: Text file of polygons. It need not exist if the image has no objects.
        class_count: Number of classes in the dataset.
    """

    image_path: Path
    label_path: Path
    class_count: int

    def _parse_line(self, line: str) -> tuple[int, NDArray[np.float64]]:
        """Return the class index, and [points, 2] (x, y) coordinates normalized to the image."""
        values = np.array(line.split(), float)
        points = values[1:].reshape(-1, 2)
        is_in_range = (abs(points - 0.5) < 0.6).all()  # [0, 1] with a margin of 0.1
        if len(points) < 3 or values[0] not in range(self.class_count) or not is_in_range:
            raise ValueError
        return int(values[0]), points

    def load_annotation(self) -> Annotation:
        """Return one instance per line of the label file."""
        width, height = read_image_size(self.image_path)
        text = self.label_path.read_text("utf-8-sig", "replace") if self.label_path.exists() else ""
        objects = []
        for line_number, line in enumerate(text.splitlines(), 1):
            if not line.strip():
                continue
            try:
                class_index, points = self._parse_line(line)
            except ValueError as error:
                raise InputError(
                    f"Line {line_number} of {self.label_path} must have a class index below "
                    f"{self.class_count} and three or more points in [0, 1]. A box is not enough."
                ) from error
            objects.append((class_index, False, [(points * (width, height)).ravel().tolist()]))
        return InstanceRecord(self.image_path, (height, width), objects).load_annotation()


def _list_label_candidates(image_path: Path) -> list[Path]:
    """List the possible label paths of an image, starting with the one that Ultralytics uses.

    An `images` component is replaced with `labels`, or else the label is beside the image.
    """
    parts = image_path.absolute().parts
    paths = [
        Path(*parts[:index], "labels", *parts[index + 1 :])
        for index in reversed(range(len(parts) - 1))
        if parts[index].lower() == "images"
    ]
    paths.append(Path(*parts))
    return [path.with_suffix(suffix) for path in paths for suffix in (".txt", ".TXT")]


def _find_label_path(image_path: Path) -> Path:
    """Return the first candidate that exists, or the first candidate if none does."""
    candidates = _list_label_candidates(image_path)
    return next(filter(Path.exists, candidates), candidates[0])


def _warn_about_unpaired_files(records: list[YoloRecord]) -> None:
    """Report images without a label file, and label files without an image."""
    if unlabeled := [record.image_path for record in records if not record.label_path.exists()]:
        warn_once(
            f"{len(unlabeled)} image(s) have no label file and count as background, such as "
            f"{unlabeled[0]}."
        )
    used_paths = {record.label_path for record in records}
    unused_paths = [
        path
        for directory in {path.parent for path in used_paths}
        for path in directory.glob("*.txt", case_sensitive=False)
        if path not in used_paths and not NON_LABEL_PATTERN.fullmatch(path.stem)
    ]
    if unused_paths:
        warn_once(
            f"Skipping {len(unused_paths)} label file(s) with no image, such as "
            f"{min(unused_paths)}."
        )


def read_yolo(yaml_path: Path, image_directory: Path) -> Dataset:
    """Read a YOLO instance dataset.

    Args:
        yaml_path: The data.yaml that lists the class names.
        image_directory: Root of the images.

    Returns:
        The dataset, whose records load their labels lazily.

    Raises:
        InputError: If `yaml_path` is invalid, or no image has a label file.
    """
    vocabulary = read_class_file(yaml_path)
    image_paths = [image_directory / path for path in find_image_files(image_directory)]
    records = [YoloRecord(path, _find_label_path(path), len(vocabulary)) for path in image_paths]
    if records and not any(record.label_path.exists() for record in records):
        raise InputError(
            f"No image in {image_directory} has a label file, such as {records[0].label_path}."
        )
    _warn_about_unpaired_files(records)
    return Dataset(replace(vocabulary, is_thing=(True,) * len(vocabulary)), records, INSTANCE_TASKS)
