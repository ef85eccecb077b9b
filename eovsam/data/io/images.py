"""Reading images as display-ready sRGB, and label maps with their stored values."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile

from eovsam.data.io import tiff
from eovsam.data.io.bit_depth import has_16_bit_color, read_16_bit_color, to_uint8
from eovsam.data.io.color_profiles import to_srgb
from eovsam.data.io.image_formats import get_source_name, open_image, strip_rejected_png_metadata
from eovsam.data.io.jpeg import JPEG_SIGNATURE, restore_end_marker
from eovsam.errors import InputError
from eovsam.utils.logging import warn_once

if TYPE_CHECKING:
    from torch import Tensor

type ImageLike = (
    str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | NDArray[np.uint8] | Tensor
)
MAX_PIXELS = 175_000_000  # slightly below Pillow's decompression bomb limit
TRANSPOSE_BY_EXIF_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def check_image_size(width: int, height: int, name: str) -> None:
    """Reject an empty or oversized image.

    Args:
        width: Width in pixels.
        height: Height in pixels.
        name: Name of the image in the error message.

    Raises:
        InputError: If the pixel count is not in [1, MAX_PIXELS].
    """
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"{name} is {width}x{height}; an image must have 1 to {MAX_PIXELS:,} pixels."
        )


@contextmanager
def _convert_decoder_errors(name: object) -> Iterator[None]:
    """Re-raise any decoder error as an `InputError` that names the image."""
    try:
        yield
    except InputError, MemoryError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels.") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"Cannot read {name}: it is not an image in a known format.") from error
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}") from error
    except Exception as error:  # decoders raise arbitrary exception types on corrupt data
        raise InputError(f"Cannot read {name}: the file is corrupt ({error}).") from error


@contextmanager
def _open_file(source: Path | bytes) -> Iterator[BinaryIO]:
    # Given a path, Pillow memory-maps the file and then decodes a rotated TIFF incorrectly.
    with (
        _convert_decoder_errors(get_source_name(source)),
        open(source, "rb") if isinstance(source, Path) else io.BytesIO(source) as file,
    ):
        yield restore_end_marker(strip_rejected_png_metadata(file), MAX_PIXELS)


@contextmanager
def _open_with_pillow(file: BinaryIO, source: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    with open_image(file) as image:
        check_image_size(image.width, image.height, get_source_name(source))
        yield image


@contextmanager
def _open_with_gdal(source: Path | bytes) -> Iterator[Any]:
    with tiff.open_dataset(source) as dataset:
        check_image_size(dataset.width, dataset.height, get_source_name(source))
        yield dataset


def _get_exif_orientation(image: Image.Image) -> object:
    try:
        return image.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # corrupt EXIF data must not make the image unreadable
        return None


def _convert_for_display(image: Image.Image, orientation: object, profile: object) -> Image.Image:
    """Return a new sRGB image. It has no EXIF or ICC metadata, so `read_image` is idempotent."""
    no_data = image.info.get("no_data")
    if no_data is not None and no_data.shape != (image.height, image.width):
        no_data = None  # stale: Pillow copies `info` to crops
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, and not invert them
        tags = getattr(image, "tag_v2", {})
        is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == tiff.WHITE_IS_ZERO
        values = to_uint8(np.asarray(image), stretch=True)
        image = Image.fromarray(~values if is_inverted else values)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("L", "LA", "La") else "RGBA")
        alpha = image.getchannel("A")
    rgb = to_srgb(image, profile) if isinstance(profile, bytes) else image.convert("RGB")
    if alpha is not None:
        rgb = Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)
    if isinstance(orientation, int) and orientation in TRANSPOSE_BY_EXIF_ORIENTATION:
        transpose = TRANSPOSE_BY_EXIF_ORIENTATION[orientation]
        rgb = rgb.transpose(transpose)
        if no_data is not None:
            no_data = np.array(Image.fromarray(no_data).transpose(transpose).convert("L"), bool)
    rgb.info = {} if no_data is None else {"no_data": no_data}
    return rgb


def _convert_16_bit_color(values: NDArray[np.uint16]) -> Image.Image:
    """Scale [H, W, 3 or 4] samples to an 8-bit image. Alpha has a separate scale."""
    image = Image.fromarray(to_uint8(values[..., :3]))
    if values.shape[2] == 4:
        image.putalpha(Image.fromarray(to_uint8(values[..., 3])))
    return image


def _warn_about_unread_pages(source: Path | bytes) -> None:
    warn_once(
        f"Reading only the first page or frame of {get_source_name(source)}, which has several. "
        "To segment all of them, save each as a separate file."
    )


def _read_file(source: Path | bytes, use_color_profile: bool = True) -> Image.Image:
    with _open_file(source) as file:
        tags = tiff.read_tags(file)
        if tags and tiff.has_several_pages(file):
            _warn_about_unread_pages(source)
        if tags and tiff.needs_gdal(tags):
            with _open_with_gdal(source) as dataset:
                decoded = tiff.render_dataset(dataset, tags)
            # Geographic coordinates refer to the stored pixel grid, so do not rotate it.
            is_georeferenced = tiff.is_georeferenced(tags)
            orientation = None if is_georeferenced else tags.get(ExifTags.Base.Orientation)
            profile = use_color_profile and tags.get(ExifTags.Base.InterColorProfile)
            return _convert_for_display(decoded, orientation, profile)
        with _open_with_pillow(file, source) as image:
            # The other images of a TIFF or an MPO (JPEG) file may be previews.
            if image.format not in ("TIFF", "MPO") and getattr(image, "is_animated", False):
                _warn_about_unread_pages(source)
            if has_16_bit_color(image):
                decoded = _convert_16_bit_color(read_16_bit_color(image, file))
            else:
                image.load()  # applies a TIFF's orientation and clears the tag
                decoded = image
            orientation = _get_exif_orientation(image)
            profile = use_color_profile and image.info.get("icc_profile")
            return _convert_for_display(decoded, orientation, profile)


def _convert_tensor(image: Tensor) -> NDArray:
    """Convert a [3, H, W] or [H, W, 3] tensor, uint8 or float in [0, 1], to [H, W, 3] uint8."""
    image = image.detach().cpu()
    if image.ndim == 3 and len(image) == 3:
        image = image.permute(1, 2, 0)
    if image.is_floating_point():
        if not ((image >= 0) & (image <= 1)).all():
            raise InputError(
                "A floating-point image tensor must have values from 0 to 1 (not normalized), "
                f"got {image.min().item():.3g} to {image.max().item():.3g}."
            )
        image = (255 * image.float()).round().byte()
    return image.contiguous().numpy()


def read_image(image: ImageLike, use_color_profile: bool = True) -> Image.Image:
    """Decode an image to sRGB, apply its EXIF orientation, and composite any alpha over white.

    Args:
        image: A path, a binary file, a file's bytes, a PIL image, an [H, W, 3] uint8 array, or a
            [3, H, W] or [H, W, 3] tensor that is uint8 or float in [0, 1].
        use_color_profile: Whether to apply an embedded ICC profile. detectron2's reader does not.

    Returns:
        An RGB image. If a GeoTIFF has no-data pixels, `info["no_data"]` is their [H, W] bool mask.

    Raises:
        InputError: If `image` is unreadable, too large, or of an unsupported type, shape or dtype.
    """
    if isinstance(image, str | os.PathLike):
        return _read_file(Path(image), use_color_profile)
    if isinstance(image, Image.Image):
        check_image_size(*image.size, "The image")
        with _convert_decoder_errors("the image"):
            image.load()
            orientation = _get_exif_orientation(image)
            profile = use_color_profile and image.info.get("icc_profile")
            return _convert_for_display(image, orientation, profile)
    if isinstance(image, bytes | bytearray | memoryview):
        return _read_file(bytes(image), use_color_profile)
    if hasattr(image, "read"):
        if isinstance(image, io.TextIOBase):
            raise InputError("`image` is a text file. Open it in binary mode: open(path, 'rb').")
        return _read_file(image.read(), use_color_profile)
    if hasattr(image, "detach"):
        image = _convert_tensor(cast("Tensor", image))
    if not isinstance(image, np.ndarray):
        raise InputError(
            "`image` must be a path, a file or its bytes, a PIL image, an array or a tensor, "
            f"got {type(image).__name__}."
        )
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise InputError(f"An image array must be HxWx3 uint8, got {image.shape} {image.dtype}.")
    check_image_size(image.shape[1], image.shape[0], "The image")
    return Image.fromarray(image)


def read_image_size(path: Path) -> tuple[int, int]:
    """Validate an image file and measure it. A JPEG is decoded at reduced scale, for speed.

    Args:
        path: Image file.

    Returns:
        The (width, height) of the image that `read_image` returns.

    Raises:
        InputError: If the file is unreadable, corrupt or too large.
    """
    with _open_file(path) as file:
        file.seek(0)
        if file.read(3) != JPEG_SIGNATURE:
            return _read_file(Path(path)).size
        with _open_with_pillow(file, path) as image:
            is_transposed = _get_exif_orientation(image) in (5, 6, 7, 8)
            size = (image.height, image.width) if is_transposed else image.size
            image.draft("L", (1, 1))
            image.load()
            return size


def read_applied_orientation(path: Path) -> int | None:
    """Read the EXIF orientation that `read_image` applies to a file.

    Args:
        path: Image file.

    Returns:
        A key of `TRANSPOSE_BY_EXIF_ORIENTATION`, or None if the pixels are used as stored.

    Raises:
        InputError: If the file is unreadable.
    """
    with _open_file(path) as file:
        if tags := tiff.read_tags(file):
            is_ignored = tiff.needs_gdal(tags) and tiff.is_georeferenced(tags)
            orientation = None if is_ignored else tags.get(ExifTags.Base.Orientation)
        else:
            with _open_with_pillow(file, path) as image:
                orientation = _get_exif_orientation(image)
    if isinstance(orientation, int) and orientation in TRANSPOSE_BY_EXIF_ORIENTATION:
        return orientation
    return None


def pack_colors(pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Pack each color into one integer, as panopticapi's `rgb2id` does.

    Args:
        pixels: [H, W, 3] or [H, W, 4] colors. Alpha is ignored.

    Returns:
        [H, W] values of R + 256 G + 65536 B.
    """
    return np.asarray(Image.fromarray(pixels).convert("RGBA")).view("<i4")[..., 0] & 0xFFFFFF


