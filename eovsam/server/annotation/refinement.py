"""Extending or trimming a mask by a click. Only the region at the click changes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt
from scipy import ndimage

from eovsam.errors import InputError
from eovsam.server.annotation.schemas import FrozenModel, RleMask
from eovsam.server.image_sources import ImageFileVersion
from eovsam.server.model_executor import ModelExecutor
from eovsam.structures.regions import Region
from eovsam.structures.rle import coco_mask

DISC_RADIUS_FRACTION = 0.1  # of the square root of the mask's area
MIN_REMAINING_FRACTION = 0.1  # a trim that leaves less has selected the object, not a part


class RefinementRequest(FrozenModel):
    """A click that extends or trims a mask.

    Attributes:
        mask: The object's current mask.
        point: The clicked (x, y) pixel.
        is_positive: True to add the region at `point`, False to remove it.
    """

    mask: RleMask
    point: tuple[NonNegativeInt, NonNegativeInt]
    is_positive: bool


def _propose_regions(
    executor: ModelExecutor,
    image_file: ImageFileVersion,
    request: RefinementRequest,
    mask: NDArray[np.bool_],
) -> Iterator[NDArray[np.bool_]]:
    """Yield [H, W] masks of pixels to add or remove, in order of preference."""
    image, (x, y) = executor.encode_image(image_file), request.point
    if image.original.size != mask.shape[::-1]:
        raise InputError(f"`mask` has the size {request.mask.size}, which is not the photo's.")

    def predict_mask(**prompt: Any) -> NDArray[np.bool_]:
        result = executor.run_on_model_thread(executor.segmenter.select, image, **prompt)
        assert result.segment_map is not None
        return result.segment_map > 0

    left, top, right, bottom = Region.from_mask(mask).box
    box = min(left, x), min(top, y), max(right, x + 1), max(bottom, y + 1)
    if request.is_positive:
        yield predict_mask(points=[(x, y)], box=box)
    else:
        yield ~predict_mask(negative_points=[(x, y)], box=box)
    # The prediction for the whole object may contradict the click. Use the part that was clicked.
    yield predict_mask(points=[(x, y)])
    rows, columns = np.ogrid[: mask.shape[0], : mask.shape[1]]
    radius = DISC_RADIUS_FRACTION * np.sqrt(mask.sum())
    yield (columns - x) ** 2 <= radius**2 - (rows - y) ** 2


def refine_mask(
    executor: ModelExecutor, image_file: ImageFileVersion, request: RefinementRequest
) -> RleMask:
    """Add or remove one connected region that contains the clicked pixel.

    Args:
        executor: Runs the model.
        image_file: The image.
        request: The mask and the click.

    Returns:
        A superset of the mask that contains the pixel, or a non-empty subset that does not.

    Raises:
        InputError: If the click is outside the image, or cannot change the mask.
    """
    mask, (x, y) = coco_mask.decode(request.mask.rle).astype(bool), request.point
    if y >= mask.shape[0] or x >= mask.shape[1]:
        raise InputError(f"`point` {request.point} is outside the photo.")
    if mask[y, x] == request.is_positive:
        relation = "inside" if request.is_positive else "outside"
        raise InputError(f"That point is already {relation} the selected object.")
    for region in _propose_regions(executor, image_file, request, mask):
        component_map, _ = ndimage.label(region & (mask != request.is_positive))
        if not component_map[y, x]:
            continue
        component = component_map == component_map[y, x]
        if request.is_positive:
            refined = Region.from_mask(mask | component)
        else:  # holes in the component would remain as isolated specks
            refined = Region.from_mask(mask & ~ndimage.binary_fill_holes(component))
        if refined.area >= MIN_REMAINING_FRACTION * mask.sum():
            return RleMask(**refined.to_rle(*mask.shape))
    raise InputError("Trimming there would remove the whole object. Delete it instead.")
