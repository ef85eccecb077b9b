"""Validating few-shot examples, and converting them to views: full images and zoomed crops."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image
from scipy import ndimage

from eovsam.calibration.cache_keys import compute_cache_key
from eovsam.calibration.supports import expand_box_to_square
from eovsam.data.io.images import ImageLike, read_image
from eovsam.errors import InputError
from eovsam.inference.interactive import InteractiveSelector
from eovsam.inference.predictors.base import LoadedImage, Predictor
from eovsam.structures.regions import Region

MAX_EXAMPLES_PER_CLASS = 100
# Limits on an example's longer side, in network input pixels.
MAX_ZOOMED_SIDE_PIXELS = 32  # a smaller example also gets a zoomed crop
MIN_FULL_IMAGE_SIDE_PIXELS = 8  # a smaller example is learned only from its zoomed crop
ZOOM_PADDING_RATIO = 2.5
MAX_COMPONENTS_PER_CLASS = 16  # in a label map; smaller components are merged into one more example

type Examples = Mapping[str, Sequence[tuple[ImageLike | LoadedImage, ArrayLike]]]
type Box = tuple[int, int, int, int]


class ExampleView(NamedTuple):
    """A full image or a zoomed crop, with the examples that are visible in it.

    Attributes:
        image: The image, which may already be encoded.
        examples: (class index, mask) pairs, in the pixel coordinates of `image`.
    """

    image: Image.Image | LoadedImage
    examples: list[tuple[int, Region]]


class _ExampleImage(NamedTuple):
    original: Image.Image
    encoded: LoadedImage | None


def _parse_annotation_array(annotation: Any) -> NDArray:
    try:
        values = np.asarray(annotation)
    except ValueError, TypeError:
        values = np.empty(0)
    if values.dtype.kind not in "biuf" or not (values.ndim == 2 or values.shape == (4,)):
        raise InputError(
            f"expected an HxW mask or a box as (x0, y0, x1, y1), got {annotation!r:.60}."
        )
    non_finite_values = values[~np.isfinite(values)]
    if non_finite_values.size:
        raise InputError(f"the mask or box has a value that is not finite: {non_finite_values[0]}.")
    return values


def _parse_mask(values: NDArray, image: Image.Image) -> Region:
    if values.shape != (image.height, image.width):
        raise InputError(
            f"the image has shape {image.size[::-1]}, but the mask has shape {values.shape}."
        )
    mask = values != 0
    if not mask.any():
        raise InputError(f"the mask is empty: all its {mask.size} values are 0.")
    if values.min() < 0 or values[mask].min() != values.max():
        raise InputError(
            f"the mask must contain only 0 and one positive value, got values from {values.min()} "
            f"to {values.max()}. Pass `labels == k`, for example."
        )
    return Region.from_mask(mask)


def _parse_box(values: NDArray, image: Image.Image) -> Box:
    """Return the box clipped to the image and rounded outward to integer pixels."""
    low, high = np.sort(values.reshape(2, 2), 0).clip(0, image.size)
    if (low == high).any():
        raise InputError(
            f"the box {values.tolist()} has no area within the {image.width}x{image.height} image."
        )
    left, top, right, bottom = map(int, (*np.floor(low), *np.ceil(high)))
    return left, top, right, bottom


def _crop_region(region: Region, window: Box) -> Region:
    """Return the part of `region` inside `window`, in the window's pixel coordinates."""
    left, top = window[0] - region.left, window[1] - region.top
    right, bottom = max(window[2] - region.left, 0), max(window[3] - region.top, 0)
    visible_mask = region.crop[max(top, 0) : bottom, max(left, 0) : right]
    return Region.from_mask(visible_mask, max(-left, 0), max(-top, 0))


class _ExampleCollector:
    """Validates examples and groups them by image. Images with equal pixels are the same image."""

    def __init__(self) -> None:
        self.annotations: dict[str, list[tuple[int, Region | Box]]] = {}
        self.images: dict[str, _ExampleImage] = {}
        # By `id`, since a file object can be read only once. The reference keeps the id unique.
        self._keys_by_id: dict[int, tuple[Any, str]] = {}

    def _register_image(self, image: ImageLike | LoadedImage) -> str:
        """Decode `image` unless it was registered before, and return its key in `images`."""
        if id(image) not in self._keys_by_id:
            if isinstance(image, LoadedImage):
                example_image = _ExampleImage(image.original, image)
            else:
                example_image = _ExampleImage(read_image(image), None)
            key = compute_cache_key(example_image.original.size, example_image.original.tobytes())
            if example_image.encoded or key not in self.images:
                self.images[key] = example_image
            self._keys_by_id[id(image)] = image, key
        return self._keys_by_id[id(image)][1]

    def add_example(self, class_index: int, example: Any) -> None:
        """Validate an (image, mask or box) pair, and add it to its image's annotations."""
        if not isinstance(example, tuple | list) or len(example) != 2:
            raise InputError(f"expected an (image, mask or box) pair, got {example!r:.60}.")
        key, values = self._register_image(example[0]), _parse_annotation_array(example[1])
        image = self.images[key].original
        annotation = _parse_mask(values, image) if values.ndim == 2 else _parse_box(values, image)
        self.annotations.setdefault(key, []).append((class_index, annotation))


