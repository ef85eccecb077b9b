"""Readers for semantic labels: one image of class ids or class colors per input image."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eovsam.data.dataset import SEMANTIC_TASKS, Annotation, Dataset, find_unique_values
from eovsam.data.io.image_discovery import find_image_files
from eovsam.data.io.images import pack_colors, read_image, read_label_values
from eovsam.errors import InputError
from eovsam.structures.vocabulary import Vocabulary

IGNORE_INDEX = -1
LABEL_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
ROBOFLOW_MASK_SUFFIX = "_mask"  # Roboflow exports a_mask.png next to a.jpg
BACKGROUND_NAME_PATTERN = re.compile(r"_*(back ?ground|bg)_*|no[nt]?[ _-].+|none", re.I)


@dataclass(frozen=True)
class LabelEncoding:
    """The mapping from the pixel values of a label file to class indices.

    Attributes:
        class_indices: The class index, or `IGNORE_INDEX`, of each pixel value.
        default_index: The same for all other values. If None, other values are an error.
    """

    class_indices: Mapping[int, int]
    default_index: int | None = None

    @staticmethod
    def from_class_values(
        class_values: Iterable[int],
        ignored_values: Iterable[int] = (),
        default_index: int | None = None,
    ) -> LabelEncoding:
        """Build an encoding with one pixel value per class.

        Args:
            class_values: The pixel value of each class, in class order.
            ignored_values: Values to ignore, unless they are in `class_values`.
            default_index: The class index of all other values, or None to reject them.

        Returns:
            The encoding.
        """
        class_indices = {value: index for index, value in enumerate(class_values)}
        ignored = dict.fromkeys(ignored_values, IGNORE_INDEX)
        return LabelEncoding(ignored | class_indices, default_index)

    def decode_labels(self, values: NDArray, label_path: Path) -> Annotation:
        """Convert a label map to an annotation.

        Args:
            values: [H, W] pixel values.
            label_path: The file to name in an error message.

        Returns:
            An annotation with one segment for each class that is present.

        Raises:
            InputError: If a value is unknown and `default_index` is None.
        """
        unique_values, inverse = find_unique_values(values)
        indices = [self.class_indices.get(v, self.default_index) for v in unique_values.tolist()]
        if None in indices:
            class_count = max(self.class_indices.values()) + 1
            raise InputError(
                f"{label_path} contains the value {unique_values[indices.index(None)]}, which is "
                f"not one of the {class_count} classes or an ignored value."
            )
        classes, segment_ids = np.unique(np.array([IGNORE_INDEX, *indices]), return_inverse=True)
        return Annotation(
            segment_ids[1:].astype(np.int32)[inverse], classes[1:], np.zeros(len(classes) - 1, bool)
        )


def _read_mat_labels(path: Path) -> NDArray:
    from scipy.io import loadmat, matlab

    try:
        return loadmat(path, appendmat=False)["LabelMap"]
    except (OSError, ValueError, KeyError, matlab.MatReadError) as error:
        raise InputError(f"Cannot read a LabelMap from {path}: {error}") from error


@dataclass(frozen=True, slots=True)
class LabelMapRecord:
    """A `DatasetRecord` whose label file has one integer per pixel.

    Attributes:
        image_path: Image file.
        label_path: Label image, or a MATLAB file with a `LabelMap` variable.
        encoding: Maps its values to classes.
    """

    image_path: Path
    label_path: Path
    encoding: LabelEncoding

    def load_annotation(self) -> Annotation:
        """Return one segment for each class that is present."""
        if self.label_path.suffix == ".mat":
            values = _read_mat_labels(self.label_path)
        else:
            values = read_label_values(self.label_path, gray_as_index=True)
        return self.encoding.decode_labels(values, self.label_path)


@dataclass(frozen=True, slots=True)
class ColorMapRecord:
    """A `DatasetRecord` whose label image has one color per class.

    Attributes:
        image_path: Image file.
        label_path: Color label image.
        encoding: Maps colors, packed by `pack_colors`, to classes.
    """

    image_path: Path
    label_path: Path
    encoding: LabelEncoding

    def load_annotation(self) -> Annotation:
        """Return one segment for each class that is present."""
        colors = pack_colors(np.asarray(read_image(self.label_path)))
        unique_colors = set(find_unique_values(colors)[0].tolist())
        if unknown_colors := unique_colors - self.encoding.class_indices.keys():
            color = tuple(min(unknown_colors).to_bytes(3, "little"))
            raise InputError(f"{self.label_path} contains the color {color}, which no class has.")
        return self.encoding.decode_labels(colors, self.label_path)


def find_label_files(image_directory: Path, label_directory: Path) -> list[Path]:
    """List the label images of a dataset.

    Args:
        image_directory: Root of the images. If it equals `label_directory`, only files with
            Roboflow's `_mask` suffix are labels.
        label_directory: Root of the search.

    Returns:
        Sorted paths, relative to `label_directory`.

    Raises:
        InputError: If `label_directory` cannot be listed.
    """
    paths = [p for p in find_image_files(label_directory) if p.suffix.lower() in LABEL_SUFFIXES]
    if image_directory.resolve() == label_directory.resolve():
        return [path for path in paths if path.stem.endswith(ROBOFLOW_MASK_SUFFIX)]
    return paths


def _pair_files(
    image_directory: Path,
    label_directory: Path,
    label_files: Collection[Path],
    skip_unlabeled: bool,
) -> dict[Path, Path]:
    """Map each image path to its label path, one to one.

    The label file of `a.jpg` is `a.png`, `a_mask.png` or `a.jpg.png`.
    """
    image_files = find_image_files(image_directory)
    if image_directory.resolve() == label_directory.resolve():
        image_files = sorted(set(image_files) - set(label_files))
    images_by_stem: dict[Path, list[Path]] = {}
    image_stems = {image.with_suffix("") for image in image_files}
    label_stems = {label.with_suffix("") for label in label_files}
    for image in image_files:
        label_includes_suffix = image in label_stems and image not in image_stems
        stem = image if label_includes_suffix else image.with_suffix("")
        images_by_stem.setdefault(stem, []).append(image)
    pairs: dict[Path, Path] = {}
    for label in label_files:
        stem, label_path = label.with_suffix(""), label_directory / label
        if stem not in images_by_stem and stem.name.endswith(ROBOFLOW_MASK_SUFFIX):
            stem = stem.parent / stem.name.removesuffix(ROBOFLOW_MASK_SUFFIX)
        matches = [image_directory / image for image in images_by_stem.get(stem, [])]
        if not matches:
            raise InputError(f"{label_path} has no image {image_directory / stem}.*")
        if len(matches) > 1:
            raise InputError(f"{matches[0]} and {matches[1]} have the same stem.")
        if pairs.setdefault(matches[0], label_path) != label_path:
            raise InputError(f"{pairs[matches[0]]} and {label_path} label the same image.")
    unlabeled = [image for image in image_files if image_directory / image not in pairs]
    if unlabeled and not skip_unlabeled:
        raise InputError(
            f"{image_directory / unlabeled[0]} has no labels in {label_directory} "
            f"(1 of {len(unlabeled)})."
        )
    return pairs


def remove_ignored_classes(vocabulary: Vocabulary, ignored_values: Collection[int]) -> Vocabulary:
    """Drop the classes whose id is ignored.

    Args:
        vocabulary: The classes. If they have no ids, their indices are used.
        ignored_values: The ids to drop.

    Returns:
        The remaining classes, with their original ids.
    """
    ids = vocabulary.ids or tuple(range(len(vocabulary)))
    return replace(vocabulary, ids=ids).select_classes(
        [k for k, id_ in enumerate(ids) if id_ not in ignored_values]
    )


def _are_binary_masks(label_paths: Iterable[Path]) -> bool:
    """Return whether the files contain exactly the values 0 and 255. Stops at any other value."""
    seen_values: set[int] = set()
    for path in label_paths:
        try:
            values = read_label_values(path, gray_as_index=True)
        except InputError:  # dataset validation reports this later
            continue
        seen_values.update(find_unique_values(values)[0].tolist())
        if not seen_values <= {0, 255}:
            return False
    return seen_values == {0, 255}


def _check_binary_classes(vocabulary: Vocabulary, label_directory: Path) -> None:
    """Require a background class and one other. Otherwise 255 could also mean unlabeled."""
    ids = vocabulary.ids or tuple(range(len(vocabulary)))
    if ids != (0, 1) or not BACKGROUND_NAME_PATTERN.fullmatch(vocabulary.labels[0]):
        raise InputError(
            f"The images in {label_directory} contain only 0 and 255. If 255 is a class, give ids "
            "in the class file: `0 background` and `255 dog`. If it means unlabeled, set "
            "DATASETS.OWN.IGNORE 255."
        )


def read_label_maps(
    image_directory: Path,
    label_directory: Path,
    vocabulary: Vocabulary,
    ignored_values: Collection[int],
    skip_unlabeled: bool = False,
) -> Dataset:
    """Read a semantic dataset whose label images contain class ids.

    Args:
        image_directory: Root of the images.
        label_directory: Root of the label images, paired by relative path without the extension.
        vocabulary: The classes. If they have no ids, pixel values are class indices.
        ignored_values: Values to ignore; a class with such a value is dropped. 255 and 65535 are
            also ignored, unless they are classes or the files are binary masks.
        skip_unlabeled: Whether an image without a label image is skipped, or is an error.

    Returns:
        The dataset, whose records load their labels lazily.

    Raises:
        InputError: If the files do not pair one to one, or the meaning of 255 is ambiguous.
    """
    label_files = find_label_files(image_directory, label_directory)
    if not label_files and image_directory.resolve() == label_directory.resolve():
        raise InputError(
            f"Images and labels must be in separate directories, got {image_directory} for both."
        )
    pairs = _pair_files(image_directory, label_directory, label_files, skip_unlabeled)
    classes = remove_ignored_classes(vocabulary, ignored_values)
    encoding = LabelEncoding.from_class_values(classes.ids or (), (255, 65535, *ignored_values))
    is_255_ambiguous = 255 not in ignored_values and encoding.class_indices[255] == IGNORE_INDEX
    if is_255_ambiguous and _are_binary_masks(pairs.values()):
        _check_binary_classes(vocabulary, label_directory)
        encoding = LabelEncoding({**encoding.class_indices, 255: encoding.class_indices[1]})
    records = [LabelMapRecord(*pair, encoding) for pair in pairs.items()]
    return Dataset(classes, records, SEMANTIC_TASKS)


def read_color_maps(
    image_directory: Path,
    label_directory: Path,
    vocabulary: Vocabulary,
    colors: Sequence[Sequence[int]],
    ignored_values: Collection[int],
    skip_unlabeled: bool = False,
) -> Dataset:
    """Read a semantic dataset in CVAT's segmentation mask format.

    Args:
        image_directory: Root of the images.
        label_directory: Root of the color label images.
        vocabulary: The classes.
        colors: The (red, green, blue) of each class.
        ignored_values: Indices of the classes to ignore.
        skip_unlabeled: Whether an image without a label image is skipped, or is an error.

    Returns:
        The dataset, whose records load their labels lazily.

    Raises:
        InputError: If two classes have the same color, or the files do not pair one to one.
    """
    packed_colors = [int.from_bytes(color, "little") for color in colors]
    if len(set(packed_colors)) != len(vocabulary):
        raise InputError(
            f"Each class of {label_directory} must have a distinct color, got "
            f"{len(set(packed_colors))} colors for {len(vocabulary)} classes."
        )
    classes = remove_ignored_classes(vocabulary, ignored_values)
    class_colors = (packed_colors[id_] for id_ in classes.ids or ())
    encoding = LabelEncoding.from_class_values(class_colors, ignored_values=packed_colors)
    label_files = find_label_files(image_directory, label_directory)
    pairs = _pair_files(image_directory, label_directory, label_files, skip_unlabeled)
    records = [ColorMapRecord(*pair, encoding) for pair in pairs.items()]
    return Dataset(classes, records, SEMANTIC_TASKS)
