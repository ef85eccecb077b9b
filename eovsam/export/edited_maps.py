"""Reading index maps as image editors save them, and the originals that they are compared with."""

import base64
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.data.io.images import TRANSPOSE_BY_EXIF_ORIENTATION, pack_colors, read_label_values
from eovsam.errors import InputError
from eovsam.visualization.colors import build_palette

MAX_PALETTE_COUNT, MAX_16_BIT_COUNT = 255, 65535  # the limits of `build_index_image`
GRAY_PACKED_COLOR = 0x010101  # the packed color (1, 1, 1)


def compress_map(values: NDArray[np.int32]) -> str:
    """Encode an index map as text, for a JSON file.

    Args:
        values: [H, W] indices.

    Returns:
        Base64 of the deflated run values and run lengths, in row-major order.
    """
    pixels = values.ravel()
    starts = np.r_[0, np.flatnonzero(pixels[1:] != pixels[:-1]) + 1]
    runs = np.stack([pixels[starts], np.diff(starts, append=pixels.size)])
    return base64.b64encode(zlib.compress(runs.astype("<i4").tobytes(), 3)).decode()


def decompress_map(text: str, height: int, width: int) -> NDArray[np.int32]:
    """Decode the output of `compress_map`.

    Args:
        text: The encoded map.
        height: Map height in pixels.
        width: Map width in pixels.

    Returns:
        [height, width] indices.
    """
    values, lengths = np.frombuffer(zlib.decompress(base64.b64decode(text)), "<i4").reshape(2, -1)
    return np.repeat(values, lengths).reshape(height, width)


def _look_up_colors(
    colors: NDArray[np.int32], value_count: int, empty_value: int
) -> NDArray[np.int32] | None:
    """Convert packed colors to palette indices, or return None if one is not in the palette."""
    palette = pack_colors(build_palette(value_count)[None])[0].tolist()
    index_by_color = {0: empty_value} | {color: index for index, color in enumerate(palette)}
    used_colors, inverse = np.unique(colors, return_inverse=True)
    if not index_by_color.keys() >= set(used_colors.tolist()):
        return None
    return np.array([index_by_color[color] for color in used_colors.tolist()], np.int32)[inverse]


def _read_indices(path: Path, value_count: int, empty_value: int) -> NDArray[np.int32]:
    """Read a map that an editor may have converted to RGB, or whose palette it has reordered."""
    values = read_label_values(path)
    if value_count > MAX_16_BIT_COUNT:
        return values  # the colors are the ids
    with Image.open(path) as image:
        is_rgb = image.mode in ("RGB", "RGBA")
        palette = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
    if value_count <= MAX_PALETTE_COUNT and path.suffix == ".png":
        is_reordered = len(palette) and not np.array_equal(
            palette[:value_count], build_palette(value_count)
        )
        if is_rgb or is_reordered:
            colors = values if is_rgb else pack_colors(palette[None])[0].take(values, mode="clip")
            if (indices := _look_up_colors(colors, value_count, empty_value)) is not None:
                return indices
    if not is_rgb:
        return values
    if (values % GRAY_PACKED_COLOR).any():
        raise InputError(
            f"{path} has colors that are not in its palette. Paint with the colors that it had, "
            "without antialiasing."
        )
    return values // GRAY_PACKED_COLOR


def read_edited_map(
    path: Path,
    shape: tuple[int, ...],
    value_count: int,
    is_label_map: bool,
    orientation: int | None,
) -> NDArray[np.int32]:
    """Read a label map or a segment map that the user has edited.

    Args:
        path: The PNG or GeoTIFF.
        shape: The (height, width) of the oriented image.
        value_count: The `value_count` that the map was written with.
        is_label_map: The values are class indices, not segment ids.
        orientation: The EXIF orientation to apply. A GeoTIFF is stored without it.

    Returns:
        [H, W] class indices with -1 for unlabeled pixels, or segment ids with 0 for them.

    Raises:
        InputError: The map has another size, or a value or color that has no meaning.
    """
    values = _read_indices(path, value_count, -1 if is_label_map else 0)
    if orientation:
        transpose = TRANSPOSE_BY_EXIF_ORIENTATION[orientation]
        values = np.array(Image.fromarray(values).transpose(transpose))
    if values.shape != shape:
        raise InputError(
            f"{path} is {values.shape[1]}x{values.shape[0]}, but its image is "
            f"{shape[1]}x{shape[0]}."
        )
    if is_label_map:
        unlabeled_value = np.iinfo(np.min_scalar_type(value_count)).max
        values[values == unlabeled_value] = -1
        if values.max() >= value_count:
            raise InputError(
                f"{path} has the value {values.max()}, but class indices are 0 to "
                f"{value_count - 1}, and {unlabeled_value} is unlabeled."
            )
    return values
