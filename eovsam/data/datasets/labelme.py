"""Reader for the labelme format: one JSON file of shapes per image."""

import base64
import io
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask
from pydantic import AfterValidator, BaseModel, Field, FiniteFloat, ValidationError

from eovsam.data.dataset import INSTANCE_TASKS, Annotation, Dataset
from eovsam.data.datasets.coco import InstanceRecord
from eovsam.data.datasets.segmentation import check_coordinates, to_rle
from eovsam.data.io.image_discovery import find_image_files
from eovsam.data.io.images import check_image_size, read_image_size
from eovsam.errors import InputError
from eovsam.structures.class_names import normalize_whitespace
from eovsam.structures.rle import Rle
from eovsam.structures.vocabulary import Vocabulary, to_vocabulary
from eovsam.utils.logging import warn_once
from eovsam.utils.validation import format_validation_error

LINE_WIDTH_PIXELS = 10  # as in labelme's converters
SUBTRACTED_LABELS = ("_background_", "__ignore__")  # removed from the masks of all earlier shapes
POINT_SHAPE_TYPES = ("point", "points")  # skipped, because they have no area
# The last two are X-AnyLabeling's.
POLYGON_SHAPE_TYPES = ("polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral")


class LabelmeShape(BaseModel):
    """The schema of one shape in a labelme file. `mask` is a base64 PNG, for that shape type."""

    label: Annotated[str, AfterValidator(normalize_whitespace)]
    points: list[tuple[FiniteFloat, FiniteFloat]]
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None


class LabelmeFile(BaseModel):
    """The schema of a labelme file. `image_path` is relative to the file's directory."""

    shapes: list[LabelmeShape]
    image_path: str | None = Field(None, alias="imagePath")
    image_height: int | None = Field(None, alias="imageHeight")
    image_width: int | None = Field(None, alias="imageWidth")


