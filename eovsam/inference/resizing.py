"""Resizing of images to the network's input size, and of masks back to the original size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from eovsam.modeling.backbones import STRIDE
from eovsam.structures.regions import Region

# Elements in one band of resized masks: few enough for a CPU's cache, or enough to saturate a GPU.
MAX_BAND_ELEMENTS = {"cpu": 2**20, "mps": 2**25, "cuda": 2**25}
PADDING_VALUE = 0.5  # gray
CPU_DEVICE = torch.device("cpu")
# Linear interpolation along one axis: for each output position, the lower source index, the upper
# source index, and the weight of the upper one.
type InterpolationTaps = tuple[Tensor, Tensor, Tensor]


def compute_resized_shape(height: int, width: int, size: int) -> tuple[int, int]:
    """Compute an image's shape after its longer side is resized to `size`.

    The scaling has two steps, so that ties round as in the authors' code.

    Args:
        height: The original height, in pixels.
        width: The original width, in pixels.
        size: The target length of the longer side.

    Returns:
        The resized (height, width), each at least 1.
    """
    short_side = min(height, width)
    sides = [size if side == short_side else side * (size / short_side) for side in (height, width)]
    rows, columns = (max(int(side * (size / max(sides)) + 0.5), 1) for side in sides)
    return rows, columns


def resize_image(image: Image.Image, size: int, use_pillow: bool = True) -> Tensor:
    """Resize an image bilinearly, keeping its aspect ratio.

    Args:
        image: An RGB image.
        size: The target length of the longer side, in pixels.
        use_pillow: If False, use PyTorch, which is several times faster but rounds differently.

    Returns:
        [rows, columns, 3] uint8.
    """
    rows, columns = compute_resized_shape(image.height, image.width, size)
    if use_pillow:
        return torch.from_numpy(np.array(image.resize((columns, rows), Image.Resampling.BILINEAR)))
    pixels = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    resized = F.interpolate(pixels, (rows, columns), mode="bilinear", antialias=True)
    return resized[0].permute(1, 2, 0)


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. A copy to CUDA is asynchronous, through pinned memory.

    Args:
        tensor: The tensor.
        device: The destination.

    Returns:
        The tensor on `device`.
    """
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


def to_network_input(resized: Tensor, device: torch.device) -> Tensor:
    """Scale an image to [0, 1], and pad it with gray at the right and bottom.

    Args:
        resized: [rows, columns, 3] uint8.
        device: The network's device.

    Returns:
        [1, 3, 16h, 16w] float32.
    """
    rows, columns = resized.shape[:2]
    pixels = upload_tensor(resized, device).permute(2, 0, 1)[None] / 255
    return F.pad(pixels, (0, -columns % STRIDE, 0, -rows % STRIDE), value=PADDING_VALUE)


@dataclass(frozen=True)
class ImageGeometry:
    """The original size of an image, and its extent within the padded network input.

    Attributes:
        height: The original height, in pixels.
        width: The original width, in pixels.
        coverage: The fractions of the input's height and width that the image occupies.
    """

    height: int
    width: int
    coverage: tuple[float, float] = (1.0, 1.0)

    @staticmethod
    def from_shapes(original_shape: Sequence[int], resized_shape: Sequence[int]) -> ImageGeometry:
        """Build the geometry that crops the padding added by `to_network_input`.

        Args:
            original_shape: The (height, width) before resizing.
            resized_shape: The (height, width) after resizing and before padding.

        Returns:
            The geometry.
        """
        row_fraction, column_fraction = (side / (side + -side % STRIDE) for side in resized_shape)
        return ImageGeometry(original_shape[0], original_shape[1], (row_fraction, column_fraction))

    def to_pixels(self, boxes: Tensor) -> Tensor:
        """Convert boxes from fractions of the padded input to original pixels.

        Args:
            boxes: [..., (x0, y0, x1, y1)].

        Returns:
            The scaled boxes, with the same shape.
        """
        scale = self.width / self.coverage[1], self.height / self.coverage[0]
        return boxes * boxes.new_tensor(scale * 2)


def _compute_taps(output_size: int, input_size: int, coverage: float) -> InterpolationTaps:
    centers = torch.arange(output_size, dtype=torch.float64, device=CPU_DEVICE) + 0.5
    positions = (centers * (input_size * coverage / output_size) - 0.5).clamp(0, input_size - 1)
    lower = positions.long()
    return lower, (lower + 1).clamp(max=input_size - 1), (positions - lower).float()


_get_cached_taps = lru_cache(maxsize=8)(_compute_taps)


def _get_device_taps(
    device: torch.device, output_size: int, input_size: int, coverage: float
) -> Sequence[Tensor]:
    return [upload_tensor(x, device) for x in _get_cached_taps(output_size, input_size, coverage)]


