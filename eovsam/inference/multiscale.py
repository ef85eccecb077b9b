"""Multiscale inference: the objects of an image, merged with those found in enlarged crops."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from eovsam.inference.decoders import ResultDecoder
from eovsam.inference.postprocessing.static_selection import select_objects_statically
from eovsam.inference.prediction import ImagePrediction
from eovsam.inference.predictors.base import Predictor
from eovsam.inference.resizing import ImageGeometry, build_resize_matrix, resize_region
from eovsam.structures.candidates import Candidates, concatenate_candidates
from eovsam.text.lexicon import find_parent_objects

type CropBox = tuple[int, int, int, int]  # (x0, y0, x1, y1), in image pixels

GRID_CROP_RATIO = 0.6  # each side of the four corner crops, as a fraction of the image's side
MAX_PARENT_CROPS = 8
PARENT_CROP_SCALE = 1.3  # a crop's side, relative to its parent object's longer side
MIN_PARENT_CROP_RATIO = 0.15  # to the image's longer side, which limits the enlargement
MAX_SHARED_CROP_SCALE = 2.0  # a crop also serves objects that need a crop this much smaller
BORDER_WIDTH_RATIO = 0.01  # of a crop's side; a thing that reaches this border is truncated
MAX_CANVAS_SIDE = 512  # of the merged masks, in cells
OUTSIDE_LOGIT = -10.0


def compute_grid_crops(width: int, height: int) -> list[CropBox]:
    """Return the overlapping crops at the four corners of a `width` by `height` image."""
    crop_width, crop_height = (max(round(GRID_CROP_RATIO * side), 1) for side in (width, height))
    corners = dict.fromkeys(product((0, width - crop_width), (0, height - crop_height)))
    return [(x, y, x + crop_width, y + crop_height) for x, y in corners]


def compute_parent_crops(boxes: Sequence[CropBox], width: int, height: int) -> list[CropBox]:
    """Choose square crops around the objects that are too small for the corner crops.

    Args:
        boxes: The objects' boxes, by descending priority.
        width: The image's width.
        height: The image's height.

    Returns:
        Up to `MAX_PARENT_CROPS` crops, clipped to the image. Nearby objects share a crop.
    """
    crops: list[CropBox] = []
    longer_side = max(width, height)
    for x0, y0, x1, y1 in boxes:
        side = max(PARENT_CROP_SCALE * max(x1 - x0, y1 - y0), MIN_PARENT_CROP_RATIO * longer_side)
        is_covered = any(
            min(x0 - left, y0 - top, right - x1, bottom - y1) >= 0
            and max(right - left, bottom - top) <= MAX_SHARED_CROP_SCALE * side
            for left, top, right, bottom in crops
        )
        if side >= GRID_CROP_RATIO * longer_side or is_covered:
            continue
        crop_width, crop_height = min(round(side), width), min(round(side), height)
        left = min(max((x0 + x1 - crop_width) // 2, 0), width - crop_width)
        top = min(max((y0 + y1 - crop_height) // 2, 0), height - crop_height)
        crops.append((left, top, left + crop_width, top + crop_height))
    return crops[:MAX_PARENT_CROPS]


def _iterate_boxes(objects: Candidates, geometry: ImageGeometry) -> Iterator[CropBox]:
    """Yield the box of each object that has pixels, in the coordinates of `geometry`."""
    regions = (resize_region(logits, geometry) for logits in objects.mask_logits)
    return (region.box for region in regions if region.area)


def _paste_masks(
    mask_logits: Tensor, geometry: ImageGeometry, box: CropBox, canvas_shape: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Resize a crop's masks into `box` of a canvas. Also return which touch an inner border."""
    (left, top, right, bottom), (rows, columns) = box, canvas_shape
    row_matrix = build_resize_matrix(bottom - top, mask_logits.shape[1], geometry.coverage[0])
    column_matrix = build_resize_matrix(right - left, mask_logits.shape[2], geometry.coverage[1])
    canvas = torch.full((len(mask_logits), rows, columns), OUTSIDE_LOGIT)
    canvas[:, top:bottom, left:right] = row_matrix @ mask_logits @ column_matrix.T

    margin = max(round(BORDER_WIDTH_RATIO * max(right - left, bottom - top)), 1)
    is_interior = torch.zeros(canvas_shape, dtype=torch.bool)
    is_interior[
        top + margin * (top > 0) : bottom - margin * (bottom < rows),
        left + margin * (left > 0) : right - margin * (right < columns),
    ] = True
    return canvas, ((canvas > 0) & ~is_interior).any((1, 2))