def _read_stored_values(path: Path) -> NDArray:
    """Return [H, W] or [H, W, channels] samples, without scaling or color management."""
    with _open_file(path) as file:
        tags = tiff.read_tags(file)
        if tags and not tiff.can_pillow_decode(tags):
            with _open_with_gdal(path) as dataset:
                return np.moveaxis(dataset.read(dataset.indexes[:3]), 0, 2)
        with _open_with_pillow(file, path) as image:
            return read_16_bit_color(image, file) if has_16_bit_color(image) else np.asarray(image)


def read_label_values(path: Path, gray_as_index: bool = False) -> NDArray[np.int32]:
    """Read a label map without scaling or color management.

    Args:
        path: Label image.
        gray_as_index: Whether to read three equal channels as one value. Some tools save class maps
            this way.

    Returns:
        [H, W] gray values, palette indices, or colors packed by `pack_colors`.

    Raises:
        InputError: If the file is unreadable, or `gray_as_index` is set and the channels differ.
    """
    values = np.atleast_3d(_read_stored_values(Path(path)))
    if values.shape[2] < 3:  # a second channel is alpha
        return values[..., 0].astype(np.int32)
    if not gray_as_index:
        return pack_colors(to_uint8(values[..., :3]))
    if (values[..., :3] != values[..., :1]).any():
        raise InputError(f"{path} contains colors. A label image must have one class id per pixel.")
    return values[..., 0].astype(np.int32)