def _read_json(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def _read_labelme_file(path: Path) -> LabelmeFile:
    """Read and validate a file, and remove its point shapes."""
    try:
        content = LabelmeFile.model_validate(_read_json(path))
    except ValidationError as error:
        raise InputError(
            f"{path} is not labelme JSON: {format_validation_error(error)}."
        ) from error
    for shape in content.shapes:
        if shape.shape_type in POINT_SHAPE_TYPES:
            warn_once(f"Skipping the point shapes labeled {shape.label!r}: a point has no area.")
    content.shapes = [s for s in content.shapes if s.shape_type not in POINT_SHAPE_TYPES]
    return content


def _rasterize_shape(shape: LabelmeShape, height: int, width: int) -> Rle:
    shape_type, points = shape.shape_type or "polygon", shape.points
    if shape_type == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        points = [(left, top), (right, top), (right, bottom), (left, bottom)]
    coordinates = [value for point in points for value in point]
    if shape_type in POLYGON_SHAPE_TYPES:
        return to_rle([coordinates], height, width)
    check_coordinates(coordinates, height, width)
    canvas = Image.new("L", (width, height))
    if shape_type == "circle":
        center, edge_point = points
        ImageDraw.Draw(canvas).circle(center, math.dist(center, edge_point), fill=1)
    elif shape_type in ("line", "linestrip"):
        ImageDraw.Draw(canvas).line(points, fill=1, width=LINE_WIDTH_PIXELS, joint="curve")
    elif shape_type == "mask":
        crop = Image.open(io.BytesIO(base64.b64decode(shape.mask or "")))
        canvas.paste(crop, (round(points[0][0]), round(points[0][1])))
    else:
        raise ValueError(f"the shape type {shape_type!r} is unknown")
    return coco_mask.encode(np.asfortranarray(np.asarray(canvas) > 0, np.uint8))


@dataclass(frozen=True, slots=True)
class LabelmeRecord:
    """A `DatasetRecord` in labelme format.

    Attributes:
        image_path: Image file.
        label_path: JSON file of shapes.
        class_indices: The class index of each label.
    """

    image_path: Path
    label_path: Path
    class_indices: Mapping[str, int]

    def load_annotation(self) -> Annotation:
        """Return the instances. Shapes with the same label and `group_id` form one instance."""
        content = _read_labelme_file(self.label_path)
        width, height = content.image_width, content.image_height
        if not width or not height:
            width, height = read_image_size(self.image_path)
        check_image_size(width, height, f"The image in {self.label_path}")
        masks: dict[tuple[str, str], Rle] = {}
        try:
            for index, shape in enumerate(content.shapes):
                rle = _rasterize_shape(shape, height, width)
                if shape.label in SUBTRACTED_LABELS:
                    complement = coco_mask.encode(1 - coco_mask.decode(rle))
                    for key, mask in masks.items():
                        masks[key] = coco_mask.merge([mask, complement], intersect=True)
                    continue
                group_id = shape.group_id
                key = shape.label, f"shape {index}" if group_id is None else f"group {group_id}"
                masks[key] = coco_mask.merge([masks[key], rle]) if key in masks else rle
            objects = [
                (self.class_indices[label], False, mask) for (label, _), mask in masks.items()
            ]
        except (OSError, ValueError, LookupError) as error:
            raise InputError(f"A shape in {self.label_path} cannot be read: {error}") from error
        return InstanceRecord(self.image_path, (height, width), objects).load_annotation()


def _list_json_files(directory: Path) -> list[Path]:
    """Return the paths of the non-hidden JSON files under `directory`, relative to it."""
    paths = directory.rglob("*.json", case_sensitive=False, recurse_symlinks=True)
    relative_paths = (path.relative_to(directory) for path in paths)
    return sorted(p for p in relative_paths if not any(part.startswith(".") for part in p.parts))


def _find_image_by_reference(label_path: Path, candidates: list[Path]) -> Path | None:
    """Select the image of a labelme file by its `imagePath`.

    Args:
        label_path: The labelme file.
        candidates: The dataset's images that have the file's stem, in any subdirectory.

    Returns:
        The image, or None if it exists but is not in the dataset.
    """
    reference = (_read_labelme_file(label_path).image_path or "").replace("\\", "/")
    referenced_path = label_path.parent / reference
    if referenced_path.is_file():
        return next(filter(referenced_path.samefile, candidates), None)
    matches = [path for path in candidates if path.name == referenced_path.name] or candidates
    if len(matches) > 1:
        raise InputError(f"{label_path} matches both {matches[0]} and {matches[1]}.")
    if not matches:
        raise InputError(f"{label_path} has no image with the same stem.")
    return matches[0]


def find_labelme_files(image_directory: Path, label_directory: Path) -> dict[Path, Path]:
    """Pair images with labelme files, by relative path or else by the file's `imagePath`.

    An image that is not labeled yet has no file, and is skipped.

    Args:
        image_directory: Root of the images.
        label_directory: Root of the JSON files.

    Returns:
        The JSON path for each image path.

    Raises:
        InputError: If a labelme file matches no image or several, or two files match one image.
    """
    images_by_stem: dict[str, list[Path]] = {}
    for image_file in find_image_files(image_directory):
        images_by_stem.setdefault(image_file.stem, []).append(image_directory / image_file)
    label_paths: dict[Path, Path] = {}
    for label_file in _list_json_files(label_directory):
        label_path, candidates = (
            label_directory / label_file,
            images_by_stem.get(label_file.stem, []),
        )
        mirrored = [
            path for path in candidates if path.parent == image_directory / label_file.parent
        ]
        if len(mirrored) == 1:
            image_path: Path | None = mirrored[0]
        elif isinstance(content := _read_json(label_path), dict) and "shapes" in content:
            image_path = _find_image_by_reference(label_path, mirrored or candidates)
        else:
            continue  # another JSON file, such as a class list
        if image_path is None:
            warn_once(f"Skipping {label_path}: its `imagePath` is not among the dataset's images.")
        elif label_paths.setdefault(image_path, label_path) != label_path:
            raise InputError(f"{label_paths[image_path]} and {label_path} label the same image.")
    return dict(sorted(label_paths.items()))


def _remove_unused_background(vocabulary: Vocabulary, used_labels: Sequence[str]) -> Vocabulary:
    """Drop the background class that starts labelme's class lists, unless a shape uses it."""
    if vocabulary.labels[0] != "background" or "background" in used_labels:
        return vocabulary
    ids = vocabulary.ids or tuple(range(len(vocabulary)))
    return replace(vocabulary, ids=ids).select_classes(range(1, len(vocabulary)))


def read_labelme(label_paths: Mapping[Path, Path], vocabulary: Vocabulary | None) -> Dataset:
    """Read a labelme instance dataset.

    Args:
        label_paths: The result of `find_labelme_files`.
        vocabulary: The classes. If None, they are the labels in use, in alphabetical order.

    Returns:
        The dataset, whose records rasterize their shapes lazily.

    Raises:
        InputError: If a file is invalid, no shape has an area, or a label is not in `vocabulary`.
    """
    path_by_label = {
        shape.label: path
        for path in label_paths.values()
        for shape in _read_labelme_file(path).shapes
        if shape.label not in SUBTRACTED_LABELS
    }
    used_labels = sorted(path_by_label)
    if not used_labels:
        directory = next(iter(label_paths.values())).parent
        raise InputError(f"No JSON file in {directory} has a labeled shape other than points.")
    if vocabulary is None:
        vocabulary = to_vocabulary([label] for label in used_labels)
    vocabulary = _remove_unused_background(vocabulary, used_labels)
    class_indices = {name: k for k, names in enumerate(vocabulary.synonyms) for name in names}
    class_indices |= {label: k for k, label in enumerate(vocabulary.labels)}
    for label in used_labels:
        if label not in class_indices:
            raise InputError(
                f"{path_by_label[label]} has the label {label!r}, which is not in the class file."
            )
    records = [LabelmeRecord(*paths, class_indices) for paths in label_paths.items()]
    return Dataset(replace(vocabulary, is_thing=(True,) * len(vocabulary)), records, INSTANCE_TASKS)