class MultiscaleSelector:
    """Selects an image's objects at several scales. It is an `ObjectSelector`.

    The crops are the image's four corners and, if a class is a part such as `face`, the
    surroundings of each small parent object. A description applies to the whole image only.

    Args:
        predictor: The model that runs `decoder`.
        decoder: Open-set classes.
    """

    def __init__(self, predictor: Predictor[Any], decoder: ResultDecoder) -> None:
        self._predictor, self._decoder = predictor, decoder
        categories = decoder.categories
        names = [categories.names[index] for index in categories.class_indices if index >= 0]
        self._is_thing = torch.tensor(categories.is_thing)
        self._is_description = torch.tensor(
            [decoder.head.is_description(index) for index in range(len(categories.is_thing))]
        )
        parents = dict.fromkeys(noun.names for name in names for noun in find_parent_objects(name))
        self._parent_decoder = predictor.prepare(list(parents)) if parents else None

    def _list_crops(self, prediction: ImagePrediction) -> list[CropBox]:
        crops = compute_grid_crops(*prediction.image.size)
        if self._parent_decoder is None:
            return crops
        predictor = self._predictor
        parent_prediction = predictor.predict_other_classes(prediction, self._parent_decoder)
        parents = parent_prediction.select_objects(predictor.default_threshold)
        boxes = _iterate_boxes(parents.remove_unused_slots().to_cpu(), prediction.geometry)
        return crops + compute_parent_crops(list(boxes), *prediction.image.size)

    def __call__(
        self, prediction: ImagePrediction, threshold: float
    ) -> tuple[Candidates, ImageGeometry]:
        """Run the model on the crops, and merge their objects with the image's.

        Args:
            prediction: The prediction for the whole image.
            threshold: The minimum score.

        Returns:
            The objects, on the CPU, and the geometry of their masks, which have no padding.
        """
        image, predictor = prediction.image, self._predictor
        scale = min(MAX_CANVAS_SIDE / max(image.size), 1)
        columns, rows = (max(round(scale * side), 1) for side in image.size)

        def paste_objects(source: ImagePrediction, crop: CropBox) -> Candidates:
            left, top, right, bottom = (round(scale * value) for value in crop)
            left, top = min(left, columns - 1), min(top, rows - 1)
            box = left, top, max(right, left + 1), max(bottom, top + 1)
            objects = source.select_objects(threshold).remove_unused_slots().to_cpu()
            logits, is_cut = _paste_masks(
                objects.mask_logits, source.geometry, box, (rows, columns)
            )
            is_truncated = is_cut & self._is_thing[objects.classes]
            return objects._replace(mask_logits=logits).select_rows(~is_truncated)

        groups, crops = (
            [paste_objects(prediction, (0, 0, *image.size))],
            self._list_crops(prediction),
        )
        for crop in crops:
            crop_image = predictor.load_image(image.crop(crop))
            objects = paste_objects(predictor.predict(crop_image, self._decoder), crop)
            objects = objects._replace(queries=torch.full_like(objects.queries, -1))
            groups.append(objects.select_rows(~self._is_description[objects.classes]))
        objects = concatenate_candidates(groups).select_top_scoring(threshold)
        if len(objects.scores):
            settings = predictor.postprocessing
            objects = select_objects_statically(objects, self._is_thing, threshold, settings)
        return objects, ImageGeometry(image.height, image.width)
