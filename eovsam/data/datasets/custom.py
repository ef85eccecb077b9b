"""Reading a user's dataset, with detection of its label format."""

from collections.abc import Collection
from pathlib import Path

from eovsam.data.dataset import SEMANTIC_TASKS, Dataset, DatasetRecord
from eovsam.data.datasets.coco import read_coco
from eovsam.data.datasets.label_maps import find_label_files, read_color_maps, read_label_maps
from eovsam.data.datasets.labelme import find_labelme_files, read_labelme
from eovsam.data.datasets.yolo import read_yolo
from eovsam.errors import InputError
from eovsam.text.class_list_file import YAML_SUFFIXES, read_class_file, read_user_text
from eovsam.text.class_list_parser import parse_cvat_colors


def _read_label_directory(
    image_directory: Path,
    label_directory: Path,
    class_file: Path | None,
    ignored_values: Collection[int],
    skip_unlabeled: bool,
) -> Dataset:
    """Read a directory of labelme JSON files, CVAT color masks or label maps."""
    if not label_directory.is_dir():
        raise InputError(f"{label_directory} is not a directory, a .json file or a .yaml file.")
    vocabulary = read_class_file(class_file) if class_file else None
    if not find_label_files(image_directory, label_directory) and (
        label_paths := find_labelme_files(image_directory, label_directory)
    ):
        return read_labelme(label_paths, vocabulary)
    if class_file is None or vocabulary is None:
        raise InputError(
            f"The label images in {label_directory} require DATASETS.OWN.CLASSES: a file with one "
            "name per line. For COCO or YOLO labels, give the .json or .yaml file instead of the "
            "directory."
        )
    if colors := parse_cvat_colors(read_user_text(class_file)):
        return read_color_maps(
            image_directory, label_directory, vocabulary, colors, ignored_values, skip_unlabeled
        )
    return read_label_maps(
        image_directory, label_directory, vocabulary, ignored_values, skip_unlabeled
    )


def _may_have_target(record: DatasetRecord) -> bool:
    try:
        annotation = record.load_annotation()
    except InputError:  # dataset validation reports this later, with all other errors
        return True
    return bool(((annotation.classes >= 0) & ~annotation.is_crowd).any())


def read_custom_dataset(
    image_directory: Path,
    label_path: Path,
    class_file: Path | None,
    ignored_values: Collection[int],
    skip_unlabeled: bool = False,
) -> Dataset:
    """Read a dataset in any supported format.

    Args:
        image_directory: Root of the images.
        label_path: A COCO JSON file, a YOLO YAML file, or a directory of label images or of
            labelme JSON files.
        class_file: The class list. Required for label images and optional for labelme.
        ignored_values: Values to ignore in label images.
        skip_unlabeled: Whether an image without a label image is skipped, or is an error.

    Returns:
        The dataset, whose records load their labels lazily.

    Raises:
        InputError: If the labels are invalid, or contain no image or no target.
    """
    if label_path.suffix.lower() == ".json":
        dataset = read_coco(label_path, image_directory)
    elif label_path.suffix.lower() in YAML_SUFFIXES:
        dataset = read_yolo(label_path, image_directory)
    else:
        dataset = _read_label_directory(
            image_directory, label_path, class_file, ignored_values, skip_unlabeled
        )
    if not dataset.records:
        raise InputError(f"{label_path} has no labeled images.")
    if not any(map(_may_have_target, dataset.records)):
        cause = (
            "every pixel has an ignored value"
            if dataset.tasks == SEMANTIC_TASKS
            else "no image has a non-crowd object with a nonzero area"
        )
        raise InputError(f"{label_path} has no targets to train on or evaluate: {cause}.")
    return dataset