def ensure_encoded(predictor: Predictor, image: Image.Image | LoadedImage) -> LoadedImage:
    """Run the backbone on an image, unless it already has features at the predictor's size.

    Args:
        predictor: The model.
        image: The image.

    Returns:
        The image with its backbone features.
    """
    if not isinstance(image, LoadedImage):
        return predictor.encode_image(image)
    is_reusable = image.features is not None and max(image.resized.shape[:2]) == predictor.size
    return image if is_reusable else predictor.encode_image(image.original)


def _segment_box(
    selector: InteractiveSelector, image: LoadedImage, box: Box, window: Box
) -> Region:
    """Return the mask of the object in `box`, or the filled box if the model finds none.

    `image` is the `window` of the full image. `box` and the result are in full-image coordinates.
    """
    x, y = window[:2]
    left, top, right, bottom = box[0] - x, box[1] - y, box[2] - x, box[3] - y
    labels = selector(image, None, None, (left, top, right, bottom), None).labels
    assert labels is not None
    mask = labels[top:bottom, left:right] >= 0
    return Region.from_mask(mask if mask.any() else ~mask, box[0], box[1])


def _build_image_views(
    selector: InteractiveSelector,
    example_image: _ExampleImage,
    annotations: Sequence[tuple[int, Region | Box]],
) -> list[ExampleView]:
    predictor, (width, height) = selector.predictor, example_image.original.size
    full_image = ensure_encoded(predictor, example_image.encoded or example_image.original)
    zoomed_crops: list[tuple[Box, LoadedImage]] = []
    examples, full_image_examples = [], []
    for class_index, annotation in annotations:
        box = annotation.box if isinstance(annotation, Region) else annotation
        input_side = max(box[2] - box[0], box[3] - box[1]) * predictor.size / max(width, height)
        window, image = (0, 0, width, height), full_image
        zoom_window = expand_box_to_square(box, (height, width), ZOOM_PADDING_RATIO)
        if input_side < MAX_ZOOMED_SIDE_PIXELS and zoom_window != window:
            window = zoom_window
            image = predictor.encode_image(example_image.original.crop(window))
            zoomed_crops.append((window, image))
        if isinstance(annotation, Region):
            region = annotation
        else:
            region = _segment_box(selector, image, box, window)
        examples.append((class_index, region))
        if input_side >= MIN_FULL_IMAGE_SIDE_PIXELS or image is full_image:
            full_image_examples.append((class_index, region))
    views = [ExampleView(full_image, full_image_examples)] if full_image_examples else []
    for window, image in zoomed_crops:
        cropped = [(class_index, _crop_region(region, window)) for class_index, region in examples]
        visible = [(class_index, region) for class_index, region in cropped if region.area]
        views.append(ExampleView(image, visible))
    return views


def _split_components(mask: NDArray[np.bool_]) -> list[Region]:
    component_map = ndimage.label(mask)[0]
    areas = np.bincount(component_map.ravel())[1:]
    largest_ids = np.argsort(-areas, kind="stable")[:MAX_COMPONENTS_PER_CLASS] + 1
    regions = [Region.from_mask(component_map == component_id) for component_id in largest_ids]
    remainder = Region.from_mask(mask & ~np.isin(component_map, largest_ids))
    return [*regions, remainder] if remainder.area else regions


def build_view_from_labels(
    image: Image.Image, labels: NDArray, is_thing: Sequence[bool]
) -> ExampleView:
    """Convert a label map to examples: one per connected component of a thing, one per stuff class.

    Args:
        image: The support image.
        labels: [H, W] class indices, with -1 for unlabeled pixels.
        is_thing: One flag per class.

    Returns:
        The full image with its examples.
    """
    examples = []
    for class_index in np.unique(labels[labels >= 0]).tolist():
        mask = labels == class_index
        regions = _split_components(mask) if is_thing[class_index] else [Region.from_mask(mask)]
        examples += [(class_index, region) for region in regions]
    return ExampleView(image, examples)


def build_example_views(selector: InteractiveSelector, examples: Examples) -> list[ExampleView]:
    """Validate all examples, then encode their images and convert their boxes to masks.

    Args:
        selector: Segments the object in a box, and supplies the model.
        examples: (image, mask or box) pairs by class name. Class indices follow the key order.

    Returns:
        The views, with encoded images.

    Raises:
        InputError: If an example is invalid. This is raised before the model runs.
    """
    collector = _ExampleCollector()
    for class_index, (name, pairs) in enumerate(examples.items()):
        is_sequence = isinstance(pairs, list | tuple)
        if not is_sequence or not 1 <= len(pairs) <= MAX_EXAMPLES_PER_CLASS:
            raise InputError(
                f"examples[{name!r}] must be a list of 1 to {MAX_EXAMPLES_PER_CLASS} (image, mask "
                f"or box) pairs, got {len(pairs) if is_sequence else type(pairs).__name__}."
            )
        for example_index, example in enumerate(pairs):
            try:
                collector.add_example(class_index, example)
            except InputError as error:
                raise InputError(f"examples[{name!r}][{example_index}]: {error}") from error
    return [
        view
        for key, annotations in collector.annotations.items()
        for view in _build_image_views(selector, collector.images[key], annotations)
    ]
