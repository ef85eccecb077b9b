"""Reading samples of more than 8 bits at full precision, and scaling them to 8 bits."""

import sys
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile

COMMON_BIT_DEPTHS = (1, 8, 10, 12, 14, 16)  # 1 stands for floats in [0, 1]
OUTLIER_FRACTION = 0.001  # excluded at each end, so that hot and dead pixels do not set the scale
MIN_CONTRAST = 1 / 8  # of the bit depth's range; grayscale data with less is stretched
SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def _find_value_range(samples: NDArray) -> tuple[float, float]:
    """Return the range of non-empty [N] `samples` without outliers."""
    fractions = OUTLIER_FRACTION, 1 - OUTLIER_FRACTION
    low, peak = np.quantile(samples, fractions, method="nearest", overwrite_input=True).tolist()
    return low, peak


def _find_narrow_range(samples: NDArray, white: float) -> tuple[float, float] | None:
    """Return the range of [N] `samples` if it has too little contrast, as thermal data has."""
    samples = samples[(samples != 0) & (samples < white)]  # no-data borders and saturated pixels
    if not samples.size:
        return None
    low, peak = _find_value_range(samples)
    if low == peak:  # a tiny object on a uniform background
        low, peak = samples.min().item(), samples.max().item()
    return (low, peak) if 0 < peak - low < MIN_CONTRAST * white else None


def to_uint8(
    values: NDArray,
    is_valid: NDArray[np.bool_] | None = None,
    brighten: bool = False,
    stretch: bool = False,
) -> NDArray[np.uint8]:
    """Scale samples to 8 bits from their effective bit depth: 12-bit data is often stored in 16.

    Args:
        values: Samples of any shape and real dtype.
        is_valid: Mask of the samples that determine the scale. By default, all finite samples.
        brighten: Whether to map the peak to white if it is below half the depth's range. This is
            for measurements such as reflectance, which have no natural bit depth.
        stretch: Whether to expand a range below `MIN_CONTRAST` to the full output range.

    Returns:
        An array of the same shape; `values` itself if it is uint8.
    """
    if values.dtype == np.uint8:
        return values
    is_included = np.isfinite(values)
    if is_valid is not None:
        is_included &= is_valid
    if not is_included.any():
        return np.zeros(values.shape, np.uint8)
    samples = values[is_included]
    low, peak = _find_value_range(samples)
    black = 0.0
    white = max(next((2**bits - 1 for bits in COMMON_BIT_DEPTHS if peak < 2**bits), peak), peak)
    if low < min(-peak / 4, 0) and low < peak:  # signed data such as decibels, not noise around 0
        black, white = low, peak
    elif stretch and (narrow_range := _find_narrow_range(samples, white)):
        black, white = narrow_range
    elif brighten and 0 < peak < white / 2:
        white = peak
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = values.astype(np.float32)
        scaled -= black
        scaled *= 255 / (white - black)
    np.nan_to_num(scaled, copy=False)
    return scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)


def _get_raw_mode(tile: ImageFile._Tile) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Check for 16-bit RGB channels, of which Pillow would decode only the upper 8 bits.

    Args:
        image: An image that is opened but not yet loaded.

    Returns:
        Whether `read_16_bit_color` is needed to decode it.
    """
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    return _get_raw_mode(image.tile[0]).startswith(("RGB;16", "RGBA;16", "RGBX;16"))


def read_16_bit_color(image: ImageFile.ImageFile, file: BinaryIO) -> NDArray[np.uint16]:
    """Decode 16-bit channels in two passes. With the byte order swapped, Pillow gives the low byte.

    Args:
        image: An image for which `has_16_bit_color` is true.
        file: The file from which `image` was opened.

    Returns:
        [H, W, 3] or [H, W, 4] samples.
    """
    values = np.asarray(image).astype(np.uint16)
    values <<= 8
    with Image.open(file) as low_bytes:
        for index, tile in enumerate(low_bytes.tile):
            mode = _get_raw_mode(tile)
            swapped_mode = mode[:-1] + SWAPPED_BYTE_ORDER[mode[-1]]
            args = (swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode
            low_bytes.tile[index] = tile._replace(args=args)
        values |= np.asarray(low_bytes)
    return values