def build_resize_matrix(
    output_size: int, input_size: int, coverage: float, device: torch.device = CPU_DEVICE
) -> Tensor:
    """Build the matrix of linear interpolation along one axis.

    Args:
        output_size: The length after resizing.
        input_size: The length before resizing, including padding.
        coverage: The fraction of the input that is not padding.
        device: The device of the matrix.

    Returns:
        [output_size, input_size] float32.
    """
    lower, upper, weights = _get_device_taps(device, output_size, input_size, coverage)
    return weights.new_zeros(output_size, input_size).scatter_add_(
        1, torch.stack((lower, upper), 1), torch.stack((1 - weights, weights), 1)
    )


_get_cached_resize_matrix = lru_cache(maxsize=32)(build_resize_matrix)


def resize_masks(logits: Tensor, geometry: ImageGeometry) -> Tensor:
    """Resize whole masks to the original image with two matmuls, which suits a GPU.

    Args:
        logits: [N, h, w].
        geometry: The image's size and extent within the masks.

    Returns:
        [N, H, W] bool: the pixels where the resized logits are positive.
    """
    output_shape = geometry.height, geometry.width
    row_matrix, column_matrix = (
        _get_cached_resize_matrix(*axis, logits.device)
        for axis in zip(output_shape, logits.shape[1:], geometry.coverage, strict=True)
    )
    return row_matrix @ logits.float() @ column_matrix.T > 0


def _crop_taps(
    is_occupied: Tensor, output_size: int, coverage: float
) -> tuple[int, Tensor, Tensor, Tensor]:
    """Return the start and the taps of the output range that reads any occupied input position."""
    lower, upper, weights = _get_cached_taps(output_size, len(is_occupied), coverage)
    positions = (is_occupied[lower] | is_occupied[upper]).nonzero()[:, 0].tolist()
    span = slice(positions[0], positions[-1] + 1) if positions else slice(0, 0)
    return span.start, lower[span], upper[span], weights[span]


def resize_region(logits: Tensor, geometry: ImageGeometry) -> Region:
    """Resize one mask to the original image. The cost is proportional to its bounding box.

    Args:
        logits: [h, w] on the CPU.
        geometry: The image's size and extent within the mask.

    Returns:
        The pixels where the resized logits are positive.
    """
    mask, (row_coverage, column_coverage) = logits > 0, geometry.coverage
    top, above, below, row_weights = _crop_taps(mask.any(1), geometry.height, row_coverage)
    left, before, after, column_weights = _crop_taps(mask.any(0), geometry.width, column_coverage)
    widened = torch.lerp(logits[:, before], logits[:, after], column_weights)
    crop = torch.empty(len(row_weights), len(column_weights), dtype=torch.bool)
    band_height = max(MAX_BAND_ELEMENTS["cpu"] // max(len(column_weights), 1), 1)
    for start in range(0, len(row_weights), band_height):
        rows = slice(start, start + band_height)
        crop[rows] = widened[above[rows]].lerp_(widened[below[rows]], row_weights[rows, None]) > 0
    return Region.from_mask(crop.numpy(), left, top)


@dataclass(frozen=True)
class MaskBand:
    """A horizontal strip of N masks, resized to the original image.

    Attributes:
        rows: The rows of the original image that the strip covers.
        masks: [pixels in those rows, N] probabilities.
        source_logits: [source rows, w, N], the logits that `masks` was resized from.
    """

    rows: slice
    masks: Tensor
    source_logits: Tensor


@lru_cache(maxsize=8)
def _get_source_rows(
    output_size: int, input_size: int, coverage: float
) -> tuple[list[int], list[int]]:
    """Return the first and the last source row of each output row."""
    lower, upper, _ = _get_cached_taps(output_size, input_size, coverage)
    return lower.tolist(), upper.tolist()


def iterate_mask_bands(
    logits: Tensor, geometry: ImageGeometry, values_per_pixel: int = 0
) -> Iterator[MaskBand]:
    """Resize masks to the original image a few rows at a time, which bounds memory.

    Args:
        logits: [N, h, w].
        geometry: The image's size and extent within the masks.
        values_per_pixel: How many values the caller derives from each pixel, if more than N.

    Yields:
        The bands, from top to bottom.
    """
    device, (mask_count, row_count, column_count) = logits.device, logits.shape
    height, width, coverage = geometry.height, geometry.width, geometry.coverage
    logits = logits.permute(1, 2, 0).contiguous().float()
    left, right, weights = _get_device_taps(device, width, column_count, coverage[1])
    row_matrix = build_resize_matrix(height, row_count, coverage[0], device)
    first_rows, last_rows = _get_source_rows(height, row_count, coverage[0])
    elements_per_row = width * max(mask_count, values_per_pixel)
    band_height = max(MAX_BAND_ELEMENTS[device.type] // elements_per_row, 1)
    for top in range(0, height, band_height):
        rows = slice(top, min(top + band_height, height))
        source_rows = slice(first_rows[top], last_rows[rows.stop - 1] + 1)
        source = logits[source_rows]
        widened = source.index_select(1, left).lerp_(
            source.index_select(1, right), weights[:, None]
        )
        masks = (row_matrix[rows, source_rows] @ widened.flatten(1)).sigmoid_()
        yield MaskBand(rows, masks.view(-1, mask_count), source)
