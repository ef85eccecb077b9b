"""Index maps as image files, with a pixel checksum that reveals manual edits."""

import io
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin
from PIL import TiffImagePlugin as tiff

from eovsam.visualization.colors import build_palette

PNG_CHECKSUM_KEY = "eovsam"
# PNG, TIFF, BigTIFF, and the zeros that a power failure can leave.
OUTPUT_SIGNATURES = (b"\x89PNG", b"II*\0", b"II+\0", b"\0\0\0\0")


def encode_ids_as_rgb(ids: NDArray[np.int32]) -> Image.Image:
    """Encode ids as colors, as COCO panoptic PNGs do.

    Args:
        ids: [H, W] ids.

    Returns:
        An RGB image in which id = R + 256 G + 65536 B.
    """
    return Image.frombytes("RGB", ids.shape[::-1], ids.astype("<i4").tobytes(), "raw", "RGBX")


def build_index_image(values: NDArray[np.int32], value_count: int) -> Image.Image:
    """Store an index map in the smallest image mode that fits.

    Args:
        values: [H, W] indices. -1 becomes the mode's maximum, such as 255 or 65535.
        value_count: Exclusive upper bound of `values`.

    Returns:
        A palette, 16-bit grayscale or RGB image.
    """
    if value_count > 65535:
        return encode_ids_as_rgb(values)
    if value_count > 255:
        return Image.fromarray(values.astype(np.uint16))
    image = Image.fromarray(values.astype(np.uint8))
    image.putpalette(np.pad(build_palette(value_count), ((0, 256 - value_count), (0, 0))).tobytes())
    return image


def compute_pixel_checksum(pixels: NDArray) -> str:
    """Compute the checksum that `is_unmodified` verifies.

    Args:
        pixels: The samples in their stored dtype.

    Returns:
        "crc32:" and eight hexadecimal digits.
    """
    return f"crc32:{zlib.crc32(np.ascontiguousarray(pixels).data):08x}"


def encode_png(values: NDArray[np.int32], value_count: int) -> bytes:
    """Encode an index map as a PNG with a pixel checksum.

    Args:
        values: [H, W] indices, as for `build_index_image`.
        value_count: Exclusive upper bound of `values`.

    Returns:
        The file's content.
    """
    image = build_index_image(values, value_count)
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(PNG_CHECKSUM_KEY, compute_pixel_checksum(np.asarray(image)))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3, pnginfo=metadata)
    return file.getvalue()


def is_intact(path: Path) -> bool:
    """Check an image file's structure without decoding its pixels.

    Args:
        path: The file to check.

    Returns:
        Whether it exists and is a complete image.
    """
    try:
        with Image.open(path) as image:
            if not isinstance(image, tiff.TiffImageFile):
                image.verify()
                return True
            offsets = image.tag_v2.get(tiff.TILEOFFSETS) or image.tag_v2[tiff.STRIPOFFSETS]
            sizes = image.tag_v2.get(tiff.TILEBYTECOUNTS) or image.tag_v2[tiff.STRIPBYTECOUNTS]
            return np.add(offsets, sizes).max() <= path.stat().st_size
    except Exception:  # Pillow raises many exception types for a corrupt file
        return False


def is_corrupt_output(path: Path) -> bool:
    """Check for the result of an interrupted write. Any other unreadable file may be user data.

    Args:
        path: An existing file.

    Returns:
        Whether it is empty, zeroed, or an incomplete PNG or TIFF.
    """
    with open(path, "rb") as file:
        header = file.read(4)
    has_signature = any(signature.startswith(header) for signature in OUTPUT_SIGNATURES)
    return has_signature and not is_intact(path)


def is_unmodified(path: Path) -> bool:
    """Verify the pixel checksum that eovsam stores in a PNG or TIFF.

    Args:
        path: The file to check.

    Returns:
        Whether eovsam wrote it and no pixel has changed since.
    """
    try:
        with Image.open(path) as image:
            if isinstance(image, tiff.TiffImageFile):
                checksum = image.tag_v2.get(tiff.IMAGEDESCRIPTION)
            else:
                checksum = image.info.get(PNG_CHECKSUM_KEY)
            return checksum is not None and checksum == compute_pixel_checksum(np.asarray(image))
    except Exception:
        return False
