"""Thumbnails that compare an image's prediction with its ground truth."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.data.dataset import Annotation, find_unique_values
from eovsam.data.io.images import read_image
from eovsam.structures.regions import Region, render_id_map
from eovsam.structures.segments import Instance
from eovsam.visualization.captions import OverlayEntry
from eovsam.visualization.colors import get_class_color
from eovsam.visualization.overlay import draw_overlay

PREVIEW_SIZE = 448  # pixels on the longer side
JPEG_QUALITY = 75
MISSING_IMAGE_COLOR = (128, 128, 128)
# RGBA. The hues are from the Okabe-Ito palette, which is safe for color-blind readers.
ERROR_COLORS = {
    "Wrong class": (213, 94, 0, 210),
    "Missed": (240, 228, 66, 210),
    "False positive": (0, 114, 178, 210),
    "Ignored": (0, 0, 0, 230),
}


@dataclass(frozen=True)
class PreviewMasks:
    """Non-overlapping masks at the size of a thumbnail.

    Attributes:
        id_map: [h, w]; 0 is no mask, and i + 1 is mask i.
        classes: [masks] class indices.
    """

    id_map: NDArray[np.int32]
    classes: NDArray[np.int64]

    @property
    def labels(self) -> NDArray[np.int64]:
        """[h, w] class indices; -1 outside all masks."""
        return np.append(-1, self.classes)[self.id_map]


@dataclass(frozen=True)
class Preview:
    """The masks of one image, whose size does not depend on the image's.

    Attributes:
        ground_truth: The labeled masks of the scored classes.
        prediction: The predicted masks.
        is_ignored: [h, w], the pixels on which a prediction is not an error.
    """

    ground_truth: PreviewMasks
    prediction: PreviewMasks
    is_ignored: NDArray[np.bool_]


def _resize_map(values: NDArray) -> NDArray:
    """Resize an [H, W] map to a longer side of `PREVIEW_SIZE`, by nearest neighbor."""
    scale = PREVIEW_SIZE / max(values.shape)
    lengths = [max(round(side * scale), 1) for side in values.shape]
    rows, columns = (
        (2 * np.arange(length) + 1) * side // (2 * length)
        for side, length in zip(values.shape, lengths, strict=True)
    )
    return values[np.ix_(rows, columns)]


def _build_masks(id_map: NDArray, classes: NDArray, is_scored: NDArray[np.bool_]) -> PreviewMasks:
    """Resize `id_map`, and keep the masks that are still visible and have a scored class."""
    ids, inverse = find_unique_values(_resize_map(id_map))
    classes = np.append(-1, classes)[ids]
    is_kept = (classes >= 0) & is_scored[classes]
    return PreviewMasks((is_kept.cumsum() * is_kept).astype(np.int32)[inverse], classes[is_kept])


def build_semantic_preview(
    ground_truth: Annotation, predicted_labels: NDArray, is_scored: NDArray[np.bool_]
) -> Preview:
    """Build a preview with one mask for each class.

    Args:
        ground_truth: The image's labels. Void pixels are ignored.
        predicted_labels: [H, W] class indices; -1 is unlabeled.
        is_scored: [classes], whether each class is evaluated.

    Returns:
        The preview.
    """
    true_labels, classes = ground_truth.labels, np.arange(len(is_scored))
    return Preview(
        _build_masks(true_labels + 1, classes, is_scored),
        _build_masks(predicted_labels + 1, classes, is_scored),
        _resize_map(true_labels) < 0,
    )


def build_instance_preview(
    ground_truth: Annotation, instances: Sequence[Instance], is_scored: NDArray[np.bool_]
) -> Preview:
    """Build a preview with one mask for each object.

    Args:
        ground_truth: The image's labels. Void pixels are background, and crowds are ignored.
        instances: The predictions, in order of descending score.
        is_scored: [classes], whether each class is evaluated.

    Returns:
        The preview. Where predictions overlap, the smaller or else the higher-scoring is on top.
    """
    regions = {
        index + 1: Region.from_rle(instances[index].rle)
        for index in reversed(range(len(instances)))
    }
    predicted_ids = render_id_map(regions, *ground_truth.segment_map.shape)
    predicted_classes = np.array([instance.class_index for instance in instances], np.int64)
    return Preview(
        _build_masks(ground_truth.segment_map, ground_truth.classes, is_scored),
        _build_masks(predicted_ids, predicted_classes, is_scored),
        np.append(False, ground_truth.is_crowd)[_resize_map(ground_truth.segment_map)],
    )


def _draw_masks(image: Image.Image, masks: PreviewMasks, class_names: Sequence[str]) -> Image.Image:
    entries = [
        OverlayEntry(index, class_names[index], get_class_color(index))
        for index in masks.classes.tolist()
    ]
    return draw_overlay(
        image, masks.id_map, entries, boxes=False, scores=False, legend=False, ids=False
    )


def _draw_errors(image: Image.Image, preview: Preview) -> Image.Image:
    true_labels, predicted_labels = preview.ground_truth.labels, preview.prediction.labels
    is_error = true_labels != predicted_labels
    colors = np.zeros((*is_error.shape, 4), np.uint8)
    colors[is_error] = ERROR_COLORS["Wrong class"]
    colors[is_error & (predicted_labels < 0)] = ERROR_COLORS["Missed"]
    colors[is_error & (true_labels < 0)] = ERROR_COLORS["False positive"]
    colors[preview.is_ignored] = ERROR_COLORS["Ignored"]
    canvas, layer = image.convert("L").convert("RGB"), Image.fromarray(colors)
    canvas.paste(layer, mask=layer)
    return canvas


def render_preview(
    preview: Preview, image_path: Path | None, class_names: Sequence[str]
) -> dict[str, bytes]:
    """Draw the panels of a preview. A class has the same color in every panel.

    Args:
        preview: The masks.
        image_path: The image, or None to draw on a gray background.
        class_names: The name of each class index.

    Returns:
        A JPEG file by panel title: the image if there is one, the ground truth, the prediction,
        and the errors in `ERROR_COLORS`.

    Raises:
        InputError: If the image is unreadable.
    """
    height, width = preview.is_ignored.shape
    panels: dict[str, Image.Image] = {}
    if image_path:
        image = panels["Image"] = read_image(image_path).resize((width, height))
    else:
        image = Image.new("RGB", (width, height), MISSING_IMAGE_COLOR)
    panels["Ground truth"] = _draw_masks(image, preview.ground_truth, class_names)
    panels["Prediction"] = _draw_masks(image, preview.prediction, class_names)
    panels["Errors"] = _draw_errors(image, preview)
    files = {}
    for title, panel in panels.items():
        panel.info = {}  # Pillow would copy the source's JPEG comment into the report
        panel.save(buffer := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
        files[title] = buffer.getvalue()
    return files
